//! A rank's entry in the control segment: who holds that rank number, and whether it is still there.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicU32, AtomicU64};

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::control::contact::Contact;
use crate::health::liveness::LivenessWord;
use crate::now;
use crate::os::process;

/// Where a rank runs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    /// Its process id, in its own namespace.
    pub pid: u32,
    /// Equal exactly for ranks in one address space; a forked child has its own.
    pub process: u128,
    /// Its host name, with control characters escaped.
    pub host: String,
    /// Equal exactly for ranks that share memory. Machines count from 0, in the order of their lowest ranks.
    pub machine: usize,
}

impl Member {
    pub(crate) fn this_process() -> Self {
        Self { pid: std::process::id(), process: process::identity(), host: process::host_name(), machine: 0 }
    }

    pub(crate) fn describe(&self, rank: usize) -> String {
        format!("rank {rank} ({}, pid {})", self.host, self.pid)
    }
}

/// All that a machine learns of a rank at the join.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Record {
    pub rank: usize,
    pub member: Member,
    /// The key of a segment on the rank's machine.
    pub home: u64,
    /// `None` until another machine has been heard of.
    pub contact: Option<Contact>,
}

/// What has become of a rank since it joined. Each field is set at most once.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct RankState {
    /// It has done its part in making a communicator that survivors must agree on.
    pub is_ready: bool,
    /// It has given up: because this rank had left, or by an abort if that is its own number.
    pub blames: Option<usize>,
    /// The error number with which it went without a goodbye.
    pub loss: Option<i32>,
    /// It has dropped its session.
    pub has_left: bool,
    /// How many collective calls it had made when it went, if that is known.
    pub collectives: Option<u64>,
}

/// News of a sudden end on another machine may overtake the rank's last data by this many nanoseconds.
const OVERTAKING: u64 = 300_000_000;

#[repr(C, align(64))]
pub(crate) struct Entry {
    pub liveness: LivenessWord,
    /// 0 if the entry is free, `ELSEWHERE`, or the id of the thread that took it on this machine.
    holder: AtomicU32,
    /// The fields of a `RankState`. Each is 0 for none, and else 1 more than its value.
    is_ready: AtomicU32,
    blames: AtomicU32,
    loss: AtomicU32,
    has_left: AtomicU32,
    /// 0 until there is a record, and then 1 more than its place among the segment's records.
    pub record: AtomicU32,
    /// Only for a rank on another machine.
    collectives: AtomicU64,
    /// For a rank on another machine, when news of its sudden end came.
    ended_at: AtomicU64,
}

/// The holder of a rank on another machine.
pub(crate) const ELSEWHERE: u32 = u32::MAX;

impl Entry {
    /// Takes the entry, unless someone has before.
    pub fn claim(&self, holder: u32) -> bool {
        self.holder.compare_exchange(0, holder, AcqRel, Relaxed).is_ok()
    }

    pub fn holder(&self) -> u32 {
        self.holder.load(Acquire)
    }

    pub fn is_local(&self) -> bool {
        ![0, ELSEWHERE].contains(&self.holder())
    }

    pub fn has_joined(&self) -> bool {
        self.record.load(Acquire) != 0
    }

    #[inline]
    pub fn has_left(&self) -> bool {
        self.has_left.load(Acquire) != 0
    }

    pub fn has_died(&self) -> bool {
        self.loss().is_some() && !self.has_left()
    }

    /// How it went, if without a goodbye. A death looks like a reset.
    pub fn loss(&self) -> Option<Errno> {
        let reported = self.loss.load(Acquire).checked_sub(1).filter(|code| (1..4096).contains(code));
        let reported = reported.map(|code| Errno::from_raw_os_error(code as i32));
        reported.or(self.liveness.is_dead().then_some(Errno::CONNRESET))
    }

    /// Whether it can take part in no communicator that is made from this one.
    pub fn is_lost(&self) -> bool {
        self.has_left() || self.loss().is_some()
    }

    /// Whether it makes no more calls, and what it sent before has had time to come.
    pub fn has_fallen_silent(&self) -> bool {
        let is_settled = |since| since == 0 || now().abs_diff(since) > OVERTAKING;
        (self.is_lost() || self.blames.load(Acquire) != 0) && is_settled(self.ended_at.load(Acquire))
    }

    /// The fields are read in the opposite order to that in which they are set.
    pub fn state(&self) -> RankState {
        RankState {
            loss: self.loss().map(Errno::raw_os_error),
            has_left: self.has_left(),
            blames: self.blames.load(Acquire).checked_sub(1).map(|rank| rank as usize),
            is_ready: self.is_ready.load(Acquire) != 0,
            collectives: self.collectives.load(Acquire).checked_sub(1),
        }
    }

    /// Adds what is now known of `rank`, and says whether any of it is new.
    pub fn merge(&self, rank: usize, news: RankState) -> bool {
        let set_wide = |field: &AtomicU64, value| field.compare_exchange(0, value, AcqRel, Relaxed).is_ok();
        let set = |field: &AtomicU32, value: Option<u32>| {
            value.is_some_and(|value| {
                field.compare_exchange(0, value.saturating_add(1), AcqRel, Relaxed).is_ok()
            })
        };
        let is_sudden = news.blames.map_or(news.loss.is_some(), |blamed| blamed == rank);
        if is_sudden && !self.is_local() && !self.has_left() {
            set_wide(&self.ended_at, now());
        }
        set(&self.is_ready, news.is_ready.then_some(0))
            | news.collectives.is_some_and(|count| set_wide(&self.collectives, count.saturating_add(1)))
            | set(&self.blames, news.blames.map(|rank| rank as u32))
            | set(&self.has_left, news.has_left.then_some(0))
            | set(&self.loss, news.loss.map(|code| code as u32))
    }
}
