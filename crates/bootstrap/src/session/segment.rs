//! The board: the shared segment through which a session's ranks on one machine see each other.

use std::ops::Deref;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{Arc, Weak};
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketType, socketpair};
use rustix::thread::futex;
use serde::{Deserialize, Serialize};

use crate::health::history::History;
use crate::health::wait_for::Bulletin;
use crate::os::descriptors::SOCKET_FLAGS;
use crate::os::text::Text;
use crate::session::entry::{Seat, Standing};
use crate::{Error, ErrorKind, MAX_RANKS, Result, SharedMemory, lock, now, process};

/// The same in every version, so that any version can map any other's board. Untouched pages cost nothing.
const BOARD_BYTES: usize = 4 << 20;
const _: () = assert!(size_of::<Layout>() <= BOARD_BYTES);

pub(crate) const TERMS_BYTES: usize = 32 << 10;
pub(crate) const CHUNK_BYTES: usize = 4092;
const NOBODY: u64 = u64::MAX;

/// For this long after a failure has passed from one wait to another, waits look this often for the next step.
const HURRY_FOR: Duration = Duration::from_secs(1);
const HURRIED_POLL: Duration = Duration::from_millis(2);

/// The kinds that a failure can have on the ranks to which it spreads.
const SPREAD_KINDS: [ErrorKind; 3] = [ErrorKind::Remote, ErrorKind::InvalidUsage, ErrorKind::Timeout];

/// All atomics, and valid when zeroed. The fields up to `terms` may never change: through them ranks of
/// different versions tell each other so.
#[repr(C)]
pub(crate) struct Layout {
    /// Tells boards apart.
    key: AtomicU64,
    /// A futex, bumped after each change that a sleeping rank may be waiting for.
    bell: AtomicU32,
    reports_taken: AtomicU32,
    /// One more than the index of the first complete report.
    first_report: AtomicU32,
    /// Several, so that a rank that dies while writing one silences nobody.
    reports: [Report; 8],
    /// The hub's terms, written before the door opens.
    pub terms: Text<TERMS_BYTES>,
    /// The highest rank count that any rank has given.
    pub expected: AtomicU32,
    /// Tells communicators apart, and is the same on all their machines.
    pub communicator: AtomicU64,
    /// Set once another machine has been heard of, after `communicator`. Each rank then opens a port.
    pub spanning: AtomicU32,
    /// A line for the message of a slow join: why other machines may be missing.
    pub trouble: Text<1024>,
    /// Set once all ranks are seated and the door is closed.
    pub started: AtomicU32,
    /// How often ranks have arrived at a barrier, all counted together.
    pub arrivals: AtomicU64,
    /// One more than the last round (joining is round 0) whose slowness some rank has logged.
    pub warned: AtomicU64,
    /// How many ranks have copied the batch of descriptors now on offer.
    pub copies: AtomicU32,
    /// When a rank was last seen to give up because another had left.
    chain_grew: AtomicU64,
    pub seats: [Seat; MAX_RANKS],
    /// By the round's parity, since a rank can be one round ahead of a reader and no more.
    pub chunks: [[Text<CHUNK_BYTES>; MAX_RANKS]; 2],
    pub histories: [History; MAX_RANKS],
    pub bulletins: [Bulletin; MAX_RANKS],
}

#[repr(C)]
struct Report {
    blamed: AtomicU64,
    /// An index into `SPREAD_KINDS`.
    kind: AtomicU32,
    message: Text<8192>,
}

/// A process's hold on a board. Its ranks share one, so that threads cost no descriptors.
pub(crate) struct Board {
    memory: SharedMemory,
    /// Both ends of one socket pair, which every rank holds; descriptors travel through it.
    pub relay: [OwnedFd; 2],
}

impl Board {
    /// The memory and the two ends of the relay.
    pub const DESCRIPTORS: usize = 3;

