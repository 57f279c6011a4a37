//! Which pairs of ranks stage through host memory.
//!
//! A rank that some peer cannot reach has an arena in pinned host memory. It keeps the one in its GPU for the peers that can.

use std::collections::BTreeSet;

use unisono_plan::Topology;

use super::Detour;

/// The senders that may not use a rank's GPU memory, and one reason for that.
#[derive(Clone)]
struct Refusal {
    senders: BTreeSet<usize>,
    detour: Detour,
}

/// The pairs that stage through host memory. All ranks hold the same.
pub struct Detours {
    topology: Topology,
    by_receiver: Vec<Option<Refusal>>,
}

impl Detours {
    pub fn none(topology: &Topology) -> Self {
        Self { topology: topology.clone(), by_receiver: vec![None; topology.ranks()] }
    }

    pub fn add(&mut self, sender: usize, receiver: usize, detour: &Detour) {
        let new = || Refusal { senders: BTreeSet::new(), detour: detour.clone() };
        self.by_receiver[receiver].get_or_insert_with(new).senders.insert(sender);
    }

    pub fn reasons(&self) -> impl Iterator<Item = &Detour> {
        self.by_receiver.iter().flatten().map(|refusal| &refusal.detour)
    }

    pub fn has_host_arena(&self, rank: usize) -> bool {
        self.by_receiver[rank].is_some()
    }

    /// A rank has none if it may not use its own GPU's memory, or no peer may.
    pub fn has_gpu_arena(&self, rank: usize) -> bool {
        self.by_receiver[rank].as_ref().is_none_or(|Refusal { senders, .. }| {
            !senders.contains(&rank) && senders.len() + 1 < self.near(rank).len()
        })
    }

    /// Whether the sender's data goes to the receiver's GPU.
    pub fn is_direct(&self, sender: usize, receiver: usize) -> bool {
        self.has_gpu_arena(receiver)
            && self.by_receiver[receiver].as_ref().is_none_or(|refusal| !refusal.senders.contains(&sender))
    }

    /// Whether some rank has both arenas.
    pub fn is_mixed(&self) -> bool {
        (0..self.by_receiver.len()).any(|rank| self.has_host_arena(rank) && self.has_gpu_arena(rank))
    }

    /// Whether no rank has an arena in its GPU.
    pub fn is_total(&self) -> bool {
        !(0..self.by_receiver.len()).any(|rank| self.has_gpu_arena(rank))
    }

    /// How many pairs of near ranks stage, one way or both, and how many there are.
    pub fn count(&self) -> (usize, usize) {
        let below = |rank: usize| {
            self.near(rank).iter().take_while(move |&&peer| peer < rank).map(move |&peer| (rank, peer))
        };
        let pairs = (0..self.by_receiver.len()).flat_map(below);
        (
            pairs.clone().filter(|&(a, b)| !(self.is_direct(a, b) && self.is_direct(b, a))).count(),
            pairs.count(),
        )
    }

    pub fn near(&self, rank: usize) -> &[usize] {
        self.topology.members(self.topology.machine_of(rank))
    }
}
