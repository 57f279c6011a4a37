//! A rank's seat on the board: who holds that rank number, and whether it is still there.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::health::liveness::Lifeline;
use crate::health::watcher::{Watcher, this_thread};
use crate::os::text::Text;
use crate::session::segment::Board;
use crate::tcp::Address;
use crate::{log, now, process};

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

/// What has become of a rank since it took its seat. Each field is set at most once.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Standing {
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
    // The fields of a `Standing`. An option is 0 for none, and else 1 more than its value.
    is_ready: AtomicU32,
    blames: AtomicU64,
    loss: AtomicU64,
    /// Only for a rank on another machine.
    collectives: AtomicU64,
    /// For a rank on another machine, when news of its sudden end came.
    mourned: AtomicU64,
}

fn read(option: &AtomicU64) -> Option<u64> {
    option.load(Acquire).checked_sub(1)
}

fn set_once(option: &AtomicU64, value: Option<u64>) {
    let _ = option.compare_exchange(0, value.map_or(0, |value| value.wrapping_add(1)), Release, Relaxed);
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
        self.loss().is_some() && !self.has_left()
    }

    /// How it went, if without a goodbye. A death looks like a reset.
    pub fn loss(&self) -> Option<Errno> {
        let reported = read(&self.loss).filter(|code| (1..4096).contains(code));
        let reported = reported.map(|code| Errno::from_raw_os_error(code as i32));
        reported.or(self.lifeline.is_cut().then_some(Errno::CONNRESET))
    }

    /// Whether it can take part in no communicator that is made from this one.
    pub fn is_lost(&self) -> bool {
        self.has_left() || self.loss().is_some()
    }

    /// Whether it makes no more calls, and what it sent before has had time to come.
    pub fn has_fallen_silent(&self) -> bool {
        (self.is_lost() || read(&self.blames).is_some())
            && read(&self.mourned).is_none_or(|since| now().abs_diff(since) > OVERTAKING)
    }

    /// The fields are read in the opposite order to that in which a rank sets them.
    pub fn standing(&self) -> Standing {
        Standing {
            loss: self.loss().map(Errno::raw_os_error),
            has_left: self.has_left(),
            blames: read(&self.blames).map(|rank| rank as usize),
            is_ready: self.is_ready.load(Acquire) != 0,
            collectives: read(&self.collectives),
        }
    }

    pub fn note_ready(&self) {
        self.is_ready.store(1, Release);
    }

    pub fn give_up(&self, blamed: usize) {
        set_once(&self.blames, Some(blamed as u64));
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

    /// Adds what has been heard of `rank`, which is on another machine.
    pub fn mirror_standing(&self, rank: usize, heard: Standing) {
        if !self.has_left() && heard.blames.map_or(heard.loss.is_some(), |blamed| blamed == rank) {
            set_once(&self.mourned, Some(now()));
        }
        if heard.is_ready {
            self.note_ready();
        }
        set_once(&self.collectives, heard.collectives);
        set_once(&self.blames, heard.blames.map(|rank| rank as u64));
        if heard.has_left {
            self.state.store(LEFT, Release);
        }
        set_once(&self.loss, heard.loss.map(|code| code as u64));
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
