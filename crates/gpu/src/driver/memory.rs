//! Allocates device memory, and says what an address points to.

use std::ffi::c_void;
use std::os::fd::{AsRawFd, BorrowedFd};

use unisono_transport::{Error, Result};

use super::cuda::{self, call};
use super::{Gpu, device_error};

/// The allocation that an address lies in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Located {
    /// Where it starts. For virtual memory this is the whole reservation, mapped or not.
    pub start: u64,
    /// How long it is.
    pub bytes: u64,
    /// The GPU that holds it, or `None` for pinned host memory.
    pub ordinal: Option<usize>,
    /// Whether it is an ordinary device allocation, which [`Gpu::enable_access`] opens to peers.
    pub plain: bool,
}

impl Gpu {
    /// Finds the allocation at `address`, if the driver knows one.
    pub fn locate(&self, address: u64) -> Option<Located> {
        let attributes = [
            cuda::POINTER_MEMORY_TYPE,
            cuda::POINTER_RANGE_START,
            cuda::POINTER_RANGE_SIZE,
            cuda::POINTER_DEVICE_ORDINAL,
            cuda::POINTER_IS_LEGACY_IPC_CAPABLE,
        ];
        let [kind, start, bytes, ordinal, plain] = self.pointer_attributes(address, attributes)?;
        let ordinal = (kind != cuda::MEMORY_TYPE_HOST).then_some(ordinal as usize);
        (kind != 0).then_some(Located { start, bytes, ordinal, plain: ordinal.is_some() && plain != 0 })
    }

    /// Whether this GPU's kernels may load and store at `address`.
    pub fn can_reach(&self, address: u64) -> bool {
        self.pointer_attributes(address, [cuda::POINTER_ACCESS_FLAGS])
            == Some([cuda::ACCESS_READ_WRITE.into()])
    }

    /// The unit in which its memory is mapped.
    pub fn page_bytes(&self) -> Result<usize> {
        let (_entered, properties, mut page) = (self.enter_relaxed()?, self.shareable_memory(), 0);
        // SAFETY: both pointers are to live values.
        unsafe {
            call!(
                self.api(),
                cuMemGetAllocationGranularity(&mut page, &properties, cuda::GRANULARITY_MINIMUM)
            )
        }?;
        Ok(page)
    }

    fn shareable_memory(&self) -> cuda::AllocationProperties {
        cuda::AllocationProperties {
            kind: cuda::ALLOCATION_PINNED,
            handle_types: cuda::HANDLE_POSIX_FILE_DESCRIPTOR,
            location: self.location(),
            ..Default::default()
        }
    }

    /// Attributes narrower than 64 bits land in the low bytes of their zeroed word.
    fn pointer_attributes<const N: usize>(&self, address: u64, which: [u32; N]) -> Option<[u64; N]> {
        let _entered = self.enter().ok()?;
        let mut values = [0u64; N];
        let outputs = values.each_mut().map(std::ptr::from_mut);
        // SAFETY: there are N attributes and N outputs, and no attribute asked for is wider than its output.
        let status = unsafe {
            (self.api().cuPointerGetAttributes)(N as u32, which.as_ptr(), outputs.as_ptr(), address)
        };
        (status == cuda::SUCCESS).then_some(values)
    }
}

/// One reference to physical memory. It lives and dies inside its GPU's context.
pub(super) struct Physical<'a> {
    pub gpu: &'a Gpu,
    pub handle: u64,
}

impl<'a> Physical<'a> {
    /// Allocates `bytes`, which are whole pages.
    pub fn create(gpu: &'a Gpu, bytes: usize) -> Result<Self> {
        let mut handle = 0;
        // SAFETY: both pointers are to live values.
        match unsafe { (gpu.api().cuMemCreate)(&mut handle, bytes, &gpu.shareable_memory(), 0) } {
            cuda::OUT_OF_MEMORY => Err(exhausted(gpu, bytes)),
            status => gpu.api().check("cuMemCreate", status).map(|()| Self { gpu, handle }),
        }
    }

