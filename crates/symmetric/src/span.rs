//! Sets of PEs, and the slots by which kernels know the teams that are made of them.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::AcqRel;

use unisono_gpu::one_sided::layout::{MOST_TEAMS, Members};

/// `size` PEs, from `start` on and `stride` apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Span {
    /// The first.
    pub start: usize,
    /// It may be negative.
    pub stride: isize,
    /// At least 1.
    pub size: usize,
}

impl Span {
    /// Its member number `index`.
    #[inline]
    pub fn member(self, index: usize) -> Option<usize> {
        (index < self.size).then(|| self.start.wrapping_add_signed(self.stride.wrapping_mul(index as isize)))
    }

    /// Which of its members `pe` is.
    pub fn index_of(self, pe: usize) -> Option<usize> {
        let index =
            (pe as isize).checked_sub_unsigned(self.start)?.checked_div(self.stride).unwrap_or(0) as usize;
        (self.member(index) == Some(pe)).then_some(index)
    }

    /// Cuts ascending `pes` into the longest runs that have one stride, from the first on, and gives the one with `own`.
    pub fn run_around(mut pes: &[usize], own: usize) -> Span {
        loop {
            let stride = pes.get(1).map_or(1, |second| second - pes[0]);
            let (run, rest) =
                pes.split_at(1 + pes.windows(2).take_while(|pair| pair[1] - pair[0] == stride).count());
            if run.contains(&own) {
                return Span { start: run[0], stride: stride as isize, size: run.len() };
            }
            pes = rest;
        }
    }

    /// As the device header describes it, for its member `own`.
    pub fn seen_by(self, own: usize) -> Members {
        Members {
            start: self.start as i32,
            stride: self.stride as i32,
            size: self.size as i32,
            own: own as i32,
        }
    }

    /// The same PEs in the numbering that `parent` is given in, if they are all different members of it.
    pub fn within(self, parent: Span) -> Option<Span> {
        let stride = if self.size == 1 { 1 } else { self.stride };
        let reach = stride.checked_mul(isize::try_from(self.size.checked_sub(1)?).ok()?)?;
        parent.member(self.start.checked_add_signed(reach)?).filter(|_| stride != 0)?;
        Some(Span { start: parent.member(self.start)?, stride: stride * parent.stride, size: self.size })
    }
}

/// A bit for each slot that one of this PE's teams has. Kernels know a team by its slot, on all its members.
#[derive(Default)]
pub(crate) struct Slots(pub [AtomicU64; MOST_TEAMS / 64]);

impl Slots {
    pub fn claim(&self, slot: usize) -> bool {
        self.0[slot / 64].fetch_or(1 << (slot % 64), AcqRel) & (1 << (slot % 64)) == 0
    }

    pub fn release(&self, slot: usize) {
        self.0[slot / 64].fetch_and(!(1 << (slot % 64)), AcqRel);
    }
}
