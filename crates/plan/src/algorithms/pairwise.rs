//! Pairwise all-to-all: in each phase a rank trades parts with a few *partners*, until it has met all ranks.
//!
//! It moves each part once, as one-shot does, but takes a hop for every [`PARTNERS`] ranks. In return two rows of slots
//! serve any number of ranks, so its chunks do not shrink as the job grows.

use super::{Algorithm, Order, Scope};
use crate::{
    Collective, Operand, Plan,
    builder::{Builder, Slot},
};

pub const ALGORITHM: Algorithm = Algorithm {
    name: "pairwise",
    idea: "Each rank trades the parts of an all-to-all with a few ranks at a time, through the same slots.",
    order: Order::Other,
    scope: Scope::Network,
    plan,
};

const PARTNERS: usize = 8;

fn plan(mut b: Builder) -> Option<Plan> {
    let (rank, ranks) = (b.rank, b.shape.ranks);
    // Among fewer ranks one-shot takes no more slots.
    if b.shape.collective != Collective::AllToAll || ranks <= 2 * PARTNERS {
        return None;
    }
    b.plan.slots = 2 * PARTNERS;
    // Partners' numbers have the same sum, so in place a part has left before the partner's takes its room.
    for sum in 0..ranks {
        let (partner, hop, slot) =
            ((sum + ranks - rank) % ranks, sum / PARTNERS, Slot::at(sum % b.plan.slots));
        if partner == rank {
            b.go_to(hop + 1);
            b.copy(0, Operand::input(rank, rank), vec![Operand::output(rank, rank)]);
            continue;
        }
        // A slot that has been used is free once its owner has read it.
        if hop >= 2 {
            b.go_to(hop - 1);
            b.signal(partner);
            b.go_to(hop);
            b.wait(partner);
        }
        b.go_to(hop);
        let outlet = b.outlet(partner, slot);
        b.copy(0, Operand::input(rank, partner), vec![outlet]);
        b.go_to(hop + 1);
        let inbox = b.inbox(partner, slot);
        b.copy(0, inbox, vec![Operand::output(rank, partner)]);
    }
    Some(b.plan)
}
