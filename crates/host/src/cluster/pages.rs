//! Private memory that is backed only where it is touched.

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};
use unisono_bootstrap::{Error, Result};

pub(super) struct Pages {
    pub address: *mut u8,
    pub bytes: usize,
}

// SAFETY: a mapping belongs to the process, not to a thread.
unsafe impl Send for Pages {}

impl Pages {
    pub fn new(bytes: usize) -> Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so no existing mapping is replaced.
        let address = unsafe { mmap_anonymous(std::ptr::null_mut(), bytes, access, MapFlags::PRIVATE) };
        let address =
            address.map_err(|cause| Error::system(&format!("mapping {bytes} bytes of staging"), cause))?;
        Ok(Self { address: address.cast(), bytes })
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: this is the range that `new` mapped, and pointers into it may not outlive `self`.
        let _ = unsafe { munmap(self.address.cast(), self.bytes) };
    }
}
