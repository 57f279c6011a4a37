//! How the memory that peers write to is divided. It is the same on every rank, whatever the message.

use unisono_plan::Area;

use crate::{
    layout::{COUNTER_BYTES, GREETING_BYTES, MOST_PIPE_ENDS, Pipe},
    placement::Placement,
};

const KIB: u32 = 1 << 10;
const MIB: u32 = 1 << 20;

/// Offsets and sizes in bytes. Arrays are by protocol.
pub struct Arena {
    /// One channel's greetings and counters. The channels' come first.
    pub control_bytes: u32,
    pub area_bytes: [u32; 3],
    pub area_start: [u32; 3],
    /// Between each pair of ranks, each way.
    pub pipes: u32,
    pub pipe_controls: u32,
    pub pipe_slots: u32,
    pub pipe_slot_bytes: u32,
    /// A word for each peer to prove its link with.
    pub probes: u32,
    /// Everything before this is polled, and must start as zeros.
    pub flagged_bytes: u32,
    pub bytes: u32,
}

impl Arena {
    pub fn new(ranks: usize, placement: &Placement) -> Self {
        let (least, ranks, channels) = (Area::least_bytes(ranks) as u32, ranks as u32, placement.channels);
        let mut end = 0;
        let mut take = |bytes: u32| {
            let start = end;
            end = (end + bytes).next_multiple_of(4 * KIB);
            start
        };
        let control_bytes = (ranks * (2 * GREETING_BYTES + COUNTER_BYTES)).next_multiple_of(128);
        take(channels * control_bytes);
        let probes = take(8 * ranks);
        let pipes = (MOST_PIPE_ENDS.min(placement.block_threads) / 2 / ranks).clamp(1, channels.min(32));
        let pipe_controls = take(2 * ranks * pipes * size_of::<Pipe>() as u32);

        let share = |all: u32, most: u32| ((all / 2 / channels).min(most) / (4 * KIB) * 4 * KIB).max(least);
        // Spinning ranks want their staging to stay in the L2 cache, and sliced ones want few rounds.
        let simple = match (placement.sliced, placement.crowd) {
            (true, _) => 512 * KIB,
            (false, ..=4) => 256 * KIB,
            (false, _) => 128 * KIB,
        };
        let area_bytes = match placement.far {
            0 => [share(8 * MIB, 128 * KIB), share(2 * MIB, 64 * KIB), share(32 * MIB, simple)],
            // Only Simple crosses a network, where each round pays the latency of every hop.
            _ => [0, 0, share(32 * MIB, 2 * MIB)],
        };
        let area_start = area_bytes.map(|bytes| take(2 * channels * bytes));
        let pipe_slot_bytes = (8 * MIB / 2 / ranks / pipes).min(128 * KIB) / KIB * KIB;
        let pipe_slots = take(2 * ranks * pipes * pipe_slot_bytes);
        let flagged_bytes = area_start[2];
        Self {
            control_bytes,
            area_bytes,
            area_start,
            pipes,
            pipe_controls,
            pipe_slots,
            pipe_slot_bytes,
            probes,
            flagged_bytes,
            bytes: end,
        }
    }

    /// Each protocol's staging, as planners see it. LL128 needs links on which a line arrives whole.
    pub fn areas(&self, whole_lines: bool) -> [Option<Area>; 3] {
        let area = |protocol: usize, payload, frame| {
            let bytes = self.area_bytes[protocol].into();
            (bytes > 0).then_some(Area { bytes, depth: 2, payload, frame })
        };
        [area(0, 8, 16), area(1, 112, 128).filter(|_| whole_lines), area(2, 16, 16)]
    }
}
