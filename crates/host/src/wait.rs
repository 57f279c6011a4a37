//! Waiting for peers: spin, then yield, then sleep, and give up when the wait can never end.
//!
//! A rank that signals looks for sleepers without a fence, so it can miss one that lies down in that very
//! moment. A sleeper's first nap is short for that reason. By its end, either the signal or the sleeper is visible.

use std::cell::Cell;
use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use rustix::thread::futex::{self, Flags};
use rustix::thread::sched_getcpu;
use unisono_bootstrap::{Error, Result, Session, Stopwatch};

use crate::mismatch;
use crate::segment::Segment;

/// About 100 microseconds, in which a peer gets through a round of the largest size.
const LOOKS: u32 = 3000;
const YIELDING: Duration = Duration::from_millis(2);
const FIRST_NAP: Duration = Duration::from_millis(1);
const NAP: Duration = Duration::from_millis(100);

/// The values of a bell, beside 1 more than the one peer that is awaited.
const AWAKE: u32 = 0;
const AWAITS_SEVERAL: u32 = u32::MAX;

/// One rank's view of its communicator, with the means to wait in it.
pub(crate) struct Waiter {
    pub session: Arc<Session>,
    pub segment: Arc<Segment>,
    /// Whether the ranks outnumber their cores.
    crowded: bool,
    /// How often a wait looks before it yields.
    looks: Cell<u32>,
}

impl Waiter {
    pub fn new(session: Arc<Session>, segment: Arc<Segment>, crowded: bool) -> Self {
        let weak = Arc::downgrade(&segment);
        session
            .abort_flag()
            .on_raise(Box::new(move || _ = weak.upgrade().inspect(|own| ring(own, own.rank))));
        Self { session, segment, crowded, looks: Cell::new(if crowded { 1 } else { LOOKS }) }
    }

    /// Waits until one of `peers` has made `is_ready` true.
    #[inline]
    pub fn until(&self, peers: &[usize], what: &dyn Display, is_ready: impl Fn() -> bool) -> Result<()> {
        if self.spin(&is_ready) { Ok(()) } else { self.linger(peers, what, &is_ready) }
    }

    /// The first stage of a wait alone. Says whether `is_ready` came true.
    #[inline]
    pub fn spin(&self, is_ready: impl Fn() -> bool) -> bool {
        for _ in 0..self.looks.get() {
            if is_ready() {
                return true;
            }
            std::hint::spin_loop();
        }
        false
    }

    /// Wakes the ranks that await this one alone. It follows each signal in a collective.
    #[inline]
    pub fn wake_all(&self) {
        if self.segment.common().sleepers.0.load(Relaxed) != 0 {
            self.ring_for_sleepers();
        }
    }

    /// Wakes `peer` if it may be waiting for this rank.
    #[inline]
    pub fn wake(&self, peer: usize) {
        let awaited = self.segment.common().bells[peer].load(Relaxed);
        if awaited == AWAITS_SEVERAL || awaited == self.segment.rank as u32 + 1 {
            ring(&self.segment, peer);
        }
    }

    /// Raises the abort flag and returns its first cause.
    #[cold]
    pub fn fail(&self, error: Error) -> Error {
        self.session.abort_flag().raise(error.clone());
        self.session.abort_flag().check().err().unwrap_or(error)
    }

    #[cold]
    fn ring_for_sleepers(&self) {
        let Segment { rank, .. } = *self.segment;
        for peer in self.segment.peers() {
            if self.segment.common().bells[peer].load(Relaxed) == rank as u32 + 1 {
                ring(&self.segment, peer);
            }
        }
    }

    #[cold]
    fn linger(&self, peers: &[usize], what: &dyn Display, is_ready: &dyn Fn() -> bool) -> Result<()> {
        let began = Instant::now();
        while began.elapsed() < YIELDING {
            self.give_way();
            if is_ready() {
                return Ok(());
            }
        }
        let common = self.segment.common();
        common.sleepers.0.fetch_add(1, SeqCst);
        let outcome = self.sleep(peers, what, is_ready);
        common.bells[self.segment.rank].store(AWAKE, Relaxed);
        common.sleepers.0.fetch_sub(1, Relaxed);
        outcome
    }

    /// Yields. Even with cores to spare, the scheduler may put two ranks on one, where a spin only delays the peer.
    fn give_way(&self) {
        if self.crowded {
            return std::thread::yield_now();
        }
        let (yielded, core) = (&self.segment.common().yielded.0, sched_getcpu() as u32 + 1);
        let is_shared = self.segment.peers().any(|peer| yielded[peer].load(Relaxed) == core);
        self.looks.set(if is_shared { 1 } else { LOOKS });
        yielded[self.segment.rank].store(core, Relaxed);
        std::thread::yield_now();
        yielded[self.segment.rank].store(0, Relaxed);
    }

    fn sleep(&self, peers: &[usize], what: &dyn Display, is_ready: &dyn Fn() -> bool) -> Result<()> {
        let bell = &self.segment.common().bells[self.segment.rank];
        let awaited = if let &[peer] = peers { peer as u32 + 1 } else { AWAITS_SEVERAL };
        let (began, mut warned) = (Stopwatch::start(), false);
        loop {
            let nap = if bell.swap(awaited, SeqCst) == awaited { NAP } else { FIRST_NAP };
            let departed = peers.iter().find(|&&peer| self.session.has_left(peer));
            if is_ready() {
                return Ok(());
            }
            if let Some(error) = mismatch::find(&self.segment, |rank| self.session.describe(rank)) {
                return Err(self.fail(error));
            }
            if let Some(&peer) = departed {
                return Err(self.fail(self.session.departure(peer, what)));
            }
            self.session.late(peers[0], what, began.elapsed(), &mut warned)?;
            // However it ends, the loop looks again.
            let _ = futex::wait(
                bell,
                Flags::empty(),
                awaited,
                self.session.poll_interval(nap).try_into().ok().as_ref(),
            );
        }
    }
}

fn ring(segment: &Segment, rank: usize) {
    let bell = &segment.common().bells[rank];
    if bell.swap(AWAKE, SeqCst) != AWAKE {
        // It fails only for a bad address.
        let _ = futex::wake(bell, Flags::empty(), 1);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicUsize;

    use rustix::thread::{CpuSet, sched_setaffinity};
    use unisono_bootstrap::{Join, UniqueId};

    use super::*;

    #[test]
    fn ranks_spin_only_while_they_do_not_take_turns_on_a_core() {
        let (id, turns, mut core) = (UniqueId::new().unwrap(), AtomicUsize::new(0), CpuSet::new());
        core.set(sched_getcpu());
        let rank = |rank: usize| {
            let session = Arc::new(Session::join(Join::new(id, rank, 2)).unwrap());
            let waiter = Waiter::new(session.clone(), Arc::new(Segment::new(&session).unwrap()), false);
            sched_setaffinity(None, &core).unwrap();
            let mut fewest_looks = LOOKS;
            for turn in (rank..200).step_by(2) {
                waiter.until(&[1 - rank], &"its turn", || turns.load(SeqCst) == turn).unwrap();
                fewest_looks = fewest_looks.min(waiter.looks.get());
                turns.store(turn + 1, SeqCst);
                waiter.wake_all();
            }
            session.all_gather("turns taken", &()).unwrap();
            assert_eq!(fewest_looks, 1);
            if rank == 0 {
                waiter.give_way();
                assert_eq!(waiter.looks.get(), LOOKS);
            }
        };
        std::thread::scope(|scope| _ = [0, 1].map(|number| scope.spawn(move || rank(number))));
    }
}
