//! CollNet direct: each machine reduces each share at one of its ranks, and the network reduces between machines.
//!
//! It costs a hop inside the machine each way and one turn of the network, however many machines there are. A
//! machine sends and receives the message once, which is half of what any algorithm between ranks needs.

use super::{Algorithm, Order, Scope};
use crate::{
    Collective::AllReduce,
    pattern::{Flow, Lane, Pattern},
};

pub const ALGORITHM: Algorithm = Algorithm {
    name: "collnet-direct",
    idea: "Each machine reduces each share in one hop, and the network reduces between the machines.",
    order: Order::Other,
    scope: Scope::Network,
    plan: |b| PATTERN.between_machines(b),
};

const PATTERN: Pattern =
    Pattern { serves: &[AllReduce], shares: |_| 1, most_lanes: 8, collect, spread: |_, _| {} };

fn collect(flow: &mut Flow, lane: &mut Lane) {
    let slot = flow.reserve_for_network();
    lane.pieces.iter_mut().for_each(|piece| flow.reduce_in_network(&mut piece.held, slot));
    flow.advance(2);
    lane.pieces.iter_mut().for_each(|piece| flow.finish(&mut piece.held));
}