    pub fn create() -> Result<Arc<Self>> {
        let (near, far) = socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SOCKET_FLAGS, None)
            .map_err(|cause| Error::system("creating a socket pair", cause))?;
        let board = Arc::new(Self { memory: SharedMemory::create(BOARD_BYTES)?, relay: [near, far] });
        board.key.store(u64::from_ne_bytes(process::random()?), Relaxed);
        board.communicator.store(board.key(), Relaxed);
        // Every join then takes the bell through its wrap-around.
        board.bell.store(u32::MAX, Relaxed);
        let mut boards = lock(&process::current().boards);
        boards.retain(|known| known.strong_count() > 0);
        boards.push(Arc::downgrade(&board));
        Ok(board)
    }

    /// The board whose [`descriptors`](Self::descriptors) `receive` yields, if it yields them.
    ///
    /// Threads take turns, so that hundreds of them do not hold duplicates at once.
    pub fn adopt(receive: impl FnOnce() -> Result<Vec<OwnedFd>>) -> Result<Option<Arc<Self>>> {
        let mut boards = lock(&process::current().boards);
        let Ok([memory, near, far]) = <[OwnedFd; Self::DESCRIPTORS]>::try_from(receive()?) else {
            return Ok(None);
        };
        let board = Arc::new(Self { memory: SharedMemory::map(memory, BOARD_BYTES)?, relay: [near, far] });
        let key = board.key.load(Relaxed);
        boards.retain(|known| known.strong_count() > 0);
        let known = boards.iter().filter_map(Weak::upgrade).find(|known| known.key.load(Relaxed) == key);
        if known.is_none() {
            boards.push(Arc::downgrade(&board));
        }
        Ok(known.or(Some(board)))
    }

    pub fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        self.memory.fd().into_iter().chain(self.relay.iter().map(AsFd::as_fd)).collect()
    }
}

impl Deref for Board {
    type Target = Layout;

    #[inline]
    fn deref(&self) -> &Layout {
        // SAFETY: the mapping is page-aligned, large enough and lives as long as `self`, and a `Layout` is made
        // of atomic integers, which any bits and any concurrent access suit.
        unsafe { &*self.memory.address().cast() }
    }
}

impl Layout {
    pub fn key(&self) -> u64 {
        self.key.load(Relaxed)
    }

    /// The same on all ranks, new at each join, and no secret.
    pub fn communicator(&self) -> u64 {
        self.communicator.load(Relaxed)
    }

    pub fn spans_machines(&self) -> bool {
        self.spanning.load(Acquire) != 0
    }

    pub fn expected_ranks(&self) -> usize {
        (self.expected.load(Relaxed) as usize).min(MAX_RANKS)
    }

    /// Wakes every sleeping rank.
    pub fn ring(&self) {
        self.bell.fetch_add(1, Release);
        let _ = futex::wake(&self.bell, futex::Flags::empty(), i32::MAX as u32);
    }

    /// Read this before looking for a change, and pass it to [`sleep`](Self::sleep).
    pub fn rings(&self) -> u32 {
        self.bell.load(Acquire)
    }

    pub fn sleep(&self, rings: u32, at_most: Duration) {
        let _ = futex::wait(&self.bell, futex::Flags::empty(), rings, at_most.try_into().ok().as_ref());
    }

    /// Tells all ranks that `rank`, described as `who`, has failed, unless a failure is already known.
    pub fn report(&self, rank: usize, who: &str, cause: &Error) {
        if self.first_report.load(Acquire) != 0 {
            return;
        }
        let index = self.reports_taken.fetch_add(1, Relaxed);
        let Some(report) = self.reports.get(index as usize) else { return };
        let Failure { kind, blamed, message } = Failure::of(rank, who, cause);
        report.kind.store(SPREAD_KINDS.iter().position(|&known| known == kind).unwrap_or(0) as u32, Relaxed);
        report.blamed.store(blamed.map_or(NOBODY, |rank| rank as u64), Relaxed);
        report.message.write(message.as_bytes());
        let _ = self.first_report.compare_exchange(0, index + 1, AcqRel, Acquire);
        self.ring();
    }

    /// The first failure that any rank has reported.
    pub fn reported(&self) -> Option<Error> {
        let report = self.reports.get(self.first_report.load(Acquire).checked_sub(1)? as usize)?;
        let kind = SPREAD_KINDS.get(report.kind.load(Relaxed) as usize).copied();
        let error = Error::new(kind.unwrap_or(ErrorKind::Remote), report.message.read());
        Some(match report.blamed.load(Relaxed) {
            NOBODY => error,
            rank => error.blaming(rank as usize),
        })
    }

    /// The first reported failure, or else a death among the first `ranks` ranks.
    pub fn failure(&self, ranks: usize) -> Option<Error> {
        // Deaths are read first: a rank that reports a failure and then exits is known by its report.
        let dead = self.seats.iter().take(ranks).position(Seat::has_died);
        self.reported().or_else(|| dead.and_then(|rank| self.loss_of(rank)))
    }

