//! The clock of every wait, which stands still while this process is stopped.
//!
//! A stop shows as a gap between two readings. The watcher reads the clock at each tick, so no other gap is long.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// The most that the time between two readings counts for, in nanoseconds.
const LONGEST_GAP: u64 = 250_000_000;
/// Readings that are closer than this are not stored, so that threads that poll do not contend.
const GRAIN: u64 = 1_000_000;

static CLOCK: Clock = Clock::new();

/// Nanoseconds on a clock that all processes of the machine share.
pub fn now() -> u64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// Measures a wait, without the time for which this process was stopped.
///
/// In a process that has no session and is not joining one, read it at least four times a second, or it runs slow.
#[derive(Clone, Copy, Debug)]
pub struct Stopwatch(u64);

impl Stopwatch {
    /// Starts at zero.
    pub fn start() -> Self {
        Self(CLOCK.read(now))
    }

    /// How long this process has run since the start.
    pub fn elapsed(&self) -> Duration {
        Duration::from_nanos(CLOCK.read(now).saturating_sub(self.0))
    }
}

/// It has no lock, which a forked child could inherit locked.
struct Clock {
    /// How far it is behind the machine's.
    skipped: AtomicU64,
    latest: AtomicU64,
}

impl Clock {
    const fn new() -> Self {
        Self { skipped: AtomicU64::new(0), latest: AtomicU64::new(0) }
    }

    fn read(&self, machine_time: impl Fn() -> u64) -> u64 {
        loop {
            let (skipped, latest) = (self.skipped.load(SeqCst), self.latest.load(SeqCst));
            let time = machine_time().saturating_sub(skipped);
            let excess = time.saturating_sub(latest + LONGEST_GAP);
            // Of the threads that wake from one stop, one skips it and the others read again.
            if excess == 0 || self.skipped.compare_exchange(skipped, skipped + excess, SeqCst, SeqCst).is_ok()
            {
                if time > latest + GRAIN {
                    self.latest.fetch_max(time - excess, SeqCst);
                }
                return time - excess;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_gaps_count_in_full_and_a_stop_does_not() {
        const MILLISECOND: u64 = 1_000_000;
        let clock = Clock::new();
        let readings = [9000, 9100, 9300, 69_300, 69_400].map(|time| clock.read(|| time * MILLISECOND));
        assert_eq!(readings.map(|reading| (reading - readings[0]) / MILLISECOND), [0, 100, 300, 550, 650]);
    }
}
