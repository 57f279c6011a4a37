//! Where parcels lie in a pipe's ring, and when the sender may put one there.
//!
//! A parcel is a head and then its data, in one piece. The sender goes back to the ring's start as soon as it has
//! covered a *lap*, a few times what its call keeps in flight. So small calls stay in the cache, and touch few of
//! the ring's pages.

use std::collections::VecDeque;

use bytemuck::{Pod, Zeroable};

pub(super) const HEAD: usize = size_of::<Head>();
const _: () = assert!(HEAD == unisono_net::link::HEAD_BYTES);

const SHORTEST_LAP: usize = 64 << 10;

/// Says what a parcel belongs to.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Label {
    /// Stands for the signatures of this collective and all earlier ones.
    pub digest: u64,
    /// Counts the communicator's collectives from 1.
    pub call: u64,
    /// The collective's signature, or the transfer's length.
    pub words: [u64; 2],
    pub scalar: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Head {
    pub label: Label,
    /// How many parcels the sender has released in the opposite pipe.
    pub released: u64,
    /// The length of the data.
    pub bytes: u64,
    pub lap: u64,
}

impl Head {
    /// The room that the parcel takes.
    #[inline]
    pub fn extent(&self) -> usize {
        HEAD + (self.bytes as usize).next_multiple_of(HEAD)
    }

    /// Where the next parcel lies, if this one lies at `offset`.
    #[inline]
    pub fn next(&self, offset: usize) -> usize {
        Some(offset + self.extent()).filter(|&end| (end as u64) < self.lap).unwrap_or(0)
    }
}

/// The dimensions of a ring.
#[derive(Clone, Copy)]
pub(super) struct Ring {
    /// The most data in one parcel.
    pub most: usize,
    longest_lap: usize,
}

impl Ring {
    /// A rank sends one phase's parcel while its peer holds that of the phase before, so `parcels` is at least 2.
    pub fn new(most: usize, parcels: usize) -> Self {
        Self { most, longest_lap: (parcels * (HEAD + most)).max(SHORTEST_LAP) }
    }

    pub fn bytes(self) -> usize {
        self.longest_lap + HEAD + self.most
    }

    /// The lap for a call that sends so many bytes before it can expect to hear that any are released.
    #[inline]
    pub fn lap(self, in_flight: usize) -> u64 {
        (4 * in_flight).clamp(SHORTEST_LAP, self.longest_lap) as u64
    }

    /// Whether a peer's head keeps this parcel and the next inside the ring.
    #[inline]
    pub fn admits(self, head: &Head) -> bool {
        head.bytes <= self.most as u64 && head.lap <= self.longest_lap as u64
    }
}

/// The sender's account of a ring.
#[derive(Default)]
pub(super) struct Placement {
    offset: usize,
    laps: u64,
    /// The lap and the offset of each parcel that has not been written over, oldest first.
    intact: VecDeque<(u64, usize)>,
    overwritten: u64,
}

impl Placement {
    /// Gives the next parcel's offset, and how many parcels the receiver must first have released.
    #[inline]
    pub fn place(&mut self, head: &Head) -> (usize, u64) {
        let (offset, end) = (self.offset, self.offset + head.extent());
        while self.intact.front().is_some_and(|&(lap, start)| (lap + 1, start) < (self.laps, end)) {
            self.intact.pop_front();
            self.overwritten += 1;
        }
        self.intact.push_back((self.laps, offset));
        self.offset = head.next(offset);
        self.laps += u64::from(self.offset == 0);
        (offset, self.overwritten)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_parcel_overwrites_only_released_ones_and_never_needs_the_last_of_its_call() {
        let (ring, mut random) = (Ring::new(1 << 20, 2), fastrand::Rng::with_seed(0));
        let (mut placement, mut placed) = (Placement::default(), Vec::<std::ops::Range<usize>>::new());
        for _ in 0..300 {
            let largest = ring.most >> random.u32(..16);
            for index in 0..random.usize(1..20) {
                let (bytes, lap) = (random.usize(..=largest) as u64, ring.lap(HEAD + largest));
                let head = Head { bytes, lap, ..Head::zeroed() };
                let (offset, released) = placement.place(&head);
                let (end, held) = (offset + head.extent(), &placed[released as usize..]);
                assert!(ring.admits(&head) && end <= ring.bytes());
                assert!(held.iter().all(|other| other.end <= offset || end <= other.start));
                assert!(index == 0 || !held.is_empty());
                placed.push(offset..end);
            }
        }
    }
}
