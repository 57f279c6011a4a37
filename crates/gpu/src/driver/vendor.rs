//! The two makers of GPUs, and which of them a process uses.

use std::ffi::c_void;
use std::fmt;
use std::path::PathBuf;
use std::sync::OnceLock;

use libloading::Library;
use unisono_bootstrap::Result;

use super::table::{self, Api, Status, call};
use super::{cuda, device_error, hip, library_containing};

/// A kind of GPU, by the name of its runtime.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Vendor {
    /// NVIDIA's.
    Cuda,
    /// AMD's.
    Hip,
}

/// The vendor of the first GPU that was opened. GPUs go by their numbers, so no other may follow.
static IN_USE: OnceLock<Vendor> = OnceLock::new();

impl Vendor {
    /// The one in use, or else the one that has GPUs here. HIP comes first only if the program has loaded it.
    pub fn current() -> Self {
        static FOUND: OnceLock<Vendor> = OnceLock::new();
        let find = || {
            let order = if hip::is_loaded() { [Self::Hip, Self::Cuda] } else { [Self::Cuda, Self::Hip] };
            let has_gpus = order.into_iter().find(|vendor| vendor.count().is_ok_and(|count| count > 0));
            has_gpus
                .or_else(|| order.into_iter().find(|vendor| vendor.driver().is_ok()))
                .unwrap_or(Self::Cuda)
        };
        *IN_USE.get().unwrap_or_else(|| FOUND.get_or_init(find))
    }

    /// Refuses if another vendor is in use.
    pub(super) fn check_free(self) -> Result<()> {
        match IN_USE.get() {
            Some(&in_use) if in_use != self => Err(device_error(format!(
                "this process uses {in_use} GPUs, so it cannot use {self} GPUs too; give those a process of their own"
            ))),
            _ => Ok(()),
        }
    }

    pub(super) fn claim(self) -> Result<()> {
        IN_USE.get_or_init(|| self);
        self.check_free()
    }

    /// How many of its GPUs are visible. A missing driver is an error, but a driver without cards is not.
    pub fn count(self) -> Result<usize> {
        static STATUS: [OnceLock<Status>; 2] = [const { OnceLock::new() }; 2];
        let (api, mut count) = (&self.driver()?.api, 0);
        // SAFETY: the call takes no pointer.
        let status = *STATUS[self as usize].get_or_init(|| unsafe { (api.cuInit)(0) });
        // HIP says "invalid device" where it cannot open the kernel's driver.
        let status =
            if self == Self::Hip && status == hip::INVALID_DEVICE { table::NO_DEVICE } else { status };
        if api.check_unless("cuInit", status, table::NO_DEVICE)? {
            // SAFETY: the output is a live integer.
            unsafe { call!(api, cuDeviceGetCount(&mut count)) }?;
        }
        Ok(count as usize)
    }

    /// How many bytes of memory its GPU with this number has. Creates no context.
    pub fn memory_of(self, ordinal: usize) -> Result<usize> {
        let (driver, _, mut bytes) = (self.driver()?, self.count()?, 0);
        // SAFETY: the output is a live integer.
        unsafe { call!(driver.api, cuDeviceTotalMem_v2(&mut bytes, driver.device_at(ordinal)?)) }?;
        Ok(bytes)
    }

