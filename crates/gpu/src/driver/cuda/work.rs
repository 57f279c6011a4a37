//! How CUDA queues kernels, copies, operations on words, and a graph's ties to events outside it.

use std::ffi::c_void;

use unisono_bootstrap::Result;

use super::{Api, BatchedOperation, LaunchAttribute, LaunchConfig};
use crate::driver::table::{self, Handle, call};
use crate::driver::{Gpu, Kernel, Launch, MemoryOperation, Stream};

impl Api {
    /// # Safety
    /// The kernel's module is loaded.
    pub unsafe fn finish_loading(&self, gpu: &Gpu, kernel: Handle) -> Result<()> {
        // A multiprocessor divides its cache anew only when it is idle. So every kernel asks for the shared memory of
        // two blocks, or a waiting block that needs little would keep out one that needs more.
        let all = gpu
            .driver()
            .attribute(gpu.ordinal() as i32, super::DEVICE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR)?;
        let percent = (100 * super::TWO_BLOCKS).div_ceil(all).min(100) as i32;
        // SAFETY: the caller's promise.
        unsafe {
            call!(self, cuFuncSetAttribute(kernel, super::FUNCTION_PREFERRED_SHARED_MEMORY_CARVEOUT, percent))
        }?;
        // SAFETY: the same.
        self.load_function.map_or(Ok(()), |load| self.check("cuFuncLoad", unsafe { load(kernel) }))
    }

    /// # Safety
    /// As for [`Gpu::launch`].
    #[inline]
    pub unsafe fn launch(
        &self,
        gpu: &Gpu,
        kernel: Kernel,
        stream: Stream,
        launch: Launch,
        parameter: *const c_void,
    ) -> Result<()> {
        const fn attribute(id: u32, first: u32) -> LaunchAttribute {
            let mut value = [0; 16];
            value[0] = first;
            LaunchAttribute { id, padding: 0, value }
        }
        static ATTRIBUTES: [LaunchAttribute; 2] = [
            attribute(super::LAUNCH_PROGRAMMATIC_STREAM_SERIALIZATION, 1),
            attribute(super::LAUNCH_MEM_SYNC_DOMAIN, super::MEM_SYNC_DOMAIN_REMOTE),
        ];
        let wanted = &ATTRIBUTES[usize::from(!launch.overlap)..1 + usize::from(kernel.is_remote)];
        let config = LaunchConfig {
            grid: [launch.blocks, 1, 1],
            block: [launch.threads, 1, 1],
            shared_bytes: 0,
            stream: stream.0,
            attributes: wanted.as_ptr(),
            attribute_count: if gpu.info().architecture.is_at_least_sm(90) { wanted.len() as u32 } else { 0 },
        };
        // SAFETY: the caller vouches for the parameter, which the driver copies before it returns.
        unsafe { call!(self, cuLaunchKernelEx(&config, kernel.handle, &parameter, std::ptr::null())) }
    }

    /// # Safety
    /// Both ranges stay valid until the copy has run.
    pub unsafe fn copy(&self, stream: Stream, to: u64, from: u64, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise, and the stream is alive.
        unsafe { call!(self, cuMemcpyAsync(to, from, bytes, stream.0)) }
    }

    pub fn memory_operations(&self, _: &Gpu, stream: Stream, operations: &[MemoryOperation]) -> Result<()> {
        for batch in operations.chunks(super::MOST_BATCHED_OPERATIONS) {
            let mut encoded: Vec<_> = batch.iter().map(encode).collect();
            let count = encoded.len() as u32;
            // SAFETY: the stream is alive, and the array has `count` entries.
            unsafe { call!(self, cuStreamBatchMemOp_v2(stream.0, count, encoded.as_mut_ptr(), 0)) }?;
        }
        Ok(())
    }

    pub fn record_external(&self, _: &Gpu, event: Handle, stream: Stream) -> Result<()> {
        // SAFETY: both handles are alive.
        unsafe { call!(self, cuEventRecordWithFlags(event, stream.0, super::EVENT_EXTERNAL)) }
    }

    pub fn hold_external(&self, gpu: &Gpu, event: Handle, stream: Stream) -> Result<()> {
        // SAFETY: both handles are alive.
        unsafe { call!(gpu.api(), cuStreamWaitEvent(stream.0, event, super::EVENT_EXTERNAL)) }
    }
}

fn encode(operation: &MemoryOperation) -> BatchedOperation {
    let (operation, address, value, flags) = match *operation {
        MemoryOperation::Write { address, value } => (super::OPERATION_WRITE_32, address, value.into(), 0),
        MemoryOperation::WriteWide { address, value } => (super::OPERATION_WRITE_64, address, value, 0),
        MemoryOperation::AwaitBits { address, mask } => {
            (super::OPERATION_WAIT_32, address, mask.into(), table::WAIT_VALUE_AND)
        }
    };
    BatchedOperation { operation, address, value, flags, reserved: [0; 2] }
}
