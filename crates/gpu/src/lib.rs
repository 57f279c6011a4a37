//! Runs plans on a GPU.
//!
//! The device code is under `kernels/`. It is embedded here, and compiled when it is first needed.

mod arena;
pub mod compiler;
mod costs;
mod direct;
pub mod driver;
mod encode;
mod executor;
mod hold;
mod kernels;
mod layout;
mod links;
mod monitor;
pub mod one_sided;
mod ordering;
mod packets;
mod placement;
mod proxy;
mod queue;
mod rank_set;
mod residency;
mod shared;
mod slicing;
mod switch;
mod trace;
mod verifier;
mod windows;

pub use executor::{Executor, Options};
pub use hold::{Hold, Waiter};
pub use kernels::{compile_all, each_source};
pub use monitor::Monitor;
pub use switch::compile_multicast;
pub use trace::{KernelEvent, KernelRecord, KernelTrace};
pub use verifier::Verifier;
