//! Control calls: the barrier and the exchange of values on which set-up is built.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::TryLockError;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::control::runs::Runs;
use crate::health::timeout::{self, Missing};
use crate::segment::CHUNK_BYTES;
use crate::{Error, ErrorKind, Result, Session, Stopwatch, wire};

impl Session {
    /// Every rank's `value`, by rank.
    ///
    /// Like every control call, all ranks make it in the same order with the same `label`, one call at a time,
    /// and an error in it raises the abort flag. Values travel in postcard's format, which has no field names.
    pub fn all_gather<T: Serialize + DeserializeOwned>(&self, label: &str, value: &T) -> Result<Vec<T>> {
        self.control_call(format!("all_gather {label:?}"), |call| call.exchange(value))
    }

    /// Runs `body`, and fails the session if it fails, so that no peer is left waiting inside the call.
    pub(crate) fn control_call<T>(
        &self,
        name: String,
        body: impl FnOnce(&mut ControlCall) -> Result<T>,
    ) -> Result<T> {
        let misuse = |problem: &str| {
            let message = format!("{} called {name} {problem}", self.describe(self.rank()));
            Error::new(ErrorKind::InvalidUsage, message).blaming(self.rank())
        };
        if self.is_inherited() {
            return Err(misuse("in a forked child; a child must make a communicator of its own"));
        }
        self.check_now()?;
        let outcome = match self.round.try_lock() {
            Ok(mut round) => {
                body(&mut ControlCall { session: self, name: &name, near: self.near(), round: &mut round })
            }
            Err(TryLockError::WouldBlock) => Err(misuse("during another control call; make one at a time")),
            Err(TryLockError::Poisoned(_)) => Err(misuse("after a control call panicked")),
        };
        outcome.map_err(|error| self.fail(error))
    }
}

/// A control call in progress.
pub(crate) struct ControlCall<'a> {
    pub session: &'a Session,
    pub name: &'a str,
    /// The ranks on this machine.
    pub near: &'a [usize],
    pub round: &'a mut u64,
}

impl ControlCall<'_> {
    /// Gathers `value` from every rank, and checks that they are all in the same call.
    pub fn exchange<T: Serialize, Gathered: DeserializeOwned>(&mut self, value: &T) -> Result<Vec<Gathered>> {
        let message = postcard::to_stdvec(&(self.name, value)).map_err(|cause| {
            Error::new(ErrorKind::Internal, format!("cannot encode the value of {}: {cause}", self.name))
        })?;
        let near = self.exchange_nearby(&message)?;
        let parts =
            near.iter().map(|message| postcard::take_from_bytes::<&[u8]>(message).unwrap_or_default());
        let (names, values): (Vec<_>, Vec<_>) = parts.unzip();
        let known = [names, values].map(|parts| Runs::new(self.near.iter().copied().zip(parts)));
        let [names, values] = match &self.session.watched.mesh {
            Some(mesh) => self.exchange_between_machines(mesh, known)?,
            None => known,
        };
        self.compare_names(&names)?;
        let decode = |rank, value| {
            wire::decode(value).ok_or_else(|| {
                let (who, name) = (self.session.describe(rank), self.name);
                let message = format!("{who} gave {name} a value of another type; use one build on all");
                Error::new(ErrorKind::InvalidUsage, message).blaming(rank)
            })
        };
        values.iter().flat_map(|(ranks, value)| ranks.map(move |rank| decode(rank, value))).collect()
    }

    /// Waits until all ranks of this machine have come as far. What they wrote before is then visible.
    pub fn barrier(&mut self) -> Result<()> {
        let (segment, nap) = (self.session.segment(), timeout::nap(self.near.len()));
        self.barrier_with(|rings, _| {
            segment.sleep(rings, nap);
            Ok(())
        })
    }

    /// A barrier that passes the time in `idle`, which is told the segment's rings and the time waited.
    pub fn barrier_with(&mut self, mut idle: impl FnMut(u32, Duration) -> Result<()>) -> Result<()> {
        let (session, segment) = (self.session, self.session.segment());
        *self.round += 1;
        let everyone = *self.round * self.near.len() as u64;
        segment.slot(session.rank()).round.store(*self.round, Release);
        if segment.arrivals.fetch_add(1, AcqRel) + 1 == everyone {
            segment.ring();
            return Ok(());
        }
        let began = Stopwatch::start();
        loop {
            let rings = segment.rings();
            if segment.arrivals.load(Acquire) >= everyone {
                return Ok(());
            }
            session.check_now()?;
            self.judge_the_missing(began)?;
            idle(rings, began.elapsed())?;
        }
    }

    fn judge_the_missing(&self, began: Stopwatch) -> Result<()> {
        let (session, segment, round) = (self.session, self.session.segment(), *self.round);
        let is_behind = |rank: usize| segment.slot(rank).round.load(Acquire) < round;
        let missing: Vec<_> = self.near.iter().copied().filter(|&rank| is_behind(rank)).collect();
        // A rank may have arrived, passed and left since the list was made, hence the second look.
        if let Some(&gone) = missing.iter().find(|&&rank| session.has_left(rank) && is_behind(rank)) {
            return Err(session.departure(gone, &self.name));
        }
        self.judge_wait(&missing, began)
    }

    pub fn judge_wait(&self, missing: &[usize], began: Stopwatch) -> Result<()> {
        let (session, segment, round) = (self.session, self.session.segment(), *self.round);
        let stopped = missing.iter().find(|&&rank| session.silence(rank).is_some());
        let Some(&first) = stopped.or(missing.first()) else { return Ok(()) };
        let whom = || Missing::of(missing.iter().copied()).list(|rank| session.describe(rank));
        let first_to_warn = || segment.warned.fetch_max(round + 1, Relaxed) <= round;
        session.judge_wait(first, whom, &self.name, began.elapsed(), first_to_warn)
    }

    /// Moves one chunk from each rank of this machine per round, until a round in which no chunk is full.
    pub fn exchange_nearby(&mut self, mut unsent: &[u8]) -> Result<Vec<Vec<u8>>> {
        let mut messages = vec![Vec::new(); self.near.len()];
        loop {
            let (segment, parity) = (self.session.segment(), (*self.round % 2) as usize);
            let chunk = |rank| &segment.slot(rank).chunks[parity];
            chunk(self.session.rank()).write(unsent);
            unsent = unsent.get(CHUNK_BYTES..).unwrap_or_default();
            self.barrier()?;
            let mut more = false;
            for (message, &rank) in messages.iter_mut().zip(self.near) {
                more |= chunk(rank).bytes().len() == CHUNK_BYTES;
                message.extend(chunk(rank).bytes());
            }
            if !more {
                return Ok(messages);
            }
        }
    }

    fn compare_names(&self, names: &Runs) -> Result<()> {
        if names.iter().len() == 1 {
            return Ok(());
        }
        // The most common call is taken to be right, and among equals the lowest rank's.
        let mut votes = HashMap::new();
        names.iter().for_each(|(ranks, name)| *votes.entry(name).or_insert(0) += ranks.len());
        let firsts = || names.iter().map(|(ranks, name)| (ranks.start, name));
        let right = firsts().min_by_key(|(_, name)| Reverse(votes[name])).unwrap_or_default();
        let wrong = firsts().find(|&(_, name)| name != right.1).unwrap_or_default();
        let side = |(rank, name)| {
            format!("{} called {}", self.session.describe(rank), String::from_utf8_lossy(name))
        };
        let message =
            format!("{} but {}; make the same calls in the same order on all", side(wrong), side(right));
        Err(Error::new(ErrorKind::InvalidUsage, message).blaming(wrong.0))
    }
}
