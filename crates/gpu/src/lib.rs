//! Runs programs on a GPU.
//!
//! The device code is under `kernels/`. It is embedded here, and compiled when it is first needed.

pub mod compiler;
mod declare;
pub mod driver;
mod executor;
pub mod experts;
mod failure;
mod launch;
mod layout;
mod memory;
pub mod one_sided;
mod proxy;
mod topology;
mod trace;
mod verifier;

pub use compiler::kernels::{compile_multicast, each_source};
pub use executor::Executor;
pub use failure::{Hold, Monitor, Waiter};
pub use memory::StridedMapping;
pub use topology::{Detour, MOST_RANKS_ON_A_GPU, Options, Path, Slot, costs::model};
pub use trace::{KernelEvent, KernelRecord, KernelTrace};
pub use verifier::Verifier;
