//! One-sided calls on plain addresses, for the safe interface and the C one. It may change in any release.

mod access;
mod allocation;
mod allocator;
pub mod bits;
mod collectives;
mod courier;
mod far;
mod pe;
mod programs;
mod regions;
mod signals;
mod streams;
mod team;
mod waiting;

pub use access::{Blocks, SignalUpdate};
pub use collectives::Prefix;
pub use pe::{Meeting, Pe};
pub use regions::Globals;
pub use signals::{Signals, Targets};
pub use team::{Span, Team};
pub use unisono_gpu::one_sided::layout::{self, Atomic};
pub use unisono_gpu::one_sided::{GpuHeap, Number};

use crate::launcher::Launch;
use crate::{Config, Result, UniqueId};

/// The id, the PE's number and the PE count that the launcher gave this process.
///
/// `label` keeps a heap apart from communicators, and from other heaps, that the same job starts.
pub fn launch(label: &str, config: &Config) -> Result<(UniqueId, usize, usize)> {
    let launch = Launch::from_env()?;
    Ok((launch.id(config)?.derive(label.as_bytes()), launch.rank, launch.ranks))
}
