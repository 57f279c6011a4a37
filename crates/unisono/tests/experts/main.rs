//! Dispatch and combine, on the host and on simulated GPUs.

mod faults;
mod raw;
mod results;

use std::sync::{Condvar, Mutex};
use std::time::Duration;

use unisono::internal::gpu_numbered;
use unisono::{Communicator, Config, Device, ErrorKind, Result, Stream, UniqueId};

/// The simulated cards 0 and 1 reach each other.
fn on_gpus(rank: usize) -> Device {
    gpu_numbered(rank % 2)
}

fn on_host(_: usize) -> Device {
    Device::Host
}

/// Runs `body` on a thread for each rank. `machines` has a letter for each rank's machine.
fn on_ranks_with<T: Send>(
    machines: &str,
    device: fn(usize) -> Device,
    config: impl Fn(usize) -> Config + Sync,
    body: impl Fn(Communicator, Stream) -> T + Sync,
) -> Vec<T> {
    let (id, ranks) = (UniqueId::new().unwrap(), machines.len());
    let run = |rank: usize| {
        let config = config(rank).host(&machines[rank..=rank]);
        let communicator = Communicator::join_with(&id, rank, ranks, device(rank), &config).unwrap();
        body(communicator, Stream::new(device(rank)).unwrap())
    };
    std::thread::scope(|scope| {
        let threads = Vec::from_iter((0..ranks).map(|rank| scope.spawn(move || run(rank))));
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// A mistake in a test must fail it, not hang it.
fn config() -> Config {
    Config::new().timeout(Duration::from_secs(120)).max_blocks(3)
}

fn on_ranks<T: Send>(
    machines: &str,
    device: fn(usize) -> Device,
    body: impl Fn(Communicator, Stream) -> T + Sync,
) -> Vec<T> {
    on_ranks_with(machines, device, |_| config(), body)
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(outcome: Result<T>, kind: ErrorKind, words: &[&str]) -> unisono::Error {
    let error = outcome.unwrap_err();
    assert!(error.kind() == kind && words.iter().all(|word| error.to_string().contains(word)), "{error:?}");
    error
}

/// A barrier that gives up, so that a rank which panics fails the test.
struct Meeting(usize, Mutex<usize>, Condvar);

impl Meeting {
    fn new(ranks: usize) -> Self {
        Self(ranks, Mutex::new(0), Condvar::new())
    }

    fn wait(&self) {
        let mut arrivals = self.1.lock().unwrap();
        *arrivals += 1;
        let all = arrivals.next_multiple_of(self.0);
        self.2.notify_all();
        let waited = self.2.wait_timeout_while(arrivals, Duration::from_secs(60), |arrivals| *arrivals < all);
        assert!(!waited.unwrap().1.timed_out(), "another rank has failed");
    }
}
