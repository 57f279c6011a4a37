//! Catches pointers that a GPU cannot use, before a kernel faults on them and ends the whole context.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use unisono_gpu::driver::Gpu;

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

    /// An error completes the sentence "the input ...".
    #[inline]
    pub fn check(&self, address: u64, bytes: u64) -> Result<(), String> {
        let key = (address ^ bytes.rotate_left(40)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let entry = &self.passed[(key >> (64 - REMEMBERED.ilog2())) as usize];
        if entry.load(Relaxed) != key {
            self.ask(address, bytes)?;
            entry.store(key, Relaxed);
        }
        Ok(())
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
