//! What tests need from outside Rust: NVIDIA's compiler and headers, linters, and a stand-in for a GPU.
//!
//! The product has no test hooks. A test chooses its driver and compiler through a child's environment.
//! Whatever cannot be set up is a panic.

#![forbid(unsafe_code)]

mod double;
mod libraries;
mod pytorch;
mod rerun;
mod setup;
mod tools;

pub use double::Double;
pub use libraries::{LIBRARIES_ARE_BUILT, c_library};
pub use pytorch::pytorch;
pub use rerun::{rerun, rerun_output};
pub use setup::repository;
pub use tools::{Tools, real_nvrtc, tools};
