//! The memory that a rank's kernels share with its proxy.

use std::sync::atomic::AtomicU64;

use unisono_bootstrap::{Result, warn};
use unisono_net::connection::Staging;
use unisono_net::link::{Link, Memory, Region};

use crate::driver::{DeviceMemory, Gpu, PinnedMemory};
use crate::layout::{Doorbell, OUTBOX_AREAS, Pipe};
use crate::memory::Arena;
use crate::topology::Placement;

/// The words that both sides poll, and the *payload*: an inbox and an outbox for collectives, and for pipes.
pub struct ProxyBuffers {
    /// What the proxy tells the pipes' ends, what those tell it, and then a doorbell for each channel.
    control: PinnedMemory,
    payload: Payload,
    region: Region,
    /// The ranks on other machines, in the order of their places.
    pub(super) far: Vec<usize>,
    /// How many are on this one.
    pub(super) near: usize,
    /// The size of the pipes' controls, each way.
    pipe_control_bytes: usize,
    pub channels: usize,
    /// For each peer, each way.
    pub pipes: usize,
    area_bytes: u64,
    pub(super) pipe_slot_bytes: u64,
    /// The size of the pipes' inbox, and of their outbox.
    pipe_box_bytes: u64,
}

enum Payload {
    Host(PinnedMemory),
    Device(DeviceMemory),
}

impl Payload {
    /// `None` if the link refuses that much of the card's memory.
    fn on_card(gpu: &Gpu, link: &mut dyn Link, bytes: usize) -> Option<(Self, Region)> {
        let kind = Memory::Cuda(gpu.ordinal());
        let mut register = || -> Result<_> {
            let (_entered, memory) = (gpu.enter()?, DeviceMemory::allocate_polled(gpu, bytes)?);
            // SAFETY: the link touches a region only for those who know it, as `ProxyBuffers::new` says.
            let region = unsafe { link.register(memory.address() as *mut u8, bytes, kind) }?;
            Ok((Self::Device(memory), region))
        };
        register()
            .inspect_err(|cause| warn!("{cause}; data for other machines passes through host memory"))
            .ok()
    }

    fn on_host(gpu: &Gpu, link: &mut dyn Link, bytes: usize) -> Result<(Self, Region)> {
        let memory = PinnedMemory::allocate(gpu, bytes)?;
        // SAFETY: as for the card's.
        let region = unsafe { link.register(memory.host(), bytes, Memory::Host) }?;
        Ok((Self::Host(memory), region))
    }
}

impl ProxyBuffers {
    /// Registers the payload with the link. No peer may learn the region unless this outlives the link.
    pub fn new(
        gpu: &Gpu,
        link: &mut dyn Link,
        placement: &Placement,
        arena: &Arena,
        link_reaches_gpu: bool,
    ) -> Result<Self> {
        let (channels, area_bytes) = (placement.channels, arena.area_bytes[0].into());
        let ends = 2 * placement.ranks.len() * arena.pipes as usize;
        let (pipe_control_bytes, pipe_box_bytes) =
            (ends * size_of::<Pipe>(), ends as u64 * u64::from(arena.far_slot_bytes));
        let bytes = (u64::from((1 + OUTBOX_AREAS) * channels) * area_bytes + 2 * pipe_box_bytes) as usize;
        let on_card = link_reaches_gpu.then(|| Payload::on_card(gpu, link, bytes)).flatten();
        let (payload, region) = on_card.map_or_else(|| Payload::on_host(gpu, link, bytes), Ok)?;
        let channels = channels as usize;
        Ok(Self {
            control: PinnedMemory::allocate(gpu, 2 * pipe_control_bytes + channels * size_of::<Doorbell>())?,
            payload,
            region,
            far: placement.ranks[placement.near..].to_vec(),
            near: placement.near,
            pipe_control_bytes,
            channels,
            pipes: arena.pipes as usize,
            area_bytes,
            pipe_slot_bytes: arena.far_slot_bytes.into(),
            pipe_box_bytes,
        })
    }

    fn device_address(&self) -> u64 {
        match &self.payload {
            Payload::Host(memory) => memory.address(),
            Payload::Device(memory) => memory.address(),
        }
    }

    /// Where kernels find the doorbells, the inbox and the outbox.
    pub fn for_collectives(&self) -> [u64; 3] {
        let (doorbells, payload) =
            (self.control.address() + 2 * self.pipe_control_bytes as u64, self.device_address());
        [doorbells, payload + self.inbox(0), payload + self.outbox(0)]
    }

    /// Where they find the pipes' controls and their slots: what comes in, and what goes out.
    pub fn for_transfers(&self) -> [[u64; 2]; 2] {
        let controls = [0, self.pipe_control_bytes as u64].map(|offset| self.control.address() + offset);
        [controls, [false, true].map(|sends| self.device_address() + self.pipe_slot(sends, 0, 0, 0))]
    }

    /// The device memory that it holds.
    pub fn device_bytes(&self) -> u64 {
        if let Payload::Device(memory) = &self.payload { memory.len() as u64 } else { 0 }
    }

    /// The payload, as the link finds it.
    pub(super) fn staging(&self) -> Staging {
        let address = match &self.payload {
            Payload::Host(memory) => memory.host().expose_provenance(),
            Payload::Device(memory) => memory.address() as usize,
        };
        Staging { address, region: self.region }
    }

    /// Where the link finds these bytes of the payload.
    pub(super) fn address(&self, offset: u64, bytes: usize) -> *mut u8 {
        assert!(self.region.holds(offset, bytes as u64), "a slot lies in the payload");
        std::ptr::with_exposed_provenance_mut(self.staging().address + offset as usize)
    }

    /// These three are offsets into the payload.
    pub(super) fn inbox(&self, channel: usize) -> u64 {
        channel as u64 * self.area_bytes
    }

    pub(super) fn outbox(&self, channel: usize) -> u64 {
        self.inbox(self.channels) + u64::from(OUTBOX_AREAS) * self.inbox(channel)
    }

    pub(super) fn pipe_slot(&self, sends: bool, peer: usize, pipe: usize, count: u64) -> u64 {
        let slot = (peer * self.pipes + pipe) as u64 * 2 + count % 2;
        self.outbox(self.channels) + u64::from(sends) * self.pipe_box_bytes + slot * self.pipe_slot_bytes
    }

    /// A word of a channel's [`Doorbell`].
    pub(super) fn doorbell(&self, channel: usize, field: usize) -> &AtomicU64 {
        self.word(2 * self.pipe_control_bytes + channel * size_of::<Doorbell>() + field)
    }

    /// A word of the [`Pipe`] that the proxy writes to an end, or of the one that it reads from there.
    pub(super) fn pipe(&self, end: End, from_kernel: bool, field: usize) -> &AtomicU64 {
        let index = (2 * end.place + usize::from(end.sends)) * self.pipes + end.pipe;
        self.word(usize::from(from_kernel) * self.pipe_control_bytes + index * size_of::<Pipe>() + field)
    }

    fn word(&self, offset: usize) -> &AtomicU64 {
        assert!(offset < self.control.len());
        // SAFETY: it is in bounds, all fields are words, and kernels access them atomically.
        unsafe { &*self.control.host().add(offset).cast() }
    }
}

/// This rank's end of a pipe.
#[derive(Clone, Copy)]
pub(super) struct End {
    /// The other end's.
    pub place: usize,
    pub pipe: usize,
    pub sends: bool,
}
