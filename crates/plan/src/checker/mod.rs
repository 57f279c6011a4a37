//! Runs all ranks' plans on symbols, and finds what could go wrong in any real run.
//!
//! Plans run in lockstep, which shows that they cannot deadlock. Vector clocks then stand in for every
//! other schedule: two accesses to one cell, one of them a write, must be ordered by a wait. A flag
//! orders the cell that carries it and nothing else. Between calls each rank's caller overwrites its
//! buffers, so a rank that returns before its peers are done with them is caught too.

mod memory;
mod value;

use memory::{Cell, Clock, Memory};
use value::Value;

use crate::{Operand, Place, Plan, Protocol, Shape, Step, Topology};

/// What the checker found, and where.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{kind:?} in call {call}, on rank {rank}: {detail}")]
pub struct Flaw {
    /// The kind of fault.
    pub kind: FlawKind,
    /// An index into the calls that were checked.
    pub call: usize,
    /// The rank that would meet it.
    pub rank: usize,
    /// What it is about.
    pub detail: String,
}

/// The ways in which a plan can be wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FlawKind {
    /// An output lacks some rank's data.
    LostContribution,
    /// An output holds some data twice, or data that is not meant for it.
    DoubleContribution,
    /// An algorithm that promises the canonical order combines in another.
    WrongOrder,
    /// A rank waits for something that no earlier phase provides.
    Deadlock,
    /// A cell may be read before it is written.
    EarlyRead,
    /// A cell may be written while its old content is still needed.
    EarlyOverwrite,
    /// A network link is asked for more than a delivery into the receiver's slots.
    OutOfReach,
    /// The plan breaks a rule of the step language.
    Malformed,
}

type Finding = (FlawKind, String);

/// One round of one collective, on all ranks.
#[derive(Clone, Debug)]
pub struct Trial {
    /// The collective.
    pub shape: Shape,
    /// Where the ranks are.
    pub topology: Topology,
    /// Each rank's plan.
    pub plans: Vec<Plan>,
    /// For each rank, whether its input and output share a buffer.
    pub in_place: Vec<bool>,
}

/// How the executor reuses staging.
#[derive(Clone, Copy, Debug)]
pub struct Reuse {
    /// Rounds this far apart share an area.
    pub depth: usize,
    /// A round begins once every rank has finished the round this far before it.
    pub lead: usize,
}

/// Checks calls that follow each other with nothing in between.
pub fn check(trials: &[Trial], reuse: Reuse) -> Result<(), Flaw> {
    let ranks = trials.first().map_or(0, |trial| trial.shape.ranks);
    let mut memory = Memory::default();
    let mut clocks: Vec<_> = (0..ranks).map(|rank| Clock::new(rank, ranks)).collect();
    let mut finished: Vec<Clock> = Vec::new();
    for (call, trial) in trials.iter().enumerate() {
        if let Some(earlier) = call.checked_sub(reuse.lead) {
            clocks.iter_mut().for_each(|clock| clock.join(&finished[earlier]));
        }
        let mut round =
            Round { trial, call, area: call % reuse.depth, memory: &mut memory, clocks: &mut clocks };
        round.run().map_err(|(rank, (kind, detail))| Flaw { kind, call, rank, detail })?;
        let mut all = clocks[0].clone();
        clocks.iter().for_each(|clock| all.join(clock));
        finished.push(all);
    }
    Ok(())
}

struct Round<'a> {
    trial: &'a Trial,
    call: usize,
    area: usize,
    memory: &'a mut Memory,
    clocks: &'a mut [Clock],
}

