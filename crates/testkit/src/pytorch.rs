//! Installs conda-forge's CPU build of PyTorch under `target/pytorch`. PyPI's brings gigabytes of CUDA.

use std::path::PathBuf;

const PACKAGES: [&str; 5] = ["pytorch=2.13.0=cpu_generic*", "python=3.12", "numpy=2", "pip", "pytest"];

/// The directory of `python` and `torchrun`. Without micromamba it says that the test is skipped, and is `None`.
pub fn pytorch() -> Option<PathBuf> {
    Some(crate::conda::environment("pytorch", &PACKAGES)?.join("bin"))
}
