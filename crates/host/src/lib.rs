//! Runs programs on the CPU, on one machine or many.
//!
//! A collective is a series of *rounds*. The ranks of a machine map one segment, in which each has a *place*. At the
//! start of a round a rank posts a *header* there that says which call it is in; peers compare it with their own before
//! they use that rank's data. Data passes through staging areas that are used in turn, or straight between the callers'
//! buffers where all are within reach. Sends and receives have a queue for each ordered pair of places.
//!
//! What a program has for other machines goes through connections, and each message is labelled as a header is.

mod call;
mod direct;
mod exchange;
mod executor;
mod float_mode;
mod machine;
mod mismatch;
mod network;
mod rounds;
mod segment;
mod steps;
mod transfers;
mod wait;

pub use direct::memory::HostMemory;
pub use executor::Executor;
pub use machine::{is_oversubscribed, model};
