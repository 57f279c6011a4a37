//! A program: one rank's plan, lowered once for whoever runs it.
//!
//! It names ranks by their *place* in a table of its own: first those of the rank's machine, in order, and then those
//! elsewhere that the plan names. So masks and tables grow with the peers of a call, and not with the job. Phases that
//! differ only by a constant step in their parts and slots are one phase that repeats, so a ring's does not grow either.

mod exchange;
mod lower;
mod network;
mod repeat;

pub use exchange::{Exchange, Receive, Send, Source};
pub use network::{Message, with_software_reducer};

use crate::Variant;

/// What one rank does in one round.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Program {
    /// The name of its plan.
    pub variant: Variant,
    /// The rank at each place.
    pub ranks: Vec<usize>,
    /// How many of the places are on this machine.
    pub near: usize,
    /// This rank's place.
    pub place: usize,
    /// The parts of the longest buffer. A repeating phase counts parts modulo this.
    pub parts: usize,
    /// How many slots a staging area, or the inbox, is cut into.
    pub slots: usize,
    /// In order.
    pub phases: Vec<Phase>,
    /// The same work in its quicker form, if it is one round of packets.
    pub exchange: Option<Exchange>,
}

/// Steps that may run in any order, or at once.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Phase {
    /// How often it runs, one time after another.
    pub repeats: usize,
    /// The near places whose counters show that they have ended the previous phase. Flagged data needs none.
    pub waits: Vec<usize>,
    /// How many near places it hears from, by their counters or their flags.
    pub senders: usize,
    /// The near places that wait for this phase's counter.
    pub signals: Vec<usize>,
    /// Whether those go on to read what it wrote.
    pub publishes: bool,
    /// Whether it must first wait for the network: for data, for the outbox, or to end the round.
    pub awaits_network: bool,
    /// Whether the network has a signal, and perhaps data, to carry after it.
    pub feeds_network: bool,
    /// What it needs from other machines before its steps.
    pub receives: Vec<Message>,
    /// What it has for them afterwards.
    pub sends: Vec<Message>,
    /// The work.
    pub steps: Vec<Step>,
}

/// Reads the sources, reduces them pairwise or copies the only one, and writes every destination.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Step {
    /// In the order in which they are combined.
    pub sources: Vec<Operand>,
    /// Either all of them are partial results, or none is.
    pub destinations: Vec<Operand>,
    /// Whether the call's operator applies.
    pub reduces: bool,
    /// Whether a switch can take it, since it reduces one slot of every rank into the same.
    pub multicasts: bool,
    /// The part of the message, which decides its length.
    pub part: Index,
}

/// One chunk's worth of memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Operand {
    /// The kind of memory.
    pub space: Space,
    /// Whose it is.
    pub place: usize,
    /// The part or the slot.
    pub index: Index,
    /// For a source: the place that put the data there.
    pub sender: usize,
    /// Whether it holds a partial result in the accumulator's type, rather than elements.
    pub is_partial: bool,
}

/// A kind of memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Space {
    /// A caller's input, by part.
    Input,
    /// A caller's output, by part.
    Output,
    /// The round's staging area, by slot.
    Slot,
    /// The slots that ranks on other machines fill.
    Inbox,
    /// What the network is to take to them.
    Outbox,
}

/// A part or a slot, in a phase that may repeat.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Index {
    /// At the first time.
    pub first: usize,
    /// What each further time adds.
    pub advance: usize,
}

impl Space {
    /// Whether its indices are parts, and not slots.
    pub fn is_buffer(self) -> bool {
        matches!(self, Self::Input | Self::Output)
    }
}

impl Index {
    /// The slot at one of a phase's times.
    #[inline]
    pub fn slot(self, time: usize) -> usize {
        self.first + time * self.advance
    }

    /// The part at one of a phase's times, in a program of so many `parts`.
    #[inline]
    pub fn part(self, time: usize, parts: usize) -> usize {
        if time == 0 { self.first } else { self.slot(time) % parts }
    }
}

impl Step {
    /// The sources, and then the destinations.
    #[inline]
    pub fn operands(&self) -> impl Iterator<Item = &Operand> {
        self.sources.iter().chain(&self.destinations)
    }
}

impl Program {
    /// How many phases a round runs, counting each time that one repeats.
    pub fn length(&self) -> usize {
        self.phases.iter().map(|phase| phase.repeats).sum()
    }

    /// The phases as a round runs them, each with the times that it has run before.
    #[inline]
    pub fn turns(&self) -> impl Iterator<Item = (&Phase, usize)> {
        self.phases.iter().flat_map(|phase| (0..phase.repeats).map(move |time| (phase, time)))
    }
}
