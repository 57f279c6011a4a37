//! NVLS: two-shot, with the switch between the GPUs doing the reducing and the handing out.
//!
//! Each rank lays its message in its own slots. One multicast load then reduces the rank's share over all ranks,
//! and one multicast store puts the result back on all of them. It costs two hops, and each rank's link carries
//! the message about once each way, where two-shot's carries it twice. The switch picks the order.

use super::{Algorithm, Order, Scope};
use crate::{Collective, Operand, Place, Plan, builder::Builder};

pub const ALGORITHM: Algorithm = Algorithm {
    name: "nvls",
    idea: "Each rank has the NVLink switch reduce one share over all ranks, and hand it to all.",
    order: Order::Other,
    scope: Scope::Multicast,
    plan,
};

fn plan(mut b: Builder) -> Option<Plan> {
    let (rank, ranks) = (b.rank, b.shape.ranks);
    if b.shape.collective != Collective::AllReduce || ranks == 1 || b.topology.machines() > 1 {
        return None;
    }
    (b.plan.slots, b.plan.shares) = (ranks, ranks);
    let slot = |share, sender| Operand { place: Place::Slot, sender, ..Operand::input(rank, share) };
    let everyones =
        (0..ranks).map(|owner| Operand { place: Place::Multicast, ..Operand::input(owner, rank) });
    let meet = |b: &mut Builder| {
        b.peers().for_each(|peer| b.signal(peer));
        b.next_phase();
        b.peers().for_each(|peer| b.wait(peer));
    };

    for share in b.everyone() {
        b.copy(share, Operand::input(rank, share), vec![slot(share, rank)]);
    }
    meet(&mut b);
    b.reduce(rank, everyones.clone().collect(), everyones.collect());
    meet(&mut b);
    for share in b.everyone() {
        b.copy(share, slot(share, share), vec![Operand::output(rank, share)]);
    }
    Some(b.plan)
}
