//! Installs conda-forge's CPU build of PyTorch under `target/pytorch`. PyPI's brings gigabytes of CUDA.

use std::path::PathBuf;
use std::process::Command;

use crate::setup::{once, run, target};

const PACKAGES: [&str; 5] = ["pytorch=2.13.0=cpu_generic*", "python=3.12", "numpy=2", "pip", "pytest"];

/// The directory of `python` and `torchrun`. Without micromamba it says that the test is skipped, and is `None`.
pub fn pytorch() -> Option<PathBuf> {
    if Command::new("micromamba").arg("--version").output().is_err() {
        eprintln!("skipped: PyTorch is installed with micromamba, which is not on the PATH");
        return None;
    }
    let root = target().join("pytorch");
    let environment = root.join("environment");
    once(&root, &format!("{PACKAGES:?} in {environment:?}"), || {
        let mut create = Command::new("micromamba");
        create.args(["create", "--yes", "--quiet", "--override-channels", "--channel", "conda-forge"]);
        run(create.arg("--root-prefix").arg(&root).arg("--prefix").arg(&environment).args(PACKAGES));
    });
    Some(environment.join("bin"))
}
