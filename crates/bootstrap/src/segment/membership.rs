//! A rank's hold on its entry in the control segment.

use std::sync::Arc;

use super::Segment;
use super::entry::{RankState, Record};
use crate::health::watcher::Watcher;
use crate::os::process::this_thread;

/// Dropping it is a clean leave.
pub(crate) struct Membership {
    segment: Arc<Segment>,
    rank: usize,
    pub watcher: Arc<Watcher>,
}

impl Membership {
    /// Takes the entry of the record's rank, unless someone has taken it before.
    pub fn take(segment: &Arc<Segment>, record: &Record, watcher: &Arc<Watcher>) -> Option<Self> {
        let entry = segment.entries().get(record.rank).filter(|entry| entry.claim(this_thread()))?;
        let membership = Self { segment: segment.clone(), rank: record.rank, watcher: watcher.clone() };
        // SAFETY: `membership` keeps the segment mapped, and removes the word when dropped.
        unsafe { watcher.insert(&entry.liveness) };
        segment.locals().push(record.rank);
        segment.post(record);
        Some(membership)
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        self.segment.update(self.rank, RankState { has_left: true, ..RankState::default() });
        self.watcher.remove(&self.segment.entries()[self.rank].liveness);
        self.segment.ring();
    }
}
