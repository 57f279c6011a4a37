//! Waiting for peers: spin, then yield, then sleep, serve the network meanwhile, and give up when the wait can
//! never end.
//!
//! A rank that signals looks for sleepers without a fence, so it can miss one that lies down in that very
//! moment. A sleeper's first nap is short for that reason. By its end, either the signal or the sleeper is visible.

use std::cell::Cell;
use std::fmt::Display;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use rustix::thread::futex::{self, Flags};
use rustix::thread::sched_getcpu;
use unisono_bootstrap::{Result, Session, Stopwatch};

use crate::mismatch::Mismatch;
use crate::network::Network;
use crate::segment::Segment;

/// About 100 microseconds, in which a peer gets through a round of the largest size.
const LOOKS: u32 = 3000;
/// Between two polls of the network, each of which costs far more than a look.
const LOOKS_PER_POLL: u32 = 64;
const SPINNING: Duration = Duration::from_micros(100);
const YIELDING: Duration = Duration::from_millis(2);
const FIRST_NAP: Duration = Duration::from_millis(1);
const NAP: Duration = Duration::from_millis(100);
/// A sleeper wakes either for its doorbell or for the network. One that needs both naps for this share of its wait.
const NAP_SHARE: u32 = 8;
/// Data of a rank that has left another machine may still be on its way, for as long as some of it keeps coming.
const TRAILING: Duration = Duration::from_millis(200);

/// The values of a doorbell, beside 1 more than the one place that is awaited.
const AWAKE: u32 = 0;
const AWAITS_SEVERAL: u32 = u32::MAX;

/// One rank's view of its communicator, with the means to wait in it.
pub(crate) struct Waiter {
    /// `None` on one machine.
    pub network: Option<Rc<Network>>,
    pub session: Arc<Session>,
    pub segment: Arc<Segment>,
    /// Whether the ranks outnumber their cores.
    oversubscribed: bool,
    /// How often a wait looks before it yields.
    looks: Cell<u32>,
}

