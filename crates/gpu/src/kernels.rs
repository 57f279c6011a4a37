//! The embedded device code: compiling it, and loading it once for each GPU.

use std::{
    collections::HashMap,
    path::Path,
    sync::{Arc, LazyLock, Mutex, PoisonError},
    thread,
};

use unisono_transport::Result;

use crate::{
    compiler::{self, Source},
    driver::{Architecture, Gpu, Kernel, Module},
    layout,
};

pub const MOST_THREADS: u32 = 512;

macro_rules! embedded {
    ($directory:literal: $($name:literal),*) => { [$(($name, include_str!(concat!($directory, $name)))),*] };
}

/// A file's name and text.
pub type Unit = (&'static str, &'static str);

const UNITS: [Unit; 3] = embedded!("../kernels/": "work.cu", "packets.cu", "verifier.cu");
pub const VERIFIER: Unit = UNITS[2];

/// Hands `work` all that a compiler needs for a unit.
fn with_source<T>((name, text): Unit, threads: u32, traces: bool, work: impl FnOnce(&Source) -> T) -> T {
    let layout = layout::header();
    let public = embedded!("../../../include/": "unisono/arch.h", "unisono/arch/cuda.h", "unisono/arch/hip.h",
        "unisono/arch/lanes.h", "unisono/arch/multicast.h", "unisono/realign.h");
    let private = embedded!("../kernels/": "any_step.h", "arithmetic.h", "border.h", "direct.h", "elements.h", "hold.h", "interpreter.h", "move.h",
        "multicast.h", "rounds.h", "sum.h", "trace.h", "transfers.h", "verifier_rules.h", "waiting.h");
    let headers = [&public[..], &private, &[("layout.h", layout.as_str())]].concat();
    let defines = [format!("UNISONO_BLOCK={threads}"), format!("UNISONO_TRACES={}", u8::from(traces))];
    work(&Source { name, text, headers: &headers, defines: &defines })
}

pub fn compile(
    unit: Unit,
    architecture: Architecture,
    threads: u32,
    traces: bool,
    cache: Option<&Path>,
) -> Result<Vec<u8>> {
    with_source(unit, threads, traces, |source| compiler::build(architecture, source, cache))
}

/// Hands `work` the source of each of the executor's and the verifier's units, as a real card would get it.
pub fn each_source<T>(traces: bool, mut work: impl FnMut(&Source) -> T) -> Vec<T> {
    UNITS.into_iter().map(|unit| with_source(unit, MOST_THREADS, traces, &mut work)).collect()
}

/// Machine code for every kernel, with each file's name, as a card of that architecture would get it.
pub fn compile_all(architecture: impl Into<Architecture>, traces: bool) -> Result<Vec<(String, Vec<u8>)>> {
    let architecture = architecture.into();
    let build = |source: &Source| Ok((source.name.to_owned(), compiler::build(architecture, source, None)?));
    each_source(traces, build).into_iter().collect()
}

/// The threads of the largest block that is launched on this GPU.
pub fn block_threads(gpu: &Gpu) -> u32 {
    gpu.info().max_block.min(MOST_THREADS)
}

/// Every kernel that a communicator may need. Loading waits for running kernels, so none comes later.
pub struct Kernels {
    pub work: Kernel,
    pub probe: Kernel,
    /// Only where the kernels were compiled for tracing.
    pub start_trace: Option<Kernel>,
    /// For 2, 4 and 8 ranks; that copy or sum; with ragged or whole packets.
    packets: Vec<Kernel>,
}

impl Kernels {
    pub fn of(gpu: &Gpu, traces: bool, cache: Option<&Path>) -> Result<Arc<Self>> {
        type Loaded = HashMap<(usize, bool), Arc<Kernels>>;
        static LOADED: LazyLock<Mutex<Loaded>> = LazyLock::new(Mutex::default);
        let mut loaded = LOADED.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(kernels) = loaded.get(&(gpu.ordinal(), traces)) {
            return Ok(kernels.clone());
        }
        let kernels = Arc::new(Self::load(gpu, traces, cache)?);
        loaded.insert((gpu.ordinal(), traces), kernels.clone());
        Ok(kernels)
    }

    fn load(gpu: &Gpu, traces: bool, cache: Option<&Path>) -> Result<Self> {
        let build = |unit| compile(unit, gpu.info().architecture, block_threads(gpu), traces, cache);
        let (work, packets) = thread::scope(|scope| {
            let packets = scope.spawn(|| build(UNITS[1]));
            (build(UNITS[0]), packets.join().expect("compiling does not panic"))
        });
        let (work, module) = (Module::load(gpu, &work?)?, Module::load(gpu, &packets?)?);
        let mut packets = Vec::new();
        for ranks in [2, 4, 8] {
            for kind in ["copy_ragged", "copy_whole", "sum_ragged", "sum_whole"] {
                packets.push(module.kernel(&format!("unisono_{kind}_{ranks}"))?);
            }
        }
        let start_trace = traces.then(|| module.kernel("unisono_start_trace")).transpose()?;
        Ok(Self {
            start_trace,
            work: work.kernel("unisono_work")?,
            probe: module.kernel("unisono_probe")?,
            packets,
        })
    }

    pub fn packets(&self, ranks: usize, sums: bool, whole: bool) -> Kernel {
        let size = ranks.next_power_of_two().ilog2() as usize - 1;
        self.packets[4 * size + 2 * usize::from(sums) + usize::from(whole)]
    }
}
