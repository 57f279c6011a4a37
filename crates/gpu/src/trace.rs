//! Reads the marks that kernels leave in a ring of host memory, if they were compiled for tracing.

use std::{
    mem::offset_of,
    sync::atomic::{AtomicU64, Ordering, fence},
};

use serde::{Deserialize, Serialize};
use unisono_bootstrap::{Result, now};
use unisono_plan::Signature;

use crate::{
    driver::{Gpu, Kernel, Launch, OwnedStream, PinnedMemory},
    layout::{self, Mark, Probe, TRACE_MARKS},
};

const MARKS: u64 = TRACE_MARKS as u64;

/// Something that a block of a kernel did. Trace files hold these as they are.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "mark", rename_all = "lowercase")]
pub enum KernelEvent {
    /// The block has started.
    Launch,
    /// It has begun its work on a collective.
    Item {
        /// The channel that it serves.
        channel: u8,
        /// The channel's round, which is the same on all ranks.
        round: u64,
        /// The call with its arguments.
        what: String,
    },
    /// Its peers are ready for a phase of the plan. Packets are awaited inside a phase.
    Phase {
        /// Counts from 0 in each round.
        phase: u64,
    },
    /// It has done a phase's steps.
    Wait,
    /// It has copied a piece of a send or a receive.
    Piece {
        /// Which of the pipes between the two ranks.
        channel: u8,
        /// The other rank.
        peer: u64,
        /// The piece's length.
        bytes: u64,
        /// Whether it went to the peer.
        sends: bool,
    },
    /// It has given up, because the communicator has failed.
    Abort,
    /// It has ended.
    End,
    /// Kernels have overwritten marks before they could be read.
    Lost {
        /// How many.
        marks: u64,
    },
}

/// A [`KernelEvent`] with its time on the machine's monotonic clock, in nanoseconds, and its block.
pub type KernelRecord = (u64, u8, KernelEvent);

/// One rank's ring.
pub struct KernelTrace {
    ring: PinnedMemory,
    /// From the GPU's clock to the machine's.
    clock_offset: u64,
    /// The marks that have been read or lost.
    taken: AtomicU64,
    /// The rank at each place.
    ranks: Vec<usize>,
}

impl KernelTrace {
    /// Tells the rank's kernels where the ring is, and compares the clocks.
    pub(crate) fn start(gpu: &Gpu, kernel: Kernel, state: u64, ranks: &[usize]) -> Result<Self> {
        let ring = PinnedMemory::allocate(gpu, MARKS as usize * size_of::<Mark>())?;
        let (stream, mut trace) =
            (OwnedStream::new(gpu)?, Self { ring, clock_offset: 0, taken: 0.into(), ranks: ranks.to_vec() });
        // The fastest of several launches brackets the GPU's time most tightly.
        let mut narrowest = u64::MAX;
        for _ in 0..8 {
            let (args, before) = (Probe { address: state, value: trace.ring.address() }, now());
            // SAFETY: these are the kernel's arguments, and the stream is waited for.
            unsafe {
                gpu.launch(kernel, stream.handle(), Launch { blocks: 1, threads: 1, overlap: false }, &args)
            }?;
            gpu.synchronize(stream.handle())?;
            let width = now() - before;
            if width < narrowest {
                let time = trace.word(0, offset_of!(Mark, time)).load(Ordering::Acquire);
                (narrowest, trace.clock_offset) = (width, (before + width / 2).wrapping_sub(time));
            }
        }
        Ok(trace)
    }

    /// The marks since the last call, which one thread makes at a time.
    pub fn take(&self) -> Vec<KernelRecord> {
        let (mut index, mut records, mut lost) = (self.taken.load(Ordering::Relaxed), Vec::new(), 0);
        while (records.len() as u64) < MARKS {
            let stamp = self.word(index, offset_of!(Mark, stamp));
            if stamp.load(Ordering::Acquire) <= index {
                break;
            }
            let record = self.read(index);
            fence(Ordering::Acquire);
            if stamp.load(Ordering::Relaxed) == index + 1 {
                records.extend((lost > 0).then_some((record.0, record.1, KernelEvent::Lost { marks: lost })));
                records.push(record);
                lost = 0;
            } else {
                lost += 1;
            }
            index += 1;
        }
        records.extend((lost > 0).then(|| (now(), 0, KernelEvent::Lost { marks: lost })));
        self.taken.store(index, Ordering::Relaxed);
        records
    }

    fn read(&self, index: u64) -> KernelRecord {
        let word = |field| self.word(index, field).load(Ordering::Relaxed);
        let [kind, channel, block, ..] = word(offset_of!(Mark, place)).to_le_bytes();
        let (number, words) =
            (word(offset_of!(Mark, number)), [0, 8].map(|at| word(offset_of!(Mark, words) + at)));
        let event = match kind.into() {
            layout::MARK_LAUNCH => KernelEvent::Launch,
            layout::MARK_ITEM => {
                KernelEvent::Item { channel, round: number, what: Signature::describe(words) }
            }
            layout::MARK_PHASE => KernelEvent::Phase { phase: number },
            layout::MARK_WAIT => KernelEvent::Wait,
            layout::MARK_PIECE => {
                // A mark that is being overwritten may hold anything.
                let peer = self.ranks.get(number as usize).map_or(number, |&rank| rank as u64);
                KernelEvent::Piece { channel, peer, bytes: words[0], sends: words[1] != 0 }
            }
            layout::MARK_ABORT => KernelEvent::Abort,
            _ => KernelEvent::End,
        };
        (word(offset_of!(Mark, time)).wrapping_add(self.clock_offset), block, event)
    }

    fn word(&self, index: u64, field: usize) -> &AtomicU64 {
        // SAFETY: callers name a word of a `Mark`, which lies in the ring, and kernels write those atomically.
        unsafe { &*self.ring.host().add((index % MARKS) as usize * size_of::<Mark>() + field).cast() }
    }
}
