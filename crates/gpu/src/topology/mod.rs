//! Where the ranks are, and what selection makes of that.

pub mod costs;
mod placement;
pub mod rank_set;

pub use placement::{Options, Placement};
