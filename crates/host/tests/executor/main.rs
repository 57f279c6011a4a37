//! The host executor, with ranks as threads and as processes.

mod allocations;
mod collectives;
mod failures;
mod processes;
mod rank;
mod transfers;
