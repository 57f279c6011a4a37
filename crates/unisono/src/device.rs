//! Names the place where a rank's memory is and its calls run.

use std::fmt;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::sync::OnceLock;

use unisono_gpu::driver::Gpu;

use crate::Result;

/// Where a rank's buffers are, and what runs its calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Device {
    /// Host memory and the CPU.
    Host,
    /// An NVIDIA GPU, by its number in this process.
    Cuda(usize),
}

impl Device {
    /// How many NVIDIA GPUs are visible. Without a driver, the error says how to get one.
    pub fn cuda_count() -> Result<usize> {
        Gpu::count()
    }

    /// Deals the visible GPUs out to the ranks of this machine in turn, or gives the host if there are none.
    pub fn auto(local_rank: usize) -> Self {
        match Self::cuda_count() {
            Ok(count @ 1..) => Self::Cuda(local_rank % count),
            _ => Self::Host,
        }
    }

    /// `None` for the host.
    pub(crate) fn open(self) -> Result<Option<Gpu>> {
        match self {
            Self::Host => Ok(None),
            Self::Cuda(ordinal) => Gpu::open(ordinal).map(Some),
        }
    }

    pub(crate) fn kind(self) -> &'static str {
        match self {
            Self::Host => "host",
            Self::Cuda(_) => "cuda",
        }
    }
}

/// `host` or `cuda:0`.
impl fmt::Display for Device {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host => formatter.pad(self.kind()),
            Self::Cuda(ordinal) => formatter.pad(&format!("{}:{ordinal}", self.kind())),
        }
    }
}

/// The product name of the GPU or the CPU.
pub fn device_name(device: Device) -> Result<String> {
    static CPU: OnceLock<String> = OnceLock::new();
    Ok(match device.open()? {
        Some(gpu) => gpu.info().name.clone(),
        None => CPU.get_or_init(|| cpu_model().unwrap_or_else(|| std::env::consts::ARCH.to_owned())).clone(),
    })
}

fn cpu_model() -> Option<String> {
    let mut lines = BufReader::new(File::open("/proc/cpuinfo").ok()?).lines().map_while(Result::ok);
    lines.find_map(|line| Some(line.strip_prefix("model name")?.split_once(':')?.1.trim().to_owned()))
}
