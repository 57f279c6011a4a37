//! Finds GPUs, describes them and makes their contexts current.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::fmt;
use std::marker::PhantomData;
use std::sync::{Mutex, OnceLock, PoisonError};

use unisono_transport::Result;

use super::cuda::{self, Api, Handle, call};
use super::device_error;

/// The fixed facts about a GPU.
#[derive(Clone, Debug)]
pub struct Info {
    /// The product's name.
    pub name: String,
    /// What identifies the card to other processes, whose numbering may differ.
    pub uuid: [u8; 16],
    /// The compute capability: 90 is sm_90.
    pub architecture: u32,
    /// How many multiprocessors it has.
    pub multiprocessors: u32,
    /// Lanes in a wave.
    pub wave: u32,
    /// The most threads in a block.
    pub max_block: u32,
    /// The size of the L2 cache.
    pub l2_bytes: usize,
    /// Whether this process reaches it through the Multi-Process Service.
    pub under_mps: bool,
    /// The newest CUDA that the driver supports: 13000 is 13.0.
    pub driver_version: u32,
}

struct Opened {
    api: &'static Api,
    ordinal: usize,
    device: i32,
    context: Handle,
    info: Info,
}

/// A GPU and its primary context, which stays alive until the process ends.
#[derive(Clone)]
pub struct Gpu(&'static Opened);

impl fmt::Debug for Gpu {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "GPU {} ({})", self.ordinal(), self.info().name)
    }
}

/// The initialised driver, and how many GPUs it shows.
fn initialised() -> Result<(&'static Api, usize)> {
    static STATUS: OnceLock<cuda::Status> = OnceLock::new();
    let api = Api::open()?;
    // SAFETY: the call takes no pointer.
    let status = *STATUS.get_or_init(|| unsafe { (api.cuInit)(0) });
    if status == cuda::NO_DEVICE {
        return Ok((api, 0));
    }
    api.check("cuInit", status)?;
    let mut count = 0;
    // SAFETY: the output is a live integer.
    unsafe { call!(api, cuDeviceGetCount(&mut count)) }?;
    Ok((api, count as usize))
}

fn device_at(api: &Api, ordinal: usize) -> Result<i32> {
    let mut device = 0;
    // SAFETY: the output is a live integer.
    unsafe { call!(api, cuDeviceGet(&mut device, ordinal as i32)) }?;
    Ok(device)
}

fn uuid_of(api: &Api, device: i32) -> Result<[u8; 16]> {
    let mut uuid = [0; 16];
    // SAFETY: the output has a UUID's 16 bytes.
    unsafe { call!(api, cuDeviceGetUuid_v2(&mut uuid, device)) }?;
    Ok(uuid)
}

fn describe(api: &Api, device: i32) -> Result<Info> {
    let attribute = |which| {
        let mut value = 0;
        // SAFETY: the output is a live integer.
        unsafe { call!(api, cuDeviceGetAttribute(&mut value, which, device)) }.map(|()| value as u32)
    };
    let mut name = [0u8; 256];
    // SAFETY: the buffer is as long as the driver is told.
    unsafe { call!(api, cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32, device)) }?;
    Ok(Info {
        name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned(),
        uuid: uuid_of(api, device)?,
        architecture: attribute(cuda::DEVICE_COMPUTE_CAPABILITY_MAJOR)? * 10
            + attribute(cuda::DEVICE_COMPUTE_CAPABILITY_MINOR)?,
        multiprocessors: attribute(cuda::DEVICE_MULTIPROCESSOR_COUNT)?,
        wave: attribute(cuda::DEVICE_WARP_SIZE)?,
        max_block: attribute(cuda::DEVICE_MAX_THREADS_PER_BLOCK)?,
        l2_bytes: attribute(cuda::DEVICE_L2_CACHE_SIZE)? as usize,
        // The first CUDA 12 drivers do not know this attribute.
        under_mps: attribute(cuda::DEVICE_MPS_ENABLED).is_ok_and(|enabled| enabled != 0),
        driver_version: api.version()?,
    })
}

impl Gpu {
    /// How many GPUs are visible. A missing driver is an error, but a driver without cards is not.
    pub fn count() -> Result<usize> {
        Ok(initialised()?.1)
    }

