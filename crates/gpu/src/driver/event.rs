//! Events, which let the host or one stream wait for a point in another stream.

use std::ptr::null;

use unisono_bootstrap::Result;

use super::queues::Work;
use super::table::{self, Handle, call};
use super::vendor::by_vendor;
use super::{Capture, Gpu, Stream};

/// The point at which it was last recorded. One that was never recorded counts as done.
#[derive(Debug)]
pub struct Event {
    gpu: Gpu,
    handle: Handle,
}

/// A node of a graph that is being captured, which records an event once some others have run.
#[derive(Debug)]
pub struct RecordNode {
    node: Handle,
    after: Vec<Handle>,
}

impl Event {
    /// Creates one for `gpu`'s streams, without timing.
    pub fn new(gpu: &Gpu) -> Result<Self> {
        let _entered = gpu.enter_relaxed()?;
        let mut handle = Handle::default();
        // SAFETY: the output is a live handle.
        unsafe { call!(gpu.api(), cuEventCreate(&mut handle, table::EVENT_DISABLE_TIMING)) }?;
        Ok(Self { gpu: gpu.clone(), handle })
    }

    /// Marks everything that the stream holds now.
    #[inline]
    pub fn record(&self, stream: Stream) -> Result<()> {
        let (_entered, _turn) = (self.gpu.enter()?, self.gpu.turn(stream, Work::Other)?);
        // SAFETY: both handles are alive.
        unsafe { call!(self.gpu.api(), cuEventRecord(self.handle, stream.0)) }
    }

    /// During a capture, makes each replay record the event, for work outside the graph to wait on.
    pub fn record_external(&self, stream: Stream) -> Result<()> {
        let _entered = self.gpu.enter()?;
        by_vendor!(self.gpu.driver(), record_external(&self.gpu, self.handle, stream))
    }

    /// Like [`record_external`](Self::record_external), but the stream's later work does not wait for the record.
    /// An `earlier` node of this event and capture is moved here, so that a graph needs only one.
    pub fn record_beside(
        &self,
        capture: &Capture,
        stream: Stream,
        earlier: Option<RecordNode>,
    ) -> Result<RecordNode> {
        let (api, graph, _entered) = (self.gpu.api(), capture.graph, self.gpu.enter_relaxed()?);
        let ((_, after), mut node) = (self.gpu.capture_point(stream)?, Handle::default());
        let mut known = Vec::new();
        // SAFETY: the capture is in progress, so its graph and nodes are alive, and it may be edited so long as no
        // node is removed.
        unsafe {
            if let Some(earlier) = earlier {
                (node, known) = (earlier.node, earlier.after);
                // A graph that allocates memory refuses to lose an edge. Those that stay only repeat what the new ones say.
                for from in known.iter().filter(|from| !after.contains(from)) {
                    (api.cuGraphRemoveDependencies)(graph, from, &node, 1);
                }
            } else {
                call!(api, cuGraphAddEventRecordNode(&mut node, graph, null(), 0, self.handle))?;
            }
            after
                .iter()
                .filter(|from| !known.contains(from))
                .try_for_each(|from| call!(api, cuGraphAddDependencies(graph, from, &node, 1)))?;
            Ok(RecordNode { node, after })
        }
    }

    /// Makes the stream's later work wait for the marked point.
    pub fn hold(&self, stream: Stream) -> Result<()> {
        let (_entered, _turn) = (self.gpu.enter()?, self.gpu.turn(stream, Work::Other)?);
        // SAFETY: both handles are alive.
        unsafe { call!(self.gpu.api(), cuStreamWaitEvent(stream.0, self.handle, 0)) }
    }

    /// During a capture, makes each replay wait for the point that is marked when it is launched.
    pub fn hold_external(&self, stream: Stream) -> Result<()> {
        let _entered = self.gpu.enter()?;
        by_vendor!(self.gpu.driver(), hold_external(&self.gpu, self.handle, stream))
    }

    /// Whether the marked point has been passed.
    pub fn is_done(&self) -> Result<bool> {
        let (api, _entered) = (self.gpu.api(), self.gpu.enter_relaxed()?);
        // SAFETY: the event is alive.
        api.check_unless("cuEventQuery", unsafe { (api.cuEventQuery)(self.handle) }, table::NOT_READY)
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
