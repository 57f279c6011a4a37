//! The addresses of every PE's heap, and the memory that backs them as they grow.

use std::os::fd::AsFd;

use unisono_transport::{Result, Session, info};

use crate::driver::{Gpu, Reservation};

/// After its first, the heap grows to multiples of this many pages, since each growth is a round of driver calls on every PE.
const GROWTH_PAGES: usize = 4;

pub struct Space {
    reservation: Reservation,
    /// Where in the reservation each PE's heap starts, if it is mapped here.
    starts: Vec<Option<usize>>,
    unit: usize,
    /// The most that a heap can grow to.
    pub stride: usize,
    pub mapped: usize,
}

impl Space {
    /// A control call. The heaps hold at least `wanted` bytes, unless some PE's GPU is smaller.
    pub fn new(session: &Session, gpu: &Gpu, wanted: usize, maps_peers: bool) -> Result<Self> {
        let cards = session.all_gather("GPU memory", &(gpu.total_memory()?, gpu.page_bytes()?))?;
        let unit = GROWTH_PAGES * cards.iter().map(|card| card.1).max().unwrap_or(1);
        let stride = cards.iter().map(|card| card.0).fold(wanted, usize::min).next_multiple_of(unit);
        let start = |pe| if maps_peers { Some(pe * stride) } else { (pe == session.rank()).then_some(0) };
        let starts: Vec<_> = (0..session.ranks()).map(start).collect();
        let reservation = Reservation::new(gpu, starts.iter().flatten().count() * stride)?;
        Ok(Self { reservation, starts, unit, stride, mapped: 0 })
    }

    pub fn address(&self, pe: usize) -> Option<u64> {
        Some(self.reservation.address() + self.starts[pe]? as u64)
    }

    /// Backs the first `bytes` of every heap, or says on all PEs that one could not. It is a control call
    /// unless they are backed already.
    pub fn grow(&mut self, session: &Session, bytes: usize) -> Result<bool> {
        if bytes <= self.mapped || bytes > self.stride {
            return Ok(bytes <= self.mapped);
        }
        let (own, from, kept) = (session.rank(), self.mapped, self.reservation.pieces());
        let unit = if from == 0 { self.unit / GROWTH_PAGES } else { self.unit };
        let added = bytes.next_multiple_of(unit) - from;
        let created = self.reservation.create(self.starts[own].unwrap_or(0) + from, added);
        let created = created.inspect_err(|cause| info!("the heap of PE {own} cannot grow: {cause}")).ok();
        let mut is_whole = true;
        session.share("heap", &(), created.as_ref().map(AsFd::as_fd), |pe, (), descriptor| {
            is_whole &= descriptor.is_some();
            match (descriptor, self.starts[pe]) {
                (Some(descriptor), Some(start)) if pe != own => {
                    self.reservation.import(start + from, added, descriptor.as_fd())
                }
                _ => Ok(()),
            }
        })?;
        if is_whole {
            self.mapped += added;
        } else {
            self.reservation.truncate(kept);
        }
        Ok(is_whole)
    }
}
