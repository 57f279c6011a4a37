//! Waiting for pipes: spin, then yield, then sleep, and all the while serve the link.

use std::fmt::Display;
use std::time::{Duration, Instant};

use unisono_bootstrap::{Result, Stopwatch};

use super::pipes::Pipes;

const SPINNING: Duration = Duration::from_micros(100);
const YIELDING: Duration = Duration::from_millis(2);
/// Nothing wakes a sleeper for an abort flag or a departure.
const NAP: Duration = Duration::from_millis(50);
/// Data of a peer that has left may still be on its way, for as long as some of it keeps coming.
const TRAILING: Duration = Duration::from_millis(200);
/// A look at shared memory costs far less than one at the link.
const LOOKS_PER_POLL: u32 = 64;

impl Pipes {
    /// Waits until one of `peers` has made `is_ready` true.
    #[inline]
    pub fn until(
        &mut self,
        peers: &[usize],
        what: &dyn Display,
        is_ready: impl Fn(&Self) -> bool,
    ) -> Result<()> {
        if is_ready(self) { Ok(()) } else { self.linger(peers, what, &is_ready) }
    }

    /// Waits until the link needs neither the sources of its writes nor this thread.
    #[inline]
    pub fn settle(&mut self, what: &dyn Display) -> Result<()> {
        while let Some(&peer) = self.unsent.first() {
            self.until(&[peer], what, |pipes| pipes.unsent.first() != Some(&peer))?;
        }
        self.until(&[self.last_told], what, |pipes| pipes.link.is_flushed())
    }

    fn linger(
        &mut self,
        peers: &[usize],
        what: &dyn Display,
        is_ready: &dyn Fn(&Self) -> bool,
    ) -> Result<()> {
        let is_near = peers.iter().all(|&peer| self.nearby.holds(peer));
        let awaited = if let &[peer] = peers { Some(peer).filter(|_| !is_near) } else { None };
        let (mut last_move, mut began, mut warned) = (None, None, false);
        loop {
            let looks = if is_near && !self.is_crowded { LOOKS_PER_POLL } else { 0 };
            if (0..looks).inspect(|_| std::hint::spin_loop()).any(|_| is_ready(self)) {
                return Ok(());
            }
            let has_moved = self.poll(awaited)?;
            if is_ready(self) {
                return Ok(());
            }
            self.session.abort_flag().check()?;
            let now = Instant::now();
            let last_move = last_move.get_or_insert(now);
            if has_moved {
                *last_move = now;
            } else if now - *last_move >= YIELDING {
                let began = began.get_or_insert_with(Stopwatch::start);
                if self.sleep(peers, what, now - *last_move, is_ready)? {
                    *last_move = Instant::now();
                }
                if !is_ready(self) {
                    self.session.late(peers[0], what, began.elapsed(), &mut warned)?;
                }
            } else if self.is_crowded || now - *last_move >= SPINNING {
                std::thread::yield_now();
            }
        }
    }

    /// Says whether anything has happened.
    #[cold]
    fn sleep(
        &mut self,
        peers: &[usize],
        what: &dyn Display,
        idle: Duration,
        is_ready: &dyn Fn(&Self) -> bool,
    ) -> Result<bool> {
        let departed = peers.iter().copied().find(|&peer| self.session.has_left(peer) && idle >= TRAILING);
        if self.poll(None)? || is_ready(self) {
            return Ok(true);
        }
        if let Some(peer) = departed {
            // The poll has found nothing more of what it sent.
            return Err(self.session.departure(peer, what));
        }
        let nap = self.session.poll_interval(NAP);
        self.nearby.set_sleeping(true);
        let outcome = if is_ready(self) { Ok(()) } else { self.link.sleep(Some(self.nearby.bell()), nap) };
        self.nearby.set_sleeping(false);
        outcome.and_then(|()| self.poll(None))
    }
}