impl Round<'_> {
    fn run(&mut self) -> Result<(), (usize, Finding)> {
        self.on_each_rank(Self::check_form)?;
        self.on_each_rank(Self::fill_input)?;
        if self.plan().variant.route.is_direct() {
            let started = self.clocks.to_vec();
            self.clocks.iter_mut().for_each(|clock| started.iter().for_each(|peer| clock.join(peer)));
        }
        for phase in 0..self.plan().phases.len() {
            let signalled = self.clocks.to_vec();
            self.memory.next_phase();
            self.on_each_rank(|round, rank| round.run_phase(rank, phase, &signalled))?;
        }
        self.memory.next_phase();
        self.on_each_rank(Self::use_buffers)
    }

    fn on_each_rank(
        &mut self,
        mut action: impl FnMut(&mut Self, usize) -> Result<(), Finding>,
    ) -> Result<(), (usize, Finding)> {
        (0..self.trial.shape.ranks).try_for_each(|rank| {
            self.clocks[rank].tick();
            action(self, rank).map_err(|finding| (rank, finding))
        })
    }

    /// The first rank's plan, for what all ranks share.
    fn plan(&self) -> &Plan {
        &self.trial.plans[0]
    }

    fn check_form(&mut self, rank: usize) -> Result<(), Finding> {
        let shared =
            |p: &Plan| (p.variant, p.phases.len(), p.slots, p.shares, p.carries_partials, p.allows_in_place);
        let plan = &self.trial.plans[rank];
        if shared(plan) != shared(self.plan()) {
            return Err((FlawKind::Malformed, "its plan's outline differs from the first rank's".into()));
        }
        for step in plan.phases.iter().flat_map(|phase| &phase.steps) {
            let stray = step.sources.iter().chain(&step.destinations).find(|operand| {
                let in_reach = match operand.place {
                    Place::Slot => !operand.partial || plan.carries_partials,
                    _ => !operand.partial && (operand.rank == rank || plan.variant.route.is_direct()),
                };
                !in_reach || operand.index >= self.length(operand.place, operand.rank)
            });
            if stray.is_some() || step.destinations.iter().any(|operand| operand.place == Place::Input) {
                return Err((FlawKind::Malformed, format!("{step:?} is out of bounds")));
            }
            let is_remote = |operand: &&Operand| !self.trial.topology.share_machine(rank, operand.rank);
            let in_buffers = step.destinations.iter().filter(|operand| operand.place != Place::Slot);
            if let Some(operand) = step.sources.iter().chain(in_buffers).find(is_remote) {
                return Err((FlawKind::OutOfReach, format!("{operand:?} is on another machine")));
            }
        }
        Ok(())
    }

    fn length(&self, place: Place, rank: usize) -> usize {
        let (shape, plan) = (self.trial.shape, self.plan());
        let shares = plan.shares;
        match place {
            Place::Input => shape.input_parts(rank) * shares,
            Place::Output => shape.output_parts(rank) * shares,
            Place::Slot | Place::Multicast => plan.slots,
        }
    }

    fn cell(&self, operand: Operand) -> Cell {
        let Operand { rank, index, .. } = operand;
        let (input_start, output_start) = self.trial.shape.in_place_parts(rank);
        match (operand.place, self.trial.in_place[rank]) {
            (Place::Slot | Place::Multicast, _) => {
                Cell::Slot { rank, protocol: self.plan().variant.protocol, area: self.area, index }
            }
            (Place::Input, true) => Cell::Output { rank, part: input_start + index },
            (Place::Output, true) => Cell::Output { rank, part: output_start + index },
            (Place::Input, false) => Cell::Input { rank, part: index },
            (Place::Output, false) => Cell::Output { rank, part: index },
        }
    }

    fn fill_input(&mut self, rank: usize) -> Result<(), Finding> {
        self.memory.next_phase();
        (0..self.length(Place::Input, rank)).try_for_each(|part| {
            let cell = self.cell(Operand::input(rank, part));
            self.memory.write(cell, Value::Input { rank, part }, self.call, &self.clocks[rank])
        })
    }

    fn run_phase(&mut self, rank: usize, number: usize, signalled: &[Clock]) -> Result<(), Finding> {
        let trial = self.trial;
        let phase = &trial.plans[rank].phases[number];
        for &peer in &phase.waits {
            if number == 0 || !trial.plans[peer].phases[number - 1].signals.contains(&rank) {
                return Err((FlawKind::Deadlock, format!("phase {number} waits for rank {peer} in vain")));
            }
            if self.plan().variant.protocol == Protocol::Simple {
                self.clocks[rank].join(&signalled[peer]);
            }
        }
        phase.steps.iter().try_for_each(|step| self.run_step(rank, step, &phase.waits))
    }

    fn run_step(&mut self, rank: usize, step: &Step, waits: &[usize]) -> Result<(), Finding> {
        self.memory.next_step();
        let mut values = Vec::new();
        for &source in &step.sources {
            let value = self.memory.read(self.cell(source), self.call, &self.clocks[rank])?;
            // Executors compare signatures with the ranks that a phase waits for.
            let is_heard =
                source.place != Place::Slot || source.sender == rank || waits.contains(&source.sender);
            if !is_heard {
                return Err((FlawKind::EarlyRead, format!("{source:?} is read with no wait for its sender")));
            }
            value.check_use(source, step, self.plan().splits())?;
            values.push(value);
        }
        let result = Value::of_step(step, values)?;
        for &destination in &step.destinations {
            let cell = self.cell(destination);
            // Executors skip a copy onto itself.
            if step.reduces || cell != self.cell(step.sources[0]) {
                let value =
                    if step.reduces && !destination.partial { result.finished() } else { result.clone() };
                self.memory.write(cell, value, self.call, &self.clocks[rank])?;
            }
        }
        Ok(())
    }

    /// The caller looks at its output, and then overwrites both buffers.
    fn use_buffers(&mut self, rank: usize) -> Result<(), Finding> {
        self.memory.next_step();
        let (shape, plan) = (self.trial.shape, &self.trial.plans[rank]);
        let inputs = (0..self.length(Place::Input, rank)).map(|part| Operand::input(rank, part));
        let outputs = (0..self.length(Place::Output, rank)).map(|part| Operand::output(rank, part));
        for output in outputs.clone() {
            let found = self.memory.read_output(self.cell(output), self.call, &self.clocks[rank])?;
            let part = if plan.splits() { output.index } else { shape.part_for(rank) };
            let senders = (0..shape.ranks).filter(|&sender| {
                shape.sends(sender) && (plan.splits() || shape.part_from(sender) == output.index)
            });
            let expected: Vec<_> = senders.map(|rank| Value::Input { rank, part }).collect();
            found.check_result(
                expected,
                shape.collective.reduces(),
                plan.variant.algorithm().is_canonical_on(&self.trial.topology),
            )?;
        }
        inputs.chain(outputs).try_for_each(|at| self.memory.forget(self.cell(at), &self.clocks[rank]))
    }
}
