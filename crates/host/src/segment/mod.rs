//! The layout of the memory that the ranks of a machine map. Its pages are backed only when they are first touched.

pub(crate) mod frames;
pub(crate) mod header;
pub(crate) mod queue;
mod shared;
pub(crate) mod staging;

use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use unisono_bootstrap::{Result, Session, SharedMemory};
use unisono_plan::{Area, Machine};

use header::Header;
use queue::{Counters, Queue};
use shared::Apart;
use staging::Ring;

/// No rank starts a round until all have finished the one this many before. No area's ring is deeper.
pub(crate) const MOST_LEAD: u64 = 32;

/// With twice the lead, a rank can look as far back as the lead in the ring of a peer that is as far ahead.
const HEADERS: usize = 2 * MOST_LEAD as usize;

/// Added to the distance between areas, so that their first lines do not compete for one set of a cache.
const SKEW: usize = 5 * 128;

/// What belongs to no one rank.
#[repr(C)]
pub(crate) struct Common {
    /// How many ranks are in the sleeping stage of a wait.
    pub sleepers: Apart<AtomicU32>,
    /// 0, or 1 more than the place of a failed rank that has taken back its buffers.
    pub visits_ended: Apart<AtomicU32>,
}

/// What one rank writes for others to read.
#[repr(C)]
pub(crate) struct Entry {
    /// The last round that it has posted.
    pub round: Apart<AtomicU64>,
    /// Whether it may be using its peers' buffers.
    pub visiting: Apart<AtomicBool>,
    /// What it sleeps on, which says whom it awaits.
    pub doorbell: Apart<AtomicU32>,
    /// 1 more than the core that it has yielded, until it runs again.
    pub yielded: Apart<AtomicU32>,
    headers: [Header; HEADERS],
}

/// Where one ring's areas lie.
#[derive(Clone, Copy)]
struct Placed {
    offset: usize,
    stride: usize,
    area: Area,
}

pub(crate) struct Segment {
    memory: SharedMemory,
    /// This rank's, and how many there are.
    pub place: usize,
    pub places: usize,
    /// By place.
    pub ranks: Box<[usize]>,
    rings: [Placed; 4],
    queues: usize,
    queue_bytes: usize,
}

impl Segment {
    /// A control call.
    pub fn new(session: &Session, machine: &Machine) -> Result<Self> {
        let ranks: Box<[usize]> = session.near_ranks().into();
        let (place, places) = (ranks.partition_point(|&rank| rank < session.rank()), ranks.len());
        let mut end = size_of::<Common>() + places * size_of::<Entry>();
        let rings = Ring::areas(machine).map(|area| {
            assert!(area.depth.is_power_of_two() && (2..=MOST_LEAD).contains(&area.depth));
            let stride = machine.most_channels as usize * area.bytes as usize + SKEW;
            let placed = Placed { offset: end, stride, area };
            end += places * area.depth as usize * stride;
            placed
        });
        // A power of two, and at most 2 MiB for all of a rank's queues where that leaves each a few lines.
        let queue_bytes = ((2 << 20) / places.next_power_of_two()).clamp(512, 256 << 10);
        let bytes = end + places * places * (size_of::<Counters>() + queue_bytes);
        let memory = session.common_memory("host executor", bytes)?;
        Ok(Self { memory, place, places, ranks, rings, queues: end, queue_bytes })
    }

    /// The other places, from the next on.
    pub fn peers(&self) -> impl Iterator<Item = usize> + use<> {
        (self.place + 1..self.places).chain(0..self.place)
    }

    /// `None` for a rank on another machine.
    #[inline]
    pub fn place_of(&self, rank: usize) -> Option<usize> {
        if self.ranks.get(rank) == Some(&rank) { Some(rank) } else { self.ranks.binary_search(&rank).ok() }
    }

    #[inline]
    pub fn common(&self) -> &Common {
        // SAFETY: the segment starts with it, it holds only atomics, and zero is a value of each.
        unsafe { &*self.memory.address().cast() }
    }

    #[inline]
    pub fn entry(&self, place: usize) -> &Entry {
        assert!(place < self.places);
        // SAFETY: an entry for each rank follows the common part, and is made of atomics as that is.
        unsafe { &*self.memory.address().add(size_of::<Common>()).cast::<Entry>().add(place) }
    }

    #[inline]
    pub fn header(&self, place: usize, round: u64) -> &Header {
        &self.entry(place).headers[round as usize % HEADERS]
    }

    #[inline]
    pub fn area(&self, ring: Ring) -> Area {
        self.rings[ring as usize].area
    }

    /// Where the first place's areas for the round lie, one for each channel, and the distance to the next place's.
    #[inline]
    pub fn areas(&self, ring: Ring, round: u64) -> (*mut u8, usize) {
        let Placed { offset, stride, area } = self.rings[ring as usize];
        let turn = (round & (area.depth - 1)) as usize;
        (self.memory.address().wrapping_add(offset + turn * stride), area.depth as usize * stride)
    }

    /// All the room that a place has in one round of a ring.
    pub fn round_bytes(&self, ring: Ring) -> usize {
        self.rings[ring as usize].stride - SKEW
    }

    pub fn queue(&self, sender: usize, receiver: usize) -> Queue<'_> {
        assert!(sender < self.places && receiver < self.places);
        let index = sender * self.places + receiver;
        // SAFETY: each ordered pair has its own aligned counters, which are atomics, with a ring behind them.
        unsafe {
            let start =
                self.memory.address().add(self.queues + index * (size_of::<Counters>() + self.queue_bytes));
            Queue::new(&*start.cast(), start.add(size_of::<Counters>()), self.queue_bytes)
        }
    }
}
