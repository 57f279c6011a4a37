//! What selection is told about GPUs and their links.

use unisono_plan::{Costs, Machine, Route};

use crate::{arena::Arena, links::Links, placement::Placement};

pub fn knob(name: &str, usual: u32) -> u32 {
    std::env::var(name).map_or(usual, |text| text.parse().unwrap())
}

pub fn machine(placement: &Placement, arena: &Arena, links: &Links) -> Machine {
    let ranks = placement.uuids.len();
    // How much longer a byte takes over a link than in a GPU's own memory. Only the first is measured:
    // the others are the ratios of nominal bandwidths.
    let distance = match (placement.crowd as usize == ranks, links.direct, links.whole_lines) {
        (true, true, _) => 1.0,
        (false, true, true) => 6.0,
        _ => 60.0,
    };
    let slot_distance = if links.direct { 1.0 } else { distance };
    let meeting = if placement.sliced { 150.0 * f64::from(placement.crowd) } else { 0.0 };
    let costs = Costs {
        start: [1.6; 3],
        long_start: 1.6,
        direct_start: 0.5,
        hop: [1.2, 1.0, 1.9].map(|hop| hop + meeting),
        unfenced_hop: 0.7,
        operand: 0.01,
        push_start: 0.0,
        slot_load: [3.0, 1.2, 1.0].map(|weight| weight * slot_distance),
        slot_store: [3.0, 1.2, 1.0].map(|weight| weight * distance),
        peer_load: distance,
        peer_store: distance * 0.9,
        channel_rate: 50e3,
        rank_rate: 3e6 / f64::from(placement.crowd),
        channel_traffic: [knob("X_LL", 8), 16, knob("X_TRAFFIC", 16)].map(|kib| f64::from(kib) * 1024.0),
    };
    let direct = (links.direct && !placement.sliced) || ranks == 1;
    Machine {
        ranks,
        routes: if direct { Route::ALL.to_vec() } else { vec![Route::Push, Route::Pull] },
        polls_peers: false,
        areas: arena.areas(links.whole_lines),
        least_channels: placement.least_channels,
        most_channels: placement.channels,
        costs,
    }
}
