//! Captures a stream's work in a graph, and ties resources to the graph's life.

use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::{null, null_mut};
use std::sync::Arc;
use std::thread;

use unisono_bootstrap::Result;

use super::queues::Work;
use super::table::{self, Handle, call};
use super::{Gpu, Stream, device_error};

/// A capture in progress. It is of no use once that has ended.
#[derive(Clone, Copy, Debug)]
pub struct Capture {
    /// Unique in the process, and the same on every stream that has joined the capture.
    pub id: u64,
    pub(super) graph: Handle,
}

/// Captured work that is ready to replay.
#[derive(Debug)]
pub struct Graph {
    gpu: Gpu,
    executable: Handle,
}

impl Gpu {
    /// The capture that the stream is part of, if any.
    #[inline]
    pub fn capture(&self, stream: Stream) -> Result<Option<Capture>> {
        let _entered = self.enter()?;
        let (mut status, mut id, mut graph) = (0, 0, Handle::default());
        // SAFETY: the stream is alive, and the outputs are live or null.
        unsafe {
            call!(
                self.api(),
                cuStreamGetCaptureInfo_v2(stream.0, &mut status, &mut id, &mut graph, null_mut(), null_mut())
            )
        }?;
        match status {
            table::CAPTURE_STATUS_NONE => Ok(None),
            table::CAPTURE_STATUS_ACTIVE => Ok(Some(Capture { id, graph })),
            _ => {
                Err(device_error("an earlier error invalidated the stream's capture; end it and start again"))
            }
        }
    }

    /// The graph that the stream is being captured in, and the nodes that its next work will come after.
    pub(super) fn capture_point(&self, stream: Stream) -> Result<(Handle, Vec<Handle>)> {
        let (mut status, mut graph, mut last, mut count) = (0, Handle::default(), null(), 0);
        // SAFETY: the outputs are live or null. The list is copied before the next call, which may change it.
        unsafe {
            call!(
                self.api(),
                cuStreamGetCaptureInfo_v2(
                    stream.0,
                    &mut status,
                    null_mut(),
                    &mut graph,
                    &mut last,
                    &mut count
                )
            )?;
            Ok((graph, (0..count).map(|index| *last.add(index)).collect()))
        }
    }

    /// Starts a capture, which restricts only this thread, and which this thread must end.
    pub fn begin_capture(&self, stream: Stream) -> Result<()> {
        let _entered = self.enter()?;
        // SAFETY: the stream is alive.
        unsafe { call!(self.api(), cuStreamBeginCapture_v2(stream.0, table::CAPTURE_MODE_THREAD_LOCAL)) }
    }

    /// Ends a capture, and queues the graph's upload so that its first replay is as fast as the rest.
    pub fn end_capture(&self, stream: Stream) -> Result<Graph> {
        let (api, _entered) = (self.api(), self.enter_relaxed()?);
        let (mut captured, mut executable) = (Handle::default(), Handle::default());
        // SAFETY: the stream is alive, the outputs are live, and the executable does not need its graph.
        unsafe {
            call!(api, cuStreamEndCapture(stream.0, &mut captured))?;
            let instantiated = call!(api, cuGraphInstantiateWithFlags(&mut executable, captured, 0));
            (api.cuGraphDestroy)(captured);
            instantiated?;
        }
        let graph = Graph { gpu: self.clone(), executable };
        let _turn = self.turn(stream, Work::Other)?;
        // SAFETY: both handles are alive.
        unsafe { call!(api, cuGraphUpload(executable, stream.0)) }?;
        Ok(graph)
    }

    /// Keeps `resource` until the captured graph, its executables and their replays are all gone.
    ///
    /// It is then dropped on a thread of the driver's, where it must neither call the driver nor block.
    pub fn keep_alive(&self, capture: &Capture, resource: Box<dyn Send>) -> Result<()> {
        unsafe extern "C" fn destroy(resource: *mut c_void) {
            // SAFETY: this is the box that `keep_alive` leaked, and it is destroyed once.
            let resource = unsafe { Box::from_raw(resource.cast::<Box<dyn Send>>()) };
            let _ = catch_unwind(AssertUnwindSafe(|| drop(resource)));
        }

        let (api, _entered) = (self.api(), self.enter_relaxed()?);
        let resource = Box::into_raw(Box::new(resource)).cast();
        let (mut object, flags) = (Handle::default(), table::USER_OBJECT_NO_DESTRUCTOR_SYNC);
        // SAFETY: the box passes to the object, and the object to the graph; each failure frees what is left.
        unsafe {
            call!(api, cuUserObjectCreate(&mut object, resource, destroy, 1, flags))
                .inspect_err(|_| destroy(resource))?;
            call!(api, cuGraphRetainUserObject(capture.graph, object, 1, table::USER_OBJECT_MOVE))
                .inspect_err(|_| _ = (api.cuUserObjectRelease)(object, 1))
        }
    }

    /// Like [`keep_alive`](Self::keep_alive), for a resource that calls the driver when its last user drops it.
    pub fn keep_shared(&self, capture: &Capture, resource: Arc<impl Send + Sync + 'static>) -> Result<()> {
        self.keep_alive(capture, Box::new(HeldByGraph(Some(resource))))
    }
}

struct HeldByGraph<T: Send + 'static>(Option<Arc<T>>);

impl<T: Send + 'static> Drop for HeldByGraph<T> {
    fn drop(&mut self) {
        // A graph's references end on a thread that may not call the driver.
        if let Some(last) = self.0.take().and_then(Arc::into_inner) {
            let _ = thread::Builder::new().name("unisono-free".into()).spawn(|| drop(last));
        }
    }
}

impl Graph {
    /// Queues one replay.
    pub fn launch(&self, stream: Stream) -> Result<()> {
        let (_entered, _turn) = (self.gpu.enter()?, self.gpu.turn(stream, Work::Graph(self.executable))?);
        // SAFETY: both handles are alive.
        unsafe { call!(self.gpu.api(), cuGraphLaunch(self.executable, stream.0)) }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        let Ok(_entered) = self.gpu.enter_relaxed() else { return };
        // SAFETY: the executable is ours, and the driver lets queued replays finish.
        unsafe { (self.gpu.api().cuGraphExecDestroy)(self.executable) };
    }
}
