//! Who the ranks are, and whether they live.
//!
//! Ranks that hold one [`UniqueId`] meet in [`Session::join`]. Those of one machine then see each other through a
//! control segment in shared memory, and machines through control connections. A failure raises each rank's [`AbortFlag`].

mod control;
mod error;
mod health;
mod id;
pub mod launcher;
mod link_kind;
pub mod log;
mod os;
mod rendezvous;
mod segment;
mod session;
#[expect(missing_docs)]
pub mod tcp;
mod wire;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use error::{Error, ErrorKind, Result};
pub use health::abort_flag::AbortFlag;
pub use health::history::CallNamer;
pub use health::interruption;
pub use health::timeout::SlowWait;
pub use id::UniqueId;
pub use id::claim::{Claim, ancestors};
pub use link_kind::LinkKind;
pub use os::clock::{Stopwatch, now};
pub use os::memory::{SharedMemory, check_file_size};
pub use os::process::{leave_signals_to_the_program, random};
pub use os::{cgroup, descriptors, standard};
pub use segment::entry::Member;
pub use session::Session;
pub use session::interface::Interface;
pub use session::request::{Join, KnownRanks, Network};
pub use session::survivors::Absence;
pub use tcp::key::Key;
pub use tcp::{check_interfaces, interfaces};

/// The most ranks that a communicator can have.
pub const MAX_RANKS: usize = 16_384;

/// Ignores poisoning: failures must still be reported after another thread has panicked.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The start of `bytes`, which must be long enough.
pub fn first_bytes<const COUNT: usize>(bytes: &[u8]) -> [u8; COUNT] {
    std::array::from_fn(|index| bytes[index])
}
