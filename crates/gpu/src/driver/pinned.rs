//! Host memory that kernels can read and write.

use std::sync::{Mutex, MutexGuard, PoisonError};

use unisono_bootstrap::Result;

use super::table::{self, call};
use super::vendor::by_vendor;
use super::{Gpu, Vendor, device_error, hip};

const SMALLEST_BLOCK: usize = 4096;

#[derive(Clone, Copy, Debug)]
struct Block {
    host: usize,
    address: u64,
    capacity: usize,
}

/// Freeing pinned memory waits for every running kernel, so blocks are kept for the next user instead.
fn spare_blocks() -> MutexGuard<'static, Vec<Block>> {
    static SPARE: Mutex<Vec<Block>> = Mutex::new(Vec::new());
    SPARE.lock().unwrap_or_else(PoisonError::into_inner)
}

fn device_address(gpu: &Gpu, host: *mut u8) -> Result<u64> {
    let mut address = 0;
    // SAFETY: the output is a live integer, and `host` is only looked up.
    unsafe { call!(gpu.api(), cuMemHostGetDevicePointer_v2(&mut address, host, 0)) }?;
    Ok(address)
}

/// Zeroed host memory that every GPU can reach. It is reused once dropped, so no kernel may outlast it.
#[derive(Debug)]
pub struct PinnedMemory {
    block: Block,
    bytes: usize,
}

impl PinnedMemory {
    /// Takes a block from the process's pool, or adds one to it.
    pub fn allocate(gpu: &Gpu, bytes: usize) -> Result<Self> {
        let memory = Self::allocate_as_it_is(gpu, bytes)?;
        // SAFETY: the block is ours alone, and holds at least `bytes`.
        unsafe { memory.host().write_bytes(0, bytes) };
        Ok(memory)
    }

    /// The same without the zeros, for staging that is written before it is read.
    pub(crate) fn allocate_as_it_is(gpu: &Gpu, bytes: usize) -> Result<Self> {
        let capacity = (bytes.max(SMALLEST_BLOCK).checked_next_power_of_two())
            .ok_or_else(|| device_error(format!("out of memory: cannot pin {bytes} bytes")))?;
        let reused = {
            let mut spare = spare_blocks();
            spare.iter().position(|block| block.capacity == capacity).map(|index| spare.swap_remove(index))
        };
        let block = reused.map_or_else(|| Self::new_block(gpu, capacity), Ok)?;
        Ok(Self { block, bytes })
    }

    fn new_block(gpu: &Gpu, capacity: usize) -> Result<Block> {
        let _entered = gpu.enter_relaxed()?;
        let mut host = std::ptr::null_mut();
        let coherent = if gpu.vendor() == Vendor::Hip { hip::HOST_COHERENT } else { 0 };
        let flags = table::ALLOCATE_PORTABLE_AND_MAPPED | coherent;
        // SAFETY: the output is a live pointer.
        unsafe { call!(gpu.api(), cuMemHostAlloc(&mut host, capacity, flags)) }?;
        Ok(Block { host: host as usize, address: device_address(gpu, host)?, capacity })
    }

    /// Where the CPU finds it.
    pub fn host(&self) -> *mut u8 {
        self.block.host as *mut u8
    }

    /// Where kernels find it.
    pub fn address(&self) -> u64 {
        self.block.address
    }

    /// The size that was asked for.
    pub fn len(&self) -> usize {
        self.bytes
    }

    /// Whether no bytes were asked for.
    pub fn is_empty(&self) -> bool {
        self.bytes == 0
    }
}

impl Drop for PinnedMemory {
    fn drop(&mut self) {
        spare_blocks().push(self.block);
    }
}

/// Keeps existing host memory within every GPU's reach. A range can be pinned once in a process.
#[derive(Debug)]
pub struct Pinning {
    gpu: Gpu,
    host: usize,
    address: u64,
    /// HIP lets go later, and so pins a mapping of its own.
    alias: Option<hip::Alias>,
}

impl Pinning {
    /// Pins `bytes` at `host`, which for HIP must be pages of a shared mapping.
    ///
    /// # Safety
    /// The range must stay mapped and writable until this is dropped.
    pub unsafe fn new(gpu: &Gpu, host: *mut u8, bytes: usize) -> Result<Self> {
        let _entered = gpu.enter_relaxed()?;
        let alias = (gpu.vendor() == Vendor::Hip).then(|| hip::Alias::new(host, bytes)).transpose()?;
        let host = alias.as_ref().map_or(host, hip::Alias::address);
        // SAFETY: the caller vouches for the range.
        unsafe { call!(gpu.api(), cuMemHostRegister_v2(host, bytes, table::REGISTER_PORTABLE_AND_MAPPED)) }?;
        let mut pinning = Self { gpu: gpu.clone(), host: host as usize, address: 0, alias };
        pinning.address = device_address(gpu, host)?;
        Ok(pinning)
    }

    /// Where kernels find it.
    pub fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for Pinning {
    fn drop(&mut self) {
        let (host, alias) = (self.host, self.alias.take());
        let unpin = move |gpu: &Gpu| {
            // SAFETY: `new` registered this range, and it is still mapped.
            unsafe { (gpu.api().cuMemHostUnregister)(host as *mut u8) };
            drop(alias);
        };
        by_vendor!(self.gpu.driver(), release(&self.gpu, unpin));
    }
}
