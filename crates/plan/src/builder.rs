//! Writes one rank's plan. It hides the route from algorithms and places the signals and waits.

use crate::{Operand, Phase, Place, Plan, Route, Shape, Step, Topology, Variant};

/// The slot that holds a transfer, on whichever side the route puts it.
#[derive(Clone, Copy)]
pub(crate) struct Slot {
    pub at_sender: usize,
    pub at_receiver: usize,
}

impl Slot {
    /// One that has the same index on both sides.
    pub fn at(index: usize) -> Self {
        Self { at_sender: index, at_receiver: index }
    }
}

pub(crate) struct Builder {
    pub shape: Shape,
    pub topology: Topology,
    pub rank: usize,
    pub plan: Plan,
    /// The phase that is being written.
    cursor: usize,
}

impl Builder {
    pub fn new(variant: Variant, shape: Shape, topology: Topology, rank: usize) -> Self {
        let plan = Plan {
            variant,
            phases: vec![Phase::default()],
            slots: 0,
            shares: 1,
            carries_partials: false,
            allows_in_place: true,
        };
        Self { shape, topology, rank, plan, cursor: 0 }
    }

    pub fn route(&self) -> Route {
        self.plan.variant.route
    }

    /// All ranks, from this one on, so that ranks do not all turn to the same peer first.
    pub fn everyone(&self) -> impl Iterator<Item = usize> + Clone + use<> {
        (self.rank..self.shape.ranks).chain(0..self.rank)
    }

    pub fn peers(&self) -> impl Iterator<Item = usize> + Clone + use<> {
        self.everyone().skip(1)
    }

    /// The destinations through which `receivers` get data in their next phase.
    pub fn outbox(&mut self, receivers: impl IntoIterator<Item = usize>, slot: Slot) -> Vec<Operand> {
        let mut destinations: Vec<_> =
            receivers.into_iter().map(|receiver| self.outlet(receiver, slot)).collect();
        destinations.dedup();
        destinations
    }

    /// The outbox for one receiver.
    pub fn outlet(&mut self, receiver: usize, slot: Slot) -> Operand {
        self.signal(receiver);
        self.slot(self.rank, receiver, slot)
    }

    /// The source that holds what `sender` put in its outbox in the previous phase.
    pub fn inbox(&mut self, sender: usize, slot: Slot) -> Operand {
        self.wait(sender);
        self.slot(sender, self.rank, slot)
    }

    fn slot(&self, sender: usize, receiver: usize, slot: Slot) -> Operand {
        let (rank, index) =
            if self.route() == Route::Pull { (sender, slot.at_sender) } else { (receiver, slot.at_receiver) };
        Operand { place: Place::Slot, rank, index, sender, partial: false }
    }

    pub fn copy(&mut self, part: usize, source: Operand, destinations: Vec<Operand>) {
        self.push(Step { sources: vec![source], destinations, reduces: false, part });
    }

    pub fn reduce(&mut self, part: usize, sources: Vec<Operand>, destinations: Vec<Operand>) {
        self.push(Step { sources, destinations, reduces: true, part });
    }

    fn push(&mut self, step: Step) {
        if !step.destinations.is_empty() {
            self.phase().steps.push(step);
        }
    }

    pub fn signal(&mut self, peer: usize) {
        self.phase().signals.push(peer);
    }

    pub fn wait(&mut self, peer: usize) {
        self.phase().waits.push(peer);
    }

    pub fn next_phase(&mut self) {
        self.go_to(self.cursor + 1);
    }

    pub fn go_to(&mut self, phase: usize) {
        self.cursor = phase;
        if phase >= self.plan.phases.len() {
            self.plan.phases.resize_with(phase + 1, Phase::default);
        }
    }

    /// Ends a plan that may have named a peer several times in a phase, or this rank as its own peer.
    pub fn tidied(mut self) -> Plan {
        for peers in self.plan.phases.iter_mut().flat_map(|phase| [&mut phase.waits, &mut phase.signals]) {
            peers.retain(|&peer| peer != self.rank);
            peers.sort_unstable();
            peers.dedup();
        }
        self.plan
    }

    /// Ends a plan in which `visits(a, b)` says that rank `a` has used the buffers of rank `b`.
    pub fn part_from_peers(mut self, visits: impl Fn(usize, usize) -> bool) -> Plan {
        let rank = self.rank;
        self.peers().filter(|&peer| visits(rank, peer)).for_each(|peer| self.signal(peer));
        self.next_phase();
        self.peers().filter(|&peer| visits(peer, rank)).for_each(|peer| self.wait(peer));
        self.plan
    }

    fn phase(&mut self) -> &mut Phase {
        &mut self.plan.phases[self.cursor]
    }
}
