//! One PE's state, and how the PEs of a job set it up together.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, OnceLock};

use unisono_bootstrap::{AbortFlag, Session, log};
use unisono_gpu::compiler;
use unisono_gpu::one_sided::{GpuHeap, HeapOptions};
use unisono_net::remote::Ranges;

use super::allocator::Allocator;
use super::courier::Courier;
use super::far;
use super::layout::Backend;
use super::regions::{Globals, Region};
use super::team::{Slots, Span};
use crate::settings::Settings;
use crate::shmem::Options;
use crate::start::start;
use crate::{Communicator, Config, Device, Error, ErrorKind, Result, UniqueId, refuse};

/// What all of a PE's teams and contexts share.
pub struct Pe {
    pub(super) number: usize,
    pub(super) count: usize,
    pub(super) device: Device,
    /// For a host heap whose job spans machines. Before the regions, so that it stops before they are unmapped.
    pub(super) courier: Option<Courier>,
    /// What requests from other machines, and from kernels under RO, may reach.
    pub(super) ranges: Arc<Ranges>,
    /// See [`Meeting::node`].
    pub(super) node: Span,
    pub(super) heap: Region,
    pub(super) globals: Region,
    /// `None` if the heap is in host memory.
    pub(super) gpu: Option<GpuHeap>,
    /// Locked for the length of a collective allocation.
    pub(super) allocator: Mutex<Allocator>,
    /// The offsets of blocks that this PE is done with, and that others may still be using.
    pub(super) abandoned: Mutex<Vec<u64>>,
    pub(super) slots: Slots,
    /// Each team that has a communicator on the GPU holds a clone. It is set if the world has.
    pub(super) communicators: OnceLock<Arc<()>>,
    /// Whether the PEs outnumber their cores.
    pub(super) crowded: bool,
    pub(super) config: Config,
    /// Always on the host. It runs the world team's plans, and its session is the job's.
    pub(super) world: Communicator,
}

/// A PE that has met the others, and has no heap yet.
pub struct Meeting {
    world: Communicator,
    options: Options,
}

impl Meeting {
    /// Joins the job `id`, and waits until every PE has.
    pub fn join(launch: (UniqueId, usize, usize), options: &Options) -> Result<Self> {
        Self::join_with_abort_flag(launch, options, AbortFlag::new())
    }

    fn join_with_abort_flag(
        (id, number, count): (UniqueId, usize, usize),
        options: &Options,
        abort_flag: AbortFlag,
    ) -> Result<Self> {
        let world = start(id, number, count, Device::Host, &options.config.clone().untuned(), abort_flag)?;
        Ok(Self { world, options: options.clone() })
    }

    /// This PE's number.
    pub fn number(&self) -> usize {
        self.world.rank()
    }

    /// All PEs.
    pub fn world(&self) -> Span {
        Span { start: 0, stride: 1, size: self.world.ranks() }
    }

    /// The PEs of this machine. Where their numbers have no one stride, it is the run of them that holds this PE.
    pub fn node(&self) -> Span {
        Span::run_around(&self.world.core.session.near_ranks(), self.number())
    }

    fn build(self, device: Device, globals: Option<Globals>) -> Result<Arc<Pe>> {
        // The failure must reach the peers before the communicator is dropped, so this keeps its session.
        let session = self.world.core.session.clone();
        Pe::build(self, device, globals)
            .map(Arc::new)
            .inspect_err(|error| session.abort_flag().raise(error.clone()))
    }
}

impl Pe {
    /// Waits until every PE has its heap.
    pub fn new(meeting: Meeting, device: Device, globals: Option<Globals>) -> Result<Arc<Self>> {
        let pe = meeting.build(device, globals)?;
        if let Some(peer) = pe.gpu().and_then(GpuHeap::rival).filter(|&peer| pe.number < peer) {
            let own = pe.number;
            log::warn!(
                "PEs {own} and {peer} take turns on one GPU, so a wait in a kernel costs milliseconds; start CUDA MPS"
            );
        }
        Ok(pe)
    }

