//! The step language.
//!
//! An executor runs a plan once for each chunk of a channel; one such run is a *round*. Rounds are
//! numbered alike on all ranks and use the slots of a small ring of staging areas in turn. The
//! executor owes a plan two things:
//!
//! - a round writes to no slot until every rank has finished the round that last used its area;
//! - a rank's buffers are not touched until it has started the round.

use crate::{Protocol, Route, Variant};

/// A kind of memory that steps read and write.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u8)]
pub enum Place {
    /// The caller's input, by part.
    Input,
    /// The caller's output, by part.
    Output,
    /// The round's staging area, by slot, in the plan's protocol.
    Slot,
}

/// One chunk's worth of some rank's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Operand {
    /// The kind of memory.
    pub place: Place,
    /// Whose memory it is.
    pub rank: usize,
    /// The part or the slot.
    pub index: usize,
    /// For a source: the rank that put the data there. Its scalar pre-multiplies elements.
    pub sender: usize,
    /// Whether it holds a partial result in the accumulator's type, rather than elements.
    pub partial: bool,
}

impl Operand {
    /// A part of a rank's input.
    pub fn input(rank: usize, part: usize) -> Self {
        Self { place: Place::Input, rank, index: part, sender: rank, partial: false }
    }

    /// A part of a rank's output.
    pub fn output(rank: usize, part: usize) -> Self {
        Self { place: Place::Output, ..Self::input(rank, part) }
    }
}

/// Reads the sources, reduces them pairwise or copies the only one, and writes every destination.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Step {
    /// In the order in which they are combined.
    pub sources: Vec<Operand>,
    /// Those that are not partial get a finished result.
    pub destinations: Vec<Operand>,
    /// Whether the call's operator applies.
    pub reduces: bool,
    /// The part of the message that this step handles, which decides its length.
    pub part: usize,
}

/// Steps that may run in any order, or at once.
///
/// All ranks' plans have the same number of phases, and a phase depends only on earlier ones, so
/// ranks can also advance in lockstep.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Phase {
    /// The peers whose previous phase this one needs. Under LL and LL128 the data's flags show that.
    pub waits: Vec<usize>,
    /// The work.
    pub steps: Vec<Step>,
    /// The peers that wait for this phase.
    pub signals: Vec<usize>,
}

/// What one rank does in one round.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan {
    /// The plan's name.
    pub variant: Variant,
    /// In order.
    pub phases: Vec<Phase>,
    /// How many slots a staging area is cut into. The same on every rank, as are the fields below.
    pub slots: usize,
    /// Whether the plan cuts a message of one part into a part for each rank.
    pub splits: bool,
    /// Whether slots hold partial results.
    pub carries_partials: bool,
    /// Whether input and output may share a buffer. Only direct plans may say no.
    pub allows_in_place: bool,
}

impl Plan {
    /// Whether it only sends packets of elements and then receives them, which executors have a short cut for.
    pub fn is_one_exchange(&self) -> bool {
        let [sending, _] = &self.phases[..] else { return false };
        let only_sends =
            |step: &Step| !step.reduces && step.destinations.iter().all(|to| to.place == Place::Slot);
        self.variant.protocol == Protocol::LL
            && !self.carries_partials
            && sending.steps.iter().all(only_sends)
    }

    /// Whether the peers that the phase signals go on to read what it wrote.
    pub fn publishes(&self, phase: &Phase) -> bool {
        self.variant.route != Route::Read && !phase.signals.is_empty()
    }
}
