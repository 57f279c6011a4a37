//! Test data whose reduction each rank can check bit for bit, with no reference run and no communication.

use std::fmt;

use unisono_gpu::{Verifier, compiler};
pub use unisono_numeric::exact::{Mismatch, Pattern, Values, Verdict};

use crate::raw::StreamHandle;
use crate::settings::Settings;
use crate::{Device, Result, refuse};

/// Writes and checks [`Values`] in GPU memory, without copying them through the host.
pub struct GpuVerifier {
    device: Device,
    verifier: Verifier,
}

impl GpuVerifier {
    /// Loads the kernels. That waits for every running kernel, so do it before any rank of the process can be
    /// waiting for a peer.
    pub fn new(device: Device) -> Result<Self> {
        let Some(gpu) = device.open()? else {
            refuse!(
                InvalidArgument,
                "a GpuVerifier needs a GPU; on the host, use Values::fill and Values::check"
            )
        };
        let cache = Settings::from_env()?.cache.or_else(compiler::default_cache);
        Ok(Self { device, verifier: Verifier::new(&gpu, cache.as_deref())? })
    }

    /// Queues the writing of the first `count` values at `address`.
    ///
    /// # Safety
    /// The stream and the range belong to this GPU, and stay valid until the work has run.
    pub unsafe fn fill(&self, stream: StreamHandle, values: &Values, address: u64, count: u64) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.verifier.fill(stream.0, values, address, count) }
    }

    /// Compares `count` elements at `address` with the values, after the stream's earlier work, and waits.
    ///
    /// # Safety
    /// The stream and the range are valid, and belong to this GPU.
    pub unsafe fn check(
        &self,
        stream: StreamHandle,
        values: &Values,
        address: u64,
        count: u64,
    ) -> Result<Verdict> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.verifier.check(stream.0, values, address, count) }
    }
}

impl fmt::Debug for GpuVerifier {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "GpuVerifier(on {})", self.device)
    }
}