    /// A heap of `bytes` for the ranks of a communicator, which fails when that does.
    pub(super) fn beside(communicator: &Communicator, bytes: usize) -> Result<Arc<Self>> {
        let core = &communicator.core;
        let options = Options::new().bytes(bytes).config(core.config.clone());
        let id = core.session.child_id(b"signals", &(0..core.ranks).collect::<Vec<_>>());
        Meeting::join_with_abort_flag(
            (id, core.rank, core.ranks),
            &options,
            core.session.abort_flag().clone(),
        )?
        .build(core.device, None)
    }

    fn build(meeting: Meeting, device: Device, globals: Option<Globals>) -> Result<Self> {
        let (node, Meeting { world, options }, ranges) =
            (meeting.node(), meeting, Arc::new(Ranges::default()));
        let (session, settings) = (&world.core.session, Settings::from_env()?);
        let (number, count) = (session.rank(), session.ranks());
        let backend = options.backend.or(settings.shmem_backend).filter(|_| device != Device::Host);
        if backend == Some(Backend::Gda) {
            refuse!(InvalidUsage, "the GDA back end is not built; choose ipc or ro");
        }
        let text = |value: Option<String>| value.unwrap_or_else(|| "unset".to_owned());
        agree(session, "the kind of device", device.kind().to_owned())?;
        agree(session, "the heap's size", text(options.bytes.map(|bytes| bytes.to_string())))?;
        agree(session, "the back end", text(backend.map(|backend| backend.to_string())))?;

        let (heap, gpu, offsets) = match device.open()? {
            None => {
                let shares =
                    session.all_gather("memory", &(machine_memory() / session.near_ranks().len()))?;
                let bytes = options.bytes.or(shares.into_iter().min()).unwrap_or(0);
                (Region::host_heap(session, bytes)?, None, 0..bytes)
            }
            Some(gpu) => {
                let (bytes, cache) =
                    (options.bytes.unwrap_or(usize::MAX), settings.cache.or_else(compiler::default_cache));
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
                    GpuHeap::RESERVED..bytes.saturating_add(GpuHeap::RESERVED),
                )
            }
        };
        let globals = Region::globals(session, globals)?;
        let courier = (gpu.is_none() && session.machines() > 1).then(|| {
            // SAFETY: the variables last as long as the process.
            unsafe { ranges.open(far::GLOBALS, globals.start, globals.bytes.load(Ordering::Relaxed)) };
            Courier::start(session, ranges.clone())
        });
        Ok(Self {
            courier: courier.transpose()?,
            ranges,
            node,
            number,
            count,
            device,
            heap,
            globals,
            gpu,
            allocator: Mutex::new(Allocator::new(offsets)),
            abandoned: Mutex::default(),
            slots: Slots::default(),
            communicators: OnceLock::new(),
            crowded: unisono_host::is_crowded(session)?,
            config: world.core.config.clone(),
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
    pub fn device(&self) -> Device {
        self.device
    }

    /// The heap, if it is on a GPU.
    #[inline]
    pub fn gpu(&self) -> Option<&GpuHeap> {
        self.gpu.as_ref()
    }

    pub(super) fn is_offloaded(&self) -> bool {
        self.gpu().is_some_and(|gpu| gpu.backend() == Backend::Ro)
    }

    /// The PEs whose heaps this one's program may load from and store to.
    pub(super) fn shared(&self) -> Span {
        if self.is_offloaded() { Span { start: self.number, stride: 1, size: 1 } } else { self.node }
    }

    /// The job's session. Its abort flag is every team's too.
    #[inline]
    pub fn session(&self) -> &Session {
        &self.world.core.session
    }

    /// The first cause, if the job has failed.
    pub fn status(&self) -> Result<()> {
        self.world.core.check_process()?;
        self.gpu.as_ref().map_or_else(|| self.session().abort_flag().check(), GpuHeap::check)
    }

    /// Fails the job, and gives the first cause.
    #[cold]
    pub(super) fn fail(&self, error: Error) -> Error {
        self.session().abort_flag().raise(error.clone());
        self.status().err().unwrap_or(error)
    }
}

fn machine_memory() -> usize {
    let system = rustix::system::sysinfo();
    system.totalram as usize * system.mem_unit as usize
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
