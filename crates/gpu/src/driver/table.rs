//! Tables of functions that are found at run time, and the one that CUDA and HIP have in common.

use std::ffi::{CStr, c_char, c_void};
use std::ops::Deref;

use unisono_bootstrap::{Error, Result};

use super::{Vendor, device_error};

pub type Status = u32;

/// Any of the driver's opaque pointers. Only the driver follows them, and from any thread.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Handle(pub usize);

#[repr(C)]
pub struct IpcHandle(pub [[u8; 32]; 2]);

/// Defines constants, each with what HIP's headers call it, so that a test can compare them.
macro_rules! constants {
    ($($(#[$doc:meta])* $name:ident = $value:expr => $in_hip:expr;)*) => {
        $($(#[$doc])* pub const $name: u32 = $value;)*
        #[cfg(test)]
        pub const IN_HIP: &[(&str, u32)] = &[$((stringify!($in_hip), $name)),*];
    };
}
pub(super) use constants;

constants! {
    SUCCESS = 0 => hipSuccess;
    OUT_OF_MEMORY = 2 => hipErrorOutOfMemory;
    NO_DEVICE = 100 => hipErrorNoDevice;
    NOT_READY = 600 => hipErrorNotReady;
    PEER_ACCESS_ALREADY_ENABLED = 704 => hipErrorPeerAccessAlreadyEnabled;

    IPC_LAZY_ENABLE_PEER_ACCESS = 1 => hipIpcMemLazyEnablePeerAccess;
    ALLOCATE_PORTABLE_AND_MAPPED = 1 | 2 => hipHostMallocPortable | hipHostMallocMapped;
    REGISTER_PORTABLE_AND_MAPPED = 1 | 2 => hipHostRegisterPortable | hipHostRegisterMapped;
    STREAM_NON_BLOCKING = 1 => hipStreamNonBlocking;
    EVENT_DISABLE_TIMING = 2 => hipEventDisableTiming;
    WAIT_VALUE_AND = 2 => hipStreamWaitValueAnd;

    CAPTURE_MODE_THREAD_LOCAL = 1 => hipStreamCaptureModeThreadLocal;
    CAPTURE_MODE_RELAXED = 2 => hipStreamCaptureModeRelaxed;
    CAPTURE_STATUS_NONE = 0 => hipStreamCaptureStatusNone;
    CAPTURE_STATUS_ACTIVE = 1 => hipStreamCaptureStatusActive;
    USER_OBJECT_NO_DESTRUCTOR_SYNC = 1 => hipUserObjectNoDestructorSync;
    USER_OBJECT_MOVE = 1 => hipGraphUserObjectMove;
    FUNCTION_NUM_REGS = 4 => HIP_FUNC_ATTRIBUTE_NUM_REGS;
}

/// One function of a table, as text.
pub struct Row {
    /// Its name, and then HIP's if that has the function under another.
    pub names: &'static [&'static str],
    #[cfg(test)]
    pub arguments: &'static [&'static str],
}

impl Row {
    pub fn name(&self, vendor: Vendor) -> &'static str {
        self.names[if vendor == Vendor::Hip { self.names.len() - 1 } else { 0 }]
    }
}

/// Defines a struct of functions that return a [`Status`].
macro_rules! function_table {
    ($(#[$doc:meta])* $table:ident { $($name:ident $(| $in_hip:ident)? ($($argument:ty),*);)* }) => {
        $(#[$doc])*
        #[allow(non_snake_case)]
        pub struct $table {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> $crate::driver::table::Status,)*
        }

        impl $table {
            pub const ROWS: &[$crate::driver::table::Row] = &[$($crate::driver::table::Row {
                names: &[stringify!($name) $(, stringify!($in_hip))?],
                #[cfg(test)]
                arguments: &[$(stringify!($argument)),*],
            }),*];

            /// # Safety
            /// The library is the vendor's, and stays loaded while the table is in use.
            pub unsafe fn resolve(
                library: &libloading::Library,
                vendor: $crate::driver::Vendor,
            ) -> std::result::Result<Self, libloading::Error> {
                let mut names = Self::ROWS.iter().map(|row| row.name(vendor).as_bytes());
                // SAFETY: the signatures are those of the vendor's header.
                unsafe { Ok(Self { $($name: *library.get(names.next().unwrap_or_default())?,)* }) }
            }
        }
    };
}
pub(crate) use function_table;

function_table! {
    /// The functions that take the same arguments, and mean the same, in CUDA and HIP.
    Common {
        cuInit | hipInit(u32);
        cuDriverGetVersion | hipRuntimeGetVersion(*mut i32);
        cuGetErrorName | hipDrvGetErrorName(Status, *mut *const c_char);
        cuDeviceGetCount | hipGetDeviceCount(*mut i32);
        cuDeviceGet | hipDeviceGet(*mut i32, i32);
        cuDeviceGetName | hipDeviceGetName(*mut c_char, i32, i32);
        cuDeviceGetUuid_v2 | hipDeviceGetUuid(*mut [u8; 16], i32);
        cuDeviceGetPCIBusId | hipDeviceGetPCIBusId(*mut c_char, i32, i32);
        cuDeviceTotalMem_v2 | hipDeviceTotalMem(*mut usize, i32);
        cuDeviceGetAttribute | hipDeviceGetAttribute(*mut i32, u32, i32);
        cuDeviceCanAccessPeer | hipDeviceCanAccessPeer(*mut i32, i32, i32);
        cuCtxSynchronize | hipDeviceSynchronize();

        cuMemGetInfo_v2 | hipMemGetInfo(*mut usize, *mut usize);
        cuMemGetAddressRange_v2 | hipMemGetAddressRange(*mut u64, *mut usize, u64);
        cuIpcGetMemHandle | hipIpcGetMemHandle(*mut IpcHandle, u64);
        cuIpcOpenMemHandle_v2 | hipIpcOpenMemHandle(*mut u64, IpcHandle, u32);
        cuIpcCloseMemHandle | hipIpcCloseMemHandle(u64);
        cuMemHostAlloc | hipHostMalloc(*mut *mut u8, usize, u32);
        cuMemHostRegister_v2 | hipHostRegister(*mut u8, usize, u32);
        cuMemHostUnregister | hipHostUnregister(*mut u8);
        cuMemHostGetDevicePointer_v2 | hipHostGetDevicePointer(*mut u64, *mut u8, u32);

        cuStreamCreate | hipStreamCreateWithFlags(*mut Handle, u32);
        cuStreamDestroy_v2 | hipStreamDestroy(Handle);
        cuStreamSynchronize | hipStreamSynchronize(Handle);
        cuStreamQuery | hipStreamQuery(Handle);
        cuStreamWaitEvent | hipStreamWaitEvent(Handle, Handle, u32);
        cuMemsetD8Async | hipMemsetD8Async(u64, u8, usize, Handle);
        cuEventCreate | hipEventCreateWithFlags(*mut Handle, u32);
        cuEventDestroy_v2 | hipEventDestroy(Handle);
        cuEventRecord | hipEventRecord(Handle, Handle);
        cuEventQuery | hipEventQuery(Handle);
        cuEventSynchronize | hipEventSynchronize(Handle);

        cuThreadExchangeStreamCaptureMode | hipThreadExchangeStreamCaptureMode(*mut u32);
        cuStreamBeginCapture_v2 | hipStreamBeginCapture(Handle, u32);
        cuStreamEndCapture | hipStreamEndCapture(Handle, *mut Handle);
        cuStreamGetCaptureInfo_v2
            | hipStreamGetCaptureInfo_v2(Handle, *mut u32, *mut u64, *mut Handle, *mut *const Handle, *mut usize);
        cuGraphAddEventRecordNode | hipGraphAddEventRecordNode(*mut Handle, Handle, *const Handle, usize, Handle);
        cuGraphAddDependencies | hipGraphAddDependencies(Handle, *const Handle, *const Handle, usize);
        cuGraphRemoveDependencies | hipGraphRemoveDependencies(Handle, *const Handle, *const Handle, usize);
        cuGraphInstantiateWithFlags | hipGraphInstantiateWithFlags(*mut Handle, Handle, u64);
        cuGraphUpload | hipGraphUpload(Handle, Handle);
        cuGraphLaunch | hipGraphLaunch(Handle, Handle);
        cuGraphDestroy | hipGraphDestroy(Handle);
        cuGraphExecDestroy | hipGraphExecDestroy(Handle);
        cuUserObjectCreate | hipUserObjectCreate(*mut Handle, *mut c_void, Destructor, u32, u32);
        cuUserObjectRelease | hipUserObjectRelease(Handle, u32);
        cuGraphRetainUserObject | hipGraphRetainUserObject(Handle, Handle, u32, u32);

        cuModuleLoadData | hipModuleLoadData(*mut Handle, *const u8);
        cuModuleGetFunction | hipModuleGetFunction(*mut Handle, Handle, *const c_char);
        cuModuleGetGlobal_v2 | hipModuleGetGlobal(*mut u64, *mut usize, Handle, *const c_char);
        cuFuncGetAttribute | hipFuncGetAttribute(*mut i32, u32, Handle);
    }
}

type Destructor = unsafe extern "C" fn(*mut c_void);

/// Calls a function of a table, and turns a failure into an error that names it.
macro_rules! call {
    ($api:expr, $name:ident($($argument:expr),* $(,)?)) => {{
        let api = &$api;
        api.check(stringify!($name), (api.$name)($($argument),*))
    }};
}
pub(super) use call;

/// Functions of a driver, with what it takes to explain their failures.
pub struct Table<Functions> {
    functions: Functions,
    vendor: Vendor,
    error_name: unsafe extern "C" fn(Status, *mut *const c_char) -> Status,
    /// HIP keeps a thread's last error, which the program would take for that of its own next launch.
    forget_error: Option<unsafe extern "C" fn() -> Status>,
}

pub type Api = Table<Common>;

impl<Functions> Deref for Table<Functions> {
    type Target = Functions;

    #[inline]
    fn deref(&self) -> &Functions {
        &self.functions
    }
}

impl Api {
    pub fn new(
        functions: Common,
        vendor: Vendor,
        forget_error: Option<unsafe extern "C" fn() -> Status>,
    ) -> Self {
        Self { error_name: functions.cuGetErrorName, functions, vendor, forget_error }
    }

    /// Another table of the same driver.
    pub fn beside<Functions>(&self, functions: Functions) -> Table<Functions> {
        Table { functions, vendor: self.vendor, error_name: self.error_name, forget_error: self.forget_error }
    }
}

impl<Functions> Table<Functions> {
    #[inline]
    pub fn check(&self, function: &str, status: Status) -> Result<()> {
        if status == SUCCESS { Ok(()) } else { Err(self.error(function, status)) }
    }

    /// Gives false for the one status that is an answer too.
    pub fn check_unless(&self, function: &str, status: Status, answer: Status) -> Result<bool> {
        if status != answer {
            return self.check(function, status).map(|()| true);
        }
        self.forget();
        Ok(false)
    }

    fn forget(&self) {
        // SAFETY: the call takes no pointer.
        self.forget_error.inspect(|forget| _ = unsafe { forget() });
    }

    /// `subject` is a function's name, and may go on after a space.
    #[cold]
    fn error(&self, subject: &str, status: Status) -> Error {
        let mut name = std::ptr::null();
        // SAFETY: on success the driver points `name` at a static C string.
        let name = unsafe {
            let known = (self.error_name)(status, &mut name) == SUCCESS && !name.is_null();
            if known { CStr::from_ptr(name).to_string_lossy() } else { format!("error {status}").into() }
        };
        self.forget();
        let (function, rest) = subject.split_at(subject.find(' ').unwrap_or(subject.len()));
        let row = Common::ROWS.iter().find(|row| row.names[0] == function);
        let function = row.map_or(function, |row| row.name(self.vendor)).trim_end_matches("_v2");
        let summary = if status == OUT_OF_MEMORY { "out of memory: " } else { "" };
        device_error(format!("{summary}{function}{rest} failed with {name}"))
    }
}
