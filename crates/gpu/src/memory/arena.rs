//! How the memory that peers write to is divided. It is the same on every rank of a machine, whatever the message.

use unisono_plan::Area;

use crate::{
    layout::{COUNTER_BYTES, EXCHANGE_RANKS, HEADER_BYTES, MOST_CALLS, PORTS, Pipe, PipeState, State},
    topology::Placement,
};

const KIB: u32 = 1 << 10;
const MIB: u32 = 1 << 20;
/// What a round of all of a GPU's channels stages in host memory. After a few short rounds the channels are out of step, so
/// that some store while others load, and both ways of the link are busy.
const ROUND_OVER_PCIE: u32 = 2 * MIB;

/// Offsets and sizes in bytes. The ring of headers comes first.
pub struct Arena {
    /// Room for each peer to prove its link in, and a word in which it says that it has failed.
    pub probes: u32,
    pub failures: u32,
    /// For each channel, one from each peer.
    pub counters: u32,
    /// The most pipes between two ranks, each way, and their controls.
    pub pipes: u32,
    pub pipe_controls: u32,
    /// The ring of packets that exchanges use. Its size is a power of two, or 0.
    pub ring: u32,
    pub ring_bytes: u32,
    /// Each channel's two staging areas: without flags, and for lines.
    pub areas: [u32; 2],
    pub area_bytes: [u32; 2],
    /// The slots that belong to a pair, for the first `pair_pipes` of its pipes.
    pub pair_slots: u32,
    pub pair_slot_bytes: u32,
    pub pair_pipes: u32,
    /// What the receives of a launch share out, and the largest slot that they make of it.
    pub pool: u32,
    pub pool_bytes: u32,
    pub pool_slot_bytes: u32,
    /// Everything before this is polled, and must start as zeros.
    pub flagged_bytes: u32,
    pub bytes: u32,
    /// The size of the rank's own [`State`], with its ports' and its pipes'.
    pub state_bytes: usize,
    channels: u32,
    /// How much of an area without flags a round uses, if all arenas lie in host memory.
    host_area_bytes: u32,
}

impl Arena {
    pub fn new(placement: &Placement) -> Self {
        let (ranks, near, channels) =
            (placement.ranks.len() as u32, placement.near as u32, placement.channels);
        let (spins, is_one_machine) = (!placement.sliced, placement.far == 0);
        let has_flags = spins && placement.topology.machines() < ranks as usize;
        let least = Area::least_bytes(ranks as usize) as u32;
        let area = |all: u32, most: u32| ((all / 2 / channels).min(most) / (4 * KIB) * 4 * KIB).max(least);
        let plain = match (is_one_machine, spins) {
            (true, true) => area(16 * MIB, 512 * KIB),
            (true, false) => area(32 * MIB, 512 * KIB),
            // Across a network each round pays the latency of every hop.
            (false, _) => area(16 * MIB, MIB),
        };
        let area_bytes = [plain, if has_flags { area(4 * MIB, 128 * KIB) } else { 0 }];
        let on_link = (ROUND_OVER_PCIE / channels / placement.ranks_per_gpu).next_multiple_of(4 * KIB);
        let host_area_bytes = if spins && is_one_machine { on_link.clamp(least, plain) } else { plain };
        let ring_bytes = if has_flags && is_one_machine && ranks <= EXCHANGE_RANKS { 8 * MIB } else { 0 };

        let teams = placement.blocks * placement.teams;
        let pipes = if spins { (teams / 2).clamp(1, 64) } else { (128 / near).clamp(1, teams.min(32)) };
        let (pair_pipes, pair_slot_bytes) = match spins {
            true => ((4 * MIB / 2 / near / (32 * KIB)).clamp(1, pipes), 32 * KIB),
            false => (pipes, (8 * MIB / 2 / near / pipes).clamp(2 * KIB, 128 * KIB) / KIB * KIB),
        };
        let pool_bytes = if spins { 12 * MIB } else { 0 };

        let mut end = 2 * MOST_CALLS * near * HEADER_BYTES;
        let mut take = |bytes: u32| {
            let start = end;
            end = (end + bytes).next_multiple_of(4 * KIB);
            start
        };
        let (probes, failures) = (take(super::probe::BYTES as u32 * near), take(8 * near));
        let counters = take(channels * near * COUNTER_BYTES);
        let pipe_controls = take(2 * near * pipes * size_of::<Pipe>() as u32);
        let (ring, lines) = (take(ring_bytes), take(2 * channels * area_bytes[1]));
        let pair_slots = take(2 * near * pair_pipes * pair_slot_bytes);
        let (areas, pool) = ([take(2 * channels * plain), lines], take(pool_bytes));
        Self {
            probes,
            failures,
            counters,
            pipes,
            pipe_controls,
            ring,
            ring_bytes,
            areas,
            area_bytes,
            pair_slots,
            pair_slot_bytes,
            pair_pipes,
            pool,
            pool_bytes,
            pool_slot_bytes: 128 * KIB,
            flagged_bytes: areas[0],
            bytes: end,
            state_bytes: size_of::<State>() + (PORTS + 2 * near * pipes) as usize * size_of::<PipeState>(),
            channels,
            host_area_bytes,
        }
    }

    /// The most of the ring that one launch may take. Its peers may still be in the one before.
    pub fn ring_bytes_in_a_launch(&self) -> u32 {
        self.ring_bytes / 2
    }

    /// Each protocol's staging, as planners see it. LL128 needs links on which a line arrives whole.
    pub fn areas(&self, whole_lines: bool, on_host: bool) -> [Option<Area>; 3] {
        let area = |bytes: u32, payload, frame| {
            (bytes > 0).then_some(Area { bytes: bytes.into(), depth: 2, payload, frame })
        };
        [
            // The ring is not divided among channels, so their rounding must not make a call look too long for it.
            area(self.ring_bytes_in_a_launch().div_ceil(self.channels).next_multiple_of(4 * KIB), 8, 16),
            area(self.area_bytes[1], 112, 128).filter(|_| whole_lines),
            area(if on_host { self.host_area_bytes } else { self.area_bytes[0] }, 16, 16),
        ]
    }
}
