//! Catches pointers that a GPU cannot use, before a kernel faults on them and ends the whole context.

use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use unisono_gpu::driver::{Gpu, Stream};

const REMEMBERED: usize = 512;

/// Asks the driver about each range once, since asking costs more than the rest of a call's checks.
///
/// A range that passed and has since been freed passes again: this finds mistakes, and guarantees nothing.
pub(crate) struct Reach {
    gpu: Gpu,
    passed: Box<[AtomicU64; REMEMBERED]>,
}

impl Reach {
    pub fn new(gpu: Gpu) -> Self {
        Self { gpu, passed: Box::new([const { AtomicU64::new(0) }; REMEMBERED]) }
    }

    #[inline]
    pub fn gpu(&self) -> &Gpu {
        &self.gpu
    }

    /// An error completes the sentence "the input ...". Without its `streams`, a call may yet be captured.
    #[inline]
    pub fn check(&self, address: u64, bytes: u64, streams: Option<&[Stream]>) -> Result<(), String> {
        let key = (address ^ bytes.rotate_left(40)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let entry = &self.passed[(key >> (64 - REMEMBERED.ilog2())) as usize];
        if entry.load(Relaxed) != key {
            match self.ask(address, bytes) {
                Ok(()) => entry.store(key, Relaxed),
                Err(_) if self.may_be_of_a_graph(address, streams) => {}
                Err(problem) => return Err(problem),
            }
        }
        Ok(())
    }

    /// What `cudaMallocAsync` gives during a capture is backed only when the graph runs, and the driver knows nothing of it before.
    #[cold]
    fn may_be_of_a_graph(&self, address: u64, streams: Option<&[Stream]>) -> bool {
        let is_captured = |&stream: &Stream| matches!(self.gpu.capture(stream), Ok(Some(_)));
        self.gpu.locate(address).is_none()
            && !is_readable(address)
            && streams.is_none_or(|streams| streams.iter().any(is_captured))
    }

    #[cold]
    fn ask(&self, address: u64, bytes: u64) -> Result<(), String> {
        let (kind, here) = (self.gpu.vendor(), self.gpu.ordinal());
        let Some(found) = self.gpu.locate(address) else {
            if self.gpu.info().uses_host_page_tables {
                return Ok(());
            }
            return Err(format!(
                "is not memory that {kind}:{here} can reach; pass GPU memory or pinned host memory"
            ));
        };
        match found.ordinal {
            Some(there) if there != here && !self.gpu.can_reach(address) => {
                Err(format!("is on {kind}:{there} but the communicator is on {kind}:{here}"))
            }
            // Other kinds of memory may go on into a neighbouring reservation.
            _ if found.plain && address + bytes > found.start + found.bytes => {
                let left = found.start + found.bytes - address;
                Err(format!(
                    "is too short: the call needs {bytes} bytes and the allocation ends after {left}"
                ))
            }
            _ => Ok(()),
        }
    }
}

/// Whether the CPU can load from the address. The system refuses to copy from any other.
fn is_readable(address: u64) -> bool {
    let Ok((_reader, writer)) = std::io::pipe() else { return false };
    // SAFETY: only the system reads there.
    unsafe { libc::write(writer.as_raw_fd(), address as *const libc::c_void, 1) == 1 }
}
