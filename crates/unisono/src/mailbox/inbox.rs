//! Carries packets between the ranks of one machine: each has a queue in shared memory that all of them write.
//!
//! A rank sleeps on a socket rather than a futex, so that one sleep can also watch the network.

use std::cell::UnsafeCell;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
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
    /// This machine's ranks in order, each with the address of its socket.
    ranks: Vec<(usize, SocketAddr)>,
    socket: UnixDatagram,
}

impl Inboxes {
    /// A control call.
    pub fn open(session: &Session) -> Result<Self> {
        let failed = |cause| session.fail(Error::system("making a mailbox's socket", cause));
        let address = |name: u64| SocketAddr::from_abstract_name(format!("unisono-mailbox-{name:016x}"));
        let name = u64::from_ne_bytes(random()?);
        let socket = address(name).and_then(|address| UnixDatagram::bind_addr(&address)).map_err(failed)?;
        socket.set_nonblocking(true).map_err(failed)?;
        let (names, near) = (session.all_gather("mailbox", &name)?, session.near_ranks());
        let memory = session.common_memory("mailbox", near.len() * size_of::<Inbox>())?;
        let ranks = near.into_iter().map(|rank| Ok((rank, address(names[rank]).map_err(failed)?)));
        Ok(Self { memory, rank: session.rank(), ranks: ranks.collect::<Result<_>>()?, socket })
    }

    fn of(&self, rank: usize) -> (&Inbox, &SocketAddr) {
        let place = self.ranks.binary_search_by_key(&rank, |near| near.0).expect("it is on this machine");
        // SAFETY: the memory has an inbox for each place, and whatever changes in one is an atomic or in a cell.
        (unsafe { &*self.memory.address().cast::<Inbox>().add(place) }, &self.ranks[place].1)
    }

    /// Writes a packet in two parts, unless the peer's inbox is full.
    pub fn send(&self, peer: usize, head: &[u8], payload: &[u8]) -> bool {
        let inbox = self.of(peer).0;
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
        let inbox = self.of(self.rank).0;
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
        let inbox = self.of(self.rank).0;
        inbox.is_asleep.0.store(true, Relaxed);
        // Pairs with the fence in `wake`: either that sees the flag, or this sees what was done before it.
        fence(SeqCst);
        let outcome =
            if inbox.next_full().is_some() || is_over() { Ok(()) } else { sleep(self.socket.as_fd()) };
        inbox.is_asleep.0.store(false, Relaxed);
        let _ = self.socket.recv(&mut []);
        outcome
    }

    pub fn wake_self(&self) {
        self.wake(self.rank);
    }

    fn wake(&self, rank: usize) {
        let (inbox, address) = self.of(rank);
        fence(SeqCst);
        if inbox.is_asleep.0.load(Relaxed) && inbox.is_asleep.0.swap(false, Relaxed) {
            // It fails if the rank has gone. Every sleep is short anyway.
            let _ = self.socket.send_to_addr(&[0], address);
        }
    }
}

impl Inbox {
    /// The slot for the packet of this number, and the turn at which it is free for that.
    fn slot(&self, number: u64) -> (&Slot, u64) {
        (&self.slots[number as usize % SLOTS], number / SLOTS as u64 * 2)
    }

    fn next_full(&self) -> Option<&Slot> {
        let (slot, turn) = self.slot(self.freed.0.load(Relaxed));
        (slot.turn.load(Acquire) == turn + 1).then_some(slot)
    }
}
