//! The instruction sets that kernels are compiled for.

use std::fmt;

use unisono_bootstrap::Result;
use unisono_numeric::DType;

use super::{Vendor, device_error};

/// A GPU's instruction set.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Architecture {
    /// An NVIDIA compute capability: 90 is sm_90.
    Sm(u32),
    /// An AMD processor, whose number is hexadecimal: 0x90a is gfx90a.
    Gfx(u32),
}

impl Architecture {
    /// The AMD processors that `include/unisono/arch/hip.h` is written for.
    pub const AMD: [Self; 4] = [Self::Gfx(0x90a), Self::Gfx(0x942), Self::Gfx(0x950), Self::Gfx(0x1100)];

    /// Refuses a card from before Volta, which lacks the memory model that the kernels are written in.
    pub(crate) fn of_capability(capability: u32) -> Result<Self> {
        match capability {
            70.. => Ok(Self::Sm(capability)),
            _ => Err(device_error(format!(
                "the GPU's architecture is sm_{capability}, and only sm_70 (Volta) and later are supported; hide it \
                 with CUDA_VISIBLE_DEVICES, or run on the host"
            ))),
        }
    }

    /// Reads a target such as `gfx942:sramecc+:xnack-`. Code for the bare processor suits any features.
    pub(super) fn of_amd_target(target: &str) -> Result<Self> {
        let processor = target.split(':').next().unwrap_or_default();
        Self::AMD.into_iter().find(|known| known.to_string() == processor).ok_or_else(|| {
            device_error(format!(
                "the AMD GPU's architecture is {processor:?}, and only {} are supported; hide it with \
                 HIP_VISIBLE_DEVICES, or run on the host",
                Self::AMD.map(|known| known.to_string()).join(", ")
            ))
        })
    }

    /// Whose it is.
    pub fn vendor(self) -> Vendor {
        match self {
            Self::Sm(_) => Vendor::Cuda,
            Self::Gfx(_) => Vendor::Hip,
        }
    }

    /// Whether it is NVIDIA's, of this compute capability or a later one.
    #[inline]
    pub fn is_at_least_sm(self, least: u32) -> bool {
        matches!(self, Self::Sm(capability) if capability >= least)
    }

    /// The type that its kernels have for `dtype`. That is another only for fp8, which gfx942 encodes as FNUZ.
    #[inline]
    pub fn counterpart(self, dtype: DType) -> DType {
        dtype.with_fp8(self == Self::Gfx(0x942))
    }
}

/// A bare number is a compute capability.
impl From<u32> for Architecture {
    fn from(capability: u32) -> Self {
        Self::Sm(capability)
    }
}

/// `sm_90` or `gfx90a`.
impl fmt::Display for Architecture {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Sm(capability) => write!(formatter, "sm_{capability}"),
            Self::Gfx(processor) => write!(formatter, "gfx{processor:x}"),
        }
    }
}
