//! The collectives, each described by which part of whose input reaches which part of whose output.

use std::{fmt, str::FromStr};

use crate::variant::{UnknownName, find_named};

/// An operation in which every rank of a communicator takes part.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u8)]
#[non_exhaustive]
pub enum Collective {
    /// Every rank gets the reduction of all inputs.
    AllReduce,
    /// The root gets the reduction of all inputs.
    Reduce,
    /// Every rank gets the root's input.
    Broadcast,
    /// Every rank gets all inputs, in rank order.
    AllGather,
    /// Rank `r` gets part `r` of the reduction of all inputs.
    ReduceScatter,
    /// Rank `r` gets part `r` of every input, in rank order.
    AllToAll,
    /// The root gets all inputs, in rank order.
    Gather,
    /// Rank `r` gets part `r` of the root's input.
    Scatter,
    /// No rank finishes before every rank has started.
    Barrier,
}

impl Collective {
    /// Every collective.
    pub const ALL: &[Self] = &[
        Self::AllReduce,
        Self::Reduce,
        Self::Broadcast,
        Self::AllGather,
        Self::ReduceScatter,
        Self::AllToAll,
        Self::Gather,
        Self::Scatter,
        Self::Barrier,
    ];

    /// Whether it takes an operator.
    pub const fn reduces(self) -> bool {
        matches!(self, Self::AllReduce | Self::Reduce | Self::ReduceScatter)
    }

    /// Whether it takes a root.
    pub const fn has_root(self) -> bool {
        self.only_root_sends() || self.only_root_receives()
    }

    pub(crate) const fn only_root_sends(self) -> bool {
        matches!(self, Self::Broadcast | Self::Scatter)
    }

    const fn only_root_receives(self) -> bool {
        matches!(self, Self::Reduce | Self::Gather)
    }

    pub(crate) const fn input_has_part_per_rank(self) -> bool {
        matches!(self, Self::ReduceScatter | Self::AllToAll | Self::Scatter)
    }

    pub(crate) const fn output_has_part_per_rank(self) -> bool {
        matches!(self, Self::AllGather | Self::AllToAll | Self::Gather)
    }

    const fn name(self) -> &'static str {
        match self {
            Self::AllReduce => "all-reduce",
            Self::Reduce => "reduce",
            Self::Broadcast => "broadcast",
            Self::AllGather => "all-gather",
            Self::ReduceScatter => "reduce-scatter",
            Self::AllToAll => "all-to-all",
            Self::Gather => "gather",
            Self::Scatter => "scatter",
            Self::Barrier => "barrier",
        }
    }
}

impl fmt::Display for Collective {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Collective {
    type Err = UnknownName;

    fn from_str(text: &str) -> Result<Self, UnknownName> {
        find_named("collective", text, Self::ALL.iter().copied())
    }
}

/// A collective among some number of ranks. A part is `count` elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shape {
    /// What the ranks do.
    pub collective: Collective,
    /// How many take part.
    pub ranks: usize,
    /// 0 if the collective has no root.
    pub root: usize,
}

impl Shape {
    /// Whether the rank's input is used.
    pub fn sends(self, rank: usize) -> bool {
        self.collective != Collective::Barrier && (!self.collective.only_root_sends() || rank == self.root)
    }

    /// Whether the rank's output is used.
    pub fn receives(self, rank: usize) -> bool {
        self.collective != Collective::Barrier && (!self.collective.only_root_receives() || rank == self.root)
    }

    /// The length of the rank's input, in parts.
    pub fn input_parts(self, rank: usize) -> usize {
        usize::from(self.sends(rank)) * if self.collective.input_has_part_per_rank() { self.ranks } else { 1 }
    }

    /// The length of the rank's output, in parts.
    pub fn output_parts(self, rank: usize) -> usize {
        usize::from(self.receives(rank))
            * if self.collective.output_has_part_per_rank() { self.ranks } else { 1 }
    }

    /// The length of the largest buffer of any rank, in parts.
    pub fn most_parts(self) -> usize {
        self.input_parts(self.root).max(self.output_parts(self.root))
    }

    /// The part of each input that is meant for `receiver`.
    pub fn part_for(self, receiver: usize) -> usize {
        if self.collective.input_has_part_per_rank() { receiver } else { 0 }
    }

    /// The part of each output that comes from `sender`.
    pub fn part_from(self, sender: usize) -> usize {
        if self.collective.output_has_part_per_rank() { sender } else { 0 }
    }

    /// The parts at which the rank's input and output begin when they share one buffer.
    pub fn in_place_parts(self, rank: usize) -> (usize, usize) {
        match self.collective {
            Collective::AllToAll => (0, 0),
            _ => (self.part_from(rank), self.part_for(rank)),
        }
    }
}
