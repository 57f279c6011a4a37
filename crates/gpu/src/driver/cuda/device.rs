//! How CUDA describes a GPU, makes it current, and joins it to others.

use unisono_bootstrap::Result;

use super::Api;
use crate::driver::table::{self, Handle, call};
use crate::driver::vendor::Driver;
use crate::driver::{Architecture, Gpu, Info};

impl Api {
    pub fn uuid(&self, driver: &Driver, device: i32) -> Result<[u8; 16]> {
        driver.stated_uuid(device)
    }

    pub fn describe(&self, driver: &Driver, device: i32) -> Result<Info> {
        let attribute = |which| driver.attribute(device, which);
        let (major, minor) = (super::DEVICE_COMPUTE_CAPABILITY_MAJOR, super::DEVICE_COMPUTE_CAPABILITY_MINOR);
        // The first CUDA 12 drivers do not know every attribute.
        let has = |which| attribute(which).is_ok_and(|value| value != 0);
        let uses_host_page_tables = has(super::DEVICE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES);
        Ok(Info {
            name: driver.name(device)?,
            uuid: self.uuid(driver, device)?,
            architecture: Architecture::of_capability(attribute(major)? * 10 + attribute(minor)?)?,
            multiprocessors: attribute(super::DEVICE_MULTIPROCESSOR_COUNT)?,
            wave: attribute(super::DEVICE_WARP_SIZE)?,
            max_block: attribute(super::DEVICE_MAX_THREADS_PER_BLOCK)?,
            l2_bytes: attribute(super::DEVICE_L2_CACHE_SIZE)? as usize,
            bus: driver.bus(device),
            holds_two_blocks: attribute(super::DEVICE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR)?
                >= super::TWO_BLOCKS,
            under_mps: has(super::DEVICE_MPS_ENABLED),
            has_coherent_memory: true,
            shares_memory: has(super::DEVICE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED)
                && has(super::DEVICE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED),
            has_fabric_handles: has(super::DEVICE_HANDLE_TYPE_FABRIC_SUPPORTED),
            uses_host_page_tables,
            // NCCL flushes before Hopper, and on Grace, where a flag in host memory takes another way than the data.
            orders_network_writes: attribute(major)? >= 9
                && !uses_host_page_tables
                && has(super::DEVICE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED)
                && attribute(super::DEVICE_GPU_DIRECT_RDMA_WRITES_ORDERING)?
                    >= super::GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER,
            driver_version: driver.version()?,
        })
    }

    /// Gives the primary context, which is never released.
    pub fn start_using(&self, device: i32) -> Result<Handle> {
        let mut context = Handle::default();
        // SAFETY: the output is a live handle.
        unsafe { call!(self, cuDevicePrimaryCtxRetain(&mut context, device)) }.map(|()| context)
    }

    #[inline]
    fn current_context(&self) -> Result<Handle> {
        let mut context = Handle::default();
        // SAFETY: the output is a live handle.
        unsafe { call!(self, cuCtxGetCurrent(&mut context)) }?;
        Ok(context)
    }

    pub fn is_chosen(&self) -> Result<bool> {
        Ok(self.current_context()? != Handle::default())
    }

    pub fn current_ordinal(&self) -> Result<usize> {
        let mut device = 0;
        if self.is_chosen()? {
            // SAFETY: the output is a live integer.
            unsafe { call!(self, cuCtxGetDevice(&mut device)) }?;
        }
        Ok(device as usize)
    }

    #[inline]
    pub fn enter(&self, gpu: &Gpu) -> Result<Option<Handle>> {
        let earlier = self.current_context()?;
        if earlier == gpu.context() {
            return Ok(None);
        }
        // SAFETY: primary contexts are never released.
        unsafe { call!(self, cuCtxPushCurrent_v2(gpu.context())) }.map(|()| Some(earlier))
    }

    #[inline]
    pub fn leave(&self, mut earlier: Handle) {
        // SAFETY: the output is a live handle.
        unsafe { (self.cuCtxPopCurrent_v2)(&mut earlier) };
    }

    pub fn enable_access(&self, _current: &Gpu, peer: &Gpu) -> Result<()> {
        // SAFETY: primary contexts are never released.
        let status = unsafe { (self.cuCtxEnablePeerAccess)(peer.context(), 0) };
        self.check_unless("cuCtxEnablePeerAccess", status, table::PEER_ACCESS_ALREADY_ENABLED).map(drop)
    }

    pub fn has_fast_link(&self, device: i32, peer: i32) -> bool {
        // PCI Express does not carry the full set of atomic operations.
        let (mut native, attribute) = (0, super::P2P_NATIVE_ATOMIC_SUPPORTED);
        // SAFETY: the output is a live integer.
        unsafe { call!(self, cuDeviceGetP2PAttribute(&mut native, attribute, device, peer)) }.is_ok()
            && native != 0
    }
}
