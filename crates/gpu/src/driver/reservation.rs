//! A range of device addresses that is backed piece by piece, so that memory can grow in place.

use std::os::fd::{BorrowedFd, OwnedFd};

use unisono_bootstrap::Result;

use super::cuda::memory::{Physical, descriptor_of, grant};
use super::table::call;
use super::{Gpu, cuda, device_error};

/// Reserved addresses. Dropping it unmaps every piece, without waiting for kernels.
///
/// Only CUDA has them, since HIP's virtual memory is coarse-grained.
pub struct Reservation {
    gpu: Gpu,
    api: &'static cuda::Api,
    address: u64,
    bytes: usize,
    /// Each piece's address and length, oldest first.
    pieces: Vec<(u64, usize)>,
}

impl Reservation {
    /// Reserves `bytes`, a multiple of [`Gpu::page_bytes`].
    pub fn new(gpu: &Gpu, bytes: usize) -> Result<Self> {
        if !gpu.info().shares_memory {
            return Err(device_error(format!(
                "a symmetric heap needs virtual memory management, which {gpu:?} lacks"
            )));
        }
        let (api, _entered, mut address) = (gpu.cuda()?, gpu.enter_relaxed()?, 0);
        // SAFETY: the output is a live integer.
        unsafe { call!(api, cuMemAddressReserve(&mut address, bytes, 0, 0, 0)) }?;
        Ok(Self { gpu: gpu.clone(), api, address, bytes, pieces: Vec::new() })
    }

    /// Where it starts.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// Backs whole pages with new memory, and gives the descriptor by which others can map it.
    pub fn create(&mut self, offset: usize, bytes: usize) -> Result<OwnedFd> {
        let gpu = self.gpu.clone();
        let _entered = gpu.enter_relaxed()?;
        self.map(&Physical::create(&gpu, bytes)?, offset, bytes)?;
        let descriptor = descriptor_of(&gpu, self.address + offset as u64)?;
        descriptor.ok_or_else(|| device_error(format!("{gpu:?} cannot share its memory")))
    }

    /// Backs whole pages with what another reservation [created](Self::create).
    pub fn import(&mut self, offset: usize, bytes: usize, descriptor: BorrowedFd) -> Result<()> {
        let gpu = self.gpu.clone();
        let _entered = gpu.enter_relaxed()?;
        self.map(&Physical::import(&gpu, descriptor)?, offset, bytes)
    }

    fn map(&mut self, physical: &Physical, offset: usize, bytes: usize) -> Result<()> {
        assert!(offset + bytes <= self.bytes, "a piece lies inside its reservation");
        let (api, address) = (self.api, self.address + offset as u64);
        // SAFETY: the range is reserved, and the driver refuses one that is mapped already.
        unsafe { call!(api, cuMemMap(address, bytes, 0, physical.handle, 0)) }?;
        self.pieces.push((address, bytes));
        grant(&self.gpu, address, bytes)
    }

    /// How many pieces are mapped.
    pub fn pieces(&self) -> usize {
        self.pieces.len()
    }

    /// Unmaps all but the oldest `kept` pieces.
    pub fn truncate(&mut self, kept: usize) {
        let Ok(_entered) = self.gpu.enter_relaxed() else { return };
        for (address, bytes) in self.pieces.drain(kept..) {
            // SAFETY: this is a range that `map` mapped.
            unsafe { (self.api.cuMemUnmap)(address, bytes) };
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.truncate(0);
        let Ok(_entered) = self.gpu.enter_relaxed() else { return };
        // SAFETY: the range is ours, and nothing is mapped in it.
        unsafe { (self.api.cuMemAddressFree)(self.address, self.bytes) };
    }
}
