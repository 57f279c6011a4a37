//! One-sided calls: from Rust on either kind of heap, and from kernels.

mod bad_input;
mod calls;
mod faults;
mod kernels;
mod launcher;
mod machines;
mod programs;

use std::time::Duration;

use unisono::internal::gpu_numbered;
use unisono::shmem::{Backend, Heap, Options};
use unisono::{Config, Device, ErrorKind, Result, UniqueId};

/// Where the PEs' heaps are.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Setup {
    Host,
    Gpus(Backend),
}

const BACKENDS: [Setup; 2] = [Setup::Gpus(Backend::Ipc), Setup::Gpus(Backend::Ro)];

/// A mistake in a test must fail it, not hang it.
fn config() -> Config {
    Config::new().timeout(Duration::from_secs(120))
}

fn options() -> Options {
    Options::new().config(config())
}

impl Setup {
    /// Runs `body` on a thread for each PE, and gives what each returned.
    fn run_with<T: Send>(self, pes: usize, options: &Options, body: impl Fn(Heap) -> T + Sync) -> Vec<T> {
        let id = UniqueId::new().unwrap();
        // The simulator would fill all of the gibibyte that an AMD GPU's heap takes at once.
        let is_whole = || gpu_numbered(0) == Device::Hip(0);
        let on_gpus = || if is_whole() { options.clone().bytes(16 << 20) } else { options.clone() };
        each_pe(pes, |pe| {
            // The simulated cards 0 and 1 reach each other, and neither reaches card 2.
            let (device, options) = match self {
                Self::Host => (Device::Host, options.clone()),
                Self::Gpus(Backend::Ipc) => (gpu_numbered(pe % 2), on_gpus().backend(Backend::Ipc)),
                Self::Gpus(backend) => (gpu_numbered(pe % 4), on_gpus().backend(backend)),
            };
            body(Heap::join(&id, pe, pes, device, &options).unwrap())
        })
    }

    fn run(self, pes: usize, body: impl Fn(&Heap) + Sync) {
        self.run_with(pes, &options(), |heap| {
            body(&heap);
            heap.world().barrier().unwrap();
        });
    }
}

fn each_pe<T: Send>(pes: usize, body: impl Fn(usize) -> T + Sync) -> Vec<T> {
    std::thread::scope(|scope| {
        let body = &body;
        let threads: Vec<_> = (0..pes).map(|pe| scope.spawn(move || body(pe))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(outcome: Result<T>, kind: ErrorKind, words: &[&str]) {
    let error = outcome.unwrap_err();
    assert!(error.kind() == kind && words.iter().all(|word| error.to_string().contains(word)), "{error:?}");
}

/// It is one PE on the simulator. For real GPUs, with MPS where PEs share one: `unisono run -n 2 BINARY as_launched`.
#[test]
fn as_launched() {
    if std::env::var_os("UNISONO_RANK").is_none() && !unisono_testkit::Double::new().rerun() {
        return;
    }
    let device = Device::auto(unisono::local_rank().unwrap());
    let heap = Heap::from_env_with(device, &options()).unwrap();
    calls::all(&heap);
    programs::all(&heap);
    kernels::all(&heap);
    heap.world().barrier().unwrap();
    println!("PE {} of {} passed on {:?}", heap.pe(), heap.pes(), heap.backend().unwrap());
}
