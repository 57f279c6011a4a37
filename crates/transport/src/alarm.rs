//! One rank's failure cell, which every wait watches.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use crate::{Error, Result, lock};

pub(crate) type Hook = Box<dyn Fn() + Send + Sync>;

/// Holds the first cause of a rank's failure. Clones share one cell, and a raised alarm stays raised.
#[derive(Clone, Default)]
pub struct Alarm(Arc<Cell>);

#[derive(Default)]
struct Cell {
    /// Set after `cause`.
    raised: AtomicBool,
    cause: OnceLock<Error>,
    /// Empty once the alarm is raised.
    hooks: Mutex<Vec<Hook>>,
}

impl Alarm {
    /// An alarm that is not raised.
    pub fn new() -> Self {
        Self::default()
    }

    /// Records `cause` and runs the hooks on this thread, unless the alarm is already raised.
    pub fn raise(&self, cause: Error) {
        let hooks = {
            let mut hooks = lock(&self.0.hooks);
            if self.0.cause.set(cause).is_err() {
                return;
            }
            self.0.raised.store(true, Ordering::SeqCst);
            std::mem::take(&mut *hooks)
        };
        hooks.iter().for_each(|hook| hook());
    }

    /// Whether the alarm is raised; cheap enough for a spin loop.
    #[inline]
    pub fn is_raised(&self) -> bool {
        self.0.raised.load(Ordering::Relaxed)
    }

    /// The first cause, if the alarm is raised.
    #[inline]
    pub fn check(&self) -> Result<()> {
        if self.is_raised() { Err(self.0.cause.wait().clone()) } else { Ok(()) }
    }

    /// Runs `hook` once when the alarm is raised, or at once if it already is. A hook must not block.
    pub fn on_raise(&self, hook: Box<dyn Fn() + Send + Sync>) {
        let mut hooks = lock(&self.0.hooks);
        if self.is_raised() {
            drop(hooks);
            hook();
        } else {
            hooks.push(hook);
        }
    }

    /// Like [`on_raise`](Self::on_raise), for a hook that needs the cause.
    pub fn on_cause(&self, hook: impl Fn(Error) + Send + Sync + 'static) {
        // A strong reference would keep an alarm that is never raised alive for ever.
        let cell = Arc::downgrade(&self.0);
        let cause = move || cell.upgrade()?.cause.get().cloned();
        self.on_raise(Box::new(move || _ = cause().map(&hook)));
    }
}

impl fmt::Debug for Alarm {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Alarm").field(&self.0.cause.get()).finish()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicUsize;

    use super::*;
    use crate::ErrorKind;

    #[test]
    fn the_first_cause_wins_and_each_hook_runs_once() {
        let alarm = Alarm::new();
        let runs = Arc::new(AtomicUsize::new(0));
        let counter = || -> Hook {
            let runs = runs.clone();
            Box::new(move || _ = runs.fetch_add(1, Ordering::Relaxed))
        };
        alarm.on_raise(counter());
        assert!(alarm.check().is_ok());
        alarm.raise(Error::new(ErrorKind::Aborted, "first"));
        alarm.raise(Error::new(ErrorKind::Remote, "second"));
        alarm.on_raise(counter());
        assert_eq!(alarm.check().unwrap_err().to_string(), "first");
        assert_eq!(runs.load(Ordering::Relaxed), 2);
    }
}
