//! Streams, and the work other than kernels that can be queued on them.

use std::ffi::c_void;

use unisono_bootstrap::Result;

use super::Gpu;
use super::queues::Work;
use super::table::{self, Handle, call};
use super::vendor::by_vendor;

/// A stream that someone else owns. The default value is the legacy default stream.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Stream(pub(super) Handle);

impl Stream {
    /// Wraps a `CUstream`, `cudaStream_t` or `hipStream_t`. Null is the legacy default stream.
    ///
    /// # Safety
    /// The stream must be alive whenever the result is passed to the driver.
    pub unsafe fn from_raw(raw: *mut c_void) -> Self {
        Self(Handle(raw as usize))
    }

    /// Whether this is `CU_STREAM_PER_THREAD` or `hipStreamPerThread`, which names another stream in each thread.
    pub fn is_per_thread(self) -> bool {
        self.0.0 == 2
    }

    /// The driver's handle.
    pub fn raw(self) -> *mut c_void {
        self.0.0 as *mut c_void
    }
}

/// A stream that does not synchronise with the default one. Queued work outlives it.
#[derive(Debug)]
pub struct OwnedStream {
    gpu: Gpu,
    stream: Stream,
}

impl OwnedStream {
    /// Creates one on `gpu`.
    pub fn new(gpu: &Gpu) -> Result<Self> {
        let _entered = gpu.enter_relaxed()?;
        let mut handle = Handle::default();
        // SAFETY: the output is a live handle.
        unsafe { call!(gpu.api(), cuStreamCreate(&mut handle, table::STREAM_NON_BLOCKING)) }?;
        Ok(Self { gpu: gpu.clone(), stream: Stream(handle) })
    }

    /// A handle, which must not be used after this is dropped.
    pub fn handle(&self) -> Stream {
        self.stream
    }
}

impl Drop for OwnedStream {
    fn drop(&mut self) {
        let Ok(_entered) = self.gpu.enter_relaxed() else { return };
        // SAFETY: the stream is ours.
        unsafe { (self.gpu.api().cuStreamDestroy_v2)(self.stream.0) };
    }
}

/// What a stream can do to a word without running a kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemoryOperation {
    /// Stores a value, after the stream's earlier writes are visible.
    Write {
        /// The word.
        address: u64,
        /// What to store.
        value: u32,
    },
    /// The same for a 64-bit word.
    WriteWide {
        /// The word.
        address: u64,
        /// What to store.
        value: u64,
    },
    /// Holds the stream until the word has a bit in common with the mask.
    AwaitBits {
        /// The word.
        address: u64,
        /// The bits, of which any one ends the wait.
        mask: u32,
    },
}

impl Gpu {
    /// Waits until the stream has drained.
    pub fn synchronize(&self, stream: Stream) -> Result<()> {
        let _entered = self.enter_relaxed()?;
        // SAFETY: a `Stream` is alive when it is used.
        unsafe { call!(self.api(), cuStreamSynchronize(stream.0)) }
    }

    /// Waits until every stream has drained, the program's too.
    pub fn synchronize_all(&self) -> Result<()> {
        let _entered = self.enter_relaxed()?;
        // SAFETY: the call takes no pointer.
        unsafe { call!(self.api(), cuCtxSynchronize()) }
    }

    /// Whether the stream has drained.
    pub fn is_idle(&self, stream: Stream) -> Result<bool> {
        let _entered = self.enter_relaxed()?;
        // SAFETY: a `Stream` is alive when it is used.
        let status = unsafe { (self.api().cuStreamQuery)(stream.0) };
        self.api().check_unless("cuStreamQuery", status, table::NOT_READY)
    }

    /// Queues the setting of every byte in a range.
    pub fn fill(&self, stream: Stream, address: u64, byte: u8, bytes: usize) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        let (_entered, _turn) = (self.enter_relaxed()?, self.turn(stream, Work::Other)?);
        // SAFETY: the stream is alive, and the driver refuses a range that it does not know.
        unsafe { call!(self.api(), cuMemsetD8Async(address, byte, bytes, stream.0)) }
    }

    /// Queues a copy between device or host addresses, which must stay valid until it has run.
    pub fn copy(&self, stream: Stream, to: u64, from: u64, bytes: usize) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        let (_entered, _turn) = (self.enter_relaxed()?, self.turn(stream, Work::Other)?);
        // SAFETY: the stream is alive, and the executor keeps both ranges valid, as it does for kernels.
        unsafe { by_vendor!(self.driver(), copy(stream, to, from, bytes)) }
    }

    /// Queues operations, which run in order. HIP cannot capture them.
    pub fn memory_operations(&self, stream: Stream, operations: &[MemoryOperation]) -> Result<()> {
        let (_entered, _turn) = (self.enter()?, self.turn(stream, Work::Other)?);
        by_vendor!(self.driver(), memory_operations(self, stream, operations))
    }
}
