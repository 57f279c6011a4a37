//! Answers questions about the library, its errors and a communicator.

use std::ffi::{c_char, c_int};

use unisono::{Communicator, Device, Result, internal};

use crate::abi::{self, Header, Out, Versioned};
use crate::comm::{Comm, Phase};
use crate::handle::Handle;
use crate::status::{self, Status, enter, invalid_argument};
use crate::{device, environment};

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclGetVersion(version: *mut c_int) -> Status {
    // SAFETY: the module's contract.
    enter("ncclGetVersion", || unsafe { Out::new(version, "version") }.map(|out| out.set(abi::VERSION)))
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetErrorString(status: c_int) -> *const c_char {
    let text = match status {
        0 => c"no error",
        1 => c"GPU error (ncclGetLastError has the cause)",
        2 => c"system error (ncclGetLastError has the cause)",
        3 => c"internal error (a bug in unisono; ncclGetLastError has the cause)",
        4 => c"invalid argument (ncclGetLastError has the cause)",
        5 => c"invalid usage (ncclGetLastError has the cause)",
        6 => c"remote error (another rank failed, died or is late; ncclGetLastError names it)",
        7 => c"operation in progress",
        8 => c"timeout",
        _ => c"unknown result code",
    };
    text.as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetLastError(_comm: Handle) -> *const c_char {
    status::contain(|| Ok(status::last_error())).unwrap_or(c"".as_ptr())
}

#[unsafe(no_mangle)]
extern "C" fn ncclResetDebugInit() {
    enter("ncclResetDebugInit", || {
        environment::restart_log();
        Ok(())
    });
}

#[unsafe(no_mangle)]
extern "C" fn ncclResetDebugInitInternal() {
    ncclResetDebugInit();
}

/// # Safety
///
/// `place` is null or can be written.
unsafe fn query<T>(name: &str, comm: Handle, place: *mut T, ask: impl FnOnce(&Comm) -> Result<T>) -> Status {
    enter(name, || {
        // SAFETY: the caller vouches for the place.
        let out = unsafe { Out::new(place, "result") }?;
        comm.with(|comm| ask(comm)).map(|answer| out.set(answer))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommGetAsyncError(comm: Handle, state: *mut Status) -> Status {
    const NAME: &str = "ncclCommGetAsyncError";
    let ask = |comm: &Comm| Ok(comm.status().unwrap_or_else(|error| status::report(NAME, &error)));
    // SAFETY: the module's contract.
    unsafe { query(NAME, comm, state, ask) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommCount(comm: Handle, ranks: *mut c_int) -> Status {
    // SAFETY: the module's contract.
    unsafe { query("ncclCommCount", comm, ranks, |comm| Ok(comm.joined()?.ranks() as c_int)) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommUserRank(comm: Handle, rank: *mut c_int) -> Status {
    // SAFETY: the module's contract.
    unsafe { query("ncclCommUserRank", comm, rank, |comm| Ok(comm.joined()?.rank() as c_int)) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommCuDevice(comm: Handle, device: *mut c_int) -> Status {
    // SAFETY: the module's contract.
    unsafe { query("ncclCommCuDevice", comm, device, |comm| comm.joined().map(device_number)) }
}

/// CUDA's own number for the CPU is -1.
fn device_number(communicator: &Communicator) -> c_int {
    match communicator.device() {
        Device::Cuda(ordinal) | Device::Hip(ordinal) => ordinal as c_int,
        _ => -1,
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommMemStats(comm: Handle, statistic: c_int, value: *mut u64) -> Status {
    const RELEASABLE: c_int = 0;
    const IS_SUSPENDED: c_int = 1;
    const PERSISTENT: c_int = 2;
    const TOTAL: c_int = 3;
    let ask = |comm: &Comm| match statistic {
        // Captured graphs and peers' mappings point into the memory, so suspending keeps all of it.
        RELEASABLE => Ok(0),
        IS_SUSPENDED => Ok(u64::from(comm.phase() == Phase::Suspended)),
        PERSISTENT | TOTAL => Ok(internal::device_bytes(comm.joined()?)),
        _ => Err(invalid_argument(format!("{statistic} is not a memory statistic: they are 0 to 3"))),
    };
    // SAFETY: the module's contract.
    unsafe { query("ncclCommMemStats", comm, value, ask) }
}

/// `ncclCommProperties_t`, as far as it is not zero, which means absent.
#[derive(Clone, Copy)]
#[repr(C)]
struct Properties {
    header: Header,
    rank: c_int,
    ranks: c_int,
    device: c_int,
    nvml_device: c_int,
    has_device_interface: u8,
    absent: [u8; 7],
    /// Into how many teams the ranks fall whose kernels reach each other.
    teams: c_int,
    has_puts: u8,
    more_absent: [u8; 91],
    device_communicator_bytes: usize,
}

// SAFETY: it is `repr(C)`, and holds a header followed by integers.
unsafe impl Versioned for Properties {
    const INITIALIZER: &str = "NCCL_COMM_PROPERTIES_INITIALIZER";
    const LEAST_SIZE: usize = 32;
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommQueryProperties(comm: Handle, properties: *mut Properties) -> Status {
    enter("ncclCommQueryProperties", || {
        let comm = comm.get()?;
        let communicator = comm.joined()?;
        if properties.is_null() {
            return Err(abi::null("props"));
        }
        let known = Properties {
            header: Header { size: 0, magic: 0, version: 0 },
            rank: communicator.rank() as c_int,
            ranks: communicator.ranks() as c_int,
            device: device_number(communicator),
            nvml_device: -1,
            has_device_interface: device::is_served(communicator).into(),
            absent: [0; 7],
            teams: if device::is_served(communicator) { 1 } else { communicator.ranks() as c_int },
            has_puts: 1,
            more_absent: [0; 91],
            device_communicator_bytes: device::communicator::NEWEST_BYTES,
        };
        // SAFETY: the module's contract, by which the struct is as large as its checked header says.
        unsafe {
            let header = known.overlay(properties)?.header;
            properties.cast::<u8>().write_bytes(0, header.size);
            let known = Properties { header, ..known };
            properties
                .cast::<u8>()
                .copy_from((&raw const known).cast(), header.size.min(size_of::<Properties>()));
        }
        Ok(())
    })
}
