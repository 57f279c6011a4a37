//! The part of CUDA's driver interface that the library uses: constants, layouts and a table of functions.

use std::ffi::{CStr, c_char, c_void};
use std::path::PathBuf;
use std::sync::OnceLock;

use libloading::Library;
use unisono_transport::{Error, Result};

use super::{device_error, library_containing};

pub type Status = u32;
pub const SUCCESS: Status = 0;
pub const OUT_OF_MEMORY: Status = 2;
pub const NO_DEVICE: Status = 100;
pub const NOT_READY: Status = 600;
pub const PEER_ACCESS_ALREADY_ENABLED: Status = 704;

pub const DEVICE_MAX_THREADS_PER_BLOCK: u32 = 1;
pub const DEVICE_WARP_SIZE: u32 = 10;
pub const DEVICE_MULTIPROCESSOR_COUNT: u32 = 16;
pub const DEVICE_L2_CACHE_SIZE: u32 = 38;
pub const DEVICE_COMPUTE_CAPABILITY_MAJOR: u32 = 75;
pub const DEVICE_COMPUTE_CAPABILITY_MINOR: u32 = 76;
pub const DEVICE_MPS_ENABLED: u32 = 133;
pub const P2P_NATIVE_ATOMIC_SUPPORTED: u32 = 3;

pub const POINTER_MEMORY_TYPE: u32 = 2;
pub const POINTER_DEVICE_ORDINAL: u32 = 9;
pub const POINTER_IS_LEGACY_IPC_CAPABLE: u32 = 10;
pub const POINTER_RANGE_START: u32 = 11;
pub const POINTER_RANGE_SIZE: u32 = 12;
pub const POINTER_ACCESS_FLAGS: u32 = 16;
pub const MEMORY_TYPE_HOST: u64 = 1;

pub const ALLOCATION_PINNED: u32 = 1;
pub const HANDLE_POSIX_FILE_DESCRIPTOR: u32 = 1;
pub const LOCATION_DEVICE: u32 = 1;
pub const ACCESS_READ_WRITE: u32 = 3;
pub const GRANULARITY_MINIMUM: u32 = 0;
pub const IPC_LAZY_ENABLE_PEER_ACCESS: u32 = 1;
pub const HOST_PORTABLE_AND_MAPPED: u32 = 1 | 2;

pub const STREAM_NON_BLOCKING: u32 = 1;
pub const EVENT_DISABLE_TIMING: u32 = 2;
pub const EVENT_EXTERNAL: u32 = 1;
pub const OPERATION_WAIT_32: u32 = 1;
pub const OPERATION_WRITE_32: u32 = 2;
pub const OPERATION_WRITE_64: u32 = 5;
pub const WAIT_VALUE_AND: u32 = 2;
pub const MOST_BATCHED_OPERATIONS: usize = 255;

pub const CAPTURE_MODE_THREAD_LOCAL: u32 = 1;
pub const CAPTURE_MODE_RELAXED: u32 = 2;
pub const CAPTURE_STATUS_NONE: u32 = 0;
pub const CAPTURE_STATUS_ACTIVE: u32 = 1;
pub const USER_OBJECT_NO_DESTRUCTOR_SYNC: u32 = 1;
pub const USER_OBJECT_MOVE: u32 = 1;

pub const FUNCTION_NUM_REGS: u32 = 4;
pub const LAUNCH_PROGRAMMATIC_STREAM_SERIALIZATION: u32 = 6;

/// Any of the driver's opaque pointers. Only the driver follows them, and from any thread.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Handle(pub usize);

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
pub struct IpcHandle(pub [[u8; 32]; 2]);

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

macro_rules! function_table {
    ($($name:ident($($argument:ty),*);)*) => {
        #[allow(non_snake_case)]
        pub struct Api {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> Status,)*
            /// Since CUDA 12.4.
            pub cuFuncLoad: Option<unsafe extern "C" fn(Handle) -> Status>,
            _library: Library,
        }

        impl Api {
            fn resolve(library: Library) -> std::result::Result<Self, libloading::Error> {
                // SAFETY: the signatures are those of cuda.h, and the table keeps the library loaded.
                unsafe {
                    Ok(Self {
                        $($name: *library.get(stringify!($name).as_bytes())?,)*
                        cuFuncLoad: library.get(b"cuFuncLoad").ok().map(|symbol| *symbol),
                        _library: library,
                    })
                }
            }
        }
    };
}

