//! What selection is told about GPUs and their links.

use unisono_plan::{Costs, Machine, Network, Route, Topology};

use super::Placement;
use crate::{
    layout::{MOST_OPERANDS, ROWS},
    memory::{Arena, Links},
};

/// A kernel's word to its proxy and the answer, in microseconds.
const PROXY_ROUND_TRIP: f64 = 3.0;

/// `link` names what joins the machines, if there are several.
pub fn machine(
    topology: Topology,
    link: Option<&str>,
    placement: &Placement,
    arena: &Arena,
    links: &Links,
) -> Machine {
    let network = link.map_or_else(Network::default, Network::of_link);
    let ranks = placement.uuids.len();
    // How much longer a byte takes over a link than in a GPU's own memory. Only the first is measured:
    // the others are the ratios of nominal bandwidths.
    let distance = match (placement.ranks_per_gpu as usize == ranks, links.direct, links.fast.is_some()) {
        (true, true, _) => 1.0,
        (false, true, true) => 6.0,
        _ => 60.0,
    };
    let slot_distance = if links.direct { 1.0 } else { distance };
    let meeting = if placement.sliced { 150.0 * f64::from(placement.ranks_per_gpu) } else { 0.0 };
    // Fitted to `bench --plan all` on one Hopper GPU, where a start and a wait grow with the ranks.
    let growing = |alone: f64, each: f64| alone + each * ranks as f64;
    let wait = |alone, each| growing(alone, each) + meeting;
    let teams = f64::from(placement.teams_on_a_channel());
    let costs = Costs {
        start: [0.5, 3.5, 0.5].map(|alone| growing(alone, 0.8)),
        long_start: growing(5.5, 0.25),
        direct_start: growing(5.0, 0.25),
        // Each round of packets is a launch.
        hop: [wait(1.0, 0.5), wait(2.4, 0.55), wait(2.4, 0.55)],
        short_hop: 1.5,
        read_hop: wait(2.5, 0.0),
        write_hop: wait(2.8, 0.0),
        operand: 0.0,
        push_start: 0.0,
        slot_load: [2.2, 6.0, 0.7].map(|weight| weight * slot_distance),
        slot_store: [2.2, 6.0, 1.5].map(|weight| weight * distance),
        // On one GPU, ranks that read the same bytes find them in its cache.
        peer_load: if distance == 1.0 { 0.25 } else { distance },
        peer_store: distance * 0.9,
        channel_rate: 20e3 * teams,
        rank_rate: 3.3e6 / f64::from(placement.ranks_per_gpu),
        channel_traffic: [32.0, 64.0, 32.0].map(|kibibytes| kibibytes * 1024.0 * teams),
        network: Network { latency: network.latency + PROXY_ROUND_TRIP, ..network },
    };
    let direct = (links.direct && !placement.sliced) || ranks == 1;
    Machine {
        topology,
        most_slots: MOST_OPERANDS as usize,
        most_flagged_sources: Some(ROWS as usize),
        registers_alone: false,
        switches: Default::default(),
        routes: if direct { Route::ALL.to_vec() } else { vec![Route::Push, Route::Pull] },
        fetched_bytes: 0..0,
        polls_peers: false,
        areas: arena.areas(links.whole_lines),
        least_channels: placement.least_channels,
        most_channels: placement.channels,
        costs,
    }
}
