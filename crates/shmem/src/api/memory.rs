//! Allocation.

use std::ffi::c_long;
use std::sync::Once;

use unisono::Result;
use unisono_bootstrap::log;

use crate::job::{HOST, Job};
use crate::mpi;

/// Null for a size of 0, without meeting the other PEs, and on all of them if there is no room.
pub fn allocate(job: &Job, bytes: usize, alignment: usize, zeroed: bool) -> Result<usize> {
    if bytes == 0 || !alignment.is_power_of_two() {
        return Ok(0);
    }
    mpi::check_launcher()?;
    Ok(job.pe.allocate(bytes, alignment, zeroed)?.unwrap_or_else(|| no_room(job, bytes)))
}

/// Gives null. Few programs check for that, so the first time PE 0 says what to do.
fn no_room(job: &Job, bytes: usize) -> usize {
    static WARNING: Once = Once::new();
    if job.pe.number() == 0 && job.pe.gpu().is_none() {
        WARNING.call_once(|| {
            let size = job.pe.capacity();
            log::warn!(
                "the symmetric heap of {size} bytes has no room for {bytes} more; SHMEM_SYMMETRIC_SIZE sets its size"
            );
        });
    }
    0
}

fn free(address: usize) -> Result<()> {
    if address == 0 { Ok(()) } else { HOST.get()?.pe.free(address) }
}

fn reallocate(address: usize, bytes: usize) -> Result<usize> {
    match (address, bytes) {
        (0, _) => allocate(HOST.get()?, bytes, 1, false),
        (_, 0) => free(address).map(|()| 0),
        _ => {
            let job = HOST.get()?;
            Ok(job.pe.resize(address, bytes)?.unwrap_or_else(|| no_room(job, bytes)))
        }
    }
}

macro_rules! allocator {
    ($malloc:literal, $align:literal, $realloc:literal, $free:literal) => {
        export!([$malloc] (bytes: usize) -> usize { allocate(HOST.get()?, bytes, 1, false) });
        export!([$align] (alignment: usize, bytes: usize) -> usize { allocate(HOST.get()?, bytes, alignment, false) });
        export!([$realloc] (address: usize, bytes: usize) -> usize { reallocate(address, bytes) });
        export!([$free] (address: usize) { free(address) });
    };
}
allocator!("shmem_malloc", "shmem_align", "shmem_realloc", "shmem_free");
allocator!("shmalloc", "shmemalign", "shrealloc", "shfree");

export!(["shmem_calloc"] (count: usize, size: usize) -> usize {
    allocate(HOST.get()?, count.saturating_mul(size), 1, true)
});

// All memory suits every use equally.
export!(["shmem_malloc_with_hints"] (bytes: usize, _hints: c_long) -> usize { allocate(HOST.get()?, bytes, 1, false) });
