//! The device header's text, and the kernel that makes the host's calls with it.

use std::path::Path;
use std::sync::{LazyLock, Mutex};

use unisono_bootstrap::Result;

use crate::compiler::kernels::{Loaded, once};
use crate::compiler::{self, Source, embedded};
use crate::driver::{Gpu, Kernel, Module};

/// The name and text of `unisono/shmem.h` and of all that it includes in a kernel that is compiled at run time.
pub const HEADERS: &[(&str, &str)] = &embedded!["../../include/":
    "unisono/shmem.h",
    "unisono/arch.h",
    "unisono/arch/cuda.h",
    "unisono/arch/cuda_shmem.h",
    "unisono/arch/hip.h",
    "unisono/arch/hip_shmem.h",
    "unisono/arch/lanes.h",
    "unisono/arch/shmem.h",
    "unisono/arch/simulator_shmem.h",
    "unisono/arch/updates.h",
    "unisono/data/elements.h",
    "unisono/data/fold.h",
    "unisono/realign.h",
    "unisono/shmem/collectives.h",
    "unisono/shmem/context.h",
    "unisono/shmem/copy.h",
    "unisono/shmem/common.h",
    "unisono/shmem/group.h",
    "unisono/shmem/layout.h",
    "unisono/shmem/links.h",
    "unisono/shmem/offload.h",
    "unisono/shmem/print.h",
    "unisono/shmem/reduce.h",
    "unisono/shmem/teams.h",
    "unisono/shmem/waiting.h",
];

pub const HOST_CALL_THREADS: u32 = 512;

/// Hands `work` all that a compiler needs for the kernel.
pub fn with_host_call_source<T>(work: impl FnOnce(&Source) -> T) -> T {
    let (text, defines) = (
        include_str!("../../kernels/one_sided/host_call.cu"),
        [format!("UNISONO_BLOCK={HOST_CALL_THREADS}")],
    );
    let layout = crate::layout::header();
    let private =
        [("layout.h", layout.as_str()), ("launch/hold.h", include_str!("../../kernels/launch/hold.h"))];
    work(&Source { name: "host_call.cu", text, headers: &[HEADERS, &private].concat(), defines: &defines })
}

/// Loads the kernel once for each GPU. That waits for running kernels, so it is done at start-up.
pub fn host_call_kernel(gpu: &Gpu, cache: Option<&Path>) -> Result<Kernel> {
    static LOADED: Loaded<Kernel> = LazyLock::new(Mutex::default);
    once(&LOADED, gpu, false, || {
        let image = with_host_call_source(|source| compiler::build(gpu.info().architecture, source, cache))?;
        Module::load(gpu, &image)?.kernel("unisono_host_call")
    })
}
