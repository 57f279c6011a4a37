//! Finds NVIDIA's run-time compiler, and says how it is to compile.

use std::ffi::c_void;

use libloading::Library;

use super::program::Compiler;
use super::search;
use crate::driver::{Architecture, Vendor, library_containing};

pub fn options(architecture: Architecture) -> Vec<String> {
    let fixed = [
        "--std=c++17",
        "--fmad=false",
        "-default-device",
        "--ftz=false",
        "--prec-div=true",
        "--prec-sqrt=true",
    ];
    [format!("--gpu-architecture={architecture}")].into_iter().chain(fixed.map(String::from)).collect()
}

pub fn find() -> Result<Compiler, String> {
    let driver = Vendor::Cuda.identity().map(|driver| driver.version);
    let runs_here = |nvrtc: &Compiler| {
        let major = nvrtc.version.0 as u32;
        major >= 12 && driver.is_none_or(|driver| driver / 1000 >= major)
    };
    let candidates = search::candidates(driver).into_iter();
    let found = candidates.filter_map(|path| Compiler::open(&path, Vendor::Cuda).ok()).find(runs_here);
    found.map(with_built_ins).ok_or_else(|| {
        let (library, package) = match driver {
            Some(..13000) => ("libnvrtc.so.12", "nvidia-cuda-nvrtc-cu12"),
            _ => ("libnvrtc.so.13 or .12", "nvidia-cuda-nvrtc"),
        };
        format!(
            "NVRTC, CUDA's run-time compiler ({library}), was not found; run `pip install {package}` in an \
             activated environment, set CUDA_HOME to a CUDA toolkit, or add its directory to LD_LIBRARY_PATH"
        )
    })
}

/// NVRTC asks the loader for its built-ins by name, and does not look beside itself.
fn with_built_ins(mut nvrtc: Compiler) -> Compiler {
    let (major, minor) = nvrtc.version;
    let own = library_containing(nvrtc.functions.nvrtcVersion as *const c_void);
    let path = own.map(|own| own.with_file_name(format!("libnvrtc-builtins.so.{major}.{minor}")));
    // SAFETY: loading them has no precondition.
    nvrtc.libraries.extend(path.and_then(|path| unsafe { Library::new(path) }.ok()));
    nvrtc
}
