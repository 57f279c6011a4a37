//! Untyped memory and streams, alike on every device.

use std::ffi::c_void;
use std::fmt;

use unisono_gpu::driver::{self, DeviceMemory, Gpu};
use unisono_host::HostMemory;

use crate::{Communicator, Device, Result, Window, refuse};

/// A `cudaStream_t`, `CUstream` or `hipStream_t` that someone else owns. The default is null, the default stream.
///
/// The host ignores it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct StreamHandle(pub(crate) driver::Stream);

impl StreamHandle {
    /// The driver's pointer.
    pub fn as_ptr(self) -> *mut c_void {
        self.0.raw()
    }

    #[inline]
    pub(super) fn unwrap_all(handles: &[Self]) -> &[driver::Stream] {
        // SAFETY: the type is a transparent wrapper.
        unsafe { std::slice::from_raw_parts(handles.as_ptr().cast(), handles.len()) }
    }
}

#[doc(hidden)]
impl From<StreamHandle> for driver::Stream {
    fn from(handle: StreamHandle) -> Self {
        handle.0
    }
}

impl From<*mut c_void> for StreamHandle {
    #[expect(clippy::not_unsafe_ptr_arg_deref, reason = "the pointer is only stored")]
    fn from(stream: *mut c_void) -> Self {
        // SAFETY: every public function that passes a handle to the driver is unsafe, and asks for a live one.
        Self(unsafe { driver::Stream::from_raw(stream) })
    }
}

/// Page-aligned memory that can be [registered](register). It is zeroed on the host and uninitialised on a GPU.
///
/// Dropping it waits for no call.
pub struct Allocation {
    address: u64,
    _owner: Box<dyn Send + Sync>,
}

impl Allocation {
    /// Allocates `bytes`, which may be 0.
    pub fn new(device: Device, bytes: usize) -> Result<Self> {
        if isize::try_from(bytes).is_err() {
            refuse!(InvalidArgument, "an allocation of {bytes} bytes overflows the address space");
        }
        Ok(match device.open()? {
            Some(gpu) => {
                let memory = DeviceMemory::allocate(&gpu, bytes)?;
                Self { address: memory.address(), _owner: Box::new(memory) }
            }
            None => {
                let memory = HostMemory::allocate(bytes.max(1))?;
                Self { address: memory.address() as u64, _owner: Box::new(memory) }
            }
        })
    }

    /// Where it starts on its device.
    pub fn address(&self) -> *mut u8 {
        self.address as *mut u8
    }
}

impl fmt::Debug for Allocation {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Allocation({:#x})", self.address)
    }
}

/// Lets peers use a range in place. Every rank calls it, and all get `None` if any one's memory cannot be shared.
///
/// # Safety
/// The range stays allocated until the window is dropped.
pub unsafe fn register(
    communicator: &Communicator,
    address: *mut u8,
    bytes: usize,
) -> Result<Option<Window>> {
    let start = address as u64;
    let Some(end) = start.checked_add(bytes as u64) else {
        refuse!(InvalidArgument, "register: {bytes} bytes at {address:p} overflow the address space")
    };
    if address.is_null() && bytes > 0 {
        refuse!(InvalidArgument, "register: the buffer is null");
    }
    Window::open(communicator, start..end, None)
}

/// This thread's current GPU, or the host if there is no driver or no GPU is visible.
pub fn current_device() -> Result<Device> {
    match Gpu::count() {
        Ok(1..) => Gpu::current_ordinal().map(crate::device::gpu_numbered),
        _ => Ok(Device::Host),
    }
}

/// Copies between the device's memory and its own or the host's: at once on the host, and queued on a GPU.
///
/// # Safety
/// The ranges do not overlap, and they and the stream stay valid until the copy has run.
pub unsafe fn copy(
    device: Device,
    stream: StreamHandle,
    to: *mut u8,
    from: *const u8,
    bytes: usize,
) -> Result<()> {
    match device.open()? {
        Some(gpu) => gpu.copy(stream.0, to as u64, from as u64, bytes)?,
        // SAFETY: the caller's promise.
        None => unsafe { to.copy_from_nonoverlapping(from, bytes) },
    }
    Ok(())
}

/// Sets every byte of a range: at once on the host, and queued on a GPU.
///
/// # Safety
/// The range and the stream stay valid until that has run.
pub unsafe fn fill(device: Device, stream: StreamHandle, to: *mut u8, byte: u8, bytes: usize) -> Result<()> {
    match device.open()? {
        Some(gpu) => gpu.fill(stream.0, to as u64, byte, bytes)?,
        // SAFETY: the caller's promise.
        None => unsafe { to.write_bytes(byte, bytes) },
    }
    Ok(())
}

/// Waits for a stream's work. A call that has failed holds its stream, so wait with [`Communicator::finish`] first.
///
/// # Safety
/// The stream is alive.
pub unsafe fn synchronize(device: Device, stream: StreamHandle) -> Result<()> {
    device.open()?.map_or(Ok(()), |gpu| gpu.synchronize(stream.0))
}
