//! Writes a plan one part at a time, by following the part from hop to hop.
//!
//! An algorithm says when the rank sends a part and what joins it. The steps follow from that: all that
//! happens to a part in one phase is one step, and a partial result that is needed later stays in a slot.

use crate::{
    Collective, NetworkReduction, Operand, Place, Plan, Step,
    builder::{Builder, Slot},
};

/// A plan in the making. It has *stages*, each with slots and hops of its own. What is sent at a stage's hop
/// `h` leaves in its phase `h`, and arrives in the next.
pub(crate) struct Flow {
    pub b: Builder,
    /// The phase in which the stage begins.
    start: usize,
    is_barrier: bool,
}

/// One part, as far as this rank has it.
#[derive(Clone, Copy)]
pub(crate) struct Held {
    pub part: usize,
    /// Where it can be read.
    lies: Option<Operand>,
    /// The last step that has it: its phase, and its place there.
    step: Option<(usize, usize)>,
    /// Where that step can leave a partial result.
    spare: usize,
    is_partial: bool,
}

/// One end of a transfer.
#[derive(Clone, Copy)]
pub(crate) struct Leg {
    pub hop: usize,
    pub peer: usize,
    pub slot: usize,
}

impl Held {
    /// A part of which the rank has nothing yet.
    pub fn nothing(part: usize) -> Self {
        Self { part, lies: None, step: None, spare: 0, is_partial: true }
    }
}

impl Flow {
    /// A barrier is planned as an all-reduce, of which only the signals are kept.
    pub fn new(mut b: Builder, shares: usize) -> Self {
        let is_barrier = b.shape.collective == Collective::Barrier;
        if is_barrier {
            b.shape.collective = Collective::AllReduce;
        }
        b.plan.shares = shares;
        Self { b, start: 0, is_barrier }
    }

    pub fn collective(&self) -> Collective {
        self.b.shape.collective
    }

    /// Gives the first of so many new slots. All ranks reserve alike.
    pub fn reserve(&mut self, slots: usize) -> usize {
        self.b.plan.slots += slots;
        self.b.plan.slots - slots
    }

    /// Gives the first slot of a [`NetworkReduction`].
    pub fn reserve_for_network(&mut self) -> usize {
        self.reserve(1 + self.b.topology.machines())
    }

    /// Ends a stage of so many hops. All ranks do so alike.
    pub fn advance(&mut self, hops: usize) {
        self.start += hops;
    }

    /// Whether the rank's input has something of the part.
    pub fn gives(&self, rank: usize, part: usize) -> bool {
        self.b.shape.sends(rank) && (self.collective() != Collective::AllGather || rank == part)
    }

    /// Whether the part ends in the rank's output.
    pub fn wants(&self, rank: usize, part: usize) -> bool {
        self.b.shape.receives(rank) && (self.collective() != Collective::ReduceScatter || rank == part)
    }

    /// What this rank has of the part at the outset.
    pub fn own(&mut self, part: usize) -> Held {
        let mut held = Held { is_partial: self.collective().reduces(), ..Held::nothing(part) };
        if self.gives(self.b.rank, part) {
            let index = if self.collective() == Collective::AllGather { 0 } else { part };
            held.lies = Some(Operand::input(self.b.rank, index));
            if !held.is_partial {
                self.finish(&mut held);
            }
        }
        held
    }

    /// Sends the part. Until it is finished, it travels in the accumulator's type.
    pub fn send(&mut self, held: &mut Held, leg: Leg) {
        let slot = Operand { partial: held.is_partial, ..self.outlet(leg) };
        self.step(held, leg.hop).destinations.push(slot);
    }

    /// Sends the rank's input as it is, which can be half the size of a partial result. The receiver pre-multiplies.
    pub fn send_input(&mut self, held: &mut Held, leg: Leg) {
        let (input, slot) = (self.locate(held).expect("the rank has an input"), self.outlet(leg));
        self.b.copy(held.part, input, vec![slot]);
    }

    /// The source for the partial result that the peer sends.
    pub fn partial(&mut self, leg: Leg) -> Operand {
        Operand { partial: true, ..self.elements(leg) }
    }

    /// The source for the input or the finished part that the peer sends.
    pub fn elements(&mut self, leg: Leg) -> Operand {
        self.b.go_to(self.start + leg.hop + 1);
        self.b.inbox(leg.peer, Slot::at(leg.slot))
    }

    /// Reduces what has come at `hop`, with what the rank holds in the given place among it. If the result has to
    /// wait, it does so in `spare`. That may be a source which holds a partial result.
    pub fn merge(
        &mut self,
        held: &mut Held,
        hop: usize,
        mut sources: Vec<Operand>,
        place: usize,
        spare: usize,
    ) {
        if let Some(own) = self.locate(held) {
            sources.insert(place, own);
        }
        (held.lies, held.spare) = (None, spare);
        self.begin_step(held, hop + 1, sources);
    }

