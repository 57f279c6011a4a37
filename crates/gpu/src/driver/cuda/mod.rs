//! The part of CUDA's driver interface that HIP does not share: constants, layouts and a table of functions.

mod device;
pub mod memory;
pub mod multicast;
mod work;

use std::ffi::c_void;
use std::ops::Deref;

use libloading::Library;

use super::table::{self, Common, Handle, Status, Table, function_table};
use super::vendor::{Driver, Own, Vendor};

pub const DEVICE_MAX_THREADS_PER_BLOCK: u32 = 1;
pub const DEVICE_WARP_SIZE: u32 = 10;
pub const DEVICE_MULTIPROCESSOR_COUNT: u32 = 16;
pub const DEVICE_L2_CACHE_SIZE: u32 = 38;
pub const DEVICE_COMPUTE_CAPABILITY_MAJOR: u32 = 75;
pub const DEVICE_COMPUTE_CAPABILITY_MINOR: u32 = 76;
pub const DEVICE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: u32 = 81;
pub const DEVICE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES: u32 = 100;
pub const DEVICE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED: u32 = 102;
pub const DEVICE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED: u32 = 103;
pub const DEVICE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED: u32 = 110;
pub const DEVICE_GPU_DIRECT_RDMA_WRITES_ORDERING: u32 = 118;
pub const GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER: u32 = 100;
pub const DEVICE_HANDLE_TYPE_FABRIC_SUPPORTED: u32 = 128;
pub const DEVICE_MPS_ENABLED: u32 = 133;
pub const P2P_NATIVE_ATOMIC_SUPPORTED: u32 = 3;

pub const POINTER_MEMORY_TYPE: u32 = 2;
pub const POINTER_BUFFER_ID: u32 = 7;
pub const POINTER_DEVICE_ORDINAL: u32 = 9;
pub const POINTER_IS_LEGACY_IPC_CAPABLE: u32 = 10;
pub const POINTER_RANGE_START: u32 = 11;
pub const POINTER_RANGE_SIZE: u32 = 12;
pub const POINTER_ACCESS_FLAGS: u32 = 16;
pub const MEMORY_TYPE_HOST: u64 = 1;

pub const ALLOCATION_PINNED: u32 = 1;
pub const HANDLE_POSIX_FILE_DESCRIPTOR: u32 = 1;
pub const HANDLE_FABRIC: u32 = 8;
pub const LOCATION_DEVICE: u32 = 1;
pub const ACCESS_READ_WRITE: u32 = 3;
pub const GRANULARITY_MINIMUM: u32 = 0;

pub const FUNCTION_PREFERRED_SHARED_MEMORY_CARVEOUT: u32 = 9;
pub const EVENT_EXTERNAL: u32 = 1;
pub const OPERATION_WAIT_32: u32 = 1;
pub const OPERATION_WRITE_32: u32 = 2;
pub const OPERATION_WRITE_64: u32 = 5;
pub const MOST_BATCHED_OPERATIONS: usize = 255;

pub const LAUNCH_PROGRAMMATIC_STREAM_SERIALIZATION: u32 = 6;
pub const LAUNCH_MEM_SYNC_DOMAIN: u32 = 10;
pub const MEM_SYNC_DOMAIN_REMOTE: u32 = 1;

/// The shared memory that two blocks may take.
const TWO_BLOCKS: u32 = 2 * (48 << 10);

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Location {
    pub kind: u32,
    pub id: i32,
}

#[derive(Default)]
#[repr(C)]
pub struct AllocationProperties {
    pub kind: u32,
    pub handle_types: u32,
    pub location: Location,
    pub windows_metadata: usize,
    pub flags: [u8; 8],
}

#[repr(C)]
pub struct Access {
    pub location: Location,
    pub flags: u32,
}

#[repr(C)]
pub struct BatchedOperation {
    pub operation: u32,
    pub address: u64,
    pub value: u64,
    pub flags: u32,
    pub reserved: [u64; 2],
}

#[repr(C, align(8))]
pub struct LaunchAttribute {
    pub id: u32,
    pub padding: u32,
    pub value: [u32; 16],
}

#[repr(C)]
pub struct LaunchConfig {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared_bytes: u32,
    pub stream: Handle,
    pub attributes: *const LaunchAttribute,
    pub attribute_count: u32,
}

function_table! {
    Functions {
        cuDeviceGetP2PAttribute(*mut i32, u32, i32, i32);
        cuDevicePrimaryCtxRetain(*mut Handle, i32);
        cuCtxGetCurrent(*mut Handle);
        cuCtxGetDevice(*mut i32);
        cuCtxPushCurrent_v2(Handle);
        cuCtxPopCurrent_v2(*mut Handle);
        cuCtxEnablePeerAccess(Handle, u32);
        cuFuncSetAttribute(Handle, u32, i32);

        cuPointerGetAttributes(u32, *const u32, *const *mut u64, u64);
        cuMemAlloc_v2(*mut u64, usize);
        cuMemFree_v2(u64);
        cuMemGetAllocationGranularity(*mut usize, *const AllocationProperties, u32);
        cuMemCreate(*mut u64, usize, *const AllocationProperties, u64);
        cuMemRelease(u64);
        cuMemAddressReserve(*mut u64, usize, usize, u64, u64);
        cuMemAddressFree(u64, usize);
        cuMemMap(u64, usize, usize, u64, u64);
        cuMemUnmap(u64, usize);
        cuMemSetAccess(u64, usize, *const Access, usize);
        cuMemRetainAllocationHandle(*mut u64, *mut c_void);
        cuMemGetAllocationPropertiesFromHandle(*mut AllocationProperties, u64);
        cuMemExportToShareableHandle(*mut c_void, u64, u32, u64);
        cuMemImportFromShareableHandle(*mut u64, *mut c_void, u32);

        cuStreamGetId(Handle, *mut u64);
        cuStreamBatchMemOp_v2(Handle, u32, *mut BatchedOperation, u32);
        cuMemcpyAsync(u64, u64, usize, Handle);
        cuEventRecordWithFlags(Handle, Handle, u32);
        cuLaunchKernelEx(*const LaunchConfig, Handle, *const *const c_void, *const *const c_void);
    }
}

pub struct Api {
    table: Table<Functions>,
    /// Since CUDA 12.4.
    load_function: Option<unsafe extern "C" fn(Handle) -> Status>,
}

impl Deref for Api {
    type Target = Table<Functions>;

    #[inline]
    fn deref(&self) -> &Self::Target {
        &self.table
    }
}

pub fn open() -> Result<Driver, String> {
    // SAFETY: loading NVIDIA's driver has no precondition.
    let library = unsafe { Library::new("libcuda.so.1") }.map_err(|cause| {
        format!(
            "the NVIDIA driver was not found ({cause}); install it, or give the container its GPUs \
             (docker run --gpus all)"
        )
    })?;
    let too_old = |cause| format!("the NVIDIA driver is too old ({cause}); install one for CUDA 12 or later");
    // SAFETY: the signatures are those of cuda.h, and the driver keeps the library loaded.
    unsafe {
        let api =
            table::Api::new(Common::resolve(&library, Vendor::Cuda).map_err(too_old)?, Vendor::Cuda, None);
        let table = api.beside(Functions::resolve(&library, Vendor::Cuda).map_err(too_old)?);
        let load_function = library.get(b"cuFuncLoad").ok().map(|symbol| *symbol);
        Ok(Driver { api, own: Own::Cuda(Api { table, load_function }), _library: library })
    }
}
