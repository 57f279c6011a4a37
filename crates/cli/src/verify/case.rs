//! One case: an exercise, and where its buffers lie.

use std::fmt;

use fastrand::Rng;

use crate::exercise::Exercise;

/// Which buffers lie in a window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Registered {
    None,
    /// Each buffer of each rank, by chance.
    Some,
    All,
}

/// How far buffers lie from an aligned address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Offsets {
    Zero,
    /// The same on every rank, for input and output.
    Alike(usize),
    /// Its own for each buffer of each rank.
    Independent,
}

/// Whether a case shares a group with the case before.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Grouped {
    No,
    Yes,
    /// On each rank, by chance.
    ByRank,
}

/// A case. It is the same on every rank.
#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub exercise: Exercise,
    pub in_place: bool,
    pub offsets: Offsets,
    pub registered: Registered,
    pub scalar_by_address: bool,
    pub grouped: Grouped,
    /// Whether other communicators run cases at the same time.
    pub has_neighbours: bool,
    /// Whether it runs in buffers that the stream fills just before and reuses just after, which shows a
    /// call that touches a peer's buffer too early or too late.
    pub relayed: bool,
}

/// One rank's choices for its input and its output.
pub struct Placing {
    /// In elements.
    pub offsets: [usize; 2],
    pub registered: [bool; 2],
    /// Whether a buffer that the rank does not use is given as null.
    pub unused_is_null: bool,
    /// Whether the rank would have the case share a group with the one before.
    pub grouped: bool,
}

impl Case {
    pub const LARGEST_OFFSET: usize = 17;

    pub fn placing(&self, rank: usize) -> Placing {
        let mut random = Rng::with_seed(self.exercise.seed ^ (rank as u64) << 32);
        let offsets = [(); 2].map(|()| match self.offsets {
            Offsets::Zero => 0,
            Offsets::Alike(offset) => offset,
            Offsets::Independent => random.usize(..=Self::LARGEST_OFFSET),
        });
        let registered = [(); 2].map(|()| match self.registered {
            Registered::None => false,
            Registered::Some => random.u8(..3) > 0,
            Registered::All => true,
        });
        let unused_is_null = random.bool() && !self.in_place;
        let grouped = self.grouped == Grouped::Yes || self.grouped == Grouped::ByRank && random.u8(..3) > 0;
        Placing { offsets, registered, unused_is_null, grouped }
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} {}", self.exercise, if self.in_place { "in-place" } else { "out-of-place" })?;
        let notes = [
            (self.registered == Registered::None, " plain"),
            (self.registered == Registered::Some, " part-registered"),
            (self.registered == Registered::All, " all-registered"),
            (self.scalar_by_address, " scalar-by-address"),
            (self.grouped == Grouped::Yes, " grouped"),
            (self.grouped == Grouped::ByRank, " grouped-by-rank"),
            (self.has_neighbours, " busy-neighbours"),
            (self.relayed, " relayed"),
        ];
        notes.iter().filter(|(applies, _)| *applies).try_for_each(|(_, note)| f.write_str(note))
    }
}
