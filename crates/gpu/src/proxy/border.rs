//! The memory that a rank's kernels share with its proxy.

use std::sync::atomic::AtomicU64;

use unisono_plan::Protocol;
use unisono_transport::link::{Link, Memory, Region};
use unisono_transport::{Result, warn};

use crate::arena::Arena;
use crate::driver::{DeviceMemory, Gpu, PinnedMemory};
use crate::layout::{self, Gate, MOST_PIPE_ENDS, OUTBOX_AREAS, Pipe};
use crate::placement::Placement;

const PIPE_CONTROL_BYTES: usize = MOST_PIPE_ENDS as usize * size_of::<Pipe>();

/// The words that both sides poll, and the *cargo*: an inbox and an outbox for collectives, and for pipes.
pub struct Border {
    /// What the proxy tells the pipes' ends, what those tell it, and then a gate for each channel.
    control: PinnedMemory,
    cargo: Cargo,
    pub(super) region: Region,
    /// The ranks on other machines.
    pub far: u64,
    pub channels: usize,
    /// For each peer, each way.
    pub pipes: usize,
    area_bytes: u64,
    pub(super) pipe_slot_bytes: u64,
    /// The size of the pipes' inbox, and of their outbox.
    pipe_box_bytes: u64,
}

enum Cargo {
    Host(PinnedMemory),
    Device(DeviceMemory),
}

impl Cargo {
    /// `None` unless the link can use the card's memory directly.
    fn on_card(gpu: &Gpu, link: &mut dyn Link, bytes: usize) -> Option<(Self, Region)> {
        let kind = Memory::Cuda(gpu.ordinal());
        // Kernels learn of data through host memory, so the card must order its loads behind a network's writes.
        if !gpu.info().orders_network_writes || !link.serves(kind) {
            return None;
        }
        let mut register = || -> Result<_> {
            let (_entered, memory) = (gpu.enter()?, DeviceMemory::allocate_polled(gpu, bytes)?);
            // SAFETY: the link touches a region only for those who know it, as `Border::new` says.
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

impl Border {
    /// Registers the cargo with the link. No peer may learn the region unless this outlives the link.
    pub fn new(gpu: &Gpu, link: &mut dyn Link, placement: &Placement, arena: &Arena) -> Result<Self> {
        let (channels, area_bytes) = (placement.channels, arena.area_bytes[Protocol::Simple as usize].into());
        let pipe_box_bytes = u64::from(arena.bytes - arena.pipe_slots);
        let bytes = (u64::from((1 + OUTBOX_AREAS) * channels) * area_bytes + 2 * pipe_box_bytes) as usize;
        let on_card = if placement.host_staging { None } else { Cargo::on_card(gpu, link, bytes) };
        let (cargo, region) = on_card.map_or_else(|| Cargo::on_host(gpu, link, bytes), Ok)?;
        let channels = channels as usize;
        Ok(Self {
            control: PinnedMemory::allocate(gpu, 2 * PIPE_CONTROL_BYTES + channels * size_of::<Gate>())?,
            cargo,
            region,
            far: placement.far,
            channels,
            pipes: arena.pipes as usize,
            area_bytes,
            pipe_slot_bytes: arena.pipe_slot_bytes.into(),
            pipe_box_bytes,
        })
    }

    /// Where kernels find it.
    pub fn addresses(&self) -> layout::Border {
        let (control, pipe_controls) = (self.control.address(), PIPE_CONTROL_BYTES as u64);
        let cargo = match &self.cargo {
            Cargo::Host(memory) => memory.address(),
            Cargo::Device(memory) => memory.address(),
        };
        layout::Border {
            far: self.far,
            gates: control + 2 * pipe_controls,
            inbox: cargo + self.inbox(0),
            outbox: cargo + self.outbox(0),
            pipe_controls: [control, control + pipe_controls],
            pipe_slots: [false, true].map(|sends| cargo + self.pipe_slot(sends, 0, 0, 0)),
        }
    }

    /// The device memory that it holds.
    pub fn device_bytes(&self) -> u64 {
        if let Cargo::Device(memory) = &self.cargo { memory.len() as u64 } else { 0 }
    }

    /// Where the link finds the cargo.
    pub(super) fn cargo(&self) -> *const u8 {
        match &self.cargo {
            Cargo::Host(memory) => memory.host(),
            Cargo::Device(memory) => memory.address() as *const u8,
        }
    }

    /// These three are offsets into any rank's cargo.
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

    /// A word of a channel's [`Gate`].
    pub(super) fn gate(&self, channel: usize, field: usize) -> &AtomicU64 {
        self.word(2 * PIPE_CONTROL_BYTES + channel * size_of::<Gate>() + field)
    }

    /// A word of the [`Pipe`] that the proxy writes to an end, or of the one that it reads from there.
    pub(super) fn pipe(&self, end: End, from_kernel: bool, field: usize) -> &AtomicU64 {
        let index = (2 * end.peer + usize::from(end.sends)) * self.pipes + end.pipe;
        self.word(usize::from(from_kernel) * PIPE_CONTROL_BYTES + index * size_of::<Pipe>() + field)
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
    pub peer: usize,
    pub pipe: usize,
    pub sends: bool,
}
