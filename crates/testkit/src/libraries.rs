//! Builds the C libraries and the command, which Cargo does not do for a package's tests.

use std::path::PathBuf;
use std::process::Command;

use crate::setup::run;

/// Set by a caller that has built every library. One package alone has other features, and would compile anew.
pub const LIBRARIES_ARE_BUILT: &str = "TESTKIT_LIBRARIES_ARE_BUILT";

/// The library `libNAME.so` of the package `unisono-NAME`, in the running test's profile.
pub fn c_library(name: &str) -> PathBuf {
    built(name, &format!("lib{name}.so"))
}

/// The `unisono` command, in the running test's profile.
pub fn command() -> PathBuf {
    built("cli", "unisono")
}

/// Hides what Cargo tells a running package about itself from a command that builds.
///
/// `ring`'s build script watches those variables, so it and all above it would be compiled anew for each caller.
pub fn outside_package(command: &mut Command) -> &mut Command {
    let is_own = |name: &str| {
        name == "OUT_DIR" || name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_")
    };
    let names = std::env::vars_os().map(|(name, _)| name).filter(|name| name.to_str().is_some_and(is_own));
    names.fold(command, Command::env_remove)
}

fn built(name: &str, file: &str) -> PathBuf {
    let test = std::env::current_exe().expect("a test knows its executable");
    let profile = test.ancestors().nth(2).expect("a test lies in deps/");
    if std::env::var_os(LIBRARIES_ARE_BUILT).is_none() {
        let mut build = Command::new(env!("CARGO"));
        build.args(["build", "--quiet", "--package", &format!("unisono-{name}")]);
        run(outside_package(&mut build)
            .arg("--target-dir")
            .arg(profile.join(".."))
            .args(profile.ends_with("release").then_some("--release")));
    }
    profile.join(file)
}
