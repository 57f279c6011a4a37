//! Runs plans on the CPU, through one segment of memory that all ranks map.
//!
//! A collective is a series of *rounds*. At the start of each, a rank posts a *header* that says which call it
//! is in; peers compare it with their own before they use that rank's data. Data passes through staging areas
//! that are used in turn, or straight between the callers' buffers where all are within reach. Sends and
//! receives have a queue for each ordered pair of ranks.
//!
//! Ranks on several machines share no such segment, and use the [`ClusterExecutor`].

mod bias;
mod call;
mod cluster;
mod exchange;
mod executor;
mod fetch;
mod float_mode;
mod frames;
mod header;
mod machine;
mod memory;
mod mismatch;
mod queue;
mod rounds;
mod segment;
mod shared;
mod staging;
mod steps;
mod transfers;
mod visits;
mod wait;
mod windows;

pub use bias::{Bias, BiasedGuard, BiasedMutex};
pub use cluster::{ClusterExecutor, model};
pub use executor::Executor;
pub use machine::is_crowded;
pub use memory::HostMemory;
