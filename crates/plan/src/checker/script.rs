//! All ranks' plans in a compact form. They are read one at a time, and their form is checked on the way in.

use super::{Finding, FlawKind};
use crate::{NetworkReduction, Operand, Phase, Place, Plan, Protocol, Shape, Step, Topology};

/// An operand.
#[derive(Clone, Copy, Debug)]
pub(super) struct Spot {
    pub place: Place,
    pub rank: u16,
    pub index: u32,
    pub sender: u16,
    pub partial: bool,
}

/// A step. Its sources and then its destinations follow those of the step before.
#[derive(Clone, Copy)]
pub(super) struct Act {
    pub sources: u32,
    pub destinations: u32,
    pub part: u32,
    pub reduces: bool,
}

/// One rank's phase. Its peers are in rising order.
pub(super) struct Turn<'a> {
    pub waits: &'a [u16],
    pub signals: &'a [u16],
    pub acts: &'a [Act],
    pub spots: &'a [Spot],
}

#[derive(Clone)]
pub(super) struct Script {
    pub shape: Shape,
    pub topology: Topology,
    /// The first rank's plan, for what all ranks share.
    pub outline: Plan,
    /// Each with its phase and its rank.
    pub network_reductions: Vec<(usize, usize, NetworkReduction)>,
    /// By rank and then by phase: where the turn begins in each list below. One more entry ends the last turn.
    turns: Vec<[u32; 4]>,
    waits: Vec<u16>,
    signals: Vec<u16>,
    acts: Vec<Act>,
    spots: Vec<Spot>,
}

impl Script {
    pub fn new(shape: Shape, topology: Topology, outline: Plan) -> Self {
        let (network_reductions, waits, signals, acts, spots) = Default::default();
        Self {
            shape,
            topology,
            outline,
            network_reductions,
            turns: vec![[0; 4]],
            waits,
            signals,
            acts,
            spots,
        }
    }

    pub fn phases(&self) -> usize {
        self.outline.phases.len()
    }

