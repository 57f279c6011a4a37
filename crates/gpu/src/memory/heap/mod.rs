//! The addresses of every PE's heap, and the memory that backs them as they grow.

mod whole;

use std::os::fd::AsFd;

use unisono_bootstrap::{Result, Session, info};

use crate::driver::{Gpu, Reservation, Vendor};
use whole::WholeHeaps;

/// After its first, the heap grows to multiples of this many pages, since each growth is a round of driver calls on every PE.
const GROWTH_PAGES: usize = 4;

enum Backing {
    Growing {
        reservation: Reservation,
        /// Where in the reservation each PE's heap starts, if it is mapped here.
        starts: Vec<Option<usize>>,
    },
    Whole(WholeHeaps),
}

pub struct Space {
    backing: Backing,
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
        let is_whole = gpu.vendor() == Vendor::Hip;
        let wanted = if is_whole && wanted == usize::MAX { WholeHeaps::USUAL_BYTES } else { wanted };
        let stride = cards.iter().map(|card| card.0).fold(wanted, usize::min).next_multiple_of(unit);
        if is_whole {
            let backing = Backing::Whole(WholeHeaps::new(session, gpu, stride, maps_peers)?);
            return Ok(Self { backing, unit, stride, mapped: 0 });
        }
        let start = |pe| if maps_peers { Some(pe * stride) } else { (pe == session.rank()).then_some(0) };
        let starts: Vec<_> = (0..session.ranks()).map(start).collect();
        let reservation = Reservation::new(gpu, starts.iter().flatten().count() * stride)?;
        Ok(Self { backing: Backing::Growing { reservation, starts }, unit, stride, mapped: 0 })
    }

    pub fn address(&self, pe: usize) -> Option<u64> {
        match &self.backing {
            Backing::Growing { reservation, starts } => Some(reservation.address() + starts[pe]? as u64),
            Backing::Whole(heaps) => heaps.addresses[pe],
        }
    }

    /// Backs the first `bytes` of every heap, or says on all PEs that one could not. It is a control call
    /// unless they are backed already.
    pub fn grow(&mut self, session: &Session, bytes: usize) -> Result<bool> {
        if bytes <= self.mapped || bytes > self.stride {
            return Ok(bytes <= self.mapped);
        }
        let Backing::Growing { reservation, starts } = &mut self.backing else {
            self.mapped = self.stride;
            return Ok(true);
        };
        let (own, from, kept) = (session.rank(), self.mapped, reservation.pieces());
        let unit = if from == 0 { self.unit / GROWTH_PAGES } else { self.unit };
        let added = bytes.next_multiple_of(unit) - from;
        let created = reservation.create(starts[own].unwrap_or(0) + from, added);
        let created = created.inspect_err(|cause| info!("the heap of PE {own} cannot grow: {cause}")).ok();
        let mut is_whole = true;
        let memory = created.as_ref().map(AsFd::as_fd);
        session.share("heap", &memory.is_some(), memory, |pe, has_grown, descriptor| {
            is_whole &= has_grown;
            match (descriptor, starts[pe]) {
                (Some(descriptor), Some(start)) if pe != own => {
                    reservation.import(start + from, added, descriptor.as_fd())
                }
                _ => Ok(()),
            }
        })?;
        if is_whole {
            self.mapped += added;
        } else {
            reservation.truncate(kept);
        }
        Ok(is_whole)
    }
}