    /// Opens the GPU with this number.
    pub fn open(ordinal: usize) -> Result<Gpu> {
        static OPENED: Mutex<BTreeMap<usize, Gpu>> = Mutex::new(BTreeMap::new());
        let opened = || OPENED.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(gpu) = opened().get(&ordinal) {
            return Ok(gpu.clone());
        }
        let (api, count) = initialised()?;
        if ordinal >= count {
            return Err(device_error(format!(
                "there is no GPU {ordinal}: {count} are visible; check CUDA_VISIBLE_DEVICES and nvidia-smi"
            )));
        }
        let _relaxed = RelaxedCapture::begin(api)?;
        let device = device_at(api, ordinal)?;
        let info = describe(api, device)?;
        let mut context = Handle::default();
        // Creating a context is slow, so it happens outside the lock. Threads that race get the same one.
        // SAFETY: the output is a live handle.
        unsafe { call!(api, cuDevicePrimaryCtxRetain(&mut context, device)) }?;
        let keep = || Gpu(Box::leak(Box::new(Opened { api, ordinal, device, context, info })));
        Ok(opened().entry(ordinal).or_insert_with(keep).clone())
    }

    /// The number of this thread's current GPU, or 0 if it has none.
    pub fn current_ordinal() -> Result<usize> {
        let (api, count) = initialised()?;
        if count == 0 || current_context(api)? == Handle::default() {
            return Ok(0);
        }
        let mut device = 0;
        // SAFETY: the output is a live integer.
        unsafe { call!(api, cuCtxGetDevice(&mut device)) }?;
        Ok(device as usize)
    }

    /// Whether the program has chosen a GPU for this thread.
    pub fn is_chosen() -> Result<bool> {
        let (api, count) = initialised()?;
        Ok(count > 0 && current_context(api)? != Handle::default())
    }

    /// The number that this process knows a card by, if it is visible. Creates no context.
    pub fn find(uuid: [u8; 16]) -> Result<Option<usize>> {
        let (api, count) = initialised()?;
        for ordinal in 0..count {
            if uuid_of(api, device_at(api, ordinal)?)? == uuid {
                return Ok(Some(ordinal));
            }
        }
        Ok(None)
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
        let (mut possible, peer) = (0, device_at(self.api(), peer)?);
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
        // SAFETY: primary contexts are never released.
        match unsafe { (self.api().cuCtxEnablePeerAccess)(peer.0.context, 0) } {
            cuda::PEER_ACCESS_ALREADY_ENABLED => Ok(()),
            status => self.api().check("cuCtxEnablePeerAccess", status),
        }
    }

    /// Whether `peer` is another GPU that is known to be reached over NVLink.
    pub fn nvlink_to(&self, peer: usize) -> bool {
        let Ok(peer) = device_at(self.api(), peer) else { return false };
        // PCI Express does not carry the full set of atomic operations.
        let (mut native, attribute) = (0, cuda::P2P_NATIVE_ATOMIC_SUPPORTED);
        // SAFETY: the output is a live integer.
        let status =
            unsafe { (self.api().cuDeviceGetP2PAttribute)(&mut native, attribute, self.0.device, peer) };
        status == cuda::SUCCESS && native != 0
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
        let api = self.api();
        let pushed = current_context(api)? != self.0.context;
        if pushed {
            // SAFETY: primary contexts are never released.
            unsafe { call!(api, cuCtxPushCurrent_v2(self.0.context)) }?;
        }
        Ok(Guard { api, pushed, on_this_thread: PhantomData })
    }

    /// Enters for calls that would otherwise invalidate a stream capture in progress.
    pub(super) fn enter_relaxed(&self) -> Result<(RelaxedCapture, Guard)> {
        Ok((RelaxedCapture::begin(self.api())?, self.enter()?))
    }

    pub(super) fn api(&self) -> &'static Api {
        self.0.api
    }

    pub(super) fn location(&self) -> cuda::Location {
        cuda::Location { kind: cuda::LOCATION_DEVICE, id: self.0.device }
    }
}

#[inline]
fn current_context(api: &Api) -> Result<Handle> {
    let mut context = Handle::default();
    // SAFETY: the output is a live handle.
    unsafe { call!(api, cuCtxGetCurrent(&mut context)) }?;
    Ok(context)
}

/// Gives the thread its earlier context back when dropped.
#[must_use]
pub struct Guard {
    api: &'static Api,
    pushed: bool,
    on_this_thread: PhantomData<*const ()>,
}

impl Drop for Guard {
    #[inline]
    fn drop(&mut self) {
        if self.pushed {
            // SAFETY: the output is a live handle.
            unsafe { (self.api.cuCtxPopCurrent_v2)(&mut Handle::default()) };
        }
    }
}

pub(super) struct RelaxedCapture {
    api: &'static Api,
    earlier_mode: u32,
}

impl RelaxedCapture {
    fn begin(api: &'static Api) -> Result<Self> {
        let mut mode = cuda::CAPTURE_MODE_RELAXED;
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
