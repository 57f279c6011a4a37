//! Pivot all-to-all: parts travel from neighbour to neighbour along rings, the shorter way round.
//!
//! The first ring joins ranks that are 1 apart, the next those that are [`STRIDE`] apart, and so on. A part takes
//! at most two hops on each ring, and at a *pivot* rank turns onto the next. So a rank has about `log2(ranks)`
//! peers, where one-shot has all, and moves the message about half as many times as that.

use super::{Algorithm, Order, Scope};
use crate::{
    Collective, Operand, Plan,
    builder::{Builder, Slot},
};

pub const ALGORITHM: Algorithm = Algorithm {
    name: "pivot",
    idea: "The parts of an all-to-all travel along rings of growing stride, and turn from one onto the next.",
    order: Order::Other,
    scope: Scope::Network,
    plan,
};

/// How much longer each ring's hops are than those of the one before.
const STRIDE: isize = 4;

fn plan(mut b: Builder) -> Option<Plan> {
    let (rank, ranks, topology) = (b.rank, b.shape.ranks as isize, b.topology.clone());
    if b.shape.collective != Collective::AllToAll || ranks == 1 {
        return None;
    }
    let position = topology.order().iter().position(|&other| other == rank)? as isize;
    let at = |offset: isize| topology.order()[(position + offset).rem_euclid(ranks) as usize];

    // All parts leave in the first phase, so in place none is overwritten early.
    b.copy(0, Operand::input(rank, rank), vec![Operand::output(rank, rank)]);
    // Every rank sends a part over each distance, so each rank also takes each hop of such a part's way.
    for distance in (-(ranks - 1) / 2..=ranks / 2).filter(|&distance| distance != 0) {
        let mut source = Operand::input(rank, at(distance));
        b.go_to(0);
        for (number, hop) in hops(distance).enumerate() {
            let slot = Slot::at(b.plan.slots);
            b.plan.slots += 1;
            let onward = b.outlet(at(hop), slot);
            b.copy(0, source, vec![onward]);
            b.go_to(number + 1);
            source = b.inbox(at(-hop), slot);
        }
        b.copy(0, source, vec![Operand::output(rank, at(-distance))]);
    }
    Some(b.tidied())
}

/// Hops along the rings that add up to the distance.
fn hops(distance: isize) -> impl Iterator<Item = isize> {
    let (mut left, mut stride) = (distance.abs(), 1);
    std::iter::from_fn(move || {
        while left != 0 && left % (stride * STRIDE) == 0 {
            stride *= STRIDE;
        }
        let hop = if left / stride % STRIDE > STRIDE / 2 { -stride } else { stride };
        (left != 0).then(|| {
            left -= hop;
            hop * distance.signum()
        })
    })
}
