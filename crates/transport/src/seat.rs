//! A rank's seat on the board: who holds that rank number, and whether it is still there.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use crate::board::Board;
use crate::lifeline::Lifeline;
use crate::text::Text;
use crate::watcher::{Watcher, this_thread};
use crate::{log, process};

/// Where a rank runs.
#[derive(Clone, Debug, PartialEq, Eq)]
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
        Self {
            pid: std::process::id(),
            process: process::current().identity,
            host: log::host_name(),
            machine: 0,
        }
    }

    pub(crate) fn describe(&self, rank: usize) -> String {
        format!("rank {rank} ({}, pid {})", self.host, self.pid)
    }
}

// A seat's states, which only rise.
const FREE: u32 = 0;
const CLAIMED: u32 = 1;
const SEATED: u32 = 2;
const LEFT: u32 = 3;

#[repr(C, align(64))]
pub(crate) struct Seat {
    lifeline: Lifeline,
    /// Publishes the fields from `pid` on.
    state: AtomicU32,
    /// The last barrier that this rank has reached.
    pub round: AtomicU64,
    pid: AtomicU32,
    thread: AtomicU32,
    process: [AtomicU64; 2],
    host: Text<128>,
}

impl Seat {
    pub fn was_taken(&self) -> bool {
        self.state.load(Acquire) >= SEATED
    }

    #[inline]
    pub fn has_left(&self) -> bool {
        self.state.load(Acquire) == LEFT
    }

    pub fn has_died(&self) -> bool {
        self.lifeline.is_cut() && !self.has_left()
    }

    pub fn was_taken_by_this_thread(&self) -> bool {
        self.was_taken_by_this_process() && self.thread.load(Relaxed) == this_thread()
    }

    pub fn was_taken_by_this_process(&self) -> bool {
        self.member().is_some_and(|member| member.process == process::current().identity)
    }

    pub fn member(&self) -> Option<Member> {
        self.was_taken().then(|| {
            let [low, high] = self.process.each_ref().map(|half| u128::from(half.load(Relaxed)));
            Member {
                pid: self.pid.load(Relaxed),
                process: high << 64 | low,
                host: self.host.read(),
                machine: 0,
            }
        })
    }
}

/// This rank's hold on its seat. Dropping it is a clean leave.
pub(crate) struct Occupant {
    board: Arc<Board>,
    rank: usize,
    pub watcher: Arc<Watcher>,
}

impl Occupant {
    /// Takes the seat of `rank`, unless someone has taken it before.
    pub fn sit(board: &Arc<Board>, rank: usize, member: &Member, watcher: &Arc<Watcher>) -> Option<Self> {
        let seat = board.seats.get(rank)?;
        seat.state.compare_exchange(FREE, CLAIMED, Relaxed, Relaxed).ok()?;
        let occupant = Self { board: board.clone(), rank, watcher: watcher.clone() };
        // SAFETY: `occupant` keeps the board mapped, and unties the lifeline when dropped.
        unsafe { watcher.tie(&seat.lifeline) };
        seat.pid.store(member.pid, Relaxed);
        seat.thread.store(this_thread(), Relaxed);
        seat.process[0].store(member.process as u64, Relaxed);
        seat.process[1].store((member.process >> 64) as u64, Relaxed);
        seat.host.write(member.host.as_bytes());
        seat.state.store(SEATED, Release);
        Some(occupant)
    }
}

impl Drop for Occupant {
    fn drop(&mut self) {
        let seat = &self.board.seats[self.rank];
        seat.state.store(LEFT, Release);
        self.watcher.untie(&seat.lifeline);
        self.board.ring();
    }
}
