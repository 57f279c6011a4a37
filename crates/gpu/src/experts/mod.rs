//! Dispatch and combine for a mixture of experts: what the host and the GPU share, and the GPU's launches.
//!
//! A rank's output is one or more *bins* of rows: one for each of its experts, or one for them all. *Routing* numbers
//! a rank's tokens within each bin. A *dispatch* sends those numbers along with the tokens, so a row's position is
//! its number plus the counts of the ranks before its source, whatever the order of arrival. It records the positions,
//! and a *combine* sends the same rows back. Both move a rank's tokens on *channels*, one for each block, and in
//! *rounds* through symmetric staging, each round with one signal to every rank.

mod faults;
mod geometry;
mod kernels;
pub mod layout;
mod watch;

pub use kernels::{Kernels, with_source};
pub use watch::Wait;
