//! The policy for slow waits: a warning first, an error at the timeout.

use std::fmt::Display;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Error, ErrorKind, Result, warn};

/// The longest sleep of a wait that an abort flag cannot wake.
pub(crate) const POLL_INTERVAL: Duration = Duration::from_millis(40);

/// The longest sleep of a wait that the segment's doorbell can wake. It grows with the machine's ranks, so that hundreds
/// of them looking at the clock do not starve those that they are waiting for.
pub(crate) fn nap(ranks: usize) -> Duration {
    POLL_INTERVAL + Duration::from_millis(2) * ranks as u32
}

/// How long a failed join stays on offer for ranks that have not heard of it.
pub(crate) const GRACE: Duration = Duration::from_secs(1);

/// How long a rank that has failed goes on looking for its leader or the root, so that the others need not wait for it.
pub(crate) const PARTING: Duration = Duration::from_millis(400);

/// The most ranks that a message names.
pub(crate) const LISTED: usize = 16;

const WARN_AFTER: Duration = Duration::from_secs(60);

/// A wait that has gone on for some time.
pub struct SlowWait<'a> {
    /// The rank that waits.
    pub rank: usize,
    /// Where it waits.
    pub what: &'a dyn Display,
    /// For how long so far.
    pub waited: Duration,
    /// `None` is for ever.
    pub timeout: Option<Duration>,
}

impl SlowWait<'_> {
    /// Whether it is time to find out why. That takes some ticks, and must be known when the warning is due.
    pub fn is_worth_following(&self) -> bool {
        self.waited >= self.warn_after().min(WARN_AFTER / 3) / 4
    }

    fn warn_after(&self) -> Duration {
        self.timeout.map_or(WARN_AFTER, |timeout| WARN_AFTER.min(timeout / 2))
    }

    /// Fails at the timeout. Before that it warns if it is time to and `first_to_warn` agrees.
    pub fn judge(&self, whom: impl FnOnce() -> String, first_to_warn: impl FnOnce() -> bool) -> Result<()> {
        self.judge_and_explain(whom, |_| String::new(), first_to_warn)
    }

    /// Ends the message with the lines of `explain`, which is told whether they are for a warning.
    pub fn judge_and_explain(
        &self,
        whom: impl FnOnce() -> String,
        explain: impl FnOnce(bool) -> String,
        first_to_warn: impl FnOnce() -> bool,
    ) -> Result<()> {
        let Self { rank, what, waited, timeout } = *self;
        if timeout.is_some_and(|timeout| waited >= timeout) {
            let message = format!(
                "rank {rank} timed out after {waited:.1?} waiting for {} at {what}; make sure that every rank \
                 runs and makes the same calls, or raise UNISONO_TIMEOUT{}",
                whom(),
                explain(false)
            );
            return Err(Error::new(ErrorKind::Timeout, message));
        }
        if waited >= self.warn_after() && first_to_warn() {
            warn!("rank {rank} has waited {waited:.1?} for {} at {what}{}", whom(), explain(true));
        }
        Ok(())
    }
}

/// Ranks that are waited for: how many, and the first few.
#[derive(Serialize, Deserialize)]
pub(crate) struct Missing {
    pub count: usize,
    pub first: Vec<usize>,
}

impl Missing {
    pub fn of(mut ranks: impl Iterator<Item = usize>) -> Self {
        let first: Vec<_> = ranks.by_ref().take(LISTED).collect();
        Self { count: first.len() + ranks.count(), first }
    }

    pub fn list(&self, describe: impl Fn(usize) -> String) -> String {
        let shown = self.first.iter().map(|&rank| describe(rank)).collect::<Vec<_>>().join(", ");
        match self.count.saturating_sub(self.first.len()) {
            0 => shown,
            rest => format!("{shown} and {rest} more"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_warning_is_due_after_a_minute_and_the_error_at_the_timeout() {
        let outcome = |seconds, timeout: Option<u64>| {
            let (waited, timeout) = (Duration::from_secs(seconds), timeout.map(Duration::from_secs));
            let mut is_due = false;
            let wait = SlowWait { rank: 0, what: &"a call", waited, timeout };
            (wait.judge(String::new, || std::mem::replace(&mut is_due, true)).is_err(), is_due)
        };
        let [quiet, warns, fails] = [(false, false), (false, true), (true, false)];
        assert_eq!(
            [59, 60, 1799, 1800].map(|seconds| outcome(seconds, Some(1800))),
            [quiet, warns, warns, fails]
        );
        assert_eq!(
            [outcome(4, Some(10)), outcome(5, Some(10)), outcome(1 << 40, None)],
            [quiet, warns, warns]
        );
    }
}
