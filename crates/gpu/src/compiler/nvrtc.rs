//! Finds one of NVIDIA's run-time compilers that serves a card, and says how it is to compile.

use std::ffi::c_void;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::{LazyLock, OnceLock};

use libloading::Library;
use unisono_bootstrap::Result;

use super::program::Compiler;
use super::{Source, search};
use crate::driver::table::{Handle, function_table};
use crate::driver::{Architecture, Vendor, device_error, library_containing};

/// The embedded processors. Their machine code runs on no other, whatever its number.
const TEGRA: [u32; 4] = [72, 87, 88, 101];

function_table! {
    /// What hipRTC lacks.
    Functions {
        nvrtcGetNumSupportedArchs(*mut i32);
        nvrtcGetSupportedArchs(*mut u32);
        nvrtcGetPTXSize(Handle, *mut usize);
        nvrtcGetPTX(Handle, *mut u8);
    }
}

/// What is made, for which compute capability.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    /// Machine code, which also runs on the later minor versions.
    Cubin(u32),
    /// Assembly, which the driver compiles for any later card.
    Ptx(u32),
}

impl fmt::Display for Target {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Cubin(capability) => write!(formatter, "sm_{capability}"),
            Self::Ptx(capability) => write!(formatter, "compute_{capability}"),
        }
    }
}

pub struct Nvrtc {
    compiler: Compiler,
    functions: Functions,
    architectures: Vec<u32>,
}

impl fmt::Display for Nvrtc {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.compiler.fmt(formatter)
    }
}

impl Nvrtc {
    fn open(path: &Path) -> Option<Self> {
        let mut compiler = Compiler::open(path, Vendor::Cuda).ok()?;
        let (major, minor) = compiler.version;
        if major < 12 || driver_version().is_some_and(|driver| driver / 1000 < major as u32) {
            return None;
        }
        // NVRTC asks the loader for its built-ins by name, and does not look beside itself.
        let own = library_containing(compiler.functions.nvrtcVersion as *const c_void);
        let built_ins = own.map(|own| own.with_file_name(format!("libnvrtc-builtins.so.{major}.{minor}")));
        // SAFETY: loading has no precondition, the compiler keeps its library, and the list is as long as it says.
        unsafe {
            compiler.libraries.extend(built_ins.and_then(|path| Library::new(path).ok()));
            let (functions, mut count) = (Functions::resolve(&compiler.libraries[0], Vendor::Cuda).ok()?, 0);
            (functions.nvrtcGetNumSupportedArchs)(&mut count);
            let mut architectures = vec![0; count as usize];
            (functions.nvrtcGetSupportedArchs)(architectures.as_mut_ptr());
            Some(Self { compiler, functions, architectures })
        }
    }

    /// The nearest to a card that it can make.
    fn target(&self, card: u32) -> Option<Target> {
        let suits = |known: &u32| *known == card || (*known < card && !TEGRA.contains(known));
        let nearest = self.architectures.iter().copied().filter(suits).max()?;
        let loads = nearest == card || (nearest / 10 == card / 10 && !TEGRA.contains(&card));
        Some(if loads { Target::Cubin(nearest) } else { Target::Ptx(nearest) })
    }
}

fn driver_version() -> Option<u32> {
    Vendor::Cuda.identity().map(|driver| driver.version)
}

/// The compilers whose code the driver can run, best first. Each is loaded when the ones before it have been passed over.
fn installed() -> impl Iterator<Item = &'static Nvrtc> {
    static PLACES: LazyLock<Vec<(PathBuf, OnceLock<Option<Nvrtc>>)>> = LazyLock::new(|| {
        search::candidates(driver_version()).into_iter().map(|path| (path, OnceLock::new())).collect()
    });
    PLACES.iter().filter_map(|(path, opened)| opened.get_or_init(|| Nvrtc::open(path)).as_ref())
}

/// The first compiler that makes machine code for the card, or else the first that makes assembly for it.
pub fn choose(card: u32) -> Result<(&'static Nvrtc, Target)> {
    Architecture::of_capability(card)?;
    let able = || installed().filter_map(|nvrtc| Some((nvrtc, nvrtc.target(card)?)));
    let chosen = able().find(|(_, target)| matches!(target, Target::Cubin(_))).or_else(|| able().next());
    chosen.ok_or_else(|| {
        let needs_12 = card < 75 || driver_version().is_some_and(|driver| driver < 13000);
        let (library, package) = match needs_12 {
            true => ("libnvrtc.so.12", "nvidia-cuda-nvrtc-cu12"),
            false => ("libnvrtc.so.13 or .12", "nvidia-cuda-nvrtc"),
        };
        let lack = match installed().next() {
            Some(nvrtc) => format!("{nvrtc} no longer compiles for sm_{card}, and {library} was not found"),
            None => format!("NVRTC, CUDA's run-time compiler ({library}), was not found"),
        };
        device_error(format!(
            "{lack}; run `pip install {package}` in an activated environment, set CUDA_HOME to a CUDA toolkit, or \
             add its directory to LD_LIBRARY_PATH"
        ))
    })
}

pub fn compile(card: u32, source: &Source) -> Result<Vec<u8>> {
    let (Nvrtc { compiler, functions, .. }, target) = choose(card)?;
    let assembly =
        matches!(target, Target::Ptx(_)).then_some((functions.nvrtcGetPTXSize, functions.nvrtcGetPTX));
    compiler.compile(source, &options(target, source.defines), assembly)
}

pub fn options(target: Target, defines: &[String]) -> Vec<String> {
    let fixed = [
        "--std=c++17",
        "--fmad=false",
        "-default-device",
        "--ftz=false",
        "--prec-div=true",
        "--prec-sqrt=true",
    ];
    super::with_defines(
        [format!("--gpu-architecture={target}")].into_iter().chain(fixed.map(String::from)),
        defines,
    )
}