    /// Has the network reduce the part over all machines, in two hops, with slots from [`Self::reserve_for_network`].
    pub fn reduce_in_network(&mut self, held: &mut Held, slot: usize) {
        let leg = Leg { hop: 0, peer: self.b.rank, slot };
        self.send(held, leg);
        self.b.plan.phases[self.start].network_reductions.push(NetworkReduction { slot, part: held.part });
        let result = self.partial(Leg { hop: 1, ..leg });
        *held = Held::nothing(held.part);
        self.merge(held, 1, vec![result], 0, slot);
    }

    /// Declares the part complete as a stage begins. A rank that does not want it must send it on at once.
    pub fn finish(&mut self, held: &mut Held) {
        self.step(held, 0);
        self.keep(held);
    }

    /// Takes in the finished part.
    pub fn receive(&mut self, held: &mut Held, leg: Leg) {
        let source = self.elements(leg);
        held.is_partial = false;
        self.begin_step(held, leg.hop + 1, vec![source]);
        self.keep(held);
    }

    /// Takes the finished part from a peer's input, in the phase in which it would have arrived from a stage's first hop.
    pub fn fetch(&mut self, held: &mut Held, input: Operand) {
        held.is_partial = false;
        self.begin_step(held, 1, vec![input]);
        self.keep(held);
    }

    /// Stores the finished part in a peer's output as a stage begins.
    pub fn deliver(&mut self, held: &mut Held, peer: usize) {
        let output = self.output(peer, held.part);
        self.step(held, 0).destinations.push(output);
    }

    /// Has `to` wait for `from` in the last hop of the stages so far, if this rank is one of the two.
    pub fn notify(&mut self, from: usize, to: usize) {
        if self.b.rank == from {
            self.b.go_to(self.start - 1);
            self.b.signal(to);
        } else if self.b.rank == to {
            self.b.go_to(self.start);
            self.b.wait(from);
        }
    }

    pub fn into_plan(mut self) -> Plan {
        let reduces = self.collective().reduces();
        self.b.go_to(self.start);
        let mut plan = self.b.tidied();
        plan.carries_partials = reduces && !self.is_barrier;
        for phase in &mut plan.phases {
            phase.steps.retain(|step| !self.is_barrier && !step.destinations.is_empty());
            // Peers get their data first.
            phase
                .steps
                .iter_mut()
                .for_each(|step| step.destinations.sort_by_key(|to| to.place != Place::Slot));
        }
        if self.is_barrier {
            (plan.slots, plan.shares) = (0, 1);
        }
        plan
    }

    fn outlet(&mut self, leg: Leg) -> Operand {
        self.b.go_to(self.start + leg.hop);
        self.b.outlet(leg.peer, Slot::at(leg.slot))
    }

    fn output(&self, rank: usize, part: usize) -> Operand {
        Operand::output(rank, if self.collective() == Collective::ReduceScatter { 0 } else { part })
    }

    fn keep(&mut self, held: &mut Held) {
        held.is_partial = false;
        if self.wants(self.b.rank, held.part) {
            let output = self.output(self.b.rank, held.part);
            self.last_step(held).destinations.push(output);
            held.lies = Some(output);
        }
    }

    /// Where later phases can read the part, if the rank has anything of it.
    fn locate(&mut self, held: &mut Held) -> Option<Operand> {
        if held.lies.is_none() && held.step.is_some() {
            let rank = self.b.rank;
            let spare =
                Operand { place: Place::Slot, partial: held.is_partial, ..Operand::input(rank, held.spare) };
            self.last_step(held).destinations.push(spare);
            held.lies = Some(spare);
        }
        held.lies
    }

    /// The step that has the part in the stage's given phase.
    fn step(&mut self, held: &mut Held, phase: usize) -> &mut Step {
        if held.step.is_none_or(|(last, _)| last != self.start + phase) {
            let source = self.locate(held).expect("a rank passes on only what it has");
            self.begin_step(held, phase, vec![source]);
        }
        self.last_step(held)
    }

    fn begin_step(&mut self, held: &mut Held, phase: usize, sources: Vec<Operand>) {
        self.b.go_to(self.start + phase);
        let steps = &mut self.b.plan.phases[self.start + phase].steps;
        held.step = Some((self.start + phase, steps.len()));
        steps.push(Step { sources, destinations: Vec::new(), reduces: held.is_partial, part: held.part });
    }

    fn last_step(&mut self, held: &Held) -> &mut Step {
        let (phase, place) = held.step.expect("the part has had a step");
        &mut self.b.plan.phases[phase].steps[place]
    }
}
