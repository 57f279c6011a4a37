//! Lowers a plan to a program.

use std::collections::HashMap;

use super::network::{Crossing, messages, with_software_reducer};
use super::{Exchange, Index, Operand, Phase, Program, Space, Step, repeat};
use crate::{Place, Plan, Protocol, Shape, Topology};

/// Gives ranks their places as they come up.
struct Table {
    ranks: Vec<usize>,
    places: HashMap<usize, usize>,
    near: usize,
}

impl Table {
    fn place(&mut self, rank: usize) -> usize {
        *self.places.entry(rank).or_insert_with(|| {
            self.ranks.push(rank);
            self.ranks.len() - 1
        })
    }
}

impl Program {
    /// Lowers the plan of `rank`.
    pub fn lower(plan: &Plan, shape: Shape, topology: &Topology, rank: usize) -> Self {
        let plan = &*with_software_reducer(plan, topology, rank);
        let ranks = topology.members(topology.machine_of(rank)).to_vec();
        let places = ranks.iter().enumerate().map(|(place, &rank)| (rank, place)).collect();
        let mut table = Table { near: ranks.len(), ranks, places };
        let (place, parts) = (table.place(rank), plan.shares.max(shape.most_parts()).max(1));
        let phases: Vec<_> =
            (0..plan.phases.len()).map(|number| phase(plan, number, topology, rank, &mut table)).collect();
        let exchange = (topology.machines() == 1).then(|| Exchange::of(plan)).flatten();
        let Table { ranks, near, .. } = table;
        Self {
            variant: plan.variant,
            ranks,
            near,
            place,
            parts,
            slots: plan.slots,
            phases: repeat::fold(phases, parts),
            exchange,
        }
    }
}

fn phase(plan: &Plan, number: usize, topology: &Topology, rank: usize, table: &mut Table) -> Phase {
    let (phase, is_far) = (&plan.phases[number], |peer: usize| !topology.share_machine(rank, peer));
    let counts = plan.variant.protocol == Protocol::Simple;
    let mut divide = |peers: &[usize]| {
        let places: Vec<_> = peers.iter().map(|&peer| table.place(peer)).collect();
        let (near, far): (Vec<_>, Vec<_>) = places.into_iter().partition(|&place| place < table.near);
        (if counts { near } else { Vec::new() }, far)
    };
    let ((waits, senders), (signals, receivers)) = (divide(&phase.waits), divide(&phase.signals));
    let is_last = number + 1 == plan.phases.len();

    let mut lower = |operand: &crate::Operand, is_source: bool, outbox: usize| {
        let (space, owner, index) = match operand.place {
            _ if is_source && is_far(operand.sender) => (Space::Inbox, rank, operand.index),
            _ if is_far(operand.rank) => (Space::Outbox, rank, outbox),
            Place::Input => (Space::Input, operand.rank, operand.index),
            Place::Output => (Space::Output, operand.rank, operand.index),
            Place::Slot | Place::Multicast => (Space::Slot, operand.rank, operand.index),
        };
        let (place, sender) =
            (table.place(owner), table.place(if is_source { operand.sender } else { rank }));
        let index = Index { first: index, advance: 0 };
        (Operand { space, place, index, sender, is_partial: operand.partial }, table.place(operand.rank))
    };
    let (mut steps, mut incoming, mut outgoing, mut outbox) = (Vec::new(), Vec::new(), Vec::new(), 0);
    for (step, planned) in phase.steps.iter().enumerate() {
        let sources: Vec<_> = planned.sources.iter().map(|source| lower(source, true, 0).0).collect();
        for (operand, source) in sources.iter().enumerate().filter(|(_, from)| from.space == Space::Inbox) {
            incoming.push(Crossing { place: source.sender, slot: source.index.first, step, operand });
        }
        let (mut destinations, mut sent) = (Vec::new(), None);
        for to in &planned.destinations {
            let (destination, place) = lower(to, false, outbox);
            if destination.space != Space::Outbox {
                destinations.push(destination);
                continue;
            }
            // Messages with the same data share a slot of the outbox.
            let operand = *sent.get_or_insert_with(|| {
                destinations.push(destination);
                sources.len() + destinations.len() - 1
            });
            outgoing.push(Crossing { place, slot: to.index, step, operand });
        }
        outbox += usize::from(sent.is_some());
        let (part, reduces) = (Index { first: planned.part, advance: 0 }, planned.reduces);
        steps.push(Step { sources, destinations, reduces, multicasts: planned.multicasts(), part });
    }
    let (receives, sends) = (messages(&senders, incoming), messages(&receivers, outgoing));
    Phase {
        repeats: 1,
        senders: phase.waits.len() - senders.len(),
        publishes: plan.publishes(phase) && !signals.is_empty(),
        waits,
        signals,
        awaits_network: topology.machines() > 1
            && (!receives.is_empty() || is_last || (!sends.is_empty() && number > 0)),
        feeds_network: !sends.is_empty(),
        receives,
        sends,
        steps,
    }
}
