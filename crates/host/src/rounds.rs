//! One rank's passage through the rounds: posting, signalling, waiting for peers and reusing memory.
//!
//! Peers are places here. One whose header shows that it has started a round with the same digest has finished all
//! earlier rounds, which is how a rank learns that their areas and headers are free.

use std::fmt;
use std::sync::atomic::Ordering::Release;

use unisono_bootstrap::{Error, Result};
use unisono_net::connection::Label;
use unisono_plan::Signature;

use crate::mismatch::Mismatch;
use crate::segment::frames::Words;
use crate::segment::header::{Header, Notice};
use crate::segment::staging::Ring;
use crate::segment::{MOST_LEAD, Segment};
use crate::wait::Waiter;

pub(crate) struct Rounds {
    pub waiter: Waiter,
    /// The round that was posted last.
    round: u64,
    notice: Notice,
    /// By place: the last round in which its header was seen.
    seen: Box<[u64]>,
    /// No entry of `seen` is lower.
    floor: u64,
    /// By area of LL: the epoch of the flags in it.
    epochs: [u64; MOST_LEAD as usize],
}

impl Rounds {
    pub fn new(waiter: Waiter) -> Self {
        // Starting here, no look back goes below zero.
        let round = MOST_LEAD;
        let seen = vec![round; waiter.segment.places].into();
        Self { waiter, round, notice: Notice::default(), seen, floor: round, epochs: Default::default() }
    }

    #[inline]
    pub fn segment(&self) -> &Segment {
        &self.waiter.segment
    }

    #[inline]
    pub fn round(&self) -> u64 {
        self.round
    }

    #[inline]
    pub fn digest(&self) -> u64 {
        self.notice.digest
    }

    /// What this round's messages to other machines say in place of a header.
    pub fn label(&self) -> Label {
        let Notice { digest, call, signature, scalar, .. } = self.notice;
        Label { digest, call, words: signature, scalar }
    }

    /// A place's header for this round.
    #[inline]
    pub fn header(&self, place: usize) -> &Header {
        self.segment().header(place, self.round)
    }

    /// Sets what the following rounds will post.
    #[inline]
    pub fn begin_call(&mut self, signature: &Signature, scalar: u64, buffers: Option<[u64; 2]>) {
        let Notice { digest, call, .. } = self.notice;
        self.notice = Notice { digest, call: call + 1, signature: signature.to_words(), scalar, buffers };
    }

    /// Starts the next round, once its header and its area of `ring` are free.
    #[inline]
    pub fn begin_round(&mut self, ring: Ring) -> Result<()> {
        let (round, depth) = (self.round + 1, self.segment().area(ring).depth);
        if self.floor + depth <= round {
            self.raise_floor(round, depth)?;
        }
        self.round = round;
        if ring == Ring::LL {
            self.scrub();
        }
        self.notice.digest = digest_after(self.notice.digest, round, self.notice.signature);
        let segment = self.segment();
        self.header(segment.place).post(round, &self.notice);
        segment.entry(segment.place).round.0.store(round, Release);
        self.waiter.wake_all();
        Ok(())
    }

    /// Tells peers that this round's first `phases` are done.
    #[inline]
    pub fn signal(&self, phases: usize) {
        self.header(self.segment().place).signal(self.round, phases);
    }

    /// Waits until `peer` has done this round's first `phases`, in the same call as this rank.
    #[inline]
    pub fn wait_for(&mut self, peer: usize, phases: usize) -> Result<()> {
        if phases == 0 && self.seen[peer] == self.round {
            return Ok(());
        }
        self.wait_in(peer, self.round, phases, self.notice.digest)
    }

    /// Waits for each of `peers`, spinning on all at once so that their cache misses overlap.
    #[inline]
    pub fn wait_for_all(&mut self, peers: &[usize], phases: usize) -> Result<()> {
        if peers.len() > 1 {
            let has_reached = |peer| self.header(peer).has_reached(self.round, phases);
            self.waiter.spin(|| peers.iter().fold(true, |all, &peer| all & has_reached(peer)));
        }
        peers.iter().try_for_each(|&peer| self.wait_for(peer, phases))
    }

    /// Records that `peer` has shown this round's digest by other means than its header.
    #[inline]
    pub fn note_seen(&mut self, peer: usize) {
        self.seen[peer] = self.round;
    }

    /// Waits, as part of this call, for something that `peer` will write.
    #[inline]
    pub fn until(&self, peer: usize, is_ready: impl Fn() -> bool) -> Result<()> {
        if self.waiter.spin(&is_ready) {
            return Ok(());
        }
        self.waiter.poll_until(&[self.segment().ranks[peer]], self, &is_ready)
    }

    /// Leaves out rounds. Every rank must have finished all earlier ones.
    #[cfg(test)]
    pub fn skip(&mut self, rounds: u64) {
        self.round += rounds;
        self.seen.fill(self.round);
    }

    #[inline]
    fn wait_in(&mut self, peer: usize, round: u64, phases: usize, digest: u64) -> Result<()> {
        let header = self.segment().header(peer, round);
        self.until(peer, || header.has_reached(round, phases))?;
        if header.digest() != digest {
            return Err(self.disagreement(round));
        }
        self.seen[peer] = round;
        Ok(())
    }

    /// Makes sure that all ranks have finished the round `depth` before `round`.
    fn raise_floor(&mut self, round: u64, depth: u64) -> Result<()> {
        // Waiting for half the ring at once leaves a slower peer's headers alone most of the time.
        let target = round - depth / 2;
        let digest = self.segment().header(self.segment().place, target).digest();
        let mut floor = self.round;
        for peer in self.segment().peers() {
            if self.seen[peer] + depth <= round {
                self.wait_in(peer, target, 0, digest)?;
            }
            floor = floor.min(self.seen[peer]);
        }
        self.floor = floor;
        Ok(())
    }

    /// Clears this rank's area of flags from an earlier epoch, which could match this round's. Peers touch the
    /// area only after they have seen the round's header.
    fn scrub(&mut self) {
        let segment = &self.waiter.segment;
        let (area, epoch) = (segment.area(Ring::LL), Words::epoch(self.round));
        if std::mem::replace(&mut self.epochs[(self.round % area.depth) as usize], epoch) != epoch {
            let (first, distance) = segment.areas(Ring::LL, self.round);
            // SAFETY: it is this rank's area, and all ranks have finished the round that last used it.
            unsafe { first.add(segment.place * distance).write_bytes(0, segment.round_bytes(Ring::LL)) };
        }
    }

    #[cold]
    fn disagreement(&self, round: u64) -> Error {
        let mismatch = Mismatch::up_to(self.segment(), round).expect("both ranks have posted the round");
        mismatch.raise(&self.waiter.session, self.segment())
    }
}

/// Names the call in progress.
impl fmt::Display for Rounds {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "collective call {}, {}", self.notice.call, Signature::describe(self.notice.signature))
    }
}

/// Adds the signature of the round `number` to a digest.
#[inline]
fn digest_after(digest: u64, number: u64, [count, kinds]: [u64; 2]) -> u64 {
    mix(mix(digest.wrapping_add(number) ^ count) ^ kinds)
}

/// One to one, so that digests that differ in one input never agree.
#[inline]
fn mix(word: u64) -> u64 {
    let product = word.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ product >> 32
}