    /// What to look at when a GPU is not there.
    pub fn advice_on_missing_gpus(self) -> &'static str {
        match self {
            Self::Cuda => "check CUDA_VISIBLE_DEVICES and nvidia-smi",
            Self::Hip => {
                "check HIP_VISIBLE_DEVICES, ROCR_VISIBLE_DEVICES and rocminfo, and that you may open /dev/kfd \
                 (docker run --device /dev/kfd --device /dev/dri)"
            }
        }
    }

    /// The variable that narrows which GPUs a process sees.
    pub fn visibility_variable(self) -> &'static str {
        match self {
            Self::Cuda => "CUDA_VISIBLE_DEVICES",
            Self::Hip => "HIP_VISIBLE_DEVICES",
        }
    }

    /// The variable that sets how many hardware queues a process's streams share, and how many this one has.
    pub fn hardware_queues(self) -> (&'static str, usize) {
        let (variable, usual) = match self {
            Self::Cuda => ("CUDA_DEVICE_MAX_CONNECTIONS", 8),
            Self::Hip => ("GPU_MAX_HW_QUEUES", 4),
        };
        let asked = std::env::var(variable).ok().and_then(|text| text.trim().parse().ok());
        (variable, asked.filter(|&queues| queues > 0).unwrap_or(usual))
    }

    /// Its link between GPUs that is faster than PCI Express, and carries every atomic operation.
    pub fn fast_link(self) -> &'static str {
        match self {
            Self::Cuda => "NVLink",
            Self::Hip => "xGMI",
        }
    }

    /// Whether a 128-byte line arrives whole within a GPU and over that link. AMD counts only on 64 bytes.
    pub fn moves_whole_lines(self) -> bool {
        self == Self::Cuda
    }

    /// The name of its run-time compiler.
    pub fn compiler(self) -> &'static str {
        match self {
            Self::Cuda => "NVRTC",
            Self::Hip => "hipRTC",
        }
    }

    /// Spells an [`Info::driver_version`](super::Info::driver_version).
    pub fn release(self, version: u32) -> String {
        match self {
            Self::Cuda => format!("CUDA {}.{}", version / 1000, version % 1000 / 10),
            Self::Hip => format!("HIP {}.{}", hip::major(version), version / 100_000 % 100),
        }
    }

    /// Opens the driver, without initialising it.
    pub(super) fn driver(self) -> Result<&'static Driver> {
        static DRIVERS: [OnceLock<Result<Driver, String>>; 2] = [const { OnceLock::new() }; 2];
        let open = if self == Self::Cuda { cuda::open } else { hip::open };
        DRIVERS[self as usize].get_or_init(open).as_ref().map_err(device_error)
    }

    /// The driver that this process would use, if there is one.
    pub(crate) fn identity(self) -> Option<Identity> {
        let driver = self.driver().ok()?;
        let library = library_containing(driver.api.cuInit as *const c_void)?;
        Some(Identity { library: library.canonicalize().unwrap_or(library), version: driver.version().ok()? })
    }
}

/// `cuda` or `hip`.
impl fmt::Display for Vendor {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(if *self == Self::Cuda { "cuda" } else { "hip" })
    }
}

/// What tells one installed driver from another.
#[derive(Debug)]
pub struct Identity {
    pub library: PathBuf,
    pub version: u32,
}

pub struct Driver {
    pub api: Api,
    pub own: Own,
    pub _library: Library,
}

/// The functions that only one vendor has. Both have methods of the same names for what the library does with them.
pub enum Own {
    Cuda(cuda::Api),
    Hip(hip::Api),
}

/// Calls the method that each vendor has its own version of.
macro_rules! by_vendor {
    ($driver:expr, $method:ident($($argument:expr),*)) => {
        match &$driver.own {
            $crate::driver::vendor::Own::Cuda(own) => own.$method($($argument),*),
            $crate::driver::vendor::Own::Hip(own) => own.$method($($argument),*),
        }
    };
}
pub(super) use by_vendor;

impl Driver {
    pub fn version(&self) -> Result<u32> {
        let mut version = 0;
        // SAFETY: the output is a live integer.
        unsafe { call!(self.api, cuDriverGetVersion(&mut version)) }?;
        Ok(version as u32)
    }

    pub fn device_at(&self, ordinal: usize) -> Result<i32> {
        let mut device = 0;
        // SAFETY: the output is a live integer.
        unsafe { call!(self.api, cuDeviceGet(&mut device, ordinal as i32)) }?;
        Ok(device)
    }

    pub fn attribute(&self, device: i32, which: u32) -> Result<u32> {
        let mut value = 0;
        // SAFETY: the output is a live integer.
        unsafe { call!(self.api, cuDeviceGetAttribute(&mut value, which, device)) }.map(|()| value as u32)
    }

    pub fn name(&self, device: i32) -> Result<String> {
        let mut name = [0u8; 256];
        // SAFETY: the buffer is as long as the driver is told.
        unsafe { call!(self.api, cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32, device)) }?;
        Ok(super::text_of(&name))
    }

    /// Empty if the driver does not say.
    pub fn bus(&self, device: i32) -> String {
        let mut bus = [0u8; 32];
        // SAFETY: the buffer is as long as the driver is told.
        let _ = unsafe {
            call!(self.api, cuDeviceGetPCIBusId(bus.as_mut_ptr().cast(), bus.len() as i32, device))
        };
        super::text_of(&bus)
    }

    /// What the driver gives as a card's UUID.
    pub fn stated_uuid(&self, device: i32) -> Result<[u8; 16]> {
        let mut uuid = [0; 16];
        // SAFETY: the output has a UUID's 16 bytes.
        unsafe { call!(self.api, cuDeviceGetUuid_v2(&mut uuid, device)) }?;
        Ok(uuid)
    }
}
