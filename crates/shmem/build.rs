//! Turns the headers' table of types into Rust macros, and compiles the arithmetic that Rust lacks.

use std::fmt::Write;
use std::path::Path;
use std::{env, fs};

const TABLE: &str = "../../include/unisono/shmem/type_table.h";
const PREFIX: &str = "UNISONO_TYPES_";

/// `UNISONO_TYPES_REAL` becomes `types_real!(family, arguments)`, which gives `family!(float, arguments)` and so on.
fn macros(table: &str) -> String {
    let (joined, mut out) = (table.replace("\\\n", " "), String::new());
    for list in joined.lines().filter_map(|line| line.strip_prefix("#define ")?.strip_prefix(PREFIX)) {
        let (name, rows) = list.split_once("(X, A)").expect("a list takes X and A");
        let expand = |row: &str| {
            let (callee, arguments) = row.trim().split_once('(')?;
            Some(match callee.strip_prefix(PREFIX) {
                Some(inner) => format!("types_{}!($family $($rest)*);", inner.to_lowercase()),
                None => format!("$family!({} $($rest)*);", arguments.split(',').next()?),
            })
        };
        let (name, body) = (name.to_lowercase(), rows.split(')').filter_map(expand).collect::<String>());
        let rule = format!("($family:ident $($rest:tt)*) => {{ {body} }}");
        writeln!(out, "#[allow(unused_macros)] macro_rules! types_{name} {{ {rule} }}")
            .expect("it is a string");
    }
    out
}

fn main() {
    let table = fs::read_to_string(TABLE).expect("the checkout has the headers");
    let out = env::var_os("OUT_DIR").expect("cargo sets it");
    fs::write(Path::new(&out).join("types.rs"), macros(&table)).expect("cargo's directory is writable");
    cc::Build::new().file("src/long_double.c").compile("long_double");

    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libshmem.so");
    // Its threads, and its fork and exit handlers, must outlive a `dlclose`.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    for input in [TABLE, "src/long_double.c", "build.rs"] {
        println!("cargo::rerun-if-changed={input}");
    }
}
