//! Rendezvous, liveness and shared memory.

mod alarm;
mod error;
mod id;
pub mod log;
mod memory;
mod process;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use alarm::Alarm;
pub use error::{Error, ErrorKind, Result};
pub use id::UniqueId;
pub use memory::SharedMemory;

/// The most ranks that a communicator can have.
pub const MAX_RANKS: usize = 256;

/// Ignores poisoning: failures must still be reported after another thread has panicked.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
