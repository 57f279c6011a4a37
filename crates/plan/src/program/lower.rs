//! Lowers a plan to a program.

use std::collections::HashMap;

use super::{Exchange, Index, Operand, Phase, Program, Space, Step, network, repeat};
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
            phases: repeat::fold(phases, parts),
            exchange,
        }
    }
}

fn phase(plan: &Plan, number: usize, topology: &Topology, rank: usize, table: &mut Table) -> Phase {
    let (phase, is_far) = (&plan.phases[number], |peer: usize| !topology.share_machine(rank, peer));
    let counts = plan.variant.protocol == Protocol::Simple;
    let mut divide = |peers: &[usize]| {
        let mut places: Vec<_> = peers.iter().map(|&peer| table.place(peer)).collect();
        let has_far = places.iter().any(|&place| place >= table.near);
        places.retain(|&place| counts && place < table.near);
        (places, has_far)
    };
    let ((waits, receives), (signals, sends)) = (divide(&phase.waits), divide(&phase.signals));
    let is_last = number + 1 == plan.phases.len();

    let mut messages = network::messages(phase, is_far);
    let mut lower = |operand: &crate::Operand, is_source: bool| {
        let (space, owner, index) = match operand.place {
            _ if is_source && is_far(operand.sender) => (Space::Inbox, rank, operand.index),
            _ if is_far(operand.rank) => {
                (Space::Outbox, rank, messages.next().expect("each far destination has a message").outbox)
            }
            Place::Input => (Space::Input, operand.rank, operand.index),
            Place::Output => (Space::Output, operand.rank, operand.index),
            Place::Slot | Place::Multicast => (Space::Slot, operand.rank, operand.index),
        };
        let (place, sender) =
            (table.place(owner), table.place(if is_source { operand.sender } else { rank }));
        Operand {
            space,
            place,
            index: Index { first: index, advance: 0 },
            sender,
            is_partial: operand.partial,
        }
    };
    let steps = phase.steps.iter().map(|step| {
        let sources = step.sources.iter().map(|source| lower(source, true)).collect();
        let mut destinations: Vec<_> = step.destinations.iter().map(|to| lower(to, false)).collect();
        // Messages with the same data share a slot of the outbox.
        destinations.dedup();
        let part = Index { first: step.part, advance: 0 };
        Step { sources, destinations, reduces: step.reduces, multicasts: step.multicasts(), part }
    });
    Phase {
        repeats: 1,
        publishes: plan.publishes(phase) && !signals.is_empty(),
        waits,
        signals,
        awaits_network: topology.machines() > 1 && (receives || is_last || (sends && number > 0)),
        feeds_network: sends,
        steps: steps.collect(),
    }
}
