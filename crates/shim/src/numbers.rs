//! The functions that need only their devices' numbers replaced.

use crate::loader::{call, runtime_version};
use crate::view::{CHOSEN, real, shown};

/// CUDA's `CUmemLocation` and `cudaMemLocation`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Location {
    kind: u32,
    id: i32,
}

impl Location {
    pub fn device(self) -> Option<i32> {
        (self.kind == 1).then_some(self.id)
    }

    pub fn map(self, change: impl FnOnce(i32) -> i32) -> Self {
        Self { id: self.device().map_or(self.id, change), ..self }
    }
}

/// Defines wrappers from their arguments' kinds: `any` is passed on, `device` and `location` are translated, and
/// `found` points to a device's number that the function writes.
macro_rules! forward {
    ($([$($name:ident),+] $arguments:tt;)*) => { $($(forward!(@one $name $arguments);)+)* };
    (@one $name:ident ($($argument:ident: $kind:ident),*)) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: forward!(@type $kind)),*) -> i32 {
            let status = call!($name($(forward!(@before $kind $argument)),*));
            $(forward!(@after $kind $argument status);)*
            status
        }
    };
    (@type any) => { usize };
    (@type device) => { i32 };
    (@type location) => { Location };
    (@type found) => { *mut i32 };
    (@before device $argument:ident) => { real($argument) };
    (@before location $argument:ident) => { $argument.map(real) };
    (@before $kind:ident $argument:ident) => { $argument };
    (@after found $argument:ident $status:ident) => {
        if $status == 0 {
            unsafe { *$argument = shown(*$argument, CHOSEN.get()) };
        }
    };
    (@after $kind:ident $argument:ident $status:ident) => {};
}

forward! {
    [cudaGetDevice, cuCtxGetDevice] (gpu: found);
    [cudaChooseDevice, cudaDeviceGetByPCIBusId, cuDeviceGetByPCIBusId, cuCtxGetDevice_v2] (gpu: found, a: any);
    [cudaStreamGetDevice, cuStreamGetDevice] (a: any, gpu: found);

    [cudaDeviceGraphMemTrim, cuDeviceGraphMemTrim,
        cuDevicePrimaryCtxRelease, cuDevicePrimaryCtxRelease_v2, cuDevicePrimaryCtxReset_v2] (gpu: device);
    [cudaDeviceSetMemPool, cuDeviceSetMemPool, cuDevicePrimaryCtxSetFlags_v2] (gpu: device, a: any);
    [cudaInitDevice, cudaDeviceGetGraphMemAttribute, cudaDeviceSetGraphMemAttribute, cuDeviceGetGraphMemAttribute,
        cuDeviceSetGraphMemAttribute, cuDevicePrimaryCtxGetState, cuDeviceGetDevResource]
        (gpu: device, a: any, b: any);
    [cudaDeviceGetDefaultMemPool, cudaDeviceGetMemPool, cuDeviceGetDefaultMemPool, cuDeviceGetMemPool,
        cuDeviceGetUuid, cuDeviceGetUuid_v2, cuDeviceGetProperties, cuDevicePrimaryCtxRetain,
        cuMulticastAddDevice] (a: any, gpu: device);
    [cuMulticastUnbind] (a: any, gpu: device, b: any, c: any);
    [cudaDeviceGetAttribute, cudaDeviceGetPCIBusId, cudaArrayGetMemoryRequirements, cuDeviceGetName,
        cuDeviceGetPCIBusId, cuDeviceComputeCapability, cuDeviceGetExecAffinitySupport, cuCtxCreate_v2,
        cuKernelSetCacheConfig, cuArrayGetMemoryRequirements] (a: any, b: any, gpu: device);
    [cuGreenCtxCreate, cuMemPrefetchAsync] (a: any, b: any, gpu: device, c: any);
    [cudaKernelSetAttributeForDevice, cuKernelGetAttribute, cuKernelSetAttribute, cuCtxCreate_v4, cuMemAdvise]
        (a: any, b: any, c: any, gpu: device);
    [cuCtxCreate_v3] (a: any, b: any, c: any, d: any, gpu: device);

    [cudaMemcpyPeer] (to: any, gpu: device, from: any, peer: device, bytes: any);
    [cudaMemcpyPeerAsync, cudaMemcpyPeerAsync_ptsz] (to: any, gpu: device, from: any, peer: device, bytes: any, stream: any);
    [cudaMemAdvise_v2, cuMemAdvise_v2] (a: any, b: any, c: any, place: location);
    [cudaMemPrefetchAsync_v2, cuMemPrefetchAsync_v2] (a: any, b: any, place: location, c: any, d: any);
}

/// These two take a device's number in CUDA 12, and in 13 a location.
fn place_by_version(place: u64) -> u64 {
    if runtime_version() < 13000 {
        return real(place as i32) as u64;
    }
    let Location { kind, id } = Location { kind: place as u32, id: (place >> 32) as i32 }.map(real);
    u64::from(kind) | (id as u64) << 32
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cudaMemAdvise(address: usize, bytes: usize, advice: u32, place: u64) -> i32 {
    call!(cudaMemAdvise(address, bytes, advice, place_by_version(place)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cudaMemPrefetchAsync(
    address: usize,
    bytes: usize,
    place: u64,
    a: usize,
    b: usize,
) -> i32 {
    call!(cudaMemPrefetchAsync(address, bytes, place_by_version(place), a, b))
}
