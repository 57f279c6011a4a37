//! Who the ranks are, and whether they live.
//!
//! Ranks that hold one [`UniqueId`] meet in [`Session::join`]. Those of one machine then see each other through a
//! control segment in shared memory, and machines through control connections. A failure raises each rank's [`AbortFlag`].

mod error;
mod health;
mod id;
mod link_kind;
pub mod log;
mod os;
mod rendezvous;
mod session;
#[expect(missing_docs)]
pub mod tcp;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use error::{Error, ErrorKind, Result};
pub use health::abort_flag::AbortFlag;
pub use health::history::CallNamer;
pub use health::interruption;
pub use health::timeout::SlowWait;
pub use health::wait_for::now;
pub use health::watcher::leave_signals_to_the_program;
use health::{history, watcher};
pub use id::UniqueId;
use id::claim;
pub use id::claim::{Claim, ancestors};
pub use id::key::Key;
pub use link_kind::LinkKind;
pub use os::memory::{SharedMemory, check_file_size};
use os::process;
pub use os::process::random;
pub use os::stopwatch::Stopwatch;
pub use os::{descriptors, standard};
pub use rendezvous::join::{Join, Network};
pub use session::Session;
pub use session::entry::Member;
pub use session::interface::Interface;
pub use session::survivors::Absence;
pub use tcp::{check_interfaces, interfaces};

/// The most ranks that a communicator can have.
pub const MAX_RANKS: usize = 256;

/// Ignores poisoning: failures must still be reported after another thread has panicked.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The start of `bytes`, which must be long enough.
pub fn first_bytes<const COUNT: usize>(bytes: &[u8]) -> [u8; COUNT] {
    std::array::from_fn(|index| bytes[index])
}
