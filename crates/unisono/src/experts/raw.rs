//! Dispatch and combine on plain addresses, for the front ends. It may change in any release.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use unisono_gpu::compiler;
pub use unisono_gpu::experts::layout::{Call, Geometry, Kind, Scaling, Signature};
pub use unisono_symmetric::experts::Ticket;
use unisono_symmetric::experts::{self, GpuOptions};

use crate::communicator::Core;
use crate::raw::StreamHandle;
use crate::settings::Settings;
use crate::shmem::raw::child_heap;
use crate::{Communicator, Result};

/// One rank's staging and kernels. It fails with its communicator.
pub struct Exchange {
    inner: experts::Exchange,
    pub(super) core: Arc<Core>,
}

impl Exchange {
    /// Every rank calls it, with the same bytes of `staging`. On a GPU it waits for running kernels.
    pub fn new(communicator: &Communicator, staging: usize) -> Result<Self> {
        static MADE: AtomicU64 = AtomicU64::new(0);
        let (core, settings) = (communicator.core.clone(), Settings::from_env()?);
        let cache = settings.cache.or_else(compiler::default_cache);
        let make = || {
            let numbers = {
                let _turn = core.engine()?;
                core.session.all_gather("experts", &MADE.fetch_add(1, Ordering::Relaxed))?
            };
            let label = format!("experts {}", numbers[0]);
            let heap = child_heap(
                communicator,
                label.as_bytes(),
                experts::Exchange::heap_bytes(core.ranks, staging),
            )?;
            let options = core.gpu.as_ref().map(|gpu| GpuOptions {
                hold: gpu.monitor.hold().clone(),
                most_blocks: core.config.max_blocks.or(settings.max_blocks),
                cache: cache.as_deref(),
            });
            experts::Exchange::new(heap, staging, options)
        };
        Ok(Self { inner: make().inspect_err(|_| core.note_error())?, core })
    }

    /// Runs the calls on the host, or queues them. With `only_sends`, the last stops when it has sent.
    ///
    /// # Safety
    /// Their arrays have the sizes that their shapes demand, and on a GPU their rows are aligned to 16 bytes. Those
    /// and the stream stay valid until they have run.
    pub unsafe fn submit(&self, calls: &[Call], only_sends: bool, stream: StreamHandle) -> Result<Ticket> {
        // SAFETY: the caller's promise.
        unsafe { self.inner.submit(calls, only_sends, stream.0) }.inspect_err(|_| self.core.note_error())
    }

    /// Runs or queues the rest of a call that has only sent.
    ///
    /// # Safety
    /// The call's arrays, but for its input, and the stream stay valid until that has run.
    pub unsafe fn receive(&self, ticket: Ticket, stream: StreamHandle) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.inner.receive(ticket, stream.0) }.inspect_err(|_| self.core.note_error())
    }

    /// Waits for the calls that are queued, replays of graphs included, and gives any failure.
    pub fn finish(&self) -> Result<()> {
        self.inner.finish().inspect_err(|_| self.core.note_error())
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        self.core.fail_if_panicking();
    }
}

/// Refuses a call that is past the limits.
pub fn check(call: &Call, communicator: &Communicator) -> Result<()> {
    experts::check(call, communicator.rank(), communicator.ranks())
}