    /// The error for `rank`, if it has gone without a goodbye.
    pub fn loss_of(&self, rank: usize) -> Option<Error> {
        let seat = &self.seats[rank];
        seat.loss().filter(|_| !seat.has_left()).map(|cause| loss(rank, &self.describe(rank), cause))
    }

    /// The lost among the first `ranks` ranks.
    pub fn lost(&self, ranks: usize) -> Vec<usize> {
        (0..ranks).filter(|&rank| self.seats[rank].is_lost()).collect()
    }

    pub fn standing(&self, rank: usize) -> Standing {
        let (seat, mut standing) = (&self.seats[rank], self.seats[rank].standing());
        if seat.is_on(self.key())
            && (standing.has_left || standing.loss.is_some() || standing.blames.is_some())
        {
            standing.collectives = self.histories[rank].last_collective();
        }
        standing
    }

    /// Notes what has been heard of `rank`, unless it is on this machine and so known at first hand.
    pub fn mirror_standing(&self, rank: usize, heard: Standing) {
        let Some(seat) = self.seats.get(rank).filter(|seat| seat.was_taken() && seat.home() != self.key())
        else {
            return;
        };
        if heard.blames.is_some_and(|blamed| blamed != rank) && seat.standing().blames.is_none() {
            self.chain_grew.store(now(), Relaxed);
        }
        seat.mirror_standing(rank, heard);
    }

    /// Notes that `rank`, which is on this machine, makes no more calls because of `blamed`.
    pub fn give_up(&self, rank: usize, blamed: usize) {
        if blamed != rank {
            self.chain_grew.store(now(), Relaxed);
        }
        self.seats[rank].give_up(blamed);
        self.ring();
    }

    pub fn poll_interval(&self, usual: Duration) -> Duration {
        let grew = self.chain_grew.load(Relaxed);
        let is_hurried = grew != 0 && Duration::from_nanos(now().abs_diff(grew)) < HURRY_FOR;
        if is_hurried { usual.min(HURRIED_POLL) } else { usual }
    }

    pub fn describe(&self, rank: usize) -> String {
        match self.seats.get(rank).and_then(Seat::member) {
            Some(member) => member.describe(rank),
            None => format!("rank {rank}"),
        }
    }
}

/// A report on its way to another machine's board.
#[derive(Serialize, Deserialize)]
pub(crate) struct Failure {
    kind: ErrorKind,
    blamed: Option<usize>,
    message: String,
}

impl Failure {
    /// What other ranks are told when `rank`, described as `who`, has failed.
    pub fn of(rank: usize, who: &str, cause: &Error) -> Self {
        match (cause.kind(), cause.rank()) {
            (ErrorKind::InvalidUsage | ErrorKind::Timeout, _) | (ErrorKind::Remote, Some(_)) => cause.into(),
            _ => {
                let message = format!("{who} failed: {}", cause.message());
                Self { kind: ErrorKind::Remote, blamed: Some(rank), message }
            }
        }
    }
}

impl From<&Error> for Failure {
    fn from(error: &Error) -> Self {
        Self { kind: error.kind(), blamed: error.rank(), message: error.message().to_owned() }
    }
}

impl From<Failure> for Error {
    fn from(Failure { kind, blamed, message }: Failure) -> Self {
        blamed.into_iter().fold(Self::new(kind, message), Self::blaming)
    }
}

/// The error for a rank, described as `who`, that is gone without a goodbye. A death looks like a reset.
pub(crate) fn loss(rank: usize, who: &str, cause: Errno) -> Error {
    let message = match cause {
        Errno::CONNRESET | Errno::PIPE => {
            format!(
                "{who} was killed, or exited without destroying its communicator; its own output may say why"
            )
        }
        Errno::NOTCONN => format!("{who} cannot be reached: it has ended, or its machine is down or cut off"),
        Errno::BADMSG | Errno::MSGSIZE => {
            format!(
                "{who} sent a damaged message, or it was altered on its way; use one build of unisono on all"
            )
        }
        _ => format!("the link to {who} is cut, or its machine is down: {cause}"),
    };
    Error::new(ErrorKind::Remote, message).blaming(rank)
}

/// The error for two who claim one rank.
pub(crate) fn duplicate(rank: usize, first: &str, second: &str) -> Error {
    let message =
        format!("rank {rank} was given twice, to {first} and to {second}; give each its own number");
    Error::new(ErrorKind::InvalidUsage, message).blaming(rank)
}
