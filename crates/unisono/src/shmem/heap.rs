//! A PE's handle on the symmetric heap: joining, allocating and waiting.

use std::fmt;

use bytemuck::{Pod, Zeroable};

use super::raw::bits;
use super::raw::{self, Number, layout};
use super::{Backend, Compare, Context, Place, Symmetric, Team, Word};
use crate::{AbortHandle, Config, Device, Element, Result, UniqueId, refuse};

/// Options for a new heap. Those that are set here win over the `UNISONO_*` variables.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Options {
    pub(super) bytes: Option<usize>,
    pub(super) backend: Option<Backend>,
    pub(super) config: Config,
}

impl Options {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The most that each PE can allocate. By default that is its share of the machine's memory, or what its GPU
    /// has free. Memory is taken only as it is used. On an AMD GPU it is taken at once, and the default is 1 GiB.
    pub fn bytes(self, bytes: usize) -> Self {
        Self { bytes: Some(bytes), ..self }
    }

    /// Forces the back end of a heap on GPUs.
    pub fn backend(self, backend: Backend) -> Self {
        Self { backend: Some(backend), ..self }
    }

    /// Sets the timeout and the abort handle, as for a communicator.
    pub fn config(self, config: Config) -> Self {
        Self { config, ..self }
    }
}

/// What a kernel takes as its `unisono::shmem::Pe`. It is valid while the heap lives.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(transparent)]
pub struct DeviceHandle(layout::Pe);

/// One PE's membership of a job whose PEs all have a heap of the same layout, in host or GPU memory.
///
/// A bad argument is refused and leaves the job usable. Any other failure is final and reaches every PE.
/// Dropping it waits for no peer, so meet at a [barrier](Team::barrier) first if any may still need this PE.
pub struct Heap {
    world: Team,
    device: Device,
}

impl Heap {
    /// Joins the job `id` as one of `pes` PEs, and waits until all have.
    pub fn join(id: &UniqueId, pe: usize, pes: usize, device: Device, options: &Options) -> Result<Self> {
        let meeting = raw::Meeting::join((*id, pe, pes), options)?;
        let [world, ..] = raw::Team::predefined(&meeting.make_heap(device, &[])?)?;
        Ok(Self { world: Team(world), device })
    }

    /// Joins the job that `unisono run`, torchrun, mpirun or srun started.
    pub fn from_env(device: Device) -> Result<Self> {
        Self::from_env_with(device, &Options::new())
    }

    /// Like [`from_env`](Self::from_env), with options.
    pub fn from_env_with(device: Device, options: &Options) -> Result<Self> {
        let (id, pe, pes) = raw::launch("heap", &options.config)?;
        Self::join(&id, pe, pes, device, options)
    }

    /// The calls on plain addresses.
    #[doc(hidden)]
    pub fn raw(&self) -> &raw::Pe {
        self.world.0.pe()
    }

    /// This PE's number, from 0.
    pub fn pe(&self) -> usize {
        self.raw().number()
    }

    /// How many PEs there are.
    pub fn pes(&self) -> usize {
        self.raw().count()
    }

    /// Where the heap is.
    pub fn device(&self) -> Device {
        self.device
    }

    /// How kernels reach other PEs, if the heap is on a GPU.
    pub fn backend(&self) -> Option<Backend> {
        self.raw().gpu().map(|gpu| gpu.backend())
    }

    /// What the program's own kernels need in order to make calls, if the heap is on a GPU.
    pub fn device_handle(&self) -> Option<DeviceHandle> {
        self.raw().gpu().map(|gpu| DeviceHandle(*gpu.pe()))
    }

    /// The team of all PEs.
    pub fn world(&self) -> &Team {
        &self.world
    }

    /// The context in which PEs have their numbers in the job.
    pub fn context(&self) -> Context<'_> {
        self.world.context()
    }

    /// Allocates `len` zeros on every PE. All call it, with the same type and length.
    ///
    /// If there is no room, all get an error of the kind [`System`](crate::ErrorKind::System), and the heap
    /// stays usable.
    pub fn allocate<T: Element>(&self, len: usize) -> Result<Symmetric<T>> {
        let bytes = len.saturating_mul(size_of::<T>());
        let address = if bytes == 0 { Some(0) } else { self.raw().allocate(bytes, 1, true)? };
        let Some(address) = address else {
            refuse!(
                System,
                "the symmetric heap has no room for {len} {} elements; drop some arrays",
                T::DTYPE
            )
        };
        Ok(Symmetric::new(self.world.0.pe().clone(), address, len))
    }

    /// Waits until an element of this PE's compares with `value` as asked, and gives the element.
    ///
    /// What its writer did before it, by a signal or a fence, is then visible.
    pub fn wait_until<T: Word>(&self, word: Place<T>, compare: Compare, value: T) -> Result<T> {
        let seen = self.raw().wait_until(word.address(self.raw(), 1)?, T::DTYPE, compare, bits::of(value))?;
        Ok(bits::to(seen))
    }

    /// Whether [`wait_until`](Self::wait_until) would return at once.
    pub fn test<T: Word>(&self, word: Place<T>, compare: Compare, value: T) -> Result<bool> {
        let seen = self.raw().load(word.address(self.raw(), 1)?, T::DTYPE)?;
        let holds = compare.holds(Number::new(T::DTYPE, seen), Number::new(T::DTYPE, bits::of(value)));
        if holds { Ok(true) } else { self.raw().give_way().map(|()| false) }
    }

    /// The first cause, if the job has failed. It also writes the lines that kernels have printed.
    pub fn status(&self) -> Result<()> {
        self.raw().status()
    }

    /// A handle with which any thread can end this job's waits, in kernels too.
    pub fn abort_handle(&self) -> AbortHandle {
        let session = self.raw().session();
        if session.is_inherited() { AbortHandle::new() } else { AbortHandle(session.abort_flag().clone()) }
    }
}

impl fmt::Debug for Heap {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Heap(PE {} of {} on {})", self.pe(), self.pes(), self.device())
    }
}
