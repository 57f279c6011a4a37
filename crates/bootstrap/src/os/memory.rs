//! Anonymous shared memory, which leaves nothing behind and does not depend on the size of `/dev/shm`.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{MemfdFlags, fstat, ftruncate, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use rustix::process::{Resource, getrlimit};

use crate::{Error, ErrorKind, Result};

/// A page-aligned mapping that other processes can map through its descriptor. Dropping it unmaps it.
#[derive(Debug)]
pub struct SharedMemory {
    address: *mut u8,
    bytes: usize,
    fd: Option<OwnedFd>,
}

// SAFETY: a mapping belongs to the process, not to a thread.
unsafe impl Send for SharedMemory {}
// SAFETY: the contents are reached only through a raw pointer, whose users do their own synchronisation.
unsafe impl Sync for SharedMemory {}

impl SharedMemory {
    /// Creates `bytes` of zeroed memory. Pages are backed when first touched.
    pub fn create(bytes: usize) -> Result<Self> {
        let failed = |cause| Error::system(&format!("creating {bytes} bytes of shared memory"), cause);
        if isize::try_from(bytes).is_err() {
            return Err(failed(rustix::io::Errno::NOMEM));
        }
        check_file_size(bytes as u64).map_err(failed)?;
        let fd = memfd_create("unisono", MemfdFlags::CLOEXEC).map_err(failed)?;
        ftruncate(&fd, bytes as u64).map_err(failed)?;
        Self::map(fd, bytes)
    }

    /// Maps the first `bytes` of memory that another rank created.
    pub fn map(fd: OwnedFd, bytes: usize) -> Result<Self> {
        let failed = |cause| Error::system(&format!("mapping {bytes} bytes of shared memory"), cause);
        // Touching a page past the end would kill the process with SIGBUS.
        let size = fstat(&fd).map_err(failed)?.st_size as u64;
        if size < bytes as u64 {
            let message = format!("cannot map {bytes} bytes of shared memory that holds only {size}");
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so no existing mapping is replaced.
        let address = unsafe { mmap(std::ptr::null_mut(), bytes.max(1), access, MapFlags::SHARED, &fd, 0) };
        Ok(Self { address: address.map_err(failed)?.cast(), bytes, fd: Some(fd) })
    }

    /// The first byte.
    #[inline]
    pub fn address(&self) -> *mut u8 {
        self.address
    }

    /// The size in bytes, as asked for.
    #[inline]
    pub fn len(&self) -> usize {
        self.bytes
    }

    /// Whether the size is zero.
    pub fn is_empty(&self) -> bool {
        self.bytes == 0
    }

    /// The descriptor to pass to peers, until [`close_fd`](Self::close_fd).
    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.fd.as_ref().map(AsFd::as_fd)
    }

    /// Closes the descriptor and keeps the mapping, so that many peers' memory costs no descriptors.
    pub fn close_fd(&mut self) {
        self.fd = None;
    }

    pub(crate) fn take_fd(&mut self) -> Option<OwnedFd> {
        self.fd.take()
    }
}

/// Fails where growing a file to `bytes` would draw the signal that ends the process.
pub fn check_file_size(bytes: u64) -> rustix::io::Result<()> {
    let limit = getrlimit(Resource::Fsize).current;
    if limit.is_some_and(|limit| bytes > limit) { Err(rustix::io::Errno::FBIG) } else { Ok(()) }
}

impl Drop for SharedMemory {
    fn drop(&mut self) {
        // SAFETY: this is the range that `map` mapped, and pointers into it may not outlive `self`.
        let _ = unsafe { munmap(self.address.cast(), self.bytes.max(1)) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_second_mapping_sees_the_first_without_a_descriptor() {
        let first = SharedMemory::create(5000).unwrap();
        let duplicate = || first.fd().unwrap().try_clone_to_owned().unwrap();
        let mut second = SharedMemory::map(duplicate(), 5000).unwrap();
        second.close_fd();
        // SAFETY: both offsets are inside both mappings, and no other thread uses them.
        let seen = unsafe {
            first.address().add(4999).write_volatile(7);
            [second.address().read_volatile(), second.address().add(4999).read_volatile()]
        };
        assert_eq!(seen, [0, 7]);
        assert_eq!(SharedMemory::map(duplicate(), 5001).unwrap_err().kind(), ErrorKind::InvalidArgument);
    }

    #[test]
    fn an_impossible_size_names_memory() {
        for bytes in [1 << 60, usize::MAX] {
            assert!(SharedMemory::create(bytes).unwrap_err().to_string().contains("memory ran out"));
        }
    }
}
