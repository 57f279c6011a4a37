//! The layout of the memory that all ranks map. Its pages are backed only when they are first touched.

use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use unisono_bootstrap::{MAX_RANKS, Result, Session, SharedMemory};
use unisono_plan::Area;

use crate::header::Header;
use crate::machine;
use crate::queue::{Counters, Queue};
use crate::staging::Ring;

/// No rank starts a round until all have finished the one this many before. No area's ring is deeper.
pub(crate) const MOST_LEAD: u64 = 32;

/// With twice the lead, a rank can look as far back as the lead in the ring of a peer that is as far ahead.
const HEADERS: usize = 2 * MOST_LEAD as usize;

/// Added to the distance between areas, so that their first lines do not compete for one set of a cache.
const SKEW: usize = 5 * 128;

/// A value that shares no cache line, and no pair of lines, with another.
#[derive(Default)]
#[repr(C, align(128))]
pub(crate) struct Apart<T>(pub T);

/// What belongs to no one rank.
#[repr(C)]
pub(crate) struct Common {
    /// How many ranks are in the sleeping stage of a wait.
    pub sleepers: Apart<AtomicU32>,
    /// 0, or 1 more than a failed rank that has taken back its buffers.
    pub visits_ended: Apart<AtomicU32>,
    /// By rank: what it sleeps on, which says whom it awaits.
    pub bells: [AtomicU32; MAX_RANKS],
    /// By rank: 1 more than the core that it has yielded, until it runs again.
    pub yielded: Apart<[AtomicU32; MAX_RANKS]>,
}

/// What one rank writes for others to read.
#[repr(C)]
pub(crate) struct Desk {
    /// The last round that it has posted.
    pub round: Apart<AtomicU64>,
    /// Whether it may be using its peers' buffers.
    pub visiting: Apart<AtomicBool>,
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
    pub rank: usize,
    pub ranks: usize,
    rings: [Placed; 4],
    queues: usize,
    queue_bytes: usize,
}

impl Segment {
    /// A control call.
    pub fn new(session: &Session) -> Result<Self> {
        let ranks = session.ranks();
        let mut end = size_of::<Common>() + ranks * size_of::<Desk>();
        let rings = Ring::areas(ranks).map(|area| {
            assert!(area.depth.is_power_of_two() && (2..=MOST_LEAD).contains(&area.depth));
            let placed = Placed { offset: end, stride: area.bytes as usize + SKEW, area };
            end += ranks * area.depth as usize * placed.stride;
            placed
        });
        let queue_bytes = machine::queue_bytes(ranks);
        let bytes = end + ranks * ranks * (size_of::<Counters>() + queue_bytes);
        let memory = session.common_memory("host executor", bytes)?;
        Ok(Self { memory, rank: session.rank(), ranks, rings, queues: end, queue_bytes })
    }

    pub fn peers(&self) -> impl Iterator<Item = usize> + use<> {
        (self.rank + 1..self.ranks).chain(0..self.rank)
    }

    #[inline]
    pub fn common(&self) -> &Common {
        // SAFETY: the segment starts with it, it holds only atomics, and zero is a value of each.
        unsafe { &*self.memory.address().cast() }
    }

    #[inline]
    pub fn desk(&self, rank: usize) -> &Desk {
        assert!(rank < self.ranks);
        // SAFETY: a desk for each rank follows the common part, and is made of atomics as that is.
        unsafe { &*self.memory.address().add(size_of::<Common>()).cast::<Desk>().add(rank) }
    }

    #[inline]
    pub fn header(&self, rank: usize, round: u64) -> &Header {
        &self.desk(rank).headers[round as usize % HEADERS]
    }

    #[inline]
    pub fn area(&self, ring: Ring) -> Area {
        self.rings[ring as usize].area
    }

    /// Where rank 0's area for the round lies, and the distance from there to the next rank's.
    #[inline]
    pub fn areas(&self, ring: Ring, round: u64) -> (*mut u8, usize) {
        let Placed { offset, stride, area } = self.rings[ring as usize];
        let turn = (round & (area.depth - 1)) as usize;
        (self.memory.address().wrapping_add(offset + turn * stride), area.depth as usize * stride)
    }

    pub fn queue(&self, sender: usize, receiver: usize) -> Queue<'_> {
        assert!(sender < self.ranks && receiver < self.ranks);
        let index = sender * self.ranks + receiver;
        // SAFETY: each ordered pair has its own aligned counters, which are atomics, with a ring behind them.
        unsafe {
            let start =
                self.memory.address().add(self.queues + index * (size_of::<Counters>() + self.queue_bytes));
            Queue::new(&*start.cast(), start.add(size_of::<Counters>()), self.queue_bytes)
        }
    }
}
