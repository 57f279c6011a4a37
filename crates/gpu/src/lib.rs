//! Runs plans on a GPU.

pub mod compiler;
pub mod driver;
