//! One PE's state, and how the PEs of a job set it up together.

use std::path::PathBuf;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, OnceLock};

use unisono_bootstrap::{Error, ErrorKind, Result, Session, log};
use unisono_gpu::driver::Gpu;
use unisono_gpu::one_sided::layout::Backend;
use unisono_gpu::one_sided::{GpuHeap, HeapOptions};
use unisono_net::remote::Ranges;

use crate::communicator::Communicator;
use crate::heap::allocator::Allocator;
use crate::heap::regions::{FIRST_GLOBALS, Globals, Region};
use crate::heap::size;
use crate::progress::Progress;
use crate::refuse;
use crate::span::{Slots, Span};

/// Keeps blocks out of each other's cache lines, and is what GPU programs expect of an allocation.
const HOST_ALIGNMENT: usize = 64;
const GPU_ALIGNMENT: usize = 256;

/// What all of a PE's teams and contexts share.
pub struct Pe {
    pub(crate) number: usize,
    pub(crate) count: usize,
    pub(crate) device: String,
    /// For a host heap whose job spans machines. Before the regions, so that it stops before they are unmapped.
    pub(crate) progress: Option<Progress>,
    /// What requests from other machines, and from kernels under RO, may reach.
    pub(crate) ranges: Arc<Ranges>,
    /// The PEs of this machine, or the run of them that holds this PE.
    pub(crate) node: Span,
    pub(crate) heap: Region,
    /// One for each run of the program's variables.
    pub(crate) globals: Vec<Region>,
    /// `None` if the heap is in host memory.
    pub(crate) gpu: Option<GpuHeap>,
    /// Locked for the length of a collective allocation.
    pub(crate) allocator: Mutex<Allocator>,
    /// The offsets of blocks that this PE is done with, and that others may still be using.
    pub(crate) abandoned: Mutex<Vec<u64>>,
    pub(crate) slots: Slots,
    /// Each team that has a communicator on the GPU holds a clone. It is set if the world has.
    pub(crate) communicators: OnceLock<Arc<()>>,
    /// Whether the PEs outnumber their cores.
    pub(crate) oversubscribed: bool,
    /// Always on the host. It runs the world team's plans, and its session is the job's.
    pub(crate) world: Box<dyn Communicator>,
}

/// How a PE's heap is to be made.
pub struct Setup<'a> {
    /// Where it is: `host`, `cuda:0` or `hip:0`.
    pub device: String,
    /// The most that can be allocated, if the program has said.
    pub bytes: Option<usize>,
    /// That of a heap on a GPU, if the program has chosen.
    pub backend: Option<Backend>,
    /// Where compiled kernels are kept.
    pub cache: Option<PathBuf>,
    /// The runs of the program's variables, if they are symmetric.
    pub globals: &'a [Globals<'a>],
    /// Whether the PEs outnumber their cores.
    pub is_oversubscribed: bool,
}

impl Pe {
    /// Waits until every PE has its heap. `world` is on the host, and `open` gives the heap's GPU, if it is on one.
    pub fn new(
        world: Box<dyn Communicator>,
        setup: Setup,
        open: impl FnOnce() -> Result<Option<Gpu>>,
    ) -> Result<Self> {
        let (Setup { device, bytes, backend, cache, globals, is_oversubscribed }, session) =
            (setup, world.session());
        let (number, count, ranges) = (session.rank(), session.ranks(), Arc::new(Ranges::default()));
        if backend == Some(Backend::Gda) {
            refuse!(InvalidUsage, "the GDA back end is not built; choose ipc or ro");
        }
        let text = |value: Option<String>| value.unwrap_or_else(|| "unset".to_owned());
        agree(session, "the kind of device", device.split(':').take(1).collect())?;
        agree(session, "the heap's size", text(bytes.map(|bytes| bytes.to_string())))?;
        agree(session, "the back end", text(backend.map(|backend| backend.to_string())))?;

        let (heap, gpu, allocator) = match open()? {
            None => {
                let bytes = bytes.map_or_else(|| size::default(session), Ok)?;
                (Region::host_heap(session, bytes)?, None, Allocator::new(0..bytes, HOST_ALIGNMENT))
            }
            Some(gpu) => {
                let bytes = bytes.unwrap_or(usize::MAX);
                let heap = GpuHeap::new(
                    session,
                    &gpu,
                    &HeapOptions { bytes, backend, cache, ranges: ranges.clone() },
                )?;
                log::info!(
                    "PE {number} of {count} has its heap on {device}, with the {} back end",
                    heap.backend()
                );
                let views = (0..count).map(|pe| heap.address(pe).unwrap_or(0) as usize).collect();
                (
                    Region::with_views(number, views),
                    Some(heap),
                    Allocator::new(GpuHeap::RESERVED..bytes.saturating_add(GpuHeap::RESERVED), GPU_ALIGNMENT),
                )
            }
        };
        let globals = Region::globals(session, globals)?;
        let progress = (gpu.is_none() && session.machines() > 1).then(|| {
            for (number, run) in (FIRST_GLOBALS..).zip(&globals) {
                // SAFETY: the variables last as long as the process.
                unsafe { ranges.open(number, run.start, run.bytes.load(Ordering::Relaxed)) };
            }
            Progress::start(session, ranges.clone())
        });
        Ok(Self {
            progress: progress.transpose()?,
            ranges,
            node: Span::run_around(&session.near_ranks(), number),
            number,
            count,
            device,
            heap,
            globals,
            gpu,
            allocator: Mutex::new(allocator),
            abandoned: Mutex::default(),
            slots: Slots::default(),
            communicators: OnceLock::new(),
            oversubscribed: is_oversubscribed,
            world,
        })
    }

    /// This PE's number.
    #[inline]
    pub fn number(&self) -> usize {
        self.number
    }

    /// How many PEs there are.
    #[inline]
    pub fn count(&self) -> usize {
        self.count
    }

    /// Where the heap is.
    pub fn device(&self) -> &str {
        &self.device
    }

    /// The heap, if it is on a GPU.
    #[inline]
    pub fn gpu(&self) -> Option<&GpuHeap> {
        self.gpu.as_ref()
    }

    pub(crate) fn is_offloaded(&self) -> bool {
        self.gpu().is_some_and(|gpu| gpu.backend() == Backend::Ro)
    }

    /// The PEs whose heaps this one's program may load from and store to.
    pub(crate) fn shared(&self) -> Span {
        if self.is_offloaded() { Span { start: self.number, stride: 1, size: 1 } } else { self.node }
    }

    /// The job's session. Its abort flag is every team's too.
    #[inline]
    pub fn session(&self) -> &Session {
        self.world.session()
    }

    /// The first cause, if the job has failed.
    pub fn status(&self) -> Result<()> {
        if self.session().is_inherited() {
            refuse!(InvalidUsage, "this heap was inherited through fork; a child must make its own");
        }
        self.gpu.as_ref().map_or_else(|| self.session().abort_flag().check(), GpuHeap::check)
    }

    /// Fails the job, and gives the first cause.
    #[cold]
    pub(crate) fn fail(&self, error: Error) -> Error {
        self.session().abort_flag().raise(error.clone());
        self.status().err().unwrap_or(error)
    }
}

fn agree(session: &Session, what: &str, own: String) -> Result<()> {
    let all = session.all_gather(what, &own)?;
    let Some(odd) = all.iter().position(|value| *value != all[0]) else { return Ok(()) };
    let message = format!(
        "PEs disagree on {what}: PE {odd} has {} but PE 0 has {}; make it the same on all",
        all[odd], all[0]
    );
    Err(Error::new(ErrorKind::InvalidUsage, message).blaming(odd))
}
