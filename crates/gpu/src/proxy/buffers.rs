//! The memory that a rank's kernels share with its proxy.

use std::sync::atomic::AtomicU64;

use unisono_bootstrap::{Result, warn};
use unisono_net::connection::Staging;
use unisono_net::link::{Link, Memory, Region};

use crate::driver::{DeviceMemory, Gpu, PinnedMemory};
use crate::layout::{Doorbell, EAGER_SLOT_BYTES, OUTBOX_AREAS, PORT_SLOT_BYTES, PORTS, Port};
use crate::memory::Arena;
use crate::topology::Placement;

const PORT_BYTES: usize = PORTS as usize * size_of::<Port>();

/// The words that both sides poll, and the *payload*: the ports' slots, and then the channels' inboxes and outboxes.
pub struct ProxyBuffers {
    /// The ports, and then a doorbell for each channel.
    control: PinnedMemory,
    eager_slots: PinnedMemory,
    payload: Payload,
    /// The payload's, on each rail.
    regions: Vec<Region>,
    /// The ranks on other machines, in the order of their places.
    pub(super) far: Vec<usize>,
    /// How many are on this one.
    pub(super) near: usize,
    pub channels: usize,
    area_bytes: u64,
}

enum Payload {
    Host(PinnedMemory),
    Device(DeviceMemory),
}

impl Payload {
    /// `None` if a link refuses that much of the card's memory.
    fn on_card(gpu: &Gpu, links: &mut [Box<dyn Link>], bytes: usize) -> Option<(Self, Vec<Region>)> {
        let mut register = || -> Result<_> {
            let (_entered, memory) = (gpu.enter()?, DeviceMemory::allocate_polled(gpu, bytes)?);
            let regions = register(links, memory.address() as *mut u8, bytes, Memory::Cuda(gpu.ordinal()))?;
            Ok((Self::Device(memory), regions))
        };
        register()
            .inspect_err(|cause| warn!("{cause}; data for other machines passes through host memory"))
            .ok()
    }

    fn on_host(gpu: &Gpu, links: &mut [Box<dyn Link>], bytes: usize) -> Result<(Self, Vec<Region>)> {
        let memory = PinnedMemory::allocate_as_it_is(gpu, bytes)?;
        let regions = register(links, memory.host(), bytes, Memory::Host)?;
        Ok((Self::Host(memory), regions))
    }
}

/// With all links, or with none.
fn register(links: &mut [Box<dyn Link>], start: *mut u8, bytes: usize, kind: Memory) -> Result<Vec<Region>> {
    let mut regions = Vec::new();
    // SAFETY: a link touches a region only for those who know it, as `ProxyBuffers::new` says.
    let outcome = links
        .iter_mut()
        .try_for_each(|link| unsafe { link.register(start, bytes, kind) }.map(|region| regions.push(region)));
    if outcome.is_err() {
        links.iter_mut().zip(&regions).for_each(|(link, &region)| link.deregister(region));
    }
    outcome.map(|()| regions)
}

impl ProxyBuffers {
    /// Registers the payload with the links. No peer may learn a region unless this outlives its link.
    pub fn new(
        gpu: &Gpu,
        links: &mut [Box<dyn Link>],
        placement: &Placement,
        arena: &Arena,
        links_reach_gpu: bool,
    ) -> Result<Self> {
        let (channels, area_bytes) = (placement.channels as usize, arena.area_bytes[0]);
        let boxes = 2 * (1 + OUTBOX_AREAS as usize) * channels * area_bytes as usize;
        let bytes = (PORTS * PORT_SLOT_BYTES) as usize + boxes;
        let on_card = links_reach_gpu.then(|| Payload::on_card(gpu, links, bytes)).flatten();
        let (payload, regions) = on_card.map_or_else(|| Payload::on_host(gpu, links, bytes), Ok)?;
        Ok(Self {
            control: PinnedMemory::allocate(gpu, PORT_BYTES + channels * size_of::<Doorbell>())?,
            eager_slots: PinnedMemory::allocate_as_it_is(gpu, (PORTS * EAGER_SLOT_BYTES) as usize)?,
            payload,
            regions,
            far: placement.ranks[placement.near..].to_vec(),
            near: placement.near,
            channels,
            area_bytes: area_bytes.into(),
        })
    }

    fn device_address(&self) -> u64 {
        match &self.payload {
            Payload::Host(memory) => memory.address(),
            Payload::Device(memory) => memory.address(),
        }
    }

    /// Where kernels find the doorbells, the inboxes and the outboxes.
    pub fn for_collectives(&self) -> [u64; 3] {
        let (doorbells, payload) = (self.control.address() + PORT_BYTES as u64, self.device_address());
        [doorbells, payload + self.inbox(0, 0), payload + self.outbox(0, 0)]
    }

    /// Where they find the ports, their slots, and those for eager pieces.
    pub fn for_transfers(&self) -> [u64; 3] {
        [self.control.address(), self.device_address(), self.eager_slots.address()]
    }

    /// The device memory that it holds.
    pub fn device_bytes(&self) -> u64 {
        if let Payload::Device(memory) = &self.payload { memory.len() as u64 } else { 0 }
    }

    /// The payload, as a rail's link finds it.
    pub(super) fn staging(&self, rail: usize) -> Staging {
        let address = match &self.payload {
            Payload::Host(memory) => memory.host().expose_provenance(),
            Payload::Device(memory) => memory.address() as usize,
        };
        Staging { address, region: self.regions[rail] }
    }

    /// Where the links find these bytes of the payload.
    pub(super) fn address(&self, offset: u64, bytes: usize) -> *mut u8 {
        assert!(self.regions[0].holds(offset, bytes as u64), "a slot lies in the payload");
        std::ptr::with_exposed_provenance_mut(self.staging(0).address + offset as usize)
    }

    /// Where they find a port's piece of this length.
    pub(super) fn piece(&self, port: usize, length: usize) -> *mut u8 {
        match length <= EAGER_SLOT_BYTES as usize {
            true => self.eager_slots.host().wrapping_add(port * EAGER_SLOT_BYTES as usize),
            false => self.address(self.port_slot(port), length),
        }
    }

    /// These three are offsets into the payload.
    pub(super) fn port_slot(&self, port: usize) -> u64 {
        port as u64 * u64::from(PORT_SLOT_BYTES)
    }

    pub(super) fn inbox(&self, channel: usize, round: u64) -> u64 {
        self.port_slot(PORTS as usize) + self.boxes_before(channel, round)
    }

    pub(super) fn outbox(&self, channel: usize, round: u64) -> u64 {
        self.inbox(self.channels, 0) + u64::from(OUTBOX_AREAS) * self.boxes_before(channel, round)
    }

    fn boxes_before(&self, channel: usize, round: u64) -> u64 {
        (2 * channel as u64 + round % 2) * self.area_bytes
    }

    /// A word of a channel's [`Doorbell`].
    pub(super) fn doorbell(&self, channel: usize, field: usize) -> &AtomicU64 {
        self.word(PORT_BYTES + channel * size_of::<Doorbell>() + field)
    }

    /// A word of a [`Port`].
    pub(super) fn port(&self, port: usize, field: usize) -> &AtomicU64 {
        self.word(port * size_of::<Port>() + field)
    }

    fn word(&self, offset: usize) -> &AtomicU64 {
        assert!(offset < self.control.len());
        // SAFETY: it is in bounds, all fields are words, and kernels access them atomically.
        unsafe { &*self.control.host().add(offset).cast() }
    }
}
