//! The public interface, used as a program would use it.

mod allocation;
mod amd;
mod bad_input;
mod collectives;
mod departures;
mod documents;
mod failures;
mod gpu;
mod gpu_clusters;
mod gpu_scale;
mod held;
mod leaks;
mod long_groups;
mod norm;
mod processes;
mod queues;
mod registered;
mod regroup;
mod residency;
mod same_bits;
mod selection;

use std::time::Duration;

use unisono::{Communicator, Config, Device, Error, ErrorKind, Result};

/// Makes a test that would hang fail instead.
fn config() -> Config {
    Config::new().timeout(Duration::from_secs(120))
}

/// Runs `work` on a thread for each device, and gives the results by rank.
fn on_devices<T: Send>(devices: &[Device], work: impl Fn(Communicator) -> Result<T> + Sync) -> Vec<T> {
    let communicators = Communicator::all_with(devices, &config()).unwrap();
    std::thread::scope(|scope| {
        let threads: Vec<_> =
            communicators.into_iter().map(|rank| scope.spawn(|| work(rank).unwrap())).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn on_host<T: Send>(ranks: usize, work: impl Fn(Communicator) -> Result<T> + Sync) -> Vec<T> {
    on_devices(&vec![Device::Host; ranks], work)
}

/// Asserts that `outcome` is an error of the kind whose message holds `cause`.
#[track_caller]
fn assert_fails<T>(outcome: Result<T>, kind: ErrorKind, cause: &str) -> Error {
    let Err(error) = outcome else { panic!("expected an error about {cause:?}") };
    assert!(
        error.kind() == kind && error.to_string().contains(cause),
        "expected {kind:?} about {cause:?}: {error:?}"
    );
    error
}
