//! CUDA's driver or HIP's runtime, opened at run time and wrapped under names that belong to no vendor.
//!
//! Every wrapper makes its GPU's context current for the length of the call, so the caller's current device
//! never matters. Calls that a stream capture elsewhere would forbid run in relaxed capture mode.

mod architecture;
mod cuda;
mod device;
mod event;
mod graph;
mod hip;
mod memory;
mod module;
mod pieces;
mod pinned;
mod queues;
pub(crate) mod quiet;
mod reservation;
mod sharing;
mod stream;
pub(crate) mod table;
mod vendor;

pub use architecture::Architecture;
pub(crate) use cuda::multicast::Multicast;
pub use device::{Gpu, Guard, Info};
pub use event::{Event, RecordNode};
pub use graph::{Capture, Graph};
pub use memory::{DeviceMemory, Located};
pub use module::{Kernel, Launch, Module};
pub(crate) use pieces::Piece;
pub use pinned::{PinnedMemory, Pinning};
pub use reservation::Reservation;
pub use sharing::{Export, Imported};
pub use stream::{MemoryOperation, OwnedStream, Stream};
pub use vendor::Vendor;

use std::ffi::{CStr, OsStr, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use unisono_bootstrap::{Error, ErrorKind};

pub(crate) fn device_error(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Device, message.into())
}

/// The C string that a driver has written to a buffer.
fn text_of(buffer: &[u8]) -> String {
    CStr::from_bytes_until_nul(buffer).unwrap_or_default().to_string_lossy().into_owned()
}

/// The file from which the code at `address` was loaded.
pub(crate) fn library_containing(address: *const c_void) -> Option<PathBuf> {
    // SAFETY: `Dl_info` may be all zeros, `dladdr` takes any address, and the name is a C string.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        let found = libc::dladdr(address, &mut info) != 0 && !info.dli_fname.is_null();
        found.then(|| OsStr::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes()).into())
    }
}
