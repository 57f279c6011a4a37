//! What the host offers to selection: its cores, its staging sizes and its costs.

use std::ops::Range;

use rustix::thread::{CpuSet, sched_getaffinity};
use unisono_bootstrap::{Result, Session};
use unisono_plan::{Area, Costs, Machine, Network, Route, Topology};

use crate::frames::{Frames, Lines, Words};
use crate::segment::MOST_LEAD;

const KIB: u64 = 1024;

/// The staging of each protocol.
pub(crate) fn areas(ranks: usize) -> [Area; 3] {
    let bytes = |wanted: u64| wanted.max(Area::least_bytes(ranks));
    let deep = if ranks <= 32 { MOST_LEAD } else { 4 };
    [
        Area { bytes: bytes(4 * KIB), depth: 4, payload: Words::PAYLOAD as u64, frame: Words::FRAME as u64 },
        Area {
            bytes: bytes(8 * KIB),
            depth: deep,
            payload: Lines::PAYLOAD as u64,
            frame: Lines::FRAME as u64,
        },
        // Large enough to make a round's waits negligible, and small enough to stay in the cache.
        Area {
            bytes: bytes(if ranks <= 16 { 256 * KIB } else { 512 * KIB }),
            depth: 4,
            payload: 1,
            frame: 1,
        },
    ]
}

/// The room in the queue from one rank to another: a power of two, and at most 2 MiB for all of a rank's.
pub(crate) fn queue_bytes(ranks: usize) -> usize {
    ((2 << 20) / ranks.next_power_of_two()).min(256 << 10)
}

/// The size of output from which stores should bypass the cache.
pub(crate) fn streaming_bytes(ranks: usize) -> u64 {
    // The ranks share a last level of some tens of megabytes.
    ((32 << 20) / ranks as u64).max(4 << 20)
}

/// The sizes of part that the kernel should copy from a peer's buffer. A control call.
pub(crate) fn fetched_bytes(session: &Session) -> Result<Range<u64>> {
    let cache = std::fs::read_to_string("/sys/devices/system/cpu/cpu0/cache/index3/size").unwrap_or_default();
    let caches =
        session.all_gather("host caches", &cache.trim().trim_end_matches('K').parse().unwrap_or(0))?;
    let (ranks, cache): (u64, u64) = (caches.len() as u64, caches.into_iter().min().unwrap_or(0));
    // A buffer under a mebibyte stays in its readers' caches, and its owner pays for that when it next writes it.
    // A shorter part does not repay the system call, and a longer one's copy fills the shared cache.
    Ok((1024 / ranks).max(128) * KIB..(cache / (8 * ranks)).max(4096) * KIB)
}

/// Whether this computer's ranks outnumber the cores that they may run on, taken together. A control call.
pub fn is_crowded(session: &Session) -> Result<bool> {
    let own: Vec<usize> = match sched_getaffinity(None) {
        Ok(set) => (0..CpuSet::MAX_CPU).filter(|&core| set.is_set(core)).collect(),
        // The machine has more cores than a set holds.
        Err(_) => (0..session.ranks()).collect(),
    };
    let all = session.all_gather("host cores", &own)?;
    // Ranks that only pretend to be on other machines still take this one's cores.
    let (members, rank) = (session.members(), session.rank());
    let rivals =
        (0..all.len()).filter(|&other| session.is_near(other) || members[other].host == members[rank].host);
    let mut cores: Vec<_> = rivals.clone().flat_map(|rival| &all[rival]).collect();
    cores.sort_unstable();
    cores.dedup();
    Ok(cores.len() < rivals.count())
}

/// A byte of a rank's own buffers, in its cache, weighs 1. The rest are weighed by the cost of moving their lines
/// between cores, and of packing them. Each wait takes `delay` microseconds more than it must.
fn costs(delay: f64) -> Costs {
    Costs {
        start: [0.05, 0.0, 0.0],
        long_start: 0.0,
        direct_start: 0.2 + delay,
        hop: [0.2 + delay, 0.1 + delay, 0.25 + delay],
        short_hop: 0.2 + delay,
        read_hop: 0.2 + delay,
        write_hop: 0.25 + delay,
        push_start: 0.2 + delay,
        operand: 0.01,
        slot_load: [32.0, 7.0, 3.0],
        slot_store: [32.0, 7.0, 3.0],
        peer_load: 3.0,
        peer_store: 4.0,
        channel_rate: 80e3,
        rank_rate: 80e3,
        channel_traffic: [f64::INFINITY; 3],
        network: Default::default(),
    }
}

pub(crate) fn machine(ranks: usize, crowded: bool, fetched_bytes: Range<u64>) -> Machine {
    // On shared cores a wait lasts until the scheduler has given the other ranks a turn.
    let turn = if crowded { ranks as f64 } else { 0.0 };
    // Two ranks trade slots only in plans of one hop, so each further wait costs them more.
    let untraded = if ranks == 2 { 0.35 } else { 0.0 };
    Machine {
        topology: Topology::one_machine(ranks),
        most_slots: usize::MAX,
        most_flagged_sources: None,
        registers_alone: false,
        switches: Default::default(),
        routes: Route::ALL.to_vec(),
        fetched_bytes,
        polls_peers: true,
        areas: areas(ranks).map(Some),
        least_channels: 1,
        most_channels: 1,
        costs: costs(turn + untraded),
    }
}

/// The most that a round moves through a rank's slots, across machines. Each pipe in use may hold thrice as much.
pub(crate) fn cluster_area_bytes(ranks: usize) -> usize {
    if ranks <= 64 { 2 << 20 } else { 1 << 20 }
}

/// Across machines there are only parcels, which carry `simple/push` and need no greeting.
pub(crate) fn cluster(topology: Topology, area_bytes: usize, link: &str) -> Machine {
    let one = machine(topology.ranks(), false, 0..0);
    let network = Network::of_link(link);
    Machine {
        topology,
        routes: vec![Route::Push],
        areas: [None, None, Some(Area { bytes: area_bytes as u64, depth: 2, payload: 1, frame: 1 })],
        costs: Costs { push_start: 0.0, network, ..costs(0.0) },
        ..one
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_ranks_pay_for_untraded_slots_only_on_one_machine() {
        let apart = |ranks| cluster(Topology::new(0..ranks), 1 << 20, "tcp").costs;
        assert_eq!((apart(2).hop, apart(2).short_hop), (apart(3).hop, apart(3).short_hop));
        assert!(machine(2, false, 0..0).costs.short_hop > machine(3, false, 0..0).costs.short_hop);
    }
}
