//! Finds GPUs, describes them and makes their contexts current.

use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Mutex;

use unisono_bootstrap::{Result, lock};

use super::queues::Queues;
use super::table::{self, Api, Handle, call};
use super::vendor::{Driver, Own, by_vendor};
use super::{Architecture, Vendor, cuda, device_error};

/// The fixed facts about a GPU.
#[derive(Clone, Debug)]
pub struct Info {
    /// The product's name.
    pub name: String,
    /// What identifies the card to other processes, whose numbering may differ.
    pub uuid: [u8; 16],
    /// Its PCI address, such as `0000:17:00.0`, or nothing.
    pub bus: String,
    /// Its instruction set.
    pub architecture: Architecture,
    /// How many multiprocessors it has.
    pub multiprocessors: u32,
    /// Lanes in a wave.
    pub wave: u32,
    /// The most threads in a block.
    pub max_block: u32,
    /// Whether a multiprocessor has the shared memory for two blocks at once.
    pub holds_two_blocks: bool,
    /// The size of the L2 cache.
    pub l2_bytes: usize,
    /// Whether kernels of several processes run on it at once: under the Multi-Process Service, and on AMD's.
    pub under_mps: bool,
    /// Whether it has memory in which running kernels see what other GPUs and the host write.
    pub has_coherent_memory: bool,
    /// Whether other processes can map its memory and keep it alive. On CUDA that takes virtual memory management.
    pub shares_memory: bool,
    /// Whether other machines of an NVLink fabric could map its memory.
    pub has_fabric_handles: bool,
    /// Whether its kernels can use all of the process's memory, as those of a Grace processor's GPU can.
    pub uses_host_page_tables: bool,
    /// Whether a network card can write to its memory, and its kernels then see that with no flush.
    pub orders_network_writes: bool,
    /// The newest CUDA that the driver supports (13000 is 13.0), or the HIP runtime's version.
    pub driver_version: u32,
}

struct Opened {
    driver: &'static Driver,
    ordinal: usize,
    device: i32,
    /// Null on HIP, which has no contexts.
    context: Handle,
    info: Info,
    queues: Queues,
}

/// A GPU and its primary context, which stays alive until the process ends.
#[derive(Clone)]
pub struct Gpu(&'static Opened);

impl fmt::Debug for Gpu {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "GPU {} ({})", self.ordinal(), self.info().name)
    }
}

impl Vendor {
    /// What identifies its GPU with this number. Creates no context.
    pub fn uuid(self, ordinal: usize) -> Result<[u8; 16]> {
        let driver = self.driver()?;
        by_vendor!(driver, uuid(driver, driver.device_at(ordinal)?))
    }

    /// Opens its GPU with this number.
    pub fn open(self, ordinal: usize) -> Result<Gpu> {
        static OPENED: Mutex<BTreeMap<usize, Gpu>> = Mutex::new(BTreeMap::new());
        let opened = || lock(&OPENED);
        if let Some(gpu) = opened().get(&ordinal).filter(|gpu| gpu.vendor() == self) {
            return Ok(gpu.clone());
        }
        self.check_free()?;
        let (driver, count) = (self.driver()?, self.count()?);
        if ordinal >= count {
            let advice = self.advice_on_missing_gpus();
            return Err(device_error(format!("there is no GPU {ordinal}: {count} are visible; {advice}")));
        }
        let _relaxed = RelaxedCapture::begin(&driver.api)?;
        let device = driver.device_at(ordinal)?;
        let info = by_vendor!(driver, describe(driver, device))?;
        self.claim()?;
        // Creating a context is slow, so it happens outside the lock. Threads that race get the same one.
        let context = by_vendor!(driver, start_using(device))?;
        let queues = Queues::default();
        let keep = || Gpu(Box::leak(Box::new(Opened { driver, ordinal, device, context, info, queues })));
        Ok(opened().entry(ordinal).or_insert_with(keep).clone())
    }
}

impl Gpu {
    /// How many GPUs of the [current vendor](Vendor::current) are visible.
    pub fn count() -> Result<usize> {
        Vendor::current().count()
    }

    /// Opens the current vendor's GPU with this number.
    pub fn open(ordinal: usize) -> Result<Gpu> {
        Vendor::current().open(ordinal)
    }

    /// The number of this thread's current GPU, or 0 if it has none.
    pub fn current_ordinal() -> Result<usize> {
        if Self::count()? == 0 { Ok(0) } else { by_vendor!(Vendor::current().driver()?, current_ordinal()) }
    }

    /// Whether the program is known to have chosen a GPU for this thread.
    pub fn is_chosen() -> Result<bool> {
        Ok(Self::count()? > 0 && by_vendor!(Vendor::current().driver()?, is_chosen())?)
    }

    /// The number that this process knows a card by, if it is visible. Creates no context.
    pub fn find(uuid: [u8; 16]) -> Result<Option<usize>> {
        let driver = Vendor::current().driver()?;
        for ordinal in 0..Self::count()? {
            if by_vendor!(driver, uuid(driver, driver.device_at(ordinal)?))? == uuid {
                return Ok(Some(ordinal));
            }
        }
        Ok(None)
    }

