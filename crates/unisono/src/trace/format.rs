//! The format of a trace file: lines of JSON, the first a [`Header`] and each of the others a [`Record`].

use serde::{Deserialize, Serialize};
use unisono_bootstrap::Session;
pub use unisono_gpu::KernelEvent;

use crate::Device;

/// What a header's `format` says.
pub const FORMAT: &str = "unisono-trace";
/// Raise it with any change that an older reader would misread.
pub const VERSION: u32 = 1;

/// Says whose trace it is.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Header {
    /// Always [`FORMAT`].
    pub format: String,
    /// The [`VERSION`] that wrote it.
    pub version: u32,
    /// The same in the files of all ranks of one communicator.
    pub communicator: String,
    /// What the program calls the communicator.
    pub name: Option<String>,
    /// The rank's number.
    pub rank: usize,
    /// How many ranks there are.
    pub ranks: usize,
    /// The machine's name.
    pub host: String,
    /// The process id.
    pub pid: u32,
    /// `host` or `cuda:0`.
    pub device: String,
    /// What must be added to the records' times to get those of rank 0's machine.
    #[serde(default)]
    pub clock_offset: i64,
}

/// Something that happened.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    /// Nanoseconds on the machine's monotonic clock.
    pub time: u64,
    /// What happened.
    #[serde(flatten)]
    pub event: Event,
}

/// What can happen.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "lowercase")]
pub enum Event {
    /// The program has made a call. Those of a group have the same time.
    Call {
        /// Counts the communicator's collectives from 1. A send or a receive has none.
        number: Option<u64>,
        /// The call with its arguments.
        what: String,
    },
    /// The calls since the last return have run or, on a GPU, have been queued.
    Return,
    /// A kernel has left a mark.
    Kernel {
        /// Which of its blocks.
        block: u8,
        /// What the block did.
        #[serde(flatten)]
        mark: KernelEvent,
    },
    /// The communicator has failed.
    Failure {
        /// The error's message.
        cause: String,
    },
    /// The rank has destroyed its communicator.
    Leave,
}

impl Header {
    pub(super) fn new(session: &Session, name: Option<&str>, device: Device, clock_offset: i64) -> Self {
        let member = &session.members()[session.rank()];
        Self {
            format: FORMAT.to_owned(),
            version: VERSION,
            communicator: session.tag(),
            name: name.map(str::to_owned),
            rank: session.rank(),
            ranks: session.ranks(),
            host: member.host.clone(),
            pid: member.pid,
            device: device.to_string(),
            clock_offset,
        }
    }
}
