//! One-shot: each sender hands each receiver its part, and the receiver reduces or places them.
//!
//! It costs one hop. That is the least traffic for every collective but all-reduce, where each rank
//! takes in the whole message from every peer.

use super::{Algorithm, Order, Scope};
use crate::{
    Collective, Operand, Plan, Protocol, Route,
    builder::{Builder, Slot},
};

pub const ALGORITHM: Algorithm = Algorithm {
    name: "one-shot",
    idea: "Each sender hands each receiver its part in one hop.",
    order: Order::Canonical,
    scope: Scope::Everywhere,
    plan,
};

fn plan(b: Builder) -> Option<Plan> {
    let collective = b.shape.collective;
    match b.route() {
        _ if collective == Collective::Barrier => (b.plan.variant.protocol == Protocol::Simple
            && !b.route().is_direct())
        .then(|| b.part_from_peers(|_, _| true)),
        Route::Push | Route::Pull => Some(staged(b)),
        // In place, an all-reduce would overwrite what its peers are reading.
        Route::Read => (collective != Collective::AllReduce || b.shape.ranks == 1).then(|| read(b)),
        Route::Write => (!collective.reduces()).then(|| write(b)),
    }
}

fn staged(mut b: Builder) -> Plan {
    let (shape, rank) = (b.shape, b.rank);
    let one_sender = shape.collective.only_root_sends();
    let slot = |sender, part| Slot { at_sender: part, at_receiver: if one_sender { 0 } else { sender } };
    b.plan.slots = match b.route() {
        Route::Pull => shape.input_parts(shape.root),
        // Across machines a sender holds a copy of each part that it sends, so those must be as small as slots.
        _ if one_sender && b.topology.machines() > 1 => shape.input_parts(shape.root),
        _ if one_sender => 1,
        _ => shape.ranks,
    };
    // Filling a slot of its own, a rank can fill its output from the same load.
    let keeps_early = b.route() == Route::Pull && !shape.collective.reduces() && shape.receives(rank);

    if shape.sends(rank) {
        for (part, receivers) in receivers_by_part(&b, b.peers().chain([rank])) {
            let peers = receivers.iter().copied().filter(|&receiver| receiver != rank);
            let mut destinations = b.outbox(peers, slot(rank, part));
            if keeps_early && receivers.contains(&rank) {
                destinations.push(Operand::output(rank, shape.part_from(rank)));
            }
            b.copy(part, Operand::input(rank, part), destinations);
        }
    }
    b.next_phase();
    let part = shape.part_for(rank);
    receive(&mut b, |b, sender| match sender == rank {
        true => (!keeps_early).then_some(Operand::input(rank, part)),
        false => Some(b.inbox(sender, slot(sender, part))),
    });
    b.plan
}

fn read(mut b: Builder) -> Plan {
    let (shape, part) = (b.shape, b.shape.part_for(b.rank));
    b.plan.allows_in_place = shape.collective != Collective::AllToAll || shape.ranks == 1;
    receive(&mut b, |_, sender| Some(Operand::input(sender, part)));
    b.part_from_peers(|visitor, owner| shape.receives(visitor) && shape.sends(owner))
}

fn write(mut b: Builder) -> Plan {
    let (shape, rank) = (b.shape, b.rank);
    b.plan.allows_in_place = shape.collective != Collective::AllToAll || shape.ranks == 1;
    if shape.sends(rank) {
        for (part, receivers) in receivers_by_part(&b, b.everyone()) {
            let outputs = receivers.iter().map(|&receiver| Operand::output(receiver, shape.part_from(rank)));
            b.copy(part, Operand::input(rank, part), outputs.collect());
        }
    }
    b.part_from_peers(|visitor, owner| shape.sends(visitor) && shape.receives(owner))
}

/// Receivers that want the same part share a step, so that the part is loaded once.
fn receivers_by_part(b: &Builder, ranks: impl Iterator<Item = usize>) -> Vec<(usize, Vec<usize>)> {
    let receivers: Vec<_> = ranks.filter(|&rank| b.shape.receives(rank)).collect();
    let groups = receivers.chunk_by(|&x, &y| b.shape.part_for(x) == b.shape.part_for(y));
    groups.map(|group| (b.shape.part_for(group[0]), group.to_vec())).collect()
}

fn receive(b: &mut Builder, mut from: impl FnMut(&mut Builder, usize) -> Option<Operand>) {
    let (shape, rank) = (b.shape, b.rank);
    if !shape.receives(rank) {
        return;
    }
    let part = shape.part_for(rank);
    if shape.collective.reduces() {
        let sources = (0..shape.ranks).filter_map(|sender| from(b, sender)).collect();
        return b.reduce(part, sources, vec![Operand::output(rank, 0)]);
    }
    for sender in b.everyone().filter(|&sender| shape.sends(sender)) {
        if let Some(source) = from(b, sender) {
            b.copy(part, source, vec![Operand::output(rank, shape.part_from(sender))]);
        }
    }
}
