//! Installs packages from conda-forge under `target/`.

use std::path::PathBuf;
use std::process::Command;

use crate::install::install;
use crate::setup::{run, target};

/// The prefix that holds the packages. Without micromamba it says that the test is skipped, and is `None`.
pub fn environment(directory: &str, packages: &[&str]) -> Option<PathBuf> {
    if Command::new("micromamba").arg("--version").output().is_err() {
        crate::skip(format!("{} is installed with micromamba, which is not on the PATH", packages[0]));
        return None;
    }
    let root = target().join(directory);
    let environment = root.join("environment");
    let what = format!("conda-forge's {} in target/{directory}", packages.join(", "));
    install(&what, &root, &format!("{packages:?} in {environment:?}"), || {
        let mut create = Command::new("micromamba");
        create.args(["create", "--yes", "--quiet", "--override-channels", "--channel", "conda-forge"]);
        run(create.arg("--root-prefix").arg(&root).arg("--prefix").arg(&environment).args(packages));
    });
    Some(environment)
}