    /// Who made it.
    pub fn vendor(&self) -> Vendor {
        self.info().architecture.vendor()
    }

    /// Its number in this process.
    pub fn ordinal(&self) -> usize {
        self.0.ordinal
    }

    /// The fixed facts about it.
    pub fn info(&self) -> &Info {
        &self.0.info
    }

    /// Whether this GPU can be given access to the memory of GPU number `peer`. It always can to its own.
    pub fn can_access(&self, peer: usize) -> Result<bool> {
        if self.ordinal() == peer {
            return Ok(true);
        }
        let (mut possible, peer) = (0, self.driver().device_at(peer)?);
        // SAFETY: the output is a live integer.
        unsafe { call!(self.api(), cuDeviceCanAccessPeer(&mut possible, self.0.device, peer)) }?;
        Ok(possible != 0)
    }

    /// Lets this GPU use all of `peer`'s plain allocations.
    pub fn enable_access(&self, peer: &Gpu) -> Result<()> {
        if self.ordinal() == peer.ordinal() {
            return Ok(());
        }
        let _entered = self.enter_relaxed()?;
        by_vendor!(self.driver(), enable_access(self, peer))
    }

    /// Whether `peer` is another GPU that is known to be reached over the vendor's [fast link](Vendor::fast_link).
    pub fn has_fast_link_to(&self, peer: usize) -> bool {
        let other = self.driver().device_at(peer).ok().filter(|&peer| peer != self.0.device);
        other.is_some_and(|peer| by_vendor!(self.driver(), has_fast_link(self.0.device, peer)))
    }

    /// How many bytes of its memory are free.
    pub fn free_memory(&self) -> Result<usize> {
        Ok(self.memory()?.0)
    }

    /// How many bytes of memory it has.
    pub fn total_memory(&self) -> Result<usize> {
        Ok(self.memory()?.1)
    }

    fn memory(&self) -> Result<(usize, usize)> {
        let _entered = self.enter_relaxed()?;
        let (mut free, mut total) = (0, 0);
        // SAFETY: the outputs are live integers.
        unsafe { call!(self.api(), cuMemGetInfo_v2(&mut free, &mut total)) }?;
        Ok((free, total))
    }

    /// Makes this GPU current until the guard is dropped, which saves a run of calls from each switching.
    #[inline]
    pub fn enter(&self) -> Result<Guard> {
        let earlier = by_vendor!(self.driver(), enter(self))?;
        Ok(Guard { driver: self.driver(), earlier, on_this_thread: PhantomData })
    }

    /// Enters for calls that would otherwise invalidate a stream capture in progress.
    pub(super) fn enter_relaxed(&self) -> Result<(RelaxedCapture, Guard)> {
        Ok((RelaxedCapture::begin(self.api())?, self.enter()?))
    }

    #[inline]
    pub(super) fn driver(&self) -> &'static Driver {
        self.0.driver
    }

    #[inline]
    pub(super) fn api(&self) -> &'static Api {
        &self.0.driver.api
    }

    /// For what only CUDA offers.
    pub(super) fn cuda(&self) -> Result<&'static cuda::Api> {
        match &self.0.driver.own {
            Own::Cuda(cuda) => Ok(cuda),
            Own::Hip(_) => Err(device_error(format!("{self:?} is AMD's, and this needs one of NVIDIA's"))),
        }
    }

    #[inline]
    pub(super) fn device(&self) -> i32 {
        self.0.device
    }

    #[inline]
    pub(super) fn context(&self) -> Handle {
        self.0.context
    }

    #[inline]
    pub(super) fn queues(&self) -> &'static Queues {
        &self.0.queues
    }
}

/// Gives the thread its earlier GPU back when dropped.
#[must_use]
pub struct Guard {
    driver: &'static Driver,
    /// The vendor's token for it, unless nothing was changed.
    earlier: Option<Handle>,
    on_this_thread: PhantomData<*const ()>,
}

impl Drop for Guard {
    #[inline]
    fn drop(&mut self) {
        if let Some(earlier) = self.earlier {
            by_vendor!(self.driver, leave(earlier));
        }
    }
}

pub(super) struct RelaxedCapture {
    api: &'static Api,
    earlier_mode: u32,
}

impl RelaxedCapture {
    fn begin(api: &'static Api) -> Result<Self> {
        let mut mode = table::CAPTURE_MODE_RELAXED;
        // SAFETY: the mode is a live integer.
        unsafe { call!(api, cuThreadExchangeStreamCaptureMode(&mut mode)) }?;
        Ok(Self { api, earlier_mode: mode })
    }
}

impl Drop for RelaxedCapture {
    fn drop(&mut self) {
        // SAFETY: the mode is a live integer.
        unsafe { (self.api.cuThreadExchangeStreamCaptureMode)(&mut self.earlier_mode) };
    }
}
