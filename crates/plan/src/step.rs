//! The step language.
//!
//! An executor runs a plan once for each chunk of a channel; one such run is a *round*. Rounds are
//! numbered alike on all ranks and use the slots of a small ring of staging areas in turn. The
//! executor owes a plan two things:
//!
//! - a round writes to no slot until every rank has finished the round that last used its area;
//! - a rank's buffers are not touched until it has started the round.
//!
//! Across machines it owes less, since a rank hears only from the peers that its plan names: data lands in a
//! rank's slots once *that* rank has finished the round that last used the area. In return a plan loads nothing
//! over a network link. It writes a peer's slots only in a phase that signals the peer, and the peer waits for it
//! in its next phase, so that the data's message is also the signal.

use crate::{Route, Variant};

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
    /// A slot, in a step that reduces that slot of every rank, in rank order, into the same. One load and one store
    /// at a switch's multicast address can do all that, in an order of its own.
    Multicast,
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

impl Step {
    /// Whether its operands are [multicast](Place::Multicast). Either all are, or none.
    #[inline]
    pub fn multicasts(&self) -> bool {
        self.sources[0].place == Place::Multicast
    }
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
    /// What the network reduces after the steps, during the next phase.
    pub network_reductions: Vec<NetworkReduction>,
}

/// Hands the network a partial result, and takes back its reduction with one from every other machine.
///
/// The next phase is the network's, and the one after that reads the result. A slot for each machine follows `slot`,
/// so that a rank can [stand in](crate::program::with_software_reducer) for the switch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NetworkReduction {
    /// The rank's own slot, which holds the one and then the other.
    pub slot: usize,
    /// The part of the message. On each machine, the rank in this place among its members hands it in.
    pub part: usize,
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
    /// How many parts the plan cuts a message of one part into: 1 if it does not.
    pub shares: usize,
    /// Whether slots hold partial results.
    pub carries_partials: bool,
    /// Whether input and output may share a buffer. Only direct plans may say no.
    pub allows_in_place: bool,
}

impl Plan {
    /// Whether it cuts the message into shares.
    #[inline]
    pub fn splits(&self) -> bool {
        self.shares > 1
    }

    /// Whether any step is one for a multicast address.
    pub fn multicasts(&self) -> bool {
        let mut steps = self.phases.iter().flat_map(|phase| &phase.steps);
        steps.any(Step::multicasts)
    }

    /// Whether the peers that the phase signals go on to read what it wrote.
    pub fn publishes(&self, phase: &Phase) -> bool {
        self.variant.route != Route::Read && !phase.signals.is_empty()
    }
}