    #[inline]
    pub fn turn(&self, rank: usize, phase: usize) -> Turn<'_> {
        let at = rank * self.phases() + phase;
        let (from, to) = (self.turns[at], self.turns[at + 1]);
        let range = |list: usize| from[list] as usize..to[list] as usize;
        Turn {
            waits: &self.waits[range(0)],
            signals: &self.signals[range(1)],
            acts: &self.acts[range(2)],
            spots: &self.spots[range(3)],
        }
    }

    /// How many parts or slots the rank has there.
    pub fn length(&self, place: Place, rank: usize) -> usize {
        match place {
            Place::Input => self.shape.input_parts(rank) * self.outline.shares,
            Place::Output => self.shape.output_parts(rank) * self.outline.shares,
            Place::Slot | Place::Multicast => self.outline.slots,
        }
    }

    pub fn is_canonical(&self) -> bool {
        self.outline.variant.algorithm().is_canonical_on(&self.topology)
    }

    pub fn crosses_network(&self) -> bool {
        self.topology.machines() > 1
    }

    /// Appends the next rank's plan.
    pub fn add(&mut self, rank: usize, plan: &Plan) -> Result<(), Finding> {
        let shared =
            |p: &Plan| (p.variant, p.phases.len(), p.slots, p.shares, p.carries_partials, p.allows_in_place);
        if shared(plan) != shared(&self.outline) {
            return Err(malformed("its plan's outline differs from the first rank's".into()));
        }
        for (number, phase) in plan.phases.iter().enumerate() {
            let first_signal = self.signals.len();
            self.add_peers(rank, phase)?;
            phase.steps.iter().try_for_each(|step| self.add_step(rank, step, first_signal))?;
            for &reduction in &phase.network_reductions {
                if reduction.slot >= plan.slots || plan.variant.protocol != Protocol::Simple {
                    return Err(malformed(format!("{reduction:?} names no plain slot")));
                }
                if self.topology.members(self.topology.machine_of(rank)).get(reduction.part) != Some(&rank) {
                    return Err(malformed(format!(
                        "{reduction:?} is for another rank of the machine to hand in"
                    )));
                }
                self.check_free_order()?;
                self.network_reductions.push((number, rank, reduction));
            }
            let ends = [self.waits.len(), self.signals.len(), self.acts.len(), self.spots.len()];
            self.turns.push(ends.map(|end| end as u32));
        }
        Ok(())
    }

    fn add_peers(&mut self, rank: usize, phase: &Phase) -> Result<(), Finding> {
        for (peers, list) in [(&phase.waits, &mut self.waits), (&phase.signals, &mut self.signals)] {
            let first = list.len();
            list.extend(peers.iter().map(|&peer| peer as u16));
            list[first..].sort_unstable();
            let is_stray = peers.iter().any(|&peer| peer == rank || peer >= self.shape.ranks);
            if is_stray || !list[first..].is_sorted_by(|one, next| one < next) {
                return Err(malformed(format!("{peers:?} are not distinct peers")));
            }
        }
        Ok(())
    }

    fn add_step(&mut self, rank: usize, step: &Step, first_signal: usize) -> Result<(), Finding> {
        if step.sources.is_empty() || step.sources.len() > 1 && !step.reduces {
            return Err(malformed(format!("{step:?} has the wrong number of sources")));
        }
        if step.sources.iter().chain(&step.destinations).any(|operand| operand.place == Place::Multicast) {
            self.check_multicast(step)?;
        }
        for source in &step.sources {
            if self.crosses_network() && source.rank != rank && !self.is_in_place(rank, source) {
                return Err((FlawKind::OutOfReach, format!("{source:?} is loaded from a peer")));
            }
            self.add_operand(rank, source)?;
        }
        for to in &step.destinations {
            let is_signalled = || self.signals[first_signal..].binary_search(&(to.rank as u16)).is_ok();
            let is_delivery = || to.place == Place::Slot && is_signalled();
            if self.crosses_network() && to.rank != rank && !is_delivery() && !self.is_in_place(rank, to) {
                return Err((
                    FlawKind::OutOfReach,
                    format!("{to:?} is not a slot of a peer that is signalled"),
                ));
            }
            if to.place == Place::Input || to.partial && !step.reduces {
                return Err(malformed(format!("{step:?} cannot write {to:?}")));
            }
            self.add_operand(rank, to)?;
        }
        let (sources, destinations) = (step.sources.len() as u32, step.destinations.len() as u32);
        self.acts.push(Act { sources, destinations, part: step.part as u32, reduces: step.reduces });
        Ok(())
    }

    /// Whether it is in a buffer of the rank's machine, and the plan may use those.
    fn is_in_place(&self, rank: usize, operand: &Operand) -> bool {
        self.outline.variant.route.is_direct()
            && matches!(operand.place, Place::Input | Place::Output)
            && self.topology.members(self.topology.machine_of(rank)).contains(&operand.rank)
    }

    #[inline]
    fn add_operand(&mut self, rank: usize, operand: &Operand) -> Result<(), Finding> {
        let (plan, Operand { place, rank: owner, index, sender, partial }) = (&self.outline, *operand);
        let place = if place == Place::Multicast { Place::Slot } else { place };
        let is_allowed = match place {
            Place::Slot => !partial || plan.carries_partials,
            _ => !partial && (owner == rank || plan.variant.route.is_direct()),
        };
        if !is_allowed || owner >= self.shape.ranks || index >= self.length(place, owner) {
            return Err(malformed(format!("{operand:?} is out of bounds")));
        }
        self.spots.push(Spot {
            place,
            rank: owner as u16,
            index: index as u32,
            sender: sender as u16,
            partial,
        });
        Ok(())
    }

    fn check_multicast(&self, step: &Step) -> Result<(), Finding> {
        let slot = |rank| Operand { place: Place::Multicast, ..Operand::input(rank, step.sources[0].index) };
        let is_whole = step.sources.iter().copied().eq((0..self.shape.ranks).map(slot));
        if !is_whole || step.destinations != step.sources || self.outline.variant.protocol != Protocol::Simple
        {
            return Err(malformed(format!("{step:?} is not about one plain slot of every rank")));
        }
        self.check_free_order()
    }

    fn check_free_order(&self) -> Result<(), Finding> {
        match self.is_canonical() {
            true => Err((FlawKind::WrongOrder, "a switch reduces in an order of its own".into())),
            false => Ok(()),
        }
    }
}

fn malformed(detail: String) -> Finding {
    (FlawKind::Malformed, detail)
}
