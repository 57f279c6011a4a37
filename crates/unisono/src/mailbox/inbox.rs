//! Carries packets between the ranks of one machine: each has a queue in shared memory that all of them write.
//!
//! A rank sleeps on a socket rather than a futex, so that one sleep can also watch the network.

use std::cell::UnsafeCell;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, fence};

use unisono_bootstrap::{Session, SharedMemory, random};

use crate::{Error, Result};

const SLOTS: usize = 16;
/// The longest packet.
pub(super) const PACKET_BYTES: usize = (64 << 10) - 64;

/// All zeros when empty.
#[repr(C, align(4096))]
struct Inbox {
    slots: [Slot; SLOTS],
    /// How many slots have been claimed by writers, and freed by the reader.
    claimed: Line<AtomicU64>,
    freed: Line<AtomicU64>,
    is_asleep: Line<AtomicBool>,
    /// Names the reader's socket. It is set before the reader first sleeps.
    socket: AtomicU64,
}

#[repr(C, align(64))]
struct Line<T>(T);

#[repr(C)]
struct Slot {
    /// Twice the laps that it has served, plus one while it is full.
    turn: AtomicU64,
    /// The writer's rank, and the packet's length.
    label: UnsafeCell<[usize; 2]>,
    packet: Line<UnsafeCell<[u8; PACKET_BYTES]>>,
}

pub(super) struct Inboxes {
    memory: SharedMemory,
    rank: usize,
    /// This machine's ranks in order.
    ranks: Vec<usize>,
    /// Bound on first need, so that a mailbox which is never used holds no descriptor.
    socket: OnceLock<Result<UnixDatagram>>,
}

impl Inboxes {
    /// A control call.
    pub fn open(session: &Session) -> Result<Self> {
        let ranks = session.near_ranks();
        let memory = session.common_memory("mailbox", ranks.len() * size_of::<Inbox>())?;
        Ok(Self { memory, rank: session.rank(), ranks, socket: OnceLock::new() })
    }

    fn socket(&self) -> Result<&UnixDatagram> {
        let bind = || {
            let (inbox, failed) =
                (self.of(self.rank), |cause| Error::system("making a mailbox's socket", cause));
            inbox.socket.store(u64::from_ne_bytes(random()?), Relaxed);
            let socket =
                inbox.address().and_then(|address| UnixDatagram::bind_addr(&address)).map_err(failed)?;
            socket.set_nonblocking(true).map_err(failed).map(|()| socket)
        };
        self.socket.get_or_init(bind).as_ref().map_err(Error::clone)
    }

    fn of(&self, rank: usize) -> &Inbox {
        let place = self.ranks.binary_search(&rank).expect("it is on this machine");
        // SAFETY: the memory has an inbox for each place, and whatever changes in one is an atomic or in a cell.
        unsafe { &*self.memory.address().cast::<Inbox>().add(place) }
    }

    /// Writes a packet in two parts, unless the peer's inbox is full.
    pub fn send(&self, peer: usize, head: &[u8], payload: &[u8]) -> bool {
        let inbox = self.of(peer);
        let is_free = |&number: &u64| {
            let (slot, turn) = inbox.slot(number);
            // A later turn means that the number is stale, and then the exchange fails and is tried again.
            slot.turn.load(Acquire) >= turn
        };
        let claim = |number| Some(number).filter(is_free).map(|number| number + 1);
        let Ok(number) = inbox.claimed.0.fetch_update(Relaxed, Relaxed, claim) else { return false };
        let (slot, turn) = inbox.slot(number);
        // SAFETY: the claim makes the slot this rank's until its turn is raised.
        let (label, packet) = unsafe { (&mut *slot.label.get(), &mut *slot.packet.0.get()) };
        *label = [self.rank, head.len() + payload.len()];
        packet[..head.len()].copy_from_slice(head);
        packet[head.len()..label[1]].copy_from_slice(payload);
        slot.turn.store(turn + 1, Release);
        self.wake(peer);
        true
    }

    /// Hands over the packets that have arrived, with their sources, and says whether there were any.
    ///
    /// One thread calls it at a time.
    pub fn receive(&self, mut each: impl FnMut(usize, &[u8]) -> Result<()>) -> Result<bool> {
        let inbox = self.of(self.rank);
        for count in 0..SLOTS {
            let Some(slot) = inbox.next_full() else { return Ok(count > 0) };
            // SAFETY: a full slot is the reader's until its turn is raised.
            let ([source, bytes], packet) = unsafe { (*slot.label.get(), &*slot.packet.0.get()) };
            each(source, &packet[..bytes])?;
            slot.turn.fetch_add(1, Release);
            inbox.freed.0.fetch_add(1, Relaxed);
            if inbox.claimed.0.load(Relaxed) - inbox.freed.0.load(Relaxed) >= SLOTS as u64 / 2 {
                // It may be waiting for room.
                self.wake(source);
            }
        }
        Ok(true)
    }

    /// Calls `sleep` with what to sleep on, unless there is a packet or `is_over`.
    pub fn sleep(
        &self,
        is_over: impl Fn() -> bool,
        sleep: impl FnOnce(BorrowedFd<'_>) -> Result<()>,
    ) -> Result<()> {
        let (inbox, socket) = (self.of(self.rank), self.socket()?);
        inbox.is_asleep.0.store(true, Release);
        // Pairs with the fence in `wake`: either that sees the flag, or this sees what was done before it.
        fence(SeqCst);
        let outcome = if inbox.next_full().is_some() || is_over() { Ok(()) } else { sleep(socket.as_fd()) };
        inbox.is_asleep.0.store(false, Relaxed);
        let _ = socket.recv(&mut []);
        outcome
    }

    pub fn wake_self(&self) {
        self.wake(self.rank);
    }

    fn wake(&self, rank: usize) {
        let inbox = self.of(rank);
        fence(SeqCst);
        if inbox.is_asleep.0.load(Relaxed) && inbox.is_asleep.0.swap(false, Acquire) {
            // It fails if the rank has gone. Every sleep is short anyway.
            let _ = self.socket().map(|socket| socket.send_to_addr(&[0], &inbox.address()?));
        }
    }
}

impl Inbox {
    fn address(&self) -> std::io::Result<SocketAddr> {
        SocketAddr::from_abstract_name(format!("unisono-mailbox-{:016x}", self.socket.load(Relaxed)))
    }

    /// The slot for the packet of this number, and the turn at which it is free for that.
    fn slot(&self, number: u64) -> (&Slot, u64) {
        (&self.slots[number as usize % SLOTS], number / SLOTS as u64 * 2)
    }

    fn next_full(&self) -> Option<&Slot> {
        let (slot, turn) = self.slot(self.freed.0.load(Relaxed));
        (slot.turn.load(Acquire) == turn + 1).then_some(slot)
    }
}