    pub fn import(gpu: &'a Gpu, descriptor: BorrowedFd) -> Result<Self> {
        let (mut handle, kind) = (0, cuda::HANDLE_POSIX_FILE_DESCRIPTOR);
        let number = descriptor.as_raw_fd() as usize as *mut c_void;
        // SAFETY: the output is a live integer, and the descriptor is open.
        unsafe { call!(gpu.api(), cuMemImportFromShareableHandle(&mut handle, number, kind)) }?;
        Ok(Self { gpu, handle })
    }
}

fn exhausted(gpu: &Gpu, bytes: usize) -> Error {
    device_error(format!("out of memory: {gpu:?} cannot provide {bytes} more bytes"))
}

impl Drop for Physical<'_> {
    fn drop(&mut self) {
        // SAFETY: this reference is ours, and mappings hold their own.
        unsafe { (self.gpu.api().cuMemRelease)(self.handle) };
    }
}

/// Physical memory at an address range of its own.
#[derive(Debug)]
pub(super) struct Mapping {
    gpu: Gpu,
    pub address: u64,
    bytes: usize,
    mapped: bool,
}

impl Mapping {
    pub fn new(physical: &Physical, bytes: usize) -> Result<Self> {
        let (gpu, mut address) = (physical.gpu, 0);
        // SAFETY: the output is a live integer.
        unsafe { call!(gpu.api(), cuMemAddressReserve(&mut address, bytes, 0, 0, 0)) }?;
        let mut mapping = Mapping { gpu: gpu.clone(), address, bytes, mapped: false };
        // SAFETY: the range has just been reserved.
        unsafe { call!(gpu.api(), cuMemMap(address, bytes, 0, physical.handle, 0)) }?;
        mapping.mapped = true;
        mapping.grant(gpu)?;
        Ok(mapping)
    }

    fn grant(&self, to: &Gpu) -> Result<()> {
        let _entered = self.gpu.enter_relaxed()?;
        let access = cuda::Access { location: to.location(), flags: cuda::ACCESS_READ_WRITE };
        // SAFETY: the range is mapped, and one descriptor is passed.
        unsafe { call!(to.api(), cuMemSetAccess(self.address, self.bytes, &access, 1)) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let Ok(_entered) = self.gpu.enter_relaxed() else { return };
        // SAFETY: the range is ours.
        unsafe {
            if self.mapped {
                (self.gpu.api().cuMemUnmap)(self.address, self.bytes);
            }
            (self.gpu.api().cuMemAddressFree)(self.address, self.bytes);
        }
    }
}

/// Uninitialised memory on a GPU, which other processes can import.
///
/// Dropping it does not wait for kernels, so none may still be using it.
#[derive(Debug)]
pub struct DeviceMemory {
    mapping: Mapping,
    bytes: usize,
}

impl DeviceMemory {
    /// Allocates whole pages (2 MiB on current cards) that `gpu` can read and write.
    pub fn allocate(gpu: &Gpu, bytes: usize) -> Result<Self> {
        let _entered = gpu.enter_relaxed()?;
        let pages = bytes.max(1).checked_next_multiple_of(gpu.page_bytes()?);
        let rounded = pages.ok_or_else(|| exhausted(gpu, bytes))?;
        Ok(Self { mapping: Mapping::new(&Physical::create(gpu, rounded)?, rounded)?, bytes })
    }

    /// Where it starts.
    pub fn address(&self) -> u64 {
        self.mapping.address
    }

    /// The size that was asked for.
    pub fn len(&self) -> usize {
        self.bytes
    }

    /// Whether no bytes were asked for.
    pub fn is_empty(&self) -> bool {
        self.bytes == 0
    }

    /// Lets another GPU of this process read and write it, at the same address.
    pub fn grant(&self, peer: &Gpu) -> Result<()> {
        self.mapping.grant(peer)
    }
}
