//! Asks NVIDIA's management library, which also knows the GPUs that `CUDA_VISIBLE_DEVICES` hides.
//!
//! Whatever goes wrong here is no answer, and never an error.

use std::ffi::{CString, c_char};
use std::sync::LazyLock;

use libloading::Library;
use unisono_bootstrap::info;

use crate::driver::Vendor;
use crate::driver::table::{Handle, SUCCESS, function_table};

const P2P_READ: u32 = 0;
const P2P_WRITE: u32 = 1;
const P2P_NVLINK: u32 = 2;
const P2P_STATUS_OK: u32 = 0;
const FABRIC_STATE_COMPLETED: u8 = 3;

/// `nvmlGpuFabricInfo_v2_t`.
#[derive(Default)]
#[repr(C)]
pub struct FabricInfo {
    version: u32,
    cluster: [u8; 16],
    status: u32,
    clique: u32,
    state: u8,
    health: u32,
}

function_table! {
    Functions {
        nvmlInit_v2();
        nvmlDeviceGetHandleByPciBusId_v2(*const c_char, *mut Handle);
        nvmlDeviceGetP2PStatus(Handle, Handle, u32, *mut u32);
    }
}

function_table! {
    /// Since CUDA 12.4.
    FabricFunctions {
        nvmlDeviceGetGpuFabricInfoV(Handle, *mut FabricInfo);
    }
}

/// The GPUs of an NVLink fabric that can reach each other: the cluster, and the clique in it.
pub type Clique = ([u8; 16], u32);

/// What joins two GPUs.
#[derive(Clone, Copy)]
pub struct Pair {
    pub has_peer_access: bool,
    pub has_nvlink: bool,
}

static NVML: LazyLock<Option<(Functions, Library)>> = LazyLock::new(|| {
    // SAFETY: loading has no precondition, the signatures are those of nvml.h, and the library is kept.
    let open = || unsafe {
        let library = Library::new("libnvidia-ml.so.1").ok()?;
        let functions = Functions::resolve(&library, Vendor::Cuda).ok()?;
        ((functions.nvmlInit_v2)() == SUCCESS).then_some((functions, library))
    };
    open().or_else(|| {
        info!("NVML (libnvidia-ml.so.1) is not available, so only the links between visible GPUs are known");
        None
    })
});

fn device(bus: &str) -> Option<Handle> {
    let ((api, _), bus, mut device) = (NVML.as_ref()?, CString::new(bus).ok()?, Handle::default());
    // SAFETY: the address is a C string, and the output is live.
    (unsafe { (api.nvmlDeviceGetHandleByPciBusId_v2)(bus.as_ptr(), &mut device) } == SUCCESS)
        .then_some(device)
}

/// Takes the GPUs' PCI addresses.
pub fn pair(from: &str, to: &str) -> Option<Pair> {
    let ((api, _), from, to) = (NVML.as_ref()?, device(from)?, device(to)?);
    let can = |capability| {
        let mut status = !P2P_STATUS_OK;
        // SAFETY: the devices are NVML's own, and the output is live.
        let is_known = unsafe { (api.nvmlDeviceGetP2PStatus)(from, to, capability, &mut status) } == SUCCESS;
        is_known.then_some(status == P2P_STATUS_OK)
    };
    Some(Pair {
        has_peer_access: can(P2P_READ)? && can(P2P_WRITE)?,
        has_nvlink: can(P2P_NVLINK) == Some(true),
    })
}

/// The GPU's clique, once it has joined a fabric of several machines. A lone machine's cluster is all zeros.
pub fn clique(bus: &str) -> Option<Clique> {
    let ((_, library), device) = (NVML.as_ref()?, device(bus)?);
    let mut info = FabricInfo { version: size_of::<FabricInfo>() as u32 | 2 << 24, ..FabricInfo::default() };
    // SAFETY: the signature is that of nvml.h, and the output has the layout that its version names.
    let status = unsafe {
        (FabricFunctions::resolve(library, Vendor::Cuda).ok()?.nvmlDeviceGetGpuFabricInfoV)(device, &mut info)
    };
    let has_joined = [status, info.status] == [SUCCESS; 2] && info.state == FABRIC_STATE_COMPLETED;
    (has_joined && info.cluster != [0; 16]).then_some((info.cluster, info.clique))
}
