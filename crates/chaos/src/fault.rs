//! The faults that a trial can inject into its victim.

use std::fmt;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use crate::Result;
use crate::trial::{Conditions, Machines};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ValueEnum)]
pub enum Fault {
    /// Nothing goes wrong
    None,
    /// A rank is killed: in init, in a call or between calls
    Kill,
    /// A rank exits without destroying its communicators
    Exit,
    /// Another thread aborts a rank
    Abort,
    /// A rank calls another collective
    Collective,
    /// A rank passes another count
    Count,
    /// A rank passes another type
    Type,
    /// A rank passes another operator
    Operator,
    /// A rank passes another root
    Root,
    /// A send differs in size from its receive
    Size,
    /// A rank's process is stopped
    Stop,
    /// A rank never makes a call
    Skip,
    /// A rank is late, but within the timeout
    Late,
    /// A rank uses two communicators in the opposite order
    Cycle,
    /// A rank never joins
    Absent,
    /// A rank joins with another rank count
    Ranks,
    /// A rank joins with another UNISONO_PROTO
    Setting,
    /// A rank's address space runs out while a communicator is made (host only)
    Memory,
    /// A rank's descriptors run out while a communicator is made (host only)
    Descriptors,
    /// The disk fills up under a rank's trace
    Disk,
    /// A rank is killed, and another is killed, exits or aborts: at the same step, or in the shrink that follows
    Two,
    /// All processes are stopped for longer than the timeout, while ranks wait
    Suspend,
    /// Through NCCL's interface, a rank exits, aborts or destroys its communicators while the others work on
    Leave,
    /// A rank's machine loses every packet (with --machines namespaces only)
    Cut,
}

impl Fault {
    /// The faults that were asked for, or else all that apply.
    pub fn choose(asked: &[Self], conditions: Conditions) -> Result<Vec<Self>> {
        let lacks = |fault: &Self| match fault {
            Self::Cut if conditions.machines != Some(Machines::Namespaces) => {
                Some("needs --machines namespaces")
            }
            // A GPU's driver shares the process's limits, and does not survive them.
            _ if conditions.gpu && fault.is_limit() => Some("is for host ranks only"),
            _ => None,
        };
        let applies = |fault: &Self| lacks(fault).is_none();
        match asked.iter().find_map(|fault| Some((fault, lacks(fault)?))) {
            Some((fault, lack)) => Err(format!("the fault {fault} {lack}")),
            None if asked.is_empty() => Ok(Self::value_variants().iter().copied().filter(applies).collect()),
            None => Ok(asked.to_vec()),
        }
    }

    pub fn is_mismatch(self) -> bool {
        (Self::Collective..=Self::Size).contains(&self)
    }

    pub fn is_limit(self) -> bool {
        matches!(self, Self::Memory | Self::Descriptors)
    }

    pub fn is_death(self) -> bool {
        matches!(self, Self::Kill | Self::Exit | Self::Two)
    }

    /// Whether the victim takes no further part.
    pub fn silences(self) -> bool {
        self.is_death() || matches!(self, Self::Stop | Self::Leave)
    }

    /// Whether it would strike any other rank of the victim's process too.
    pub fn strikes_process(self) -> bool {
        self.silences() || self.is_limit() || matches!(self, Self::Setting | Self::Disk | Self::Cut)
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(self.to_possible_value().expect("none is hidden").get_name())
    }
}
