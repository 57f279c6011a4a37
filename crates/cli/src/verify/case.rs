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

/// A case. It is the same on every rank.
#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub exercise: Exercise,
    pub in_place: bool,
    pub offsets: Offsets,
    pub registered: Registered,
    pub scalar_by_address: bool,
    /// Whether it shares a group with the case before.
    pub grouped: bool,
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
        Placing { offsets, registered, unused_is_null: random.bool() && !self.in_place }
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
            (self.grouped, " grouped"),
            (self.relayed, " relayed"),
        ];
        notes.iter().filter(|(applies, _)| *applies).try_for_each(|(_, note)| f.write_str(note))
    }
}
