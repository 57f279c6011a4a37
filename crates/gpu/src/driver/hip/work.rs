//! How HIP queues kernels, copies, operations on words, and a graph's ties to events outside it.

use std::ffi::c_void;
use std::ptr::null;

use unisono_bootstrap::Result;

use super::Api;
use crate::driver::table::{self, Handle, Status, call};
use crate::driver::{Gpu, Kernel, Launch, MemoryOperation, Stream, device_error};

type AddEventNode = unsafe extern "C" fn(*mut Handle, Handle, *const Handle, usize, Handle) -> Status;

impl Api {
    /// HIP loads a module whole.
    ///
    /// # Safety
    /// As for CUDA.
    pub unsafe fn finish_loading(&self, _gpu: &Gpu, _kernel: Handle) -> Result<()> {
        Ok(())
    }

    /// # Safety
    /// As for [`Gpu::launch`].
    pub unsafe fn launch(
        &self,
        _current: &Gpu,
        Kernel { handle: kernel, .. }: Kernel,
        stream: Stream,
        Launch { blocks, threads, .. }: Launch,
        parameter: *const c_void,
    ) -> Result<()> {
        // SAFETY: the caller vouches for the parameter, which the runtime copies before it returns.
        unsafe {
            call!(
                self,
                hipModuleLaunchKernel(kernel, blocks, 1, 1, threads, 1, 1, 0, stream.0, &parameter, null())
            )
        }
    }

    /// # Safety
    /// Both ranges stay valid until the copy has run.
    pub unsafe fn copy(&self, stream: Stream, to: u64, from: u64, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise, and the stream is alive.
        unsafe { call!(self, hipMemcpyAsync(to, from, bytes, super::COPY_BY_ADDRESS, stream.0)) }
    }

    pub fn memory_operations(&self, gpu: &Gpu, stream: Stream, operations: &[MemoryOperation]) -> Result<()> {
        // The runtime would carry them out at once, and leave them out of the graph.
        if gpu.capture(stream)?.is_some() {
            return Err(device_error("HIP cannot capture a stream's writes and waits in a graph"));
        }
        // SAFETY: the stream is alive, and the runtime refuses a word that it does not know.
        operations.iter().try_for_each(|operation| unsafe {
            match *operation {
                MemoryOperation::Write { address, value } => {
                    call!(self, hipStreamWriteValue32(stream.0, address, value, 0))
                }
                MemoryOperation::WriteWide { address, value } => {
                    call!(self, hipStreamWriteValue64(stream.0, address, value, 0))
                }
                MemoryOperation::AwaitBits { address, mask } => {
                    call!(
                        self,
                        hipStreamWaitValue32(stream.0, address, mask, table::WAIT_VALUE_AND, u32::MAX)
                    )
                }
            }
        })
    }

    pub fn record_external(&self, gpu: &Gpu, event: Handle, stream: Stream) -> Result<()> {
        self.capture_node(
            gpu,
            stream,
            event,
            ("hipGraphAddEventRecordNode", gpu.api().cuGraphAddEventRecordNode),
        )
    }

    pub fn hold_external(&self, gpu: &Gpu, event: Handle, stream: Stream) -> Result<()> {
        self.capture_node(gpu, stream, event, ("hipGraphAddEventWaitNode", self.hipGraphAddEventWaitNode))
    }

    /// ROCm 6 has no flags for external events, so their nodes are put into the capture by hand.
    fn capture_node(
        &self,
        gpu: &Gpu,
        stream: Stream,
        event: Handle,
        (name, add): (&str, AddEventNode),
    ) -> Result<()> {
        let ((graph, after), mut node) = (gpu.capture_point(stream)?, Handle::default());
        // SAFETY: the runtime refuses a null graph. Any other is being captured, so it and its nodes are alive.
        unsafe {
            self.check(name, add(&mut node, graph, after.as_ptr(), after.len(), event))?;
            call!(
                self,
                hipStreamUpdateCaptureDependencies(stream.0, &mut node, 1, super::SET_CAPTURE_DEPENDENCIES)
            )
        }
    }
}
