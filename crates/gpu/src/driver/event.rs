//! Events, which let the host or one stream wait for a point in another stream.

use unisono_transport::Result;

use super::cuda::{self, Handle, call};
use super::{Gpu, Stream};

/// The point at which it was last recorded. One that was never recorded counts as done.
#[derive(Debug)]
pub struct Event {
    gpu: Gpu,
    handle: Handle,
}

impl Event {
    /// Creates one for `gpu`'s streams, without timing.
    pub fn new(gpu: &Gpu) -> Result<Self> {
        let _entered = gpu.enter_relaxed()?;
        let mut handle = Handle::default();
        // SAFETY: the output is a live handle.
        unsafe { call!(gpu.api(), cuEventCreate(&mut handle, cuda::EVENT_DISABLE_TIMING)) }?;
        Ok(Self { gpu: gpu.clone(), handle })
    }

    /// Marks everything that the stream holds now.
    #[inline]
    pub fn record(&self, stream: Stream) -> Result<()> {
        let _entered = self.gpu.enter()?;
        // SAFETY: both handles are alive.
        unsafe { call!(self.gpu.api(), cuEventRecord(self.handle, stream.0)) }
    }

    /// During a capture, makes each replay record the event, for work outside the graph to wait on.
    pub fn record_external(&self, stream: Stream) -> Result<()> {
        let _entered = self.gpu.enter()?;
        // SAFETY: both handles are alive.
        unsafe { call!(self.gpu.api(), cuEventRecordWithFlags(self.handle, stream.0, cuda::EVENT_EXTERNAL)) }
    }

    /// Makes the stream's later work wait for the marked point.
    pub fn hold(&self, stream: Stream) -> Result<()> {
        self.hold_with(stream, 0)
    }

    /// During a capture, makes each replay wait for the point that is marked when it is launched.
    pub fn hold_external(&self, stream: Stream) -> Result<()> {
        self.hold_with(stream, cuda::EVENT_EXTERNAL)
    }

    fn hold_with(&self, stream: Stream, flags: u32) -> Result<()> {
        let _entered = self.gpu.enter()?;
        // SAFETY: both handles are alive.
        unsafe { call!(self.gpu.api(), cuStreamWaitEvent(stream.0, self.handle, flags)) }
    }

    /// Whether the marked point has been passed.
    pub fn is_done(&self) -> Result<bool> {
        let (api, _entered) = (self.gpu.api(), self.gpu.enter_relaxed()?);
        // SAFETY: the event is alive.
        api.check_done("cuEventQuery", unsafe { (api.cuEventQuery)(self.handle) })
    }

    /// Waits until the marked point has been passed.
    pub fn synchronize(&self) -> Result<()> {
        let _entered = self.gpu.enter_relaxed()?;
        // SAFETY: the event is alive.
        unsafe { call!(self.gpu.api(), cuEventSynchronize(self.handle)) }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        let Ok(_entered) = self.gpu.enter_relaxed() else { return };
        // SAFETY: the event is ours, and the driver keeps what pending work still needs.
        unsafe { (self.gpu.api().cuEventDestroy_v2)(self.handle) };
    }
}
