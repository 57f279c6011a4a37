//! Downloads happen only where they are allowed, and each is announced.

use std::io::Write;
use std::path::Path;

use crate::setup::once;

/// Set to 1 by `cargo xtask test`. Without it, tests use only what is there.
pub const MAY_INSTALL: &str = "TESTKIT_MAY_INSTALL";

/// What to tell someone who lacks `what`, unless it may be installed.
pub fn refusal(what: &str) -> Option<String> {
    let is_allowed = std::env::var_os(MAY_INSTALL).is_some_and(|value| value == "1");
    (!is_allowed).then(|| format!("it needs {what}: run `cargo xtask test` once, or set {MAY_INSTALL}=1"))
}

/// Like [`once`], for a `make` that installs `what`.
pub fn install(what: &str, directory: &Path, recipe: &str, make: impl FnOnce()) {
    once(directory, recipe, || {
        refusal(what).inspect(|refusal| panic!("{refusal}"));
        // Unlike `eprintln!`, this is not captured.
        let _ = std::io::stderr().write_all(format!("==> installing {what}\n").as_bytes());
        make();
    });
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    #[test]
    fn nothing_is_installed_unasked_or_unannounced() {
        const TEST: &str = "install::tests::nothing_is_installed_unasked_or_unannounced";
        if let Some(directory) = std::env::var_os("WHERE_TO_INSTALL") {
            return super::install("a tool", directory.as_ref(), "recipe", || ());
        }
        let directory = crate::setup::target().join(format!("tmp/install-{}", std::process::id()));
        let outcomes = ["", "1", ""].map(|may| {
            let mut test = Command::new(std::env::current_exe().unwrap());
            test.args([TEST, "--exact"]).env("WHERE_TO_INSTALL", &directory).env(super::MAY_INSTALL, may);
            let output = test.output().unwrap();
            (output.status.success(), output.stderr == b"==> installing a tool\n")
        });
        std::fs::remove_dir_all(directory).unwrap();
        assert_eq!(outcomes, [(false, false), (true, true), (true, false)]);
    }
}