function_table! {
    cuInit(u32);
    cuDriverGetVersion(*mut i32);
    cuGetErrorName(Status, *mut *const c_char);
    cuDeviceGetCount(*mut i32);
    cuDeviceGet(*mut i32, i32);
    cuDeviceGetName(*mut c_char, i32, i32);
    cuDeviceGetUuid_v2(*mut [u8; 16], i32);
    cuDeviceGetAttribute(*mut i32, u32, i32);
    cuDeviceCanAccessPeer(*mut i32, i32, i32);
    cuDeviceGetP2PAttribute(*mut i32, u32, i32, i32);
    cuDevicePrimaryCtxRetain(*mut Handle, i32);
    cuCtxGetCurrent(*mut Handle);
    cuCtxGetDevice(*mut i32);
    cuCtxPushCurrent_v2(Handle);
    cuCtxPopCurrent_v2(*mut Handle);
    cuCtxSynchronize();
    cuCtxEnablePeerAccess(Handle, u32);

    cuMemGetInfo_v2(*mut usize, *mut usize);
    cuPointerGetAttributes(u32, *const u32, *const *mut u64, u64);
    cuMemGetAddressRange_v2(*mut u64, *mut usize, u64);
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
    cuMemExportToShareableHandle(*mut i32, u64, u32, u64);
    cuMemImportFromShareableHandle(*mut u64, *mut c_void, u32);
    cuIpcGetMemHandle(*mut IpcHandle, u64);
    cuIpcOpenMemHandle_v2(*mut u64, IpcHandle, u32);
    cuIpcCloseMemHandle(u64);
    cuMemHostAlloc(*mut *mut u8, usize, u32);
    cuMemHostRegister_v2(*mut u8, usize, u32);
    cuMemHostUnregister(*mut u8);
    cuMemHostGetDevicePointer_v2(*mut u64, *mut u8, u32);

    cuStreamCreate(*mut Handle, u32);
    cuStreamDestroy_v2(Handle);
    cuStreamSynchronize(Handle);
    cuStreamQuery(Handle);
    cuStreamWaitEvent(Handle, Handle, u32);
    cuStreamBatchMemOp_v2(Handle, u32, *mut BatchedOperation, u32);
    cuMemsetD8Async(u64, u8, usize, Handle);
    cuMemcpyAsync(u64, u64, usize, Handle);
    cuEventCreate(*mut Handle, u32);
    cuEventDestroy_v2(Handle);
    cuEventRecord(Handle, Handle);
    cuEventRecordWithFlags(Handle, Handle, u32);
    cuEventQuery(Handle);
    cuEventSynchronize(Handle);

    cuThreadExchangeStreamCaptureMode(*mut u32);
    cuStreamBeginCapture_v2(Handle, u32);
    cuStreamEndCapture(Handle, *mut Handle);
    cuStreamGetCaptureInfo_v2(Handle, *mut u32, *mut u64, *mut Handle, *mut *const Handle, *mut usize);
    cuGraphAddEventRecordNode(*mut Handle, Handle, *const Handle, usize, Handle);
    cuGraphAddDependencies(Handle, *const Handle, *const Handle, usize);
    cuGraphRemoveDependencies(Handle, *const Handle, *const Handle, usize);
    cuGraphInstantiateWithFlags(*mut Handle, Handle, u64);
    cuGraphUpload(Handle, Handle);
    cuGraphLaunch(Handle, Handle);
    cuGraphDestroy(Handle);
    cuGraphExecDestroy(Handle);
    cuUserObjectCreate(*mut Handle, *mut c_void, unsafe extern "C" fn(*mut c_void), u32, u32);
    cuUserObjectRelease(Handle, u32);
    cuGraphRetainUserObject(Handle, Handle, u32, u32);

    cuModuleLoadData(*mut Handle, *const u8);
    cuModuleGetFunction(*mut Handle, Handle, *const c_char);
    cuModuleGetGlobal_v2(*mut u64, *mut usize, Handle, *const c_char);
    cuFuncGetAttribute(*mut i32, u32, Handle);
    cuLaunchKernelEx(*const LaunchConfig, Handle, *const *const c_void, *const *const c_void);
}

/// Calls a function of the table, and turns a failure into an error that names it.
macro_rules! call {
    ($api:expr, $name:ident($($argument:expr),* $(,)?)) => {
        $api.check(stringify!($name), ($api.$name)($($argument),*))
    };
}
pub(super) use call;

impl Api {
    /// Opens the driver, without initialising it.
    pub fn open() -> Result<&'static Api> {
        static API: OnceLock<std::result::Result<Api, String>> = OnceLock::new();
        let opened = API.get_or_init(|| {
            // SAFETY: loading NVIDIA's driver has no precondition.
            let library = unsafe { Library::new("libcuda.so.1") }.map_err(|cause| {
                format!(
                    "the NVIDIA driver was not found ({cause}); install it, or give the container its GPUs \
                     (docker run --gpus all)"
                )
            })?;
            Api::resolve(library).map_err(|cause| {
                format!("the NVIDIA driver is too old ({cause}); install one for CUDA 12 or later")
            })
        });
        opened.as_ref().map_err(device_error)
    }

    #[inline]
    pub fn check(&self, function: &str, status: Status) -> Result<()> {
        if status == SUCCESS { Ok(()) } else { Err(self.error(function, status)) }
    }

    /// Reads the answer of a query for completion.
    pub fn check_done(&self, function: &str, status: Status) -> Result<bool> {
        if status == NOT_READY { Ok(false) } else { self.check(function, status).map(|()| true) }
    }

    #[cold]
    fn error(&self, function: &str, status: Status) -> Error {
        let mut name = std::ptr::null();
        // SAFETY: on success the driver points `name` at a static C string.
        let name = unsafe {
            let known = (self.cuGetErrorName)(status, &mut name) == SUCCESS && !name.is_null();
            if known { CStr::from_ptr(name).to_string_lossy() } else { format!("error {status}").into() }
        };
        let summary = if status == OUT_OF_MEMORY { "out of memory: " } else { "" };
        device_error(format!("{summary}{} failed with {name}", function.trim_end_matches("_v2")))
    }

    /// The newest CUDA that the driver supports: 13000 is 13.0.
    pub fn version(&self) -> Result<u32> {
        let mut version = 0;
        // SAFETY: the output is a live integer.
        unsafe { call!(self, cuDriverGetVersion(&mut version)) }?;
        Ok(version as u32)
    }
}

/// What tells one installed driver from another.
#[derive(Debug)]
pub struct Identity {
    pub library: PathBuf,
    pub version: u32,
}

/// The driver that this process would use, if there is one.
pub fn identity() -> Option<Identity> {
    let api = Api::open().ok()?;
    let library = library_containing(api.cuInit as *const c_void)?;
    Some(Identity { library: library.canonicalize().unwrap_or(library), version: api.version().ok()? })
}
