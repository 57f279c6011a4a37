//! A rank's request to join a communicator.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::interface::Interface;
use crate::segment::entry::Record;
use crate::{AbortFlag, Error, ErrorKind, LinkKind, MAX_RANKS, Result, UniqueId};

/// What a rank brings to [`Session::join`](crate::Session::join).
#[derive(Clone, Debug)]
pub struct Join {
    /// The same on every rank.
    pub id: UniqueId,
    /// This rank's number, below `ranks`.
    pub rank: usize,
    /// How many ranks there are, from 1 to [`MAX_RANKS`].
    pub ranks: usize,
    /// Named values that must be the same on every rank.
    pub settings: Vec<(&'static str, String)>,
    /// How long to wait for a late rank, in the join and afterwards. `None` is for ever.
    pub timeout: Option<Duration>,
    /// Ends the join when raised, and becomes the session's abort flag.
    pub abort_flag: AbortFlag,
    /// What matters only to ranks on several machines.
    pub network: Network,
    /// Who makes the calls.
    pub interface: Interface,
    /// Where the ranks are, if a parent communicator knows. The records then need not travel again.
    pub known: Option<KnownRanks>,
}

/// A rank's settings for a session that spans machines.
#[derive(Clone, Debug, Default)]
pub struct Network {
    /// Ranks with different values take themselves to be on different machines.
    pub host: Option<String>,
    /// The link to open. It must be the same on every rank.
    pub link: LinkKind,
}

/// The records of a child's ranks, by rank, as its parent [knows](crate::Session::known_ranks) them.
#[derive(Clone)]
pub struct KnownRanks(pub(crate) Arc<[Record]>);

impl fmt::Debug for KnownRanks {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "KnownRanks({})", self.0.len())
    }
}

impl Join {
    /// A request without settings, a timeout or network settings, and with an abort flag of its own.
    pub fn new(id: UniqueId, rank: usize, ranks: usize) -> Self {
        Self {
            id,
            rank,
            ranks,
            settings: vec![],
            timeout: None,
            abort_flag: AbortFlag::new(),
            network: Network::default(),
            interface: Interface::Native,
            known: None,
        }
    }

    /// The same for ranks that may share a segment, if they can reach each other's local socket.
    pub(crate) fn socket_name(&self) -> [u8; 32] {
        self.id.digest("unisono door name", self.network.host.as_deref().unwrap_or_default().as_bytes())
    }

    pub(crate) fn check_numbers(&self) -> Result<()> {
        let Self { rank, ranks, .. } = *self;
        let message = if !(1..=MAX_RANKS).contains(&ranks) {
            format!("rank {rank} gave a rank count of {ranks}; it must be from 1 to {MAX_RANKS}")
        } else if rank >= ranks {
            format!("rank {rank} is out of range; with {ranks} ranks it must be from 0 to {}", ranks - 1)
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorKind::InvalidArgument, message).blaming(rank))
    }
}
