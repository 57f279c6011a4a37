//! Puts the host's and the GPU's executors behind one type.

use unisono_bootstrap::log::{self, Level};
use unisono_gpu::driver::Stream;
use unisono_plan::{Call, Selector, Transfer};

use crate::Result;
use crate::raw::Recent;
use crate::trace::Recorder;

/// The part of a communicator that one thread uses at a time.
pub(crate) struct Engine {
    pub executor: Executor,
    /// Declared after the executor, so that it sees the last kernels end.
    pub recorder: Recorder,
    /// The group that is being submitted. The lists are kept, so that a repeated group allocates nothing.
    pub calls: Vec<Call>,
    pub transfers: Vec<Transfer>,
    pub recent: Recent,
    /// How many splits there have been, which makes each child's id new.
    pub splits: u64,
}

impl Engine {
    pub fn new(mut executor: Executor, recorder: Recorder) -> Self {
        if log::enabled(Level::Info) {
            executor.selector().set_log(|remark| log::info!("{remark}"));
        }
        Self {
            executor,
            recorder,
            calls: Vec::new(),
            transfers: Vec::new(),
            recent: Recent::new(),
            splits: 0,
        }
    }
}

pub(crate) enum Executor {
    Host(Box<unisono_host::Executor>),
    Gpu(Box<unisono_gpu::Executor>),
}

impl Executor {
    /// Runs a group on the host, or queues it on a GPU, and records it.
    ///
    /// # Safety
    /// The calls have been checked, and their buffers and the streams stay valid until they have run.
    #[inline]
    pub unsafe fn run(
        &mut self,
        recorder: &mut Recorder,
        streams: &[Stream],
        calls: &[Call],
        transfers: &[Transfer],
    ) -> Result<()> {
        recorder.begin(calls, transfers)?;
        // SAFETY: the caller's promise is the one that both executors ask for.
        unsafe {
            match self {
                Self::Host(executor) => executor.run(calls, transfers),
                Self::Gpu(executor) if streams.is_empty() => {
                    executor.enqueue(&[Stream::default()], calls, transfers)
                }
                Self::Gpu(executor) => executor.enqueue(streams, calls, transfers),
            }
        }?;
        recorder.end()
    }

    pub fn selector(&mut self) -> &mut Selector {
        match self {
            Self::Host(executor) => executor.selector(),
            Self::Gpu(executor) => executor.selector(),
        }
    }

    pub fn register(&mut self, address: u64, bytes: u64) -> Result<Option<u64>> {
        match self {
            Self::Host(executor) => executor.register(address, bytes),
            Self::Gpu(executor) => executor.register(address, bytes),
        }
    }

    /// Where this rank finds the buffer that `rank` gave to a window, and has at `address`.
    pub fn locate(&self, window: u64, rank: usize, address: u64) -> u64 {
        match self {
            Self::Host(executor) => executor.locate(rank, address),
            Self::Gpu(executor) => executor.locate(window, rank).unwrap_or(address),
        }
    }

    pub fn deregister(&mut self, window: u64) {
        match self {
            Self::Host(executor) => executor.deregister(window),
            Self::Gpu(executor) => executor.deregister(window),
        }
    }

    pub fn drain(&mut self) -> Result<()> {
        match self {
            Self::Host(_) => Ok(()),
            Self::Gpu(executor) => executor.drain(),
        }
    }

    pub fn device_bytes(&self) -> u64 {
        match self {
            Self::Host(_) => 0,
            Self::Gpu(executor) => executor.device_bytes(),
        }
    }
}
