//! Sets up multicast between the ranks' GPUs, for plans that reduce in the switch.
//!
//! Every rank binds its whole arena to one multicast object, so a slot's multicast address is the object's plus
//! the slot's offset. The interpreter is compiled a second time to use it, which leaves the usual one as it is.

use std::{
    collections::HashMap,
    mem::offset_of,
    os::fd::AsFd,
    sync::{Arc, LazyLock, Mutex, PoisonError},
};

use unisono_transport::{Error, ErrorKind, Result, warn};

use crate::{
    Options,
    driver::{Architecture, Gpu, Kernel, Launch, Module, Multicast, OwnedStream},
    kernels::{self, Unit},
    layout::{Probe, State},
    links::{Connector, Links},
};

const UNIT: Unit =
    ("multicast.cu", concat!("#define UNISONO_MULTICAST\n", include_str!("../kernels/work.cu")));

/// Machine code for the interpreter that multicasts, as a card of that architecture would get it.
pub fn compile_multicast(architecture: impl Into<Architecture>) -> Result<Vec<u8>> {
    kernels::compile(UNIT, architecture.into(), kernels::MOST_THREADS, false, None)
}

/// One rank's way to the switch.
pub struct Switch {
    /// Takes the place of the usual interpreter.
    pub work: Kernel,
    _member: Multicast,
    /// The arena outlives its binding, being the later field.
    _links: Arc<Links>,
}

impl Switch {
    /// Collective. All ranks get the same error if some GPU cannot take part.
    pub fn connect(connector: &Connector, links: &Arc<Links>, options: &Options) -> Result<Self> {
        let Connector { session, gpu, .. } = *connector;
        if let Some(obstacle) =
            session.all_gather("multicast", &obstacle(connector, links))?.into_iter().flatten().next()
        {
            let message =
                format!("UNISONO_ALGO names an algorithm that multicasts, but {obstacle}; unset it");
            return Err(Error::new(ErrorKind::InvalidUsage, message));
        }
        let (loader, options) = (gpu.clone(), options.clone());
        let work = session.alarm().interrupt(move || interpreter(&loader, &options))?;

        let bytes = (connector.arena.bytes as usize).next_multiple_of(gpu.page_bytes()?);
        let own =
            (session.rank() == 0).then(|| Multicast::create(gpu, session.ranks(), bytes)).transpose()?;
        let mut shared = None;
        session.share("multicast object", &(), own.as_ref().map(AsFd::as_fd), |_, (), descriptor| {
            shared = shared.take().or(descriptor);
            Ok(())
        })?;
        let lost = || Error::new(ErrorKind::Device, "the multicast object came without its descriptor");
        let mut member = Multicast::join(gpu, own.or(shared).ok_or_else(lost)?.as_fd(), bytes)?;
        // Ranks wait for each other here, where a failure ends the wait, and not in the driver.
        session.all_gather("multicast joined", &())?;
        let address = member.bind(links.arenas[session.rank()])?;

        let (stream, launch) = (OwnedStream::new(gpu)?, Launch { blocks: 1, threads: 1, overlap: false });
        let store = Probe { address: links.state + offset_of!(State, multicast) as u64, value: address };
        // SAFETY: these are the kernel's arguments, and the stream is waited for while `links` lives.
        unsafe { gpu.launch(connector.kernels.probe, stream.handle(), launch, &store) }?;
        gpu.synchronize(stream.handle())?;
        session.all_gather("multicast bound", &())?;
        if session.rank() == 0 {
            warn!(
                "multicast has been compiled and simulated, but has not run on hardware; try `unisono verify --only nvls` first"
            );
        }
        Ok(Self { work, _member: member, _links: links.clone() })
    }
}

fn obstacle(Connector { session, gpu, placement, .. }: &Connector, links: &Links) -> Option<String> {
    let rank = session.rank();
    if !Multicast::is_supported(gpu) {
        Some(format!(
            "the GPU of rank {rank} ({}) has no multicast, which takes NVSwitch and Hopper or later",
            gpu.info().name
        ))
    } else if placement.crowd > 1 {
        Some("ranks share a GPU".to_owned())
    } else if session.members().iter().any(|member| member.machine != session.members()[rank].machine) {
        Some("the ranks are on several machines".to_owned())
    } else {
        links.detour.clone()
    }
}

/// Loading waits for running kernels, so it happens once, with the GPU's first communicator.
fn interpreter(gpu: &Gpu, options: &Options) -> Result<Kernel> {
    static LOADED: LazyLock<Mutex<HashMap<(usize, bool), Kernel>>> = LazyLock::new(Mutex::default);
    let (mut loaded, key) =
        (LOADED.lock().unwrap_or_else(PoisonError::into_inner), (gpu.ordinal(), options.traces));
    if let Some(&kernel) = loaded.get(&key) {
        return Ok(kernel);
    }
    let (architecture, threads) = (gpu.info().architecture, kernels::block_threads(gpu));
    let image = kernels::compile(UNIT, architecture, threads, options.traces, options.cache.as_deref())?;
    let kernel = Module::load(gpu, &image)?.kernel("unisono_work")?;
    Ok(*loaded.entry(key).or_insert(kernel))
}
