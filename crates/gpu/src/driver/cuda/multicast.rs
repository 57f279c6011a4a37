//! Multicast objects: addresses that stand for the same offset in memory on several GPUs.

use std::os::fd::{BorrowedFd, OwnedFd};

use unisono_bootstrap::Result;

use super::memory::{Mapping, Physical};
use crate::driver::table::{Table, call, function_table};
use crate::driver::{Gpu, Vendor, device_error};

const DEVICE_MULTICAST_SUPPORTED: u32 = 132;
const MULTICAST_GRANULARITY_MINIMUM: u32 = 0;

#[repr(C)]
pub struct Properties {
    devices: u32,
    bytes: usize,
    handle_types: u64,
    flags: u64,
}

function_table! {
    /// Since CUDA 12.1.
    Functions {
        cuMulticastGetGranularity(*mut usize, *const Properties, u32);
        cuMulticastCreate(*mut u64, *const Properties);
        cuMulticastAddDevice(u64, i32);
        cuMulticastBindAddr(u64, usize, u64, usize, u64);
        cuMulticastUnbind(u64, i32, usize, usize);
    }
}

/// One GPU's membership of a multicast object. No kernel may be using it when it is dropped.
pub struct Multicast {
    gpu: Gpu,
    api: Table<Functions>,
    handle: u64,
    bytes: usize,
    is_bound: bool,
    mapping: Option<Mapping>,
}

impl Multicast {
    /// Whether the GPU is behind a switch that multicasts. Drivers before 12.1 do not know the question.
    pub fn is_supported(gpu: &Gpu) -> bool {
        let attribute = || gpu.driver().attribute(gpu.device(), DEVICE_MULTICAST_SUPPORTED);
        gpu.vendor() == Vendor::Cuda && attribute().is_ok_and(|supported| supported != 0)
    }

    /// Makes an object of whole pages for so many GPUs, and gives the descriptor by which each [joins](Self::join).
    pub fn create(gpu: &Gpu, devices: usize, bytes: usize) -> Result<OwnedFd> {
        let (api, _entered) = (functions(gpu)?, gpu.enter_relaxed()?);
        let handle_types = super::HANDLE_POSIX_FILE_DESCRIPTOR.into();
        let properties = Properties { devices: devices as u32, bytes, handle_types, flags: 0 };
        let (mut granule, mut handle) = (0, 0);
        // SAFETY: both pointers are to live values.
        unsafe {
            call!(api, cuMulticastGetGranularity(&mut granule, &properties, MULTICAST_GRANULARITY_MINIMUM))
        }?;
        // Memory is allocated, and addresses are reserved, only to the page.
        if !gpu.page_bytes()?.is_multiple_of(granule) {
            return Err(device_error(format!(
                "{gpu:?} multicasts in units of {granule} bytes, which exceed its pages"
            )));
        }
        // SAFETY: as above.
        unsafe { call!(api, cuMulticastCreate(&mut handle, &properties)) }?;
        Physical { gpu, api: gpu.cuda()?, handle }.export()
    }

    /// Adds the GPU to the object.
    pub fn join(gpu: &Gpu, descriptor: BorrowedFd, bytes: usize) -> Result<Self> {
        let (api, _entered) = (functions(gpu)?, gpu.enter_relaxed()?);
        let handle = std::mem::ManuallyDrop::new(Physical::import(gpu, descriptor)?).handle;
        let member = Self { gpu: gpu.clone(), api, handle, bytes, is_bound: false, mapping: None };
        // SAFETY: the driver checks the handle and the device.
        unsafe { call!(member.api, cuMulticastAddDevice(handle, gpu.device())) }?;
        Ok(member)
    }

    /// Makes the [device memory](crate::driver::DeviceMemory) at `address` this GPU's copy, and gives the multicast
    /// address. It blocks for good unless all GPUs have joined.
    pub fn bind(&mut self, address: u64) -> Result<u64> {
        let _entered = self.gpu.enter_relaxed()?;
        // SAFETY: the driver checks the handle and the range.
        unsafe { call!(self.api, cuMulticastBindAddr(self.handle, 0, address, self.bytes, 0)) }?;
        self.is_bound = true;
        let object = std::mem::ManuallyDrop::new(Physical {
            gpu: &self.gpu,
            api: self.gpu.cuda()?,
            handle: self.handle,
        });
        Ok(self.mapping.insert(Mapping::new(&object, self.bytes)?).address)
    }
}

impl Drop for Multicast {
    fn drop(&mut self) {
        self.mapping = None;
        let (Ok(api), Ok(_entered)) = (self.gpu.cuda(), self.gpu.enter_relaxed()) else { return };
        if self.is_bound {
            // SAFETY: this is the range that was bound.
            unsafe { (self.api.cuMulticastUnbind)(self.handle, self.gpu.device(), 0, self.bytes) };
        }
        drop(Physical { gpu: &self.gpu, api, handle: self.handle });
    }
}

fn functions(gpu: &Gpu) -> Result<Table<Functions>> {
    let driver = gpu.driver();
    // SAFETY: the signatures are those of cuda.h, and the driver stays loaded.
    let functions = unsafe { Functions::resolve(&driver._library, Vendor::Cuda) };
    let too_old = |cause| device_error(format!("multicast takes a driver for CUDA 12.1 or later ({cause})"));
    Ok(driver.api.beside(functions.map_err(too_old)?))
}
