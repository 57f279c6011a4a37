//! Relay: two-shot for a collective with a root, in which the root has no share of its own.
//!
//! It costs two hops, and no rank sends or receives more than the message. In two-shot the root moves nearly twice
//! that, which matters where its link is the bottleneck.

use super::{Algorithm, Order, Scope};
use crate::{
    Collective, Operand, Plan, Shape,
    builder::{Builder, Slot},
};

pub const ALGORITHM: Algorithm = Algorithm {
    name: "relay",
    idea: "Each rank but the root collects and reduces one share of the message, then hands it out.",
    order: Order::Canonical,
    scope: Scope::Links,
    plan,
};

fn plan(mut b: Builder) -> Option<Plan> {
    let (shape, rank, ranks) = (b.shape, b.rank, b.shape.ranks);
    let has_root = matches!(shape.collective, Collective::Broadcast | Collective::Reduce);
    if !has_root || ranks < 3 || b.topology.machines() > 1 {
        return None;
    }
    let relays = b.peers().filter(|&peer| peer != shape.root);
    let share_of = |relay: usize| (relay + ranks - shape.root - 1) % ranks;
    // No rank hears from the same peer in both hops, so a slot for each sender is enough.
    (b.plan.shares, b.plan.slots) = (ranks - 1, ranks);

    for relay in relays.clone().filter(|_| shape.sends(rank)) {
        let outlet = b.outlet(relay, Slot::at(rank));
        b.copy(share_of(relay), Operand::input(rank, share_of(relay)), vec![outlet]);
    }

    b.next_phase();
    if rank != shape.root {
        let share = share_of(rank);
        let senders = (0..ranks).filter(|&sender| shape.sends(sender));
        let from = |sender| {
            if sender == rank { Operand::input(rank, share) } else { b.inbox(sender, Slot::at(sender)) }
        };
        let sources: Vec<_> = senders.map(from).collect();
        let mut destinations = b.outbox(b.peers().filter(|&peer| lacks(shape, peer)), Slot::at(rank));
        destinations.extend(lacks(shape, rank).then_some(Operand::output(rank, share)));
        match shape.collective.reduces() {
            true => b.reduce(share, sources, destinations),
            false => b.copy(share, sources[0], destinations),
        }
    } else if !shape.collective.reduces() {
        (0..ranks - 1)
            .for_each(|share| b.copy(share, Operand::input(rank, share), vec![Operand::output(rank, share)]));
    }

    b.next_phase();
    for relay in relays.filter(|_| lacks(shape, rank)) {
        let inbox = b.inbox(relay, Slot::at(relay));
        b.copy(share_of(relay), inbox, vec![Operand::output(rank, share_of(relay))]);
    }
    Some(b.plan)
}

/// Whether the rank needs the result from the relays.
fn lacks(shape: Shape, rank: usize) -> bool {
    (rank == shape.root) == shape.collective.reduces()
}
