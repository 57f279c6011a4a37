//! What leaders and the root say to each other. It is JSON, so that any two versions can tell each other so.

use serde::{Deserialize, Serialize};

use super::configuration::Configuration;
use crate::health::timeout::Missing;
use crate::segment::entry::Record;
use crate::segment::failure::Failure;

/// From a leader. `Enter` comes first, and no version may change it or `Failure`, except to add an optional field.
#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    Enter(Entrance),
    Record(Record),
    Failure(Failure),
    Done,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Entrance {
    /// Tells the id from others.
    pub topic: [u8; 32],
    /// Tells the machine from others.
    #[serde(rename = "door")]
    pub machine: [u8; 32],
    pub ranks: usize,
    #[serde(rename = "terms")]
    pub configuration: Configuration,
    /// Whether the leader has all records already, from a parent communicator.
    #[serde(default)]
    pub has_records: bool,
}

/// To a leader. No version may change `Company` or `Failure`.
#[derive(Serialize, Deserialize)]
pub(super) enum Reply {
    /// There are several machines.
    Company {
        /// The communicator's.
        key: u64,
        /// The first leader's.
        #[serde(rename = "terms")]
        configuration: Configuration,
        /// The root's host, process id and identity.
        root: (String, u32, u128),
    },
    /// Who has yet to come, and which rank the root's process holds, if it has shown one.
    Progress(Missing, Option<usize>),
    /// All have come. A leader that lacks their records gets them, and passes them on to these other leaders.
    Complete(Vec<Record>, Vec<usize>),
    Failure(Failure),
}

pub(super) fn encode(message: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(message).expect("control messages are plain data")
}
