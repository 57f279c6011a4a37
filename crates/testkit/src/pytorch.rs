//! Installs conda-forge's CPU build of PyTorch under `target`. PyPI's brings gigabytes of CUDA.

use std::path::PathBuf;

/// The directory of `python` and `torchrun`, for the newest release that conda-forge has. Without micromamba it says
/// that the test is skipped, and is `None`.
pub fn newest_pytorch() -> Option<PathBuf> {
    environment("pytorch-newest", "pytorch=2.14.1=cpu_*", "python=3.13")
}

/// The same for the oldest PyTorch and Python that the package serves.
pub fn oldest_pytorch() -> Option<PathBuf> {
    environment("pytorch-oldest", "pytorch=2.10.0=cpu_generic*", "python=3.10")
}

fn environment(directory: &str, pytorch: &str, python: &str) -> Option<PathBuf> {
    Some(crate::conda::environment(directory, &[pytorch, python, "numpy=2", "pip", "pytest"])?.join("bin"))
}
