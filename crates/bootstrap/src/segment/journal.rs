//! A list of ranks in shared memory that only grows, so that a reader need not look at every rank for news.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

pub(crate) struct Journal<'a> {
    pub length: &'a AtomicU32,
    /// 0 if free, and else 1 more than a rank.
    pub cells: &'a [AtomicU32],
}

impl<'a> Journal<'a> {
    /// A writer that dies here leaves no gap.
    pub fn push(&self, rank: usize) {
        let take =
            |&place: &usize| self.cells[place].compare_exchange(0, rank as u32 + 1, AcqRel, Acquire).is_ok();
        if let Some(place) = (self.length.load(Relaxed) as usize..self.cells.len()).find(take) {
            self.length.fetch_max(place as u32 + 1, AcqRel);
        }
    }

    /// The ranks after the first `skipped`.
    pub fn since(&self, skipped: usize) -> impl ExactSizeIterator<Item = usize> + use<'a> {
        let cells = self.cells.get(skipped..self.length.load(Acquire) as usize).unwrap_or_default();
        cells.iter().map(|cell| cell.load(Acquire).saturating_sub(1) as usize)
    }
}
