//! The pipes between the ranks of one machine, in memory that they all map, and the bells that wake those ranks.

use std::os::fd::{AsFd, BorrowedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, fence};

use unisono_bootstrap::{Error, Result, Session, SharedMemory};

use super::ring::Ring;
use crate::segment::Apart;

/// How many parcels have passed each end of a pipe. Its ring follows.
#[repr(C)]
pub(super) struct Counters {
    pub written: Apart<AtomicU64>,
    pub released: Apart<AtomicU64>,
}

pub(super) struct Nearby {
    memory: SharedMemory,
    /// By rank: its place among this machine's.
    places: Box<[Option<usize>]>,
    count: usize,
    rank: usize,
    /// Where each lane's pipe lies in a pair's memory, and last the length of that.
    offsets: [usize; 3],
    /// A rank sleeps on the link's descriptors, so it cannot sleep on a futex.
    bell: UnixDatagram,
    /// By place.
    bells: Vec<SocketAddr>,
}

impl Nearby {
    /// A control call.
    pub fn new(session: &Session, rings: [Ring; 2]) -> Result<Self> {
        let (near, rank) = (session.near_ranks(), session.rank());
        let [first, second] = rings.map(|ring| (size_of::<Counters>() + ring.bytes()).next_multiple_of(128));
        let (count, offsets) = (near.len(), [0, first, first + second]);
        let failed = |cause| Error::system("creating a socket", cause);
        let name = |rank| SocketAddr::from_abstract_name(format!("unisono-bell-{}-{rank}", session.tag()));
        let bell = name(rank).and_then(|name| UnixDatagram::bind_addr(&name)).map_err(failed)?;
        bell.set_nonblocking(true).map_err(failed)?;
        let bytes = count * size_of::<Apart<AtomicBool>>() + count * (count - 1) * offsets[2];
        Ok(Self {
            memory: session.common_memory("host pipes", bytes)?,
            places: (0..session.ranks()).map(|rank| near.binary_search(&rank).ok()).collect(),
            bells: near.iter().map(|&rank| name(rank)).collect::<Result<_, _>>().map_err(failed)?,
            count,
            rank,
            offsets,
            bell,
        })
    }

    #[inline]
    pub fn holds(&self, rank: usize) -> bool {
        self.places[rank].is_some()
    }

    /// The counters and the ring, if both ranks are on this machine.
    #[inline]
    pub fn pipe(&self, sender: usize, receiver: usize, lane: usize) -> Option<(&Counters, *mut u8)> {
        let (from, to) = (self.places[sender]?, self.places[receiver]?);
        assert!(from != to);
        let pair = from * (self.count - 1) + to - usize::from(to > from);
        let offset =
            self.count * size_of::<Apart<AtomicBool>>() + pair * self.offsets[2] + self.offsets[..2][lane];
        // SAFETY: each pipe has its own aligned counters, which are atomics, with a ring behind them.
        unsafe {
            let start = self.memory.address().add(offset);
            Some((&*start.cast(), start.add(size_of::<Counters>())))
        }
    }

    /// Publishes `count` to `peer`, and wakes it if it sleeps.
    #[inline]
    pub fn publish(&self, counter: &Apart<AtomicU64>, count: u64, peer: usize) {
        counter.0.store(count, Release);
        // With the fence in `set_sleeping`: either the peer sees the count, or this rank sees it sleep.
        fence(SeqCst);
        let is_asleep =
            |&place: &usize| self.sleeping(place).load(Relaxed) && self.sleeping(place).swap(false, Relaxed);
        if let Some(place) = self.places[peer].filter(is_asleep) {
            // A full bell is ringing already, and a closed one has nobody to wake.
            let _ = self.bell.send_to_addr(&[0], &self.bells[place]);
        }
    }

    /// A rank says that it sleeps before it looks for the last time.
    pub fn set_sleeping(&self, is_sleeping: bool) {
        self.sleeping(self.places[self.rank].expect("a rank is on its own machine"))
            .store(is_sleeping, Relaxed);
        fence(SeqCst);
        if !is_sleeping {
            let _ = self.bell.recv(&mut [0]);
        }
    }

    pub fn bell(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }

    #[inline]
    fn sleeping(&self, place: usize) -> &AtomicBool {
        // SAFETY: the memory starts with a flag for each place, and zero is a value of each.
        unsafe { &(*self.memory.address().cast::<Apart<AtomicBool>>().add(place)).0 }
    }
}
