//! Ring: each rank hears only from the one before it and speaks only to the one after it.
//!
//! A part travels around the ring and gathers one contribution at each hop, in the accumulator's
//! type, or is left behind at each hop. Either lap costs `ranks - 1` hops and moves the message once.
//! Contributions join one by one, which is not the canonical order.

use super::{Algorithm, Order};
use crate::{
    Collective, Operand, Plan,
    builder::{Builder, Slot},
};

pub const ALGORITHM: Algorithm = Algorithm {
    name: "ring",
    idea: "Parts travel from neighbour to neighbour, gathering contributions or being left behind.",
    order: Order::Other,
    plan,
};

/// What a rank does with the part that it holds at one hop.
#[derive(Clone, Copy)]
struct Hop {
    part: usize,
    receives: bool,
    /// The part of the rank's input that joins in.
    adds: Option<usize>,
    /// The part of the rank's output that gets the result, which is then finished.
    keeps: Option<usize>,
    forwards: bool,
}

fn plan(mut b: Builder) -> Option<Plan> {
    let (shape, rank, ranks) = (b.shape, b.rank, b.shape.ranks);
    if b.route().is_direct() || ranks == 1 {
        return None;
    }
    let last = if shape.collective == Collective::AllReduce { 2 * (ranks - 1) } else { ranks - 1 };
    let order = b.topology.order();
    let position = order.iter().position(|&other| other == rank)?;
    let behind = |distance: usize| order[(position + 2 * ranks - distance) % ranks];
    let neighbours = [behind(1), behind(ranks - 1)];
    let hops = (0..=last).map(|hop| {
        let pass = Hop { part: 0, receives: hop > 0, adds: None, keeps: None, forwards: hop < last };
        Some(match shape.collective {
            Collective::AllReduce => {
                let part = behind(hop + 1);
                let (adds, keeps) = ((hop < ranks).then_some(part), (hop + 1 >= ranks).then_some(part));
                Some(Hop { part, adds, keeps, ..pass })
            }
            Collective::ReduceScatter => {
                let part = behind(hop + 1);
                Some(Hop { part, adds: Some(part), keeps: (hop == last).then_some(0), ..pass })
            }
            Collective::AllGather => {
                Some(Hop { adds: (hop == 0).then_some(0), keeps: Some(behind(hop)), ..pass })
            }
            Collective::Broadcast => (behind(hop) == shape.root).then_some(Hop {
                adds: (hop == 0).then_some(0),
                keeps: Some(0),
                ..pass
            }),
            Collective::Reduce => (behind(hop + 1) == shape.root).then_some(Hop {
                adds: Some(0),
                keeps: (hop == last).then_some(0),
                ..pass
            }),
            _ => return None,
        })
    });
    let hops: Vec<Option<Hop>> = hops.collect::<Option<_>>()?;

    b.plan.slots = last;
    b.plan.shares = if shape.collective == Collective::AllReduce { ranks } else { 1 };
    b.plan.carries_partials = shape.collective.reduces();
    for (number, hop) in hops.into_iter().enumerate() {
        if number > 0 {
            b.next_phase();
        }
        if let Some(hop) = hop {
            take_hop(&mut b, neighbours, number, hop);
        }
    }
    Some(b.plan)
}

fn take_hop(b: &mut Builder, [before, after]: [usize; 2], number: usize, hop: Hop) {
    let rank = b.rank;
    let slot = |index| Slot { at_sender: index, at_receiver: index };
    let reduces = b.shape.collective.reduces() && hop.adds.is_some();

    let arrived = hop.receives.then(|| b.inbox(before, slot(number - 1)));
    let arrived = arrived.map(|source| Operand { partial: reduces, ..source });
    let sources: Vec<_> =
        arrived.into_iter().chain(hop.adds.map(|part| Operand::input(rank, part))).collect();

    let onward = b.outbox(hop.forwards.then_some(after), slot(number));
    let onward = onward.into_iter().map(|slot| Operand { partial: reduces && hop.keeps.is_none(), ..slot });
    let destinations = onward.chain(hop.keeps.map(|part| Operand::output(rank, part))).collect();

    match reduces {
        true => b.reduce(hop.part, sources, destinations),
        false => b.copy(hop.part, sources[0], destinations),
    }
}
