//! How ranks that take turns on a GPU wait: in the stream, where waiting does not hold the card.
//!
//! A graph fixes the value that a stream awaits, so these flags are set and cleared, not counted. They
//! are in host memory, so that an abort can release them without the GPU.

use std::{
    sync::atomic::{AtomicU32, Ordering},
    time::{Duration, Instant},
};

use unisono_bootstrap::{Result, Session};

use super::links::PinnedShared;
use crate::{
    driver::{Gpu, MemoryOperation, Stream},
    layout::{COUNTER_BYTES, FLAG_CLEAR, FLAG_SET},
};

/// A few turns of every process. A peer that is later than this may be waiting for the caller.
const LONGEST_WAIT: Duration = Duration::from_millis(15);

/// A bell for each rank, and then a flag from each rank to each other. A rank's flag to itself counts the
/// eager calls whose last meeting it has passed.
pub struct StreamFlags {
    shared: PinnedShared,
    rank: usize,
    ranks: usize,
    last_meetings: AtomicU32,
    /// Holds a stream until every rank's has reached its own meeting.
    meeting: Vec<MemoryOperation>,
    /// Holds a stream until one of its transfers can advance or all have ended, and then silences the bell.
    await_bell: [MemoryOperation; 2],
}

impl StreamFlags {
    pub fn new(session: &Session, gpu: &Gpu) -> Result<Self> {
        let (rank, ranks) = (session.rank(), session.ranks());
        let shared =
            PinnedShared::new(session, gpu, "stream flags", (ranks + 1) * ranks * COUNTER_BYTES as usize)?;
        let base = shared.pinning.address();
        let address = |index: usize| base + index as u64 * u64::from(COUNTER_BYTES);
        let wait = |index, mask| MemoryOperation::AwaitBits { address: address(index), mask };
        let write = |index, value| MemoryOperation::Write { address: address(index), value };
        let await_bell = [wait(rank, FLAG_SET), write(rank, FLAG_CLEAR)];
        let mut flags =
            Self { shared, rank, ranks, last_meetings: AtomicU32::new(0), meeting: Vec::new(), await_bell };

        let (outgoing, incoming) = (|peer| flags.index(rank, peer), |peer| flags.index(peer, rank));
        // A flag is set only after its receiver has cleared it, or the clearing could undo it.
        let announce = flags
            .peers()
            .flat_map(|peer| [wait(outgoing(peer), FLAG_CLEAR), write(outgoing(peer), FLAG_SET)]);
        let hear = flags.peers().map(|peer| wait(incoming(peer), FLAG_SET));
        let clear = flags.peers().map(|peer| write(incoming(peer), FLAG_CLEAR));
        flags.meeting = announce.chain(hear).chain(clear).collect();
        flags
            .peers()
            .for_each(|peer| flags.word(flags.index(rank, peer)).store(FLAG_CLEAR, Ordering::Release));
        Ok(flags)
    }

    /// Queues a meeting. A call's last is counted if the caller may [wait for it](Self::await_meetings).
    pub fn meet(&self, gpu: &Gpu, stream: Stream, is_counted: bool) -> Result<()> {
        gpu.memory_operations(stream, &self.meeting)?;
        if !is_counted {
            return Ok(());
        }
        let address = self.bells() + self.index(self.rank, self.rank) as u64 * u64::from(COUNTER_BYTES);
        let value = self.last_meetings.fetch_add(1, Ordering::Relaxed).wrapping_add(1);
        gpu.memory_operations(stream, &[MemoryOperation::Write { address, value }])
    }

    /// Queues a wait for the bell, unless this is a group's first launch, and then silences it.
    pub fn await_bell(&self, gpu: &Gpu, stream: Stream, is_first: bool) -> Result<()> {
        gpu.memory_operations(stream, &self.await_bell[is_first.into()..])
    }

    /// Holds the caller for a short while, until the stream has passed the meetings that were queued.
    ///
    /// A stream that waits for a peer hands the GPU over at once, unless another stream of its process waits for
    /// it: then the process keeps the GPU idle for its whole turn. Frameworks queue such a wait soon after each
    /// call, so it is best that the call waits for nobody by then.
    pub fn await_meetings(&self) {
        let (passed, began) = (self.word(self.index(self.rank, self.rank)), Instant::now());
        let queued = self.last_meetings.load(Ordering::Relaxed);
        while passed.load(Ordering::Relaxed) != queued && began.elapsed() < LONGEST_WAIT {
            std::thread::yield_now();
        }
    }

    pub fn bells(&self) -> u64 {
        self.shared.pinning.address()
    }

    fn peers(&self) -> impl Iterator<Item = usize> + use<> {
        (self.rank + 1..self.ranks).chain(0..self.rank)
    }

    fn index(&self, from: usize, to: usize) -> usize {
        (from + 1) * self.ranks + to
    }

    fn word(&self, index: usize) -> &AtomicU32 {
        // SAFETY: the word lies in the segment, is aligned, and is only ever written whole.
        unsafe { &*self.shared.memory.address().add(index * COUNTER_BYTES as usize).cast() }
    }

    /// Whether this rank's stream is at a meeting to which `peer` has not come.
    pub fn awaits(&self, peer: usize) -> bool {
        let state = |from, to| self.word(self.index(from, to)).load(Ordering::Relaxed);
        peer != self.rank && state(self.rank, peer) == FLAG_SET && state(peer, self.rank) == FLAG_CLEAR
    }

    /// Ends the wait that this rank's stream is in. Its next writes undo that, so an abort repeats it.
    pub fn release(&self) {
        let flags = self.peers().flat_map(|peer| [self.index(self.rank, peer), self.index(peer, self.rank)]);
        flags
            .chain([self.rank])
            .for_each(|index| self.word(index).store(FLAG_CLEAR | FLAG_SET, Ordering::Release));
    }
}
