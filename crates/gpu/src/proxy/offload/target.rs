//! How the RO back end's thread reaches its PE's heap: by copies and stream writes, which need no room on the GPU.

use unisono_bootstrap::Result;
use unisono_net::remote::{Change, Target};

use crate::driver::{Gpu, MemoryOperation, OwnedStream, PinnedMemory};
use crate::one_sided::layout::{Atomic, PAYLOAD_BYTES, RING_SLOTS};

const STAGING_BYTES: usize = RING_SLOTS * PAYLOAD_BYTES;

pub struct GpuMemory {
    gpu: Gpu,
    stream: OwnedStream,
    staging: PinnedMemory,
    /// How much of the staging queued copies may be using.
    used: usize,
}

impl GpuMemory {
    pub fn new(gpu: &Gpu) -> Result<Self> {
        let (stream, staging) = (OwnedStream::new(gpu)?, PinnedMemory::allocate(gpu, STAGING_BYTES)?);
        Ok(Self { gpu: gpu.clone(), stream, staging, used: 0 })
    }

    /// Idle staging, as the host and the GPU find it. No request is longer than the whole.
    fn stage(&mut self, bytes: usize) -> Result<(*mut u8, u64)> {
        const { assert!(unisono_net::remote::PIECE_BYTES <= STAGING_BYTES) };
        if self.used + bytes > STAGING_BYTES {
            self.complete()?;
        }
        let at = self.used;
        self.used = (at + bytes).next_multiple_of(256);
        Ok((self.staging.host().wrapping_add(at), self.staging.address() + at as u64))
    }
}

impl Target for GpuMemory {
    unsafe fn put(&mut self, address: usize, from: &[u8]) -> Result<()> {
        let (staged, for_gpu) = self.stage(from.len())?;
        // SAFETY: the staging is idle, and has this length.
        unsafe { staged.copy_from_nonoverlapping(from.as_ptr(), from.len()) };
        self.gpu.copy(self.stream.handle(), address as u64, for_gpu, from.len())
    }

    unsafe fn get(&mut self, into: &mut [u8], address: usize) -> Result<()> {
        let (staged, for_gpu) = self.stage(into.len())?;
        self.gpu.copy(self.stream.handle(), for_gpu, address as u64, into.len())?;
        self.complete()?;
        // SAFETY: the copy into the staging is over.
        unsafe { into.as_mut_ptr().copy_from_nonoverlapping(staged, into.len()) };
        Ok(())
    }

    unsafe fn change(&mut self, address: usize, bytes: usize, change: Change) -> Result<Option<u64>> {
        let (Some(atomic), mut old) = (Atomic::numbered(change.op.into()), [0; 8]) else { return Ok(None) };
        if atomic != Atomic::Set || change.fetches {
            // SAFETY: the trait's promise.
            unsafe { self.get(&mut old[..bytes], address) }?;
        }
        let old = u64::from_le_bytes(old);
        let Some(value) = atomic.apply(old, change.value, change.expected) else { return Ok(Some(old)) };
        // Unlike a copy, a stream's write is promised to arrive whole, and after earlier writes.
        let write = match bytes {
            8 => MemoryOperation::WriteWide { address: address as u64, value },
            4 => MemoryOperation::Write { address: address as u64, value: value as u32 },
            // SAFETY: the trait's promise.
            _ => return unsafe { self.put(address, &value.to_le_bytes()[..bytes]) }.map(|()| Some(old)),
        };
        self.gpu.memory_operations(self.stream.handle(), &[write]).map(|()| Some(old))
    }

    fn complete(&mut self) -> Result<()> {
        self.used = 0;
        self.gpu.synchronize(self.stream.handle())
    }
}
