//! The cache line in which a rank describes one round and signals its progress through it.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::shared::AtomicU64;

/// Enough for the phases of a ring of the most ranks, on every channel. The rounds above them wrap around.
const PHASE_BITS: u32 = 18;

/// What a rank says at the start of a round.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Notice {
    /// Stands for the signatures of this round and all earlier ones.
    pub digest: u64,
    /// Counts the communicator's collectives from 1.
    pub call: u64,
    pub signature: [u64; 2],
    pub scalar: u64,
    /// The addresses of the input and the output, if all peers may use them in place.
    pub buffers: Option<[u64; 2]>,
}

/// Written by its owner alone. Processors fetch lines in pairs, hence the alignment.
#[derive(Default)]
#[repr(C, align(128))]
pub(crate) struct Header {
    /// The round, and how many of its phases are done. It only grows, and it publishes the other fields.
    progress: AtomicU64,
    digest: AtomicU64,
    /// The call's number, above a bit that says whether `buffers` is on offer.
    call: AtomicU64,
    signature: [AtomicU64; 2],
    scalar: AtomicU64,
    buffers: [AtomicU64; 2],
}

impl Header {
    #[inline]
    pub fn post(&self, round: u64, notice: &Notice) {
        self.digest.store(notice.digest, Relaxed);
        self.call.store(notice.call << 1 | u64::from(notice.buffers.is_some()), Relaxed);
        self.scalar.store(notice.scalar, Relaxed);
        for word in 0..2 {
            self.signature[word].store(notice.signature[word], Relaxed);
            self.buffers[word].store(notice.buffers.unwrap_or_default()[word], Relaxed);
        }
        self.signal(round, 0);
    }

    /// Publishes all that the owner wrote in the round's first `phases`, and says that it has read all it will.
    #[inline]
    pub fn signal(&self, round: u64, phases: usize) {
        self.progress.store(round << PHASE_BITS | phases as u64, Release);
    }

    #[inline]
    pub fn has_reached(&self, round: u64, phases: usize) -> bool {
        self.progress.load(Acquire).wrapping_sub(round << PHASE_BITS | phases as u64) as i64 >= 0
    }

    /// The notice, if it is that of `round`.
    pub fn notice_of(&self, round: u64) -> Option<Notice> {
        ((self.progress.load(Acquire) ^ round << PHASE_BITS) >> PHASE_BITS == 0).then(|| Notice {
            digest: self.digest(),
            call: self.call.load(Relaxed) >> 1,
            signature: self.signature.each_ref().map(|word| word.load(Relaxed)),
            scalar: self.scalar(),
            buffers: self.buffers(),
        })
    }

    #[inline]
    pub fn digest(&self) -> u64 {
        self.digest.load(Relaxed)
    }

    #[inline]
    pub fn scalar(&self) -> u64 {
        self.scalar.load(Relaxed)
    }

    #[inline]
    pub fn buffers(&self) -> Option<[u64; 2]> {
        (self.call.load(Relaxed) & 1 == 1).then(|| self.buffers.each_ref().map(|word| word.load(Relaxed)))
    }
}
