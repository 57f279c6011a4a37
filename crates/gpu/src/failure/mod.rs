//! How a failure passes between the host and the kernels.

pub mod heap_status;
mod hold;
mod monitor;

pub use hold::{Hold, Waiter};
pub use monitor::Monitor;
pub(crate) use monitor::{Signals, Watch, calls_differ};
