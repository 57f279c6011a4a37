//! Finds AMD's run-time compiler, and says how it is to compile.

use std::sync::OnceLock;

use unisono_bootstrap::Result;

use super::program::Compiler;
use crate::driver::{Architecture, Vendor, device_error};

const NAMES: [&str; 3] = ["libhiprtc.so.7", "libhiprtc.so.6", "libhiprtc.so"];

pub fn options(architecture: Architecture, defines: &[String]) -> Vec<String> {
    let fixed = [
        "-std=c++17",
        "-O3",
        "-fno-strict-aliasing",
        "-ffp-contract=off",
        "-fno-gpu-flush-denormals-to-zero",
        "-fhip-fp32-correctly-rounded-divide-sqrt",
    ];
    super::with_defines(
        [format!("--offload-arch={architecture}")].into_iter().chain(fixed.map(String::from)),
        defines,
    )
}

pub fn compiler() -> Result<&'static Compiler> {
    static FOUND: OnceLock<Result<Compiler, String>> = OnceLock::new();
    FOUND.get_or_init(find).as_ref().map_err(device_error)
}

/// A runtime may not load what a later compiler makes, so the one beside it comes first.
fn find() -> Result<Compiler, String> {
    let runtime = Vendor::Hip.identity().map(|runtime| runtime.library);
    let beside = runtime.iter().flat_map(|runtime| NAMES.map(|name| runtime.with_file_name(name)));
    let mut paths = beside.chain(NAMES.map(Into::into));
    paths.find_map(|path| Compiler::open(&path, Vendor::Hip).ok()).ok_or_else(|| {
        format!(
            "hipRTC, ROCm's run-time compiler ({} or {}), was found neither beside the HIP runtime nor on the \
             loader's path; install ROCm 6 or 7, or add its directory to LD_LIBRARY_PATH",
            NAMES[0], NAMES[1]
        )
    })
}
