//! Two-shot: the message is cut into a share for each rank, which collects that share from the
//! senders, reduces it, and hands the result to the receivers.
//!
//! It costs two hops, and each rank moves about twice the message however many ranks there are. On
//! peers' own buffers both hops are one step.

use super::{Algorithm, Order, Scope};
use crate::{
    Collective, Operand, Plan, Protocol, Route,
    builder::{Builder, Slot},
};

pub const ALGORITHM: Algorithm = Algorithm {
    name: "two-shot",
    idea: "Each rank collects and reduces one share of the message, then hands it out.",
    order: Order::Canonical,
    scope: Scope::Everywhere,
    plan,
};

fn plan(mut b: Builder) -> Option<Plan> {
    b.plan.shares = b.shape.ranks;
    match (b.shape.collective, b.route()) {
        (_, Route::Read) | (Collective::Broadcast, Route::Pull) => None,
        (Collective::AllReduce | Collective::Reduce | Collective::Broadcast, route) => {
            Some(if route == Route::Write { direct(b) } else { staged(b) })
        }
        _ => None,
    }
}

fn direct(mut b: Builder) -> Plan {
    let (shape, share) = (b.shape, b.rank);
    let inputs = (0..shape.ranks).filter(|&r| shape.sends(r)).map(|r| Operand::input(r, share));
    let outputs = b.everyone().filter(|&r| shape.receives(r)).map(|r| Operand::output(r, share));
    work_on_share(&mut b, inputs.collect(), outputs.collect());
    b.part_from_peers(|_, _| true)
}

fn staged(mut b: Builder) -> Plan {
    let (shape, rank, ranks) = (b.shape, b.rank, b.shape.ranks);
    let contribution = |sender, share| Slot { at_sender: share, at_receiver: sender };
    let result = |share| Slot { at_sender: share, at_receiver: ranks + share };
    b.plan.slots = if b.route() == Route::Pull { ranks } else { 2 * ranks };
    // A CPU is quickest at writing the lines that it has just read, so the result replaces a
    // contribution. Flags could not tell the two apart.
    let overwrites = b.route() == Route::Pull && b.plan.variant.protocol == Protocol::Simple;
    let moved = |slot: Operand| Operand { rank: (slot.rank + usize::from(overwrites)) % ranks, ..slot };

    for share in b.peers().filter(|_| shape.sends(rank)) {
        let outbox = b.outbox([share], contribution(rank, share));
        b.copy(share, Operand::input(rank, share), outbox);
    }

    b.next_phase();
    let contributions = (0..ranks).filter(|&sender| shape.sends(sender)).map(|sender| match sender == rank {
        true => Operand::input(rank, rank),
        false => b.inbox(sender, contribution(sender, rank)),
    });
    let contributions = contributions.collect();
    let outbox = b.outbox(b.peers().filter(|&peer| shape.receives(peer)), result(rank));
    let own_output = shape.receives(rank).then_some(Operand::output(rank, rank));
    work_on_share(&mut b, contributions, outbox.into_iter().map(moved).chain(own_output).collect());

    b.next_phase();
    for share in b.peers().filter(|_| shape.receives(rank)) {
        let inbox = moved(b.inbox(share, result(share)));
        b.copy(share, inbox, vec![Operand::output(rank, share)]);
    }
    b.plan
}

fn work_on_share(b: &mut Builder, sources: Vec<Operand>, destinations: Vec<Operand>) {
    match b.shape.collective.reduces() {
        true => b.reduce(b.rank, sources, destinations),
        false => b.copy(b.rank, sources[0], destinations),
    }
}
