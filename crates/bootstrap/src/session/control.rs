//! Control calls: the barrier and the exchange of values on which set-up is built.

use std::sync::TryLockError;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::health::timeout;
use crate::session::segment::CHUNK_BYTES;
use crate::{Error, ErrorKind, Result, Session, Stopwatch};

impl Session {
    /// Every rank's `value`, by rank.
    ///
    /// Like every control call, all ranks make it in the same order with the same `label`, one call at a time,
    /// and an error in it raises the abort flag. Values travel as JSON, so floats must be finite.
    pub fn all_gather<T: Serialize + DeserializeOwned>(&self, label: &str, value: &T) -> Result<Vec<T>> {
        self.control_call(format!("all_gather {label:?}"), |call| call.exchange(value))
    }

    /// Runs `body`, and fails the session if it fails, so that no peer is left waiting inside the call.
    pub(crate) fn control_call<T>(
        &self,
        name: String,
        body: impl FnOnce(&mut Call) -> Result<T>,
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
                body(&mut Call { session: self, name: &name, near: self.near_ranks(), round: &mut round })
            }
            Err(TryLockError::WouldBlock) => Err(misuse("during another control call; make one at a time")),
            Err(TryLockError::Poisoned(_)) => Err(misuse("after a control call panicked")),
        };
        outcome.map_err(|error| self.fail(error))
    }
}

/// A control call in progress.
pub(crate) struct Call<'a> {
    pub session: &'a Session,
    pub name: &'a str,
    /// The ranks on this machine.
    pub near: Vec<usize>,
    round: &'a mut u64,
}

impl Call<'_> {
    /// Gathers `value` from every rank, and checks that they are all in the same call.
    pub fn exchange<T: Serialize, Gathered: DeserializeOwned>(&mut self, value: &T) -> Result<Vec<Gathered>> {
        // The name comes first, on a line of its own: its label is quoted, so it holds no line break.
        let mut message = format!("{}\n", self.name).into_bytes();
        serde_json::to_writer(&mut message, value).map_err(|cause| {
            Error::new(ErrorKind::Internal, format!("cannot encode the value of {}: {cause}", self.name))
        })?;
        let near = self.exchange_nearby(&message)?;
        let messages = match &self.session.watched.mesh {
            Some(mesh) => self.exchange_between_machines(mesh, near)?,
            None => near,
        };
        let parts: Vec<_> =
            messages.iter().map(|message| message.split_once('\n').unwrap_or_default()).collect();
        self.compare_names(&parts.iter().map(|&(name, _)| name).collect::<Vec<_>>())?;
        let decode = |(rank, (name, value)): (usize, (&str, &str))| {
            serde_json::from_str(value).map_err(|cause| {
                let who = self.session.describe(rank);
                let message =
                    format!("{who} gave {name} a value of another type ({cause}); use one build on all");
                Error::new(ErrorKind::InvalidUsage, message).blaming(rank)
            })
        };
        parts.into_iter().enumerate().map(decode).collect()
    }

    /// Waits until all ranks of this machine have come as far. What they wrote before is then visible.
    pub fn barrier(&mut self) -> Result<()> {
        let (session, board) = (self.session, self.session.board());
        *self.round += 1;
        let everyone = *self.round * self.near.len() as u64;
        board.seats[session.rank()].round.store(*self.round, Release);
        if board.arrivals.fetch_add(1, AcqRel) + 1 == everyone {
            board.ring();
            return Ok(());
        }
        let began = Stopwatch::start();
        loop {
            let rings = board.rings();
            if board.arrivals.load(Acquire) >= everyone {
                return Ok(());
            }
            session.check_now()?;
            self.judge_the_missing(began)?;
            board.sleep(rings, timeout::nap(session.ranks()));
        }
    }

    fn judge_the_missing(&self, began: Stopwatch) -> Result<()> {
        let (session, board, round) = (self.session, self.session.board(), *self.round);
        let is_behind = |rank: usize| board.seats[rank].round.load(Acquire) < round;
        let missing: Vec<_> = self.near.iter().copied().filter(|&rank| is_behind(rank)).collect();
        // A rank may have arrived, passed and left since the list was made, hence the second look.
        if let Some(&gone) = missing.iter().find(|&&rank| session.has_left(rank) && is_behind(rank)) {
            return Err(session.departure(gone, &self.name));
        }
        self.judge_wait(&missing, began)
    }

    pub fn judge_wait(&self, missing: &[usize], began: Stopwatch) -> Result<()> {
        let (session, board, round) = (self.session, self.session.board(), *self.round);
        let stopped = missing.iter().find(|&&rank| session.silence(rank).is_some());
        let Some(&first) = stopped.or(missing.first()) else { return Ok(()) };
        let whom = || timeout::list(missing, |rank| session.describe(rank));
        let first_to_warn = || board.warned.fetch_max(round + 1, Relaxed) <= round;
        session.judge_wait(first, whom, &self.name, began.elapsed(), first_to_warn)
    }

    /// Moves one chunk from each rank of this machine per round, until a round in which no chunk is full.
    pub fn exchange_nearby(&mut self, mut unsent: &[u8]) -> Result<Vec<String>> {
        let mut messages = vec![Vec::new(); self.near.len()];
        loop {
            let chunks = &self.session.board().chunks[(*self.round % 2) as usize];
            chunks[self.session.rank()].write(unsent);
            unsent = unsent.get(CHUNK_BYTES..).unwrap_or_default();
            self.barrier()?;
            let mut more = false;
            for (message, &rank) in messages.iter_mut().zip(&self.near) {
                more |= chunks[rank].bytes().len() == CHUNK_BYTES;
                message.extend(chunks[rank].bytes());
            }
            if !more {
                return Ok(messages.iter().map(|message| String::from_utf8_lossy(message).into()).collect());
            }
        }
    }

    fn compare_names(&self, names: &[&str]) -> Result<()> {
        if names.iter().all(|name| *name == names[0]) {
            return Ok(());
        }
        // The most common call is taken to be right, and among equals the lowest rank's.
        let votes = |rank: usize| names.iter().filter(|name| **name == names[rank]).count();
        let right = (0..names.len()).rev().max_by_key(|&rank| votes(rank)).unwrap_or(0);
        let wrong = names.iter().position(|name| *name != names[right]).unwrap_or(0);
        let side = |rank: usize| format!("{} called {}", self.session.describe(rank), names[rank]);
        let message =
            format!("{} but {}; make the same calls in the same order on all", side(wrong), side(right));
        Err(Error::new(ErrorKind::InvalidUsage, message).blaming(wrong))
    }
}
