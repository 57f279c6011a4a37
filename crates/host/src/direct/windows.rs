//! Which buffers peers can use in place, and where a peer's buffers lie in this process.

use std::ops::Range;
use std::sync::Arc;

use unisono_bootstrap::{Result, Session, SharedMemory};

use super::memory;

/// Memory that this rank offers.
struct Offer {
    window: u64,
    addresses: Range<u64>,
    /// Keeps the addresses from being reused for memory that peers have not mapped.
    _memory: Arc<SharedMemory>,
}

/// An allocation of a peer in another process.
struct Mapping {
    window: u64,
    /// Where it begins in its owner's process.
    origin: u64,
    memory: SharedMemory,
}

pub(crate) struct Windows {
    /// By rank: whether it is a thread of this process. Empty across machines, where there are no windows.
    is_local: Vec<bool>,
    all_local: bool,
    offers: Vec<Offer>,
    /// By rank.
    mappings: Vec<Vec<Mapping>>,
    registered: u64,
}

impl Windows {
    pub fn new(session: &Session) -> Self {
        let (members, is_one_machine) = (session.members(), session.machines() == 1);
        let is_local = members.iter().map(|member| member.process == members[session.rank()].process);
        let is_local: Vec<_> = is_local.take_while(|_| is_one_machine).collect();
        Self {
            all_local: is_one_machine && !is_local.contains(&false),
            mappings: is_local.iter().map(|_| Vec::new()).collect(),
            is_local,
            offers: Vec::new(),
            registered: 0,
        }
    }

    /// Whether any buffers can be within reach. All ranks give the same answer.
    pub fn are_in_use(&self) -> bool {
        self.all_local || self.registered > 0
    }

    /// A control call.
    pub fn register(&mut self, session: &Session, address: u64, bytes: u64) -> Result<Option<u64>> {
        if self.is_local.is_empty() {
            return Ok(None);
        }
        let memory = memory::holding(address, bytes);
        let offered: Vec<_> = self.offers.iter().map(|offer| offer.window).collect();
        let answers = session.all_gather("register host memory", &(memory.is_some(), offered))?;
        for (mappings, (_, offered)) in self.mappings.iter_mut().zip(&answers) {
            mappings.retain(|mapping| offered.contains(&mapping.window));
        }
        let window = self.registered + 1;
        if !self.all_local {
            let Some(memory) = memory.filter(|_| answers.iter().all(|&(shareable, _)| shareable)) else {
                return Ok(None);
            };
            let extent = (memory.address() as u64, memory.len());
            session.share("host window", &extent, memory.fd(), |rank, (origin, bytes), fd| {
                if let Some(fd) = fd.filter(|_| !self.is_local[rank]) {
                    let mut memory = SharedMemory::map(fd, bytes)?;
                    memory.close_fd();
                    self.mappings[rank].push(Mapping { window, origin, memory });
                }
                Ok(())
            })?;
            self.offers.push(Offer { window, addresses: address..address + bytes, _memory: memory });
        }
        self.registered = window;
        Ok(Some(window))
    }

    pub fn deregister(&mut self, window: u64) {
        self.offers.retain(|offer| offer.window != window);
    }

    /// Whether every peer can use these bytes of this rank's memory.
    #[inline]
    pub fn reach(&self, address: u64, bytes: u64) -> bool {
        let holds =
            |offer: &Offer| offer.addresses.start <= address && address + bytes <= offer.addresses.end;
        self.all_local || bytes == 0 || self.offers.iter().any(holds)
    }

    /// Where an address that `rank` has offered lies in this process. An unused buffer may lie nowhere: at 0.
    #[inline]
    pub fn locate(&self, rank: usize, address: u64) -> u64 {
        if self.is_local[rank] {
            return address;
        }
        let within = |mapping: &Mapping| {
            let offset =
                address.checked_sub(mapping.origin).filter(|&at| at < mapping.memory.len() as u64)?;
            Some(mapping.memory.address() as u64 + offset)
        };
        self.mappings[rank].iter().rev().find_map(within).unwrap_or(0)
    }
}
