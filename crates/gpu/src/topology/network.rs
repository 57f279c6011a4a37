//! Whether a network card reads and writes a GPU's memory itself, or only the host's.

use std::time::Duration;

use unisono_bootstrap::{Error, ErrorKind, Result, Session, Stopwatch};
use unisono_net::link::{Event, Link, MESSAGE_BYTES, Memory, Region, Write};
use unisono_pci::{Device, Distance, site};

use super::Detour;
use crate::driver::{DeviceMemory, Gpu, OwnedStream, PinnedMemory};

const EFFECT: &str = "data for other machines passes through host memory";
const TIMEOUT: Duration = Duration::from_secs(15);
/// Too long to travel as a message.
const TRIAL_BYTES: usize = 2 * MESSAGE_BYTES;

/// Collective. The ranks that may use their GPU's memory each try it first, with a write to the next of them.
pub fn reaches_gpu(session: &Session, gpu: &Gpu, link: &mut dyn Link) -> Result<bool> {
    if !link.serves(Memory::Cuda(gpu.ordinal())) {
        return Ok(false);
    }
    let trial = detour(gpu, link.card()).map_or_else(|| Trial::new(session.rank(), gpu, link), Err);
    let trial = trial.inspect_err(|detour| detour.announce(EFFECT)).ok();
    let regions = session.all_gather("trials of GPU memory", &trial.as_ref().map(|trial| trial.region))?;
    let ring: Vec<_> =
        regions.into_iter().enumerate().filter_map(|(rank, region)| Some((rank, region?))).collect();
    let outcome = match (&trial, ring.iter().position(|&(rank, _)| rank == session.rank())) {
        (Some(trial), Some(place)) if ring.len() > 1 => {
            let [before, next] = [ring.len() - 1, 1].map(|step| ring[(place + step) % ring.len()]);
            trial.run(session, gpu, link, before.0, next)
        }
        _ => Ok(true),
    };
    let arrivals = match outcome.and_then(|has_arrived| session.all_gather("trial writes", &has_arrived)) {
        Ok(arrivals) => arrivals,
        Err(cause) => {
            // The link may write there until it is dropped.
            std::mem::forget(trial);
            return Err(cause);
        }
    };
    let Some(trial) = trial else { return Ok(false) };
    link.deregister(trial.region);
    if let Some(rank) = arrivals.iter().position(|has_arrived| !has_arrived) {
        fault(format!("a trial write over the network did not reach the GPU of rank {rank}"))
            .announce(EFFECT);
    }
    Ok(ring.len() > 1 && !arrivals.contains(&false))
}

fn fault(cause: String) -> Detour {
    Detour::unasked(cause, "check the IOMMU and the PCIe switches' ACS, or set NCCL_NET_GDR_LEVEL=LOC")
}

/// The limit on the distance is NCCL's.
fn detour(gpu: &Gpu, card: Option<Device>) -> Option<Detour> {
    if !gpu.info().orders_network_writes {
        // Kernels learn of data through host memory, so the GPU must order its loads behind a network's writes.
        let cause = format!("{gpu:?} would need a flush after each write");
        return Some(Detour { cause, cure: None });
    }
    let known = Device::at(&gpu.info().bus).zip(card).map(|(gpu, card)| gpu.distance(&card));
    let distance = known.unwrap_or(Distance::System);
    match site::level("NCCL_NET_GDR_LEVEL") {
        Some(level) => (distance > level).then(|| Detour::asked(format!("NCCL_NET_GDR_LEVEL={level}"))),
        None => (distance > Distance::Switches).then(|| {
            let cause = match known {
                Some(_) => format!("a CPU lies between {gpu:?} and its network card ({distance})"),
                None => format!("sysfs does not show what lies between {gpu:?} and its network card"),
            };
            Detour::unasked(
                cause,
                "set NCCL_NET_GDR_LEVEL=SYS if `unisono bench` is faster with it, and else =PXB",
            )
        }),
    }
}

/// What a rank sends, and then room for what it receives.
struct Trial {
    memory: DeviceMemory,
    region: Region,
}

fn byte_of(rank: usize) -> u8 {
    1 + (rank % 251) as u8
}

impl Trial {
    fn new(rank: usize, gpu: &Gpu, link: &mut dyn Link) -> Result<Self, Detour> {
        let mut register = || -> Result<_> {
            let (_entered, stream) = (gpu.enter()?, OwnedStream::new(gpu)?);
            let memory = DeviceMemory::allocate_polled(gpu, 2 * TRIAL_BYTES)?;
            gpu.fill(stream.handle(), memory.address(), byte_of(rank), memory.len())?;
            gpu.synchronize(stream.handle())?;
            // SAFETY: the memory stays until it is deregistered, or else for ever.
            let region = unsafe {
                link.register(memory.address() as *mut u8, memory.len(), Memory::Cuda(gpu.ordinal()))
            }?;
            Ok(Self { memory, region })
        };
        register().map_err(|cause| {
            Detour::unasked(cause.to_string(), "load nvidia-peermem, or set NCCL_NET_GDR_LEVEL=LOC")
        })
    }

    /// Says whether the right bytes have come from the rank `before`. A write that never ends leaves the link unusable.
    fn run(
        &self,
        session: &Session,
        gpu: &Gpu,
        link: &mut dyn Link,
        before: usize,
        (next, target): (usize, Region),
    ) -> Result<bool> {
        let (source, offset) = (self.memory.address() as *const u8, TRIAL_BYTES as u64);
        let write = Write {
            head: &[],
            source,
            bytes: TRIAL_BYTES,
            registered: Some(self.region),
            target,
            offset,
            word: 0,
        };
        let broken = |cause: &dyn std::fmt::Display| {
            let Detour { cause, cure } =
                fault(format!("a trial write between GPUs over the network failed: {cause}"));
            Error::new(ErrorKind::System, format!("{cause}; {}", cure.unwrap_or_default()))
        };
        // SAFETY: the source stays as it is until the write has been sent.
        unsafe { link.write(next, &write) }.map_err(|cause| broken(&cause))?;
        let (began, mut awaited) = (Stopwatch::start(), 2);
        while awaited > 0 || !link.is_flushed() {
            session.abort_flag().check()?;
            if began.elapsed() > TIMEOUT {
                return Err(broken(&"it did not end"));
            }
            let mut count = |event: Event| {
                awaited -= i32::from(matches!(event, Event::Written { .. } | Event::Sent { .. }))
            };
            if !link.poll(None, &mut count).map_err(|cause| broken(&cause))? {
                link.sleep(None, Duration::from_millis(1))?;
            }
        }
        let (seen, stream) = (PinnedMemory::allocate(gpu, TRIAL_BYTES)?, OwnedStream::new(gpu)?);
        gpu.copy(stream.handle(), seen.address(), self.memory.address() + offset, TRIAL_BYTES)?;
        gpu.synchronize(stream.handle())?;
        // SAFETY: the copy has ended, and the memory is that long.
        Ok(unsafe { std::slice::from_raw_parts(seen.host(), TRIAL_BYTES) }
            .iter()
            .all(|&byte| byte == byte_of(before)))
    }
}
