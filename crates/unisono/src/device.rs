//! Names the place where a rank's memory is and its calls run.

use std::fmt;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::sync::OnceLock;

use unisono_gpu::driver::{Gpu, Vendor};

use crate::{DType, Result};

/// Where a rank's buffers are, and what runs its calls. The GPUs of one process are of one kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Device {
    /// Host memory and the CPU.
    Host,
    /// An NVIDIA GPU, by its number in this process.
    Cuda(usize),
    /// An AMD GPU, by its number in this process.
    Hip(usize),
}

impl Device {
    /// How many NVIDIA GPUs are visible. Without a driver, the error says how to get one.
    pub fn cuda_count() -> Result<usize> {
        Vendor::Cuda.count()
    }

    /// How many AMD GPUs are visible. Without ROCm, the error says how to get it.
    pub fn hip_count() -> Result<usize> {
        Vendor::Hip.count()
    }

    /// Deals the visible GPUs out to the ranks of this machine in turn, or gives the host if there are none.
    ///
    /// Where there are both kinds it takes NVIDIA's, unless the program has loaded HIP.
    pub fn auto(local_rank: usize) -> Self {
        match Gpu::count() {
            Ok(count @ 1..) => gpu_numbered(local_rank % count),
            _ => Self::Host,
        }
    }

    /// `None` for the host.
    pub(crate) fn open(self) -> Result<Option<Gpu>> {
        open_gpu(self)
    }

    pub(crate) fn kind(self) -> &'static str {
        match self {
            Self::Host => "host",
            Self::Cuda(_) => "cuda",
            Self::Hip(_) => "hip",
        }
    }
}

/// `host`, `cuda:0` or `hip:0`.
impl fmt::Display for Device {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host => formatter.pad(self.kind()),
            Self::Cuda(ordinal) | Self::Hip(ordinal) => formatter.pad(&format!("{}:{ordinal}", self.kind())),
        }
    }
}

/// A GPU of the kind that this process uses.
pub fn gpu_numbered(ordinal: usize) -> Device {
    match Vendor::current() {
        Vendor::Cuda => Device::Cuda(ordinal),
        Vendor::Hip => Device::Hip(ordinal),
    }
}

/// `None` for the host.
pub fn open_gpu(device: Device) -> Result<Option<Gpu>> {
    match device {
        Device::Host => Ok(None),
        Device::Cuda(ordinal) => Vendor::Cuda.open(ordinal).map(Some),
        Device::Hip(ordinal) => Vendor::Hip.open(ordinal).map(Some),
    }
}

/// What the plain fp8 types mean on a device, where a program cannot name their encoding: FNUZ on gfx942.
#[inline]
pub fn native_dtype(device: Device, dtype: DType) -> Result<DType> {
    Ok(match device {
        Device::Hip(ordinal) if dtype.with_fp8(true) != dtype => {
            Vendor::Hip.open(ordinal)?.info().architecture.counterpart(dtype)
        }
        _ => dtype,
    })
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
