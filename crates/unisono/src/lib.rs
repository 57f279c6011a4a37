//! Fast, reproducible collectives for GPU and host memory.

mod buffer;
mod communicator;
mod config;
mod device;
mod engine;
mod graph;
mod launcher;
pub mod raw;
mod regroup;
mod settings;
mod start;
mod stream;
mod tuning;
pub mod verify;
mod window;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use buffer::Buffer;
pub use communicator::Communicator;
pub use config::{AbortHandle, Config};
pub use device::Device;
pub use graph::Graph;
pub use launcher::local_rank;
pub use stream::Stream;
pub use unisono_numeric::{DType, Element, F8E4M3, F8E5M2, Op, bf16, f16};
pub use unisono_plan::Collective;
pub use unisono_transport::{Error, ErrorKind, MAX_RANKS, Result, UniqueId};
pub use window::Window;

/// What this project's front ends need beyond the public contract. It may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use unisono_plan::{ALGORITHMS, Algorithm, Hint, Protocol, Route, Rule, Shape, Variant};
    pub use unisono_transport::log;

    pub use crate::communicator::{device_bytes, id, identity};
    pub use crate::device::device_name;
    pub use crate::settings::{SETTINGS, Setting, Settings, start_log};
    pub use crate::tuning::{Identity, Placement, Tuning};
}

/// Ignores poisoning: a communicator must still report failures and be destroyed after a panic.
#[inline]
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Returns an error of the kind, with a message formatted out of line so that checks stay small.
macro_rules! refuse {
    ($kind:ident, $($message:tt)+) => {
        return Err($crate::error($crate::ErrorKind::$kind, format_args!($($message)+)))
    };
}
use refuse;

#[cold]
#[inline(never)]
fn error(kind: ErrorKind, message: std::fmt::Arguments) -> Error {
    Error::new(kind, message.to_string())
}
