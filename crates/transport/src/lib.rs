//! Rendezvous, liveness, shared memory and the links between machines.
//!
//! The first rank to arrive becomes the *hub*. It creates the *board*, a shared segment, and hands it out at
//! the *door*, a Unix socket named after the [`UniqueId`]. Each rank takes its *seat* on the board and ties a
//! *lifeline* to it, which the kernel marks if the process dies. When all are seated the door closes and the hub
//! is a rank like any other: control calls and failures travel through the board alone, so no rank depends on
//! another to relay them. The *watcher* thread turns what it finds on the board into each rank's [`Alarm`].
//!
//! Where ranks are on several machines, each machine has a hub and a board, and the `net` module keeps them in step.

mod alarm;
mod board;
mod claim;
mod control;
mod departures;
pub mod descriptors;
mod dispute;
mod door;
mod error;
mod history;
mod id;
mod interface;
pub mod interruption;
mod join;
mod key;
mod lifeline;
pub mod link;
pub mod log;
mod memory;
mod net;
mod patience;
mod process;
pub mod remote;
mod seat;
mod session;
mod share;
mod span;
mod stalls;
pub mod standard;
mod stopwatch;
mod survivors;
mod terms;
mod text;
mod watcher;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use alarm::Alarm;
pub use claim::{Claim, ancestors};
pub use error::{Error, ErrorKind, Result};
pub use history::CallNamer;
pub use id::UniqueId;
pub use interface::Interface;
pub use join::{Join, Network};
pub use key::Key;
pub use memory::{SharedMemory, check_file_size};
pub use net::{check_interfaces, interfaces};
pub use patience::SlowWait;
pub use seat::Member;
pub use session::Session;
pub use stalls::now;
pub use stopwatch::Stopwatch;
pub use survivors::Absence;
pub use watcher::leave_signals_to_the_program;

/// The most ranks that a communicator can have.
pub const MAX_RANKS: usize = 256;

/// Ignores poisoning: failures must still be reported after another thread has panicked.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The start of `bytes`, which must be long enough.
fn first_bytes<const COUNT: usize>(bytes: &[u8]) -> [u8; COUNT] {
    std::array::from_fn(|index| bytes[index])
}