impl Waiter {
    pub fn new(
        session: Arc<Session>,
        segment: Arc<Segment>,
        network: Option<Rc<Network>>,
        oversubscribed: bool,
    ) -> Self {
        let weak = Arc::downgrade(&segment);
        session
            .abort_flag()
            .on_raise(Box::new(move || _ = weak.upgrade().inspect(|own| ring(own, own.place))));
        let waiter = Self { network, session, segment, oversubscribed, looks: Cell::new(0) };
        waiter.set_looks(oversubscribed);
        waiter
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

    /// Wakes the rank at a place if it may be waiting for this one.
    #[inline]
    pub fn wake(&self, peer: usize) {
        let awaited = self.segment.entry(peer).doorbell.0.load(Relaxed);
        if awaited == AWAITS_SEVERAL || awaited == self.segment.place as u32 + 1 {
            ring(&self.segment, peer);
        }
    }

    /// The stages after the [spin](Self::spin). Waits until one of the `ranks` has made `is_ready` true.
    #[inline(never)]
    pub fn poll_until(&self, ranks: &[usize], what: &dyn Display, is_ready: &dyn Fn() -> bool) -> Result<()> {
        if is_ready() {
            return Ok(());
        }
        let is_near =
            self.network.is_none() || ranks.iter().all(|&rank| self.segment.place_of(rank).is_some());
        let mut wait = Wait { ranks, what, is_ready, is_near, since: None, warned: false };
        let mut moved = None;
        loop {
            let has_moved = self.poll(&wait)?;
            if is_ready() {
                return Ok(());
            }
            let now = Instant::now();
            let idle = now - *if has_moved { moved.insert(now) } else { moved.get_or_insert(now) };
            if idle >= YIELDING {
                let sleepers = &self.segment.common().sleepers.0;
                sleepers.fetch_add(1, SeqCst);
                let outcome = self.sleep(&mut wait);
                self.segment.entry(self.segment.place).doorbell.0.store(AWAKE, Relaxed);
                sleepers.fetch_sub(1, Relaxed);
                (moved, _) = (None, outcome?);
            } else if self.network.is_none() || self.looks.get() == 1 || idle >= SPINNING {
                self.give_way();
            } else if is_near {
                self.spin(is_ready);
            }
            if is_ready() {
                return Ok(());
            }
        }
    }

    #[cold]
    fn ring_for_sleepers(&self) {
        let segment = &*self.segment;
        let awaits_this =
            |&peer: &usize| segment.entry(peer).doorbell.0.load(Relaxed) == segment.place as u32 + 1;
        segment.peers().filter(awaits_this).for_each(|peer| ring(segment, peer));
    }

    fn set_looks(&self, shares_core: bool) {
        let most = if self.network.is_some() { LOOKS_PER_POLL } else { LOOKS };
        self.looks.set(if shares_core { 1 } else { most });
    }

    /// Says whether the network has moved.
    fn poll(&self, wait: &Wait) -> Result<bool> {
        let Some(network) = &self.network else { return Ok(false) };
        self.session.abort_flag().check()?;
        network.poll(Some(wait.ranks[0]).filter(|_| wait.ranks.len() == 1 && !wait.is_near))
    }

    /// Yields. Even with cores to spare, the scheduler may put two ranks on one, where a spin only delays the peer.
    fn give_way(&self) {
        if self.oversubscribed {
            return std::thread::yield_now();
        }
        let (yielded, core) = (|place| &self.segment.entry(place).yielded.0, sched_getcpu() as u32 + 1);
        self.set_looks(self.segment.peers().any(|peer| yielded(peer).load(Relaxed) == core));
        yielded(self.segment.place).store(core, Relaxed);
        std::thread::yield_now();
        yielded(self.segment.place).store(0, Relaxed);
    }

    /// Returns once the wait is over, or the network has moved.
    fn sleep(&self, wait: &mut Wait) -> Result<()> {
        let (session, segment) = (&*self.session, &*self.segment);
        let only_place = if let &[rank] = wait.ranks { segment.place_of(rank) } else { None };
        let awaited = only_place.map_or(AWAITS_SEVERAL, |place| place as u32 + 1);
        let (doorbell, asleep) = (&segment.entry(segment.place).doorbell.0, Stopwatch::start());
        let needs_both =
            self.network.is_some() && wait.ranks.iter().any(|&rank| segment.place_of(rank).is_some());
        loop {
            let nap = if doorbell.swap(awaited, SeqCst) == awaited { NAP } else { FIRST_NAP };
            let is_silent = |rank| asleep.elapsed() >= TRAILING || segment.place_of(rank).is_some();
            let departed = wait.ranks.iter().find(|&&rank| session.has_left(rank) && is_silent(rank));
            let has_moved = self.poll(wait);
            if (wait.is_ready)() {
                return has_moved.map(drop);
            }
            if let Some(mismatch) = Mismatch::find(segment) {
                return Err(mismatch.raise(session, segment));
            }
            let waited = wait.since.get_or_insert_with(Stopwatch::start).elapsed();
            let has_moved = has_moved?;
            if let Some(&peer) = departed.filter(|_| !has_moved) {
                return Err(session.fail(session.departure(peer, wait.what)));
            }
            session.late(wait.ranks[0], wait.what, waited, &mut wait.warned)?;
            let share = if needs_both { (YIELDING + asleep.elapsed()) / NAP_SHARE } else { NAP };
            let nap = session.poll_interval(nap.min(share));
            match &self.network {
                _ if has_moved => return Ok(()),
                Some(network) if !wait.is_near => network.connections.borrow_mut().sleep(nap)?,
                // However it ends, the loop looks again.
                _ => _ = futex::wait(doorbell, Flags::empty(), awaited, nap.try_into().ok().as_ref()),
            }
        }
    }
}

/// A wait that its spin has not ended.
struct Wait<'a> {
    ranks: &'a [usize],
    what: &'a dyn Display,
    is_ready: &'a dyn Fn() -> bool,
    /// Whether all of the ranks are on this machine.
    is_near: bool,
    /// When it first slept.
    since: Option<Stopwatch>,
    warned: bool,
}

fn ring(segment: &Segment, place: usize) {
    let doorbell = &segment.entry(place).doorbell.0;
    if doorbell.swap(AWAKE, SeqCst) != AWAKE {
        // It fails only for a bad address.
        let _ = futex::wake(doorbell, Flags::empty(), 1);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicUsize;

    use rustix::thread::{CpuSet, sched_setaffinity};
    use unisono_bootstrap::{Join, UniqueId};
    use unisono_plan::Topology;

    use super::*;

    #[test]
    fn ranks_spin_only_while_they_do_not_take_turns_on_a_core() {
        let (id, turns, mut core) = (UniqueId::new().unwrap(), AtomicUsize::new(0), CpuSet::new());
        core.set(sched_getcpu());
        let rank = |rank: usize| {
            let session = Arc::new(Session::join(Join::new(id, rank, 2)).unwrap());
            let segment = Segment::new(&session, &crate::model(Topology::one_machine(2), "")).unwrap();
            let waiter = Waiter::new(session.clone(), segment.into(), None, false);
            sched_setaffinity(None, &core).unwrap();
            let mut fewest_looks = LOOKS;
            for turn in (rank..200).step_by(2) {
                waiter.poll_until(&[1 - rank], &"its turn", &|| turns.load(SeqCst) == turn).unwrap();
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
