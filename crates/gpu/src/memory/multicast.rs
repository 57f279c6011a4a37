//! Sets up multicast between the ranks' GPUs, for plans that reduce in the switch.
//!
//! Every rank binds its whole arena to one multicast object, so a slot's multicast address is the object's plus
//! the slot's offset.

use std::{mem::offset_of, os::fd::AsFd, sync::Arc};

use unisono_bootstrap::{Error, ErrorKind, Result, warn};

use super::{Connector, Links};
use crate::{
    compiler::kernels::Kernels,
    driver::{Kernel, Launch, Multicast, OwnedStream},
    layout::{Probe, State},
    topology::Options,
};

/// One rank's way to the switch.
pub struct Switch {
    /// Takes the place of the usual kernel for collectives.
    pub kernel: Kernel,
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
        let kernel = session
            .abort_flag()
            .interrupt(move || Kernels::multicast(&loader, options.traces, options.cache.as_deref()))?;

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
        let address = member.bind(links.ways.arenas[session.rank()])?;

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
        Ok(Self { kernel, _member: member, _links: links.clone() })
    }
}

fn obstacle(Connector { session, gpu, placement, .. }: &Connector, links: &Links) -> Option<String> {
    let rank = session.rank();
    if !Multicast::is_supported(gpu) {
        Some(format!(
            "the GPU of rank {rank} ({}) has no multicast, which takes NVSwitch and Hopper or later",
            gpu.info().name
        ))
    } else if placement.ranks_per_gpu > 1 {
        Some("ranks share a GPU".to_owned())
    } else if session.members().iter().any(|member| member.machine != session.members()[rank].machine) {
        Some("the ranks are on several machines".to_owned())
    } else {
        links.detour.clone()
    }
}
