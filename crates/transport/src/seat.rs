//! A rank's seat on the board: who holds that rank number, and whether it is still there.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use serde::{Deserialize, Serialize};

use crate::board::Board;
use crate::lifeline::Lifeline;
use crate::net::Address;
use crate::text::Text;
use crate::watcher::{Watcher, this_thread};
use crate::{log, process};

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

/// A seat on its way to another machine's board.
#[derive(Serialize, Deserialize)]
pub(crate) struct Card {
    pub rank: usize,
    pub member: Member,
    /// The key of the board on the rank's machine.
    pub board: u64,
    pub address: Option<Address>,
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
    /// The key of the board on the rank's machine.
    board: AtomicU64,
    /// Publishes `address`.
    listens: AtomicU32,
    address: Text<1024>,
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

    /// The key of the board on the rank's machine, once the seat is taken.
    pub fn home(&self) -> u64 {
        self.board.load(Relaxed)
    }

    pub fn is_on(&self, board: u64) -> bool {
        self.was_taken() && self.home() == board
    }

    pub fn address(&self) -> Option<Address> {
        (self.listens.load(Acquire) != 0).then(|| serde_json::from_str(&self.address.read()).ok())?
    }

    pub fn post_address(&self, address: &Address) {
        self.address.write(&serde_json::to_vec(address).expect("an address is plain data"));
        self.listens.store(1, Release);
    }

    pub fn card(&self, rank: usize) -> Option<Card> {
        self.member().map(|member| Card { rank, member, board: self.home(), address: self.address() })
    }

    /// Takes the seat for a rank on another machine, unless someone has taken it before.
    pub fn mirror(&self, card: &Card) -> bool {
        let is_free = self.claim();
        if is_free {
            card.address.iter().for_each(|address| self.post_address(address));
            self.fill(&card.member, card.board);
        }
        is_free
    }

    /// Notes that the rank has left, if it is not on the machine of `board` and so able to say that itself.
    pub fn mirror_departure(&self, board: u64) {
        if self.was_taken() && self.home() != board {
            self.state.store(LEFT, Release);
        }
    }

    fn claim(&self) -> bool {
        self.state.compare_exchange(FREE, CLAIMED, Relaxed, Relaxed).is_ok()
    }

    fn fill(&self, member: &Member, board: u64) {
        self.pid.store(member.pid, Relaxed);
        self.process[0].store(member.process as u64, Relaxed);
        self.process[1].store((member.process >> 64) as u64, Relaxed);
        self.host.write(member.host.as_bytes());
        self.board.store(board, Relaxed);
        self.state.store(SEATED, Release);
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
        let seat = board.seats.get(rank).filter(|seat| seat.claim())?;
        let occupant = Self { board: board.clone(), rank, watcher: watcher.clone() };
        // SAFETY: `occupant` keeps the board mapped, and unties the lifeline when dropped.
        unsafe { watcher.tie(&seat.lifeline) };
        seat.thread.store(this_thread(), Relaxed);
        seat.fill(member, board.key());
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
