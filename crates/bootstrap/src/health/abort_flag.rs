//! One rank's failure cell, which every wait watches.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::{fmt, thread};

use crate::health::timeout::POLL_INTERVAL;
use crate::{Error, ErrorKind, Result, lock};

pub(crate) type Hook = Box<dyn Fn() + Send + Sync>;

/// Holds the first cause of a rank's failure. Clones share one cell, and a raised abort flag stays raised.
#[derive(Clone, Default)]
pub struct AbortFlag(Arc<Cell>);

#[derive(Default)]
struct Cell {
    /// Set after `cause`.
    raised: AtomicBool,
    cause: OnceLock<Error>,
    /// Empty once the abort flag is raised.
    hooks: Mutex<Vec<Hook>>,
    followers: Mutex<Vec<Weak<Cell>>>,
    /// Adds to a cause before it is recorded.
    annotate: OnceLock<Box<dyn Fn(Error) -> Error + Send + Sync>>,
}

impl AbortFlag {
    /// An abort flag that is not raised.
    pub fn new() -> Self {
        Self::default()
    }

    /// Records `cause` and runs the hooks on this thread, unless the abort flag is already raised.
    pub fn raise(&self, cause: Error) {
        let cause = match self.0.annotate.get() {
            Some(annotate) if !self.is_raised() => annotate(cause),
            _ => cause,
        };
        let hooks = {
            let mut hooks = lock(&self.0.hooks);
            if self.0.cause.set(cause.clone()).is_err() {
                return;
            }
            self.0.raised.store(true, Ordering::SeqCst);
            std::mem::take(&mut *hooks)
        };
        hooks.iter().for_each(|hook| hook());
        let followers = std::mem::take(&mut *lock(&self.0.followers));
        followers.iter().filter_map(Weak::upgrade).for_each(|cell| Self(cell).raise(cause.clone()));
    }

    /// Makes `leader` raise this abort flag, but not the other way round. A leader may outlive any number of followers.
    pub fn follow(&self, leader: &Self) {
        let mut followers = lock(&leader.0.followers);
        followers.retain(|follower| follower.strong_count() > 0);
        followers.push(Arc::downgrade(&self.0));
        drop(followers);
        leader.check().unwrap_or_else(|cause| self.raise(cause));
    }

    /// Whether the abort flag is raised; cheap enough for a spin loop.
    #[inline]
    pub fn is_raised(&self) -> bool {
        self.0.raised.load(Ordering::Relaxed)
    }

    /// The first cause, if the abort flag is raised.
    #[inline]
    pub fn check(&self) -> Result<()> {
        if self.is_raised() { Err(self.0.cause.wait().clone()) } else { Ok(()) }
    }

    /// Runs `hook` once when the abort flag is raised, or at once if it already is. A hook must not block.
    pub fn on_raise(&self, hook: Box<dyn Fn() + Send + Sync>) {
        let mut hooks = lock(&self.0.hooks);
        if self.is_raised() {
            drop(hooks);
            hook();
        } else {
            hooks.push(hook);
        }
    }

    /// Runs slow `work` that cannot watch the abort flag. If that is raised first, the work is left to finish alone.
    pub fn interrupt<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (sender, outcome) = mpsc::sync_channel(1);
        let thread =
            thread::Builder::new().name("unisono-helper".into()).spawn(move || _ = sender.send(work()));
        thread.map_err(|cause| Error::system("starting a thread", cause))?;
        loop {
            match outcome.recv_timeout(POLL_INTERVAL) {
                Ok(outcome) => return outcome,
                Err(RecvTimeoutError::Timeout) => self.check()?,
                Err(RecvTimeoutError::Disconnected) => {
                    return Err(Error::new(ErrorKind::Internal, "a thread panicked; please report this bug"));
                }
            }
        }
    }

    pub(crate) fn annotate_with(&self, annotate: impl Fn(Error) -> Error + Send + Sync + 'static) {
        let _ = self.0.annotate.set(Box::new(annotate));
    }

    /// Like [`on_raise`](Self::on_raise), for a hook that needs the cause.
    pub fn on_cause(&self, hook: impl Fn(Error) + Send + Sync + 'static) {
        // A strong reference would keep an abort flag that is never raised alive for ever.
        let cell = Arc::downgrade(&self.0);
        let cause = move || cell.upgrade()?.cause.get().cloned();
        self.on_raise(Box::new(move || _ = cause().map(&hook)));
    }
}

impl fmt::Debug for AbortFlag {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("AbortFlag").field(&self.0.cause.get()).finish()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicUsize;

    use super::*;

    #[test]
    fn the_first_cause_wins_and_each_hook_runs_once() {
        let abort_flag = AbortFlag::new();
        let runs = Arc::new(AtomicUsize::new(0));
        let counter = || -> Hook {
            let runs = runs.clone();
            Box::new(move || _ = runs.fetch_add(1, Ordering::Relaxed))
        };
        abort_flag.on_raise(counter());
        assert!(abort_flag.check().is_ok());
        abort_flag.raise(Error::new(ErrorKind::Aborted, "first"));
        abort_flag.raise(Error::new(ErrorKind::Remote, "second"));
        abort_flag.on_raise(counter());
        assert_eq!(abort_flag.check().unwrap_err().to_string(), "first");
        assert_eq!(runs.load(Ordering::Relaxed), 2);
    }

    #[test]
    fn an_abort_flag_ends_the_wait_for_slow_work() {
        let (abort_flag, (_never_sent, signal)) = (AbortFlag::new(), mpsc::channel::<()>());
        assert_eq!(abort_flag.interrupt(|| Ok(7)).unwrap(), 7);
        let raiser = abort_flag.clone();
        let outcome = abort_flag.interrupt(move || {
            raiser.raise(Error::new(ErrorKind::Aborted, "meanwhile"));
            Ok(signal.recv())
        });
        assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Aborted);
    }

    #[test]
    fn a_leader_raises_its_followers_and_forgets_those_that_have_gone() {
        let [leader, early, late, failing] = [(); 4].map(|()| AbortFlag::new());
        (0..100).for_each(|_| AbortFlag::new().follow(&leader));
        [&early, &failing].iter().for_each(|abort_flag| abort_flag.follow(&leader));
        assert_eq!(lock(&leader.0.followers).len(), 2);
        failing.raise(Error::new(ErrorKind::Remote, "its own"));
        assert!(!leader.is_raised() && !early.is_raised());
        leader.raise(Error::new(ErrorKind::Aborted, "the leader's"));
        late.follow(&leader);
        let causes = [early, late, failing].map(|abort_flag| abort_flag.check().unwrap_err().to_string());
        assert_eq!(causes, ["the leader's", "the leader's", "its own"]);
    }
}
