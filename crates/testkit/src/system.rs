//! Installs Debian's packages, and compares hand-written bindings with the headers in them.

use std::fmt::Display;
use std::io::Write;
use std::process::{Command, Stdio};

use crate::install::{install, refusal};
use crate::setup::{run, target};

/// Installs those of the packages that are missing. Where it cannot, it says that the test is skipped, and is false.
#[must_use]
pub fn debian(packages: &[&str]) -> bool {
    let succeeds = |command: &mut Command| command.output().is_ok_and(|output| output.status.success());
    let are_installed = || succeeds(Command::new("dpkg").arg("--status").args(packages));
    if are_installed() {
        return true;
    }
    let what = format!("Debian's {} on this system", packages.join(", "));
    if let Some(refusal) = refusal(&what) {
        crate::skip(refusal);
        return false;
    }
    if run(Command::new("id").arg("-u")) != "0" || !succeeds(Command::new("apt-get").arg("--version")) {
        crate::skip(format!("it needs {what}"));
        return false;
    }
    // A recipe that is never the last one makes the tests take turns.
    install(
        &what,
        &target().join("debian"),
        &format!("{packages:?} {:?}", std::time::SystemTime::now()),
        || {
            let apt = |verb| {
                let mut apt = Command::new("apt-get");
                apt.args([verb, "--yes", "-o", "DPkg::Lock::Timeout=300"])
                    .env("DEBIAN_FRONTEND", "noninteractive");
                apt
            };
            let install = || {
                let mut install = apt("install");
                install.arg("--no-install-recommends").args(packages);
                install
            };
            // A new machine has no list of packages yet.
            if !succeeds(&mut install()) {
                run(&mut apt("update"));
                run(&mut install());
            }
        },
    );
    true
}

/// Has the C compiler confirm each expression's value, given the headers of a library that pkg-config knows.
pub fn assert_in_c(library: &str, headers: &[&str], facts: impl IntoIterator<Item = (impl Display, i128)>) {
    let includes = ["stddef.h"].iter().chain(headers).map(|header| format!("#include <{header}>\n"));
    let assertions = facts.into_iter().map(|(expression, value)| {
        format!("_Static_assert((unsigned long long)({expression}) == {}ull, \"{value}\");\n", value as u64)
    });
    let source: String = includes.chain(assertions).collect();
    let flags = run(Command::new("pkg-config").args(["--cflags-only-I", library]));
    let mut compiler = Command::new("cc");
    compiler.args(["-fsyntax-only", "-xc", "-"]).args(flags.split_whitespace());
    let mut compiler = compiler.stdin(Stdio::piped()).spawn().expect("there is a C compiler");
    compiler.stdin.take().expect("it is piped").write_all(source.as_bytes()).expect("the compiler reads");
    assert!(
        compiler.wait().expect("it has started").success(),
        "{library}'s headers disagree with\n{source}"
    );
}
