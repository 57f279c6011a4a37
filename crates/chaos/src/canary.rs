//! A kernel that is queued behind each GPU call, as an optimiser's step would be, and shows the host that it has run.

use std::sync::atomic::{AtomicU64, Ordering};
use std::thread::sleep;
use std::time::Duration;

use unisono::internal::{open_gpu, session};
use unisono::verify::{GpuVerifier, Pattern};
use unisono::{Communicator, DType, Device, Result, Stream};
use unisono_gpu::driver::PinnedMemory;

const POLL: Duration = Duration::from_micros(200);
/// How long a failure is left untaken, in which a stream that is not held would go on.
const TEMPTATION: Duration = Duration::from_millis(150);

pub struct Canary {
    verifier: GpuVerifier,
    /// In host memory, so that a look at it queues nothing.
    mark: PinnedMemory,
}

impl Canary {
    /// `None` on the host.
    pub fn new(device: Device) -> Result<Option<Self>> {
        let Some(gpu) = open_gpu(device)? else { return Ok(None) };
        Ok(Some(Self { verifier: GpuVerifier::new(device)?, mark: PinnedMemory::allocate(&gpu, 8)? }))
    }

    /// Queues the kernel, and says whether it ran before the program had taken any failure of `communicator`.
    ///
    /// The stream must be synchronised before the next call.
    pub fn runs_behind(&self, stream: &Stream, communicator: &Communicator) -> Result<bool> {
        // SAFETY: the memory is aligned and holds a word, which only this and the kernel use.
        let mark = unsafe { &*self.mark.host().cast::<AtomicU64>() };
        mark.store(0, Ordering::SeqCst);
        let values = Pattern::bits(DType::U64, 1).input(0);
        // SAFETY: the GPU can write the word, which outlives the stream's work.
        unsafe { self.verifier.fill(stream.raw(), &values, self.mark.address(), 1) }?;
        while mark.load(Ordering::SeqCst) == 0 {
            if session(communicator).abort_flag().is_raised() {
                sleep(TEMPTATION);
                break;
            }
            sleep(POLL);
        }
        Ok(mark.load(Ordering::SeqCst) != 0)
    }
}
