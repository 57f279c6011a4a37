//! A plan with its slots sorted into parcels: one for each phase and peer.

use std::collections::HashMap;
use std::ops::Range;

use unisono_plan::{NetworkReduction, Operand, Phase, Place};

/// The contents of one slot, on its way between two ranks.
#[derive(Clone, Copy)]
pub(super) struct Cargo {
    slot: usize,
    pub part: usize,
    pub partial: bool,
}

pub(super) struct Parcel {
    pub peer: usize,
    /// Its share of the stage's cargo, in the order of the slots.
    pub cargo: Range<usize>,
    /// How many parcels, and how many slots in them, a whole round sends to this peer.
    pub in_a_round: (usize, usize),
}

#[derive(Clone, Copy)]
pub(super) enum Spot {
    Input(usize),
    Output(usize),
    /// A slot that the rank has written itself.
    Own(usize),
    /// An index into the stage's cargo.
    Cargo(usize),
}

pub(super) struct Move {
    /// Each with whether it is a partial result.
    pub sources: Vec<(Spot, bool)>,
    pub destinations: Vec<(Spot, bool)>,
    pub reduces: bool,
    pub part: usize,
}

/// A phase in which the rank has something to do.
#[derive(Default)]
pub(super) struct Stage {
    pub cargo: Vec<Cargo>,
    pub incoming: Vec<Parcel>,
    pub moves: Vec<Move>,
    pub outgoing: Vec<Parcel>,
    pub network_reductions: Vec<NetworkReduction>,
}

pub(super) struct Schedule(pub Vec<Stage>);

impl Schedule {
    /// The plan must be one that pushes, and reads a delivered slot in the phase that waits for it.
    pub fn new(phases: &[Phase], rank: usize) -> Self {
        let is_idle = |phase: &&Phase| **phase == Phase::default();
        let phases = phases.iter().filter(|phase| !is_idle(phase));
        let mut stages: Vec<_> = phases.map(|phase| Stage::new(phase, rank)).collect();
        let mut totals = HashMap::<usize, (usize, usize)>::new();
        for parcel in stages.iter().flat_map(|stage| &stage.outgoing) {
            let (parcels, slots) = totals.entry(parcel.peer).or_default();
            (*parcels, *slots) = (*parcels + 1, *slots + parcel.cargo.len());
        }
        for parcel in stages.iter_mut().flat_map(|stage| &mut stage.outgoing) {
            parcel.in_a_round = totals[&parcel.peer];
        }
        Self(stages)
    }
}

impl Stage {
    fn new(phase: &Phase, rank: usize) -> Self {
        let mut stage = Self { network_reductions: phase.network_reductions.clone(), ..Self::default() };
        let sources = phase
            .steps
            .iter()
            .flat_map(|step| step.sources.iter().map(|from| (from.sender, from, step.part)));
        stage.incoming = stage.pack(&phase.waits, sources);
        let destinations =
            phase.steps.iter().flat_map(|step| step.destinations.iter().map(|to| (to.rank, to, step.part)));
        stage.outgoing = stage.pack(&phase.signals, destinations);

        let locate = |operand: &Operand, peer: usize, parcels: &[Parcel]| {
            let spot = match operand.place {
                Place::Input => Spot::Input(operand.index),
                Place::Output => Spot::Output(operand.index),
                _ if peer == rank => Spot::Own(operand.index),
                _ => {
                    let mut cargo = parcels
                        .iter()
                        .filter(|parcel| parcel.peer == peer)
                        .flat_map(|parcel| parcel.cargo.clone());
                    let found = cargo.find(|&index| stage.cargo[index].slot == operand.index);
                    Spot::Cargo(found.expect("a phase waits for or signals each peer whose slots it uses"))
                }
            };
            (spot, operand.partial)
        };
        let moves = phase.steps.iter().map(|step| Move {
            sources: step.sources.iter().map(|from| locate(from, from.sender, &stage.incoming)).collect(),
            destinations: step.destinations.iter().map(|to| locate(to, to.rank, &stage.outgoing)).collect(),
            reduces: step.reduces,
            part: step.part,
        });
        stage.moves = moves.collect();
        stage
    }

    /// Makes a parcel for each of `peers` from the operands, each given with its peer and its part.
    fn pack<'a>(
        &mut self,
        peers: &[usize],
        operands: impl Iterator<Item = (usize, &'a Operand, usize)> + Clone,
    ) -> Vec<Parcel> {
        let mut parcels: Vec<Parcel> = Vec::new();
        for &peer in peers {
            if parcels.iter().any(|parcel| parcel.peer == peer) {
                continue;
            }
            let slots =
                operands.clone().filter(|(other, operand, _)| *other == peer && operand.place == Place::Slot);
            let mut cargo: Vec<_> = slots
                .map(|(_, operand, part)| Cargo { slot: operand.index, part, partial: operand.partial })
                .collect();
            cargo.sort_by_key(|cargo| cargo.slot);
            cargo.dedup_by_key(|cargo| cargo.slot);
            let start = self.cargo.len();
            self.cargo.extend(cargo);
            parcels.push(Parcel { peer, cargo: start..self.cargo.len(), in_a_round: (0, 0) });
        }
        parcels
    }
}
