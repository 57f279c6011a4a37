//! Finds the physical allocations behind a range of virtual memory that someone else has mapped.

use std::{ops::Range, os::fd::OwnedFd};

use super::{Gpu, cuda::memory::descriptor_of, table::call};

/// One physical allocation, and where it is mapped.
pub struct Piece {
    pub range: Range<u64>,
    /// No other allocation of this process ever has it.
    buffer_id: u64,
}

impl Gpu {
    /// The pieces that a range touches, in order, if all of it is CUDA's virtual memory on this GPU.
    pub(crate) fn pieces(&self, range: Range<u64>) -> Option<Vec<Piece>> {
        let (cuda, _entered) = (self.cuda().ok()?, self.enter_relaxed().ok()?);
        let (mut pieces, mut next) = (Vec::new(), range.start);
        while next < range.end {
            self.locate(next).filter(|found| found.ordinal == Some(self.ordinal()) && !found.plain)?;
            let (mut start, mut bytes) = (0, 0);
            // SAFETY: the outputs are live integers.
            unsafe { call!(self.api(), cuMemGetAddressRange_v2(&mut start, &mut bytes, next)) }.ok()?;
            next = start + bytes as u64;
            pieces.push(Piece { range: start..next, buffer_id: cuda.buffer_id(start)? });
        }
        (!pieces.is_empty()).then_some(pieces)
    }
}

impl Piece {
    /// Whether its addresses still lead to the same allocation.
    pub fn is_still_mapped(&self, gpu: &Gpu) -> bool {
        let Ok(_entered) = gpu.enter() else { return false };
        gpu.cuda().is_ok_and(|cuda| cuda.buffer_id(self.range.start) == Some(self.buffer_id))
    }

    /// What another process needs in order to map it, if it was allocated for sharing.
    pub fn descriptor(&self, gpu: &Gpu) -> Option<OwnedFd> {
        let _entered = gpu.enter_relaxed().ok()?;
        descriptor_of(gpu, self.range.start).ok()?
    }
}
