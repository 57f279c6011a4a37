//! Control calls that pass descriptors between ranks.
//!
//! Descriptors move in batches through the *relay*, a socket pair that all ranks of the machine hold for the length of
//! the call. Their owners send them one way; the lowest rank bundles them into one message going the other way; and
//! every rank peeks at that message, which gives it copies. So one batch is in flight however many ranks there are,
//! well under the kernel's limit, and no rank needs a socket per peer.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Release};
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{AddressFamily, RecvFlags, SocketType, socketpair};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::exchange::ControlCall;
use crate::descriptors::{self, SOCKET_FLAGS};
use crate::health::timeout::POLL_INTERVAL;
use crate::segment::local_socket::{LocalSocket, Visit};
use crate::{Error, ErrorKind, Result, Session, SharedMemory, Stopwatch, lock};

/// The most copies that the ranks of one process hold at a time.
const MOST_COPIES: usize = 256;

/// The limit on descriptors in flight is per user, so other jobs can use it up for a moment.
const CONGESTION_TIMEOUT: Duration = Duration::from_secs(5);

impl Session {
    /// Offers `value`, and `fd` if there is one, and calls `each` with every rank's offer in rank order, this
    /// rank's included. Descriptors reach only the ranks of their own machine. Only a few descriptors are open at a time, unless `each` keeps them.
    ///
    /// This is a control call, like [`all_gather`](Self::all_gather); an error from `each` raises the abort flag too.
    pub fn share<T: Serialize + DeserializeOwned>(
        &self,
        label: &str,
        value: &T,
        fd: Option<BorrowedFd<'_>>,
        each: impl FnMut(usize, T, Option<OwnedFd>) -> Result<()>,
    ) -> Result<()> {
        self.control_call(format!("share {label:?}"), |call| call.share(value, fd, each))
    }

    /// One zeroed segment of `bytes` that all ranks of this machine map. It holds no descriptor.
    ///
    /// This is a control call, like [`all_gather`](Self::all_gather). The ranks of a machine must agree on `bytes`.
    pub fn common_memory(&self, label: &str, bytes: usize) -> Result<SharedMemory> {
        let size = if self.machines() == 1 { format!(" of {bytes} bytes") } else { String::new() };
        self.control_call(format!("common_memory {label:?}{size}"), |call| {
            let created = (self.rank() == call.near[0]).then(|| SharedMemory::create(bytes)).transpose()?;
            let mut received = None;
            call.share(&(), created.as_ref().and_then(SharedMemory::fd), |_, (), fd| {
                received = received.take().or(fd);
                Ok(())
            })?;
            let mut memory = match created {
                Some(memory) => memory,
                None => SharedMemory::map(received.ok_or_else(|| call.lost())?, bytes)?,
            };
            memory.close_fd();
            Ok(memory)
        })
    }
}

impl ControlCall<'_> {
    fn share<T: Serialize + DeserializeOwned>(
        &mut self,
        value: &T,
        fd: Option<BorrowedFd<'_>>,
        mut each: impl FnMut(usize, T, Option<OwnedFd>) -> Result<()>,
    ) -> Result<()> {
        let offers: Vec<(T, bool)> = self.exchange(&(value, fd.is_some()))?;
        let owners: Vec<_> = self.near.iter().copied().filter(|&rank| offers[rank].1).collect();
        let relay = (!owners.is_empty()).then(|| self.open_relay()).transpose()?;
        let mut batches = owners.chunks(self.batch_size());
        let mut copies = Vec::new().into_iter();
        for (rank, (value, has_fd)) in offers.into_iter().enumerate() {
            let has_fd = has_fd && self.session.is_near(rank);
            if let Some(relay) = relay.as_ref().filter(|_| has_fd && copies.len() == 0) {
                copies = self.relay(relay, batches.next().unwrap_or_default(), fd)?.into_iter();
            }
            each(rank, value, if has_fd { copies.next() } else { None })?;
        }
        Ok(())
    }

    /// Smaller when ranks are threads, since each holds a batch and they share one descriptor table.
    fn batch_size(&self) -> usize {
        let mut processes: Vec<_> =
            self.near.iter().map(|&rank| self.session.members()[rank].process).collect();
        processes.sort_unstable();
        let threads = processes.chunk_by(|a, b| a == b).map(<[_]>::len).max().unwrap_or(1);
        (MOST_COPIES / threads).clamp(1, descriptors::MOST)
    }

    /// The lowest rank makes the relay, and each other process fetches it once.
    fn open_relay(&mut self) -> Result<Arc<[OwnedFd; 2]>> {
        let (session, segment, leader) = (self.session, self.session.segment(), self.near[0]);
        let name =
            session.id().digest("unisono relay", format!("{} {}", segment.key(), self.round).as_bytes());
        if session.rank() == leader {
            let ends = socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SOCKET_FLAGS, None);
            let relay = Arc::new(<[_; 2]>::from(ends.map_err(|cause| self.system_error(cause))?));
            *lock(&segment.relay) = Arc::downgrade(&relay);
            let mut socket = LocalSocket::open(session.id(), name)?.ok_or_else(|| self.lost())?;
            self.barrier()?;
            let offered = relay.each_ref().map(AsFd::as_fd);
            self.barrier_with(|_, waited| {
                socket.serve(segment, &offered, None, (waited / 4).min(POLL_INTERVAL))
            })?;
            return Ok(relay);
        }
        self.barrier()?;
        let began = Stopwatch::start();
        let go_on = |_| {
            session.check_now()?;
            if session.has_left(leader) {
                return Err(session.departure(leader, &self.name));
            }
            self.judge_wait(&[leader], began)
        };
        let relay = loop {
            if let Ok(mut held) = segment.relay.try_lock() {
                let fetch = || match Visit::begin(&session.id(), name, go_on)? {
                    Some(visit) => visit.receive(2).map(|ends| ends.try_into().ok().map(Arc::new)),
                    None => Ok(None),
                };
                if let Some(relay) = held.upgrade().map_or_else(fetch, |relay| Ok(Some(relay)))? {
                    *held = Arc::downgrade(&relay);
                    break relay;
                }
            }
            go_on(0)?;
            std::thread::sleep((began.elapsed() / 4).min(POLL_INTERVAL));
        };
        self.barrier().map(|()| relay)
    }

    /// Gives this machine's ranks copies of the descriptors of `owners`, in that order.
    fn relay(
        &mut self,
        relay: &[OwnedFd; 2],
        owners: &[usize],
        own: Option<BorrowedFd<'_>>,
    ) -> Result<Vec<OwnedFd>> {
        let (session, segment) = (self.session, self.session.segment());
        let [ranks_end, bundlers_end] = relay;
        if let Some(position) = owners.iter().position(|&owner| owner == session.rank()) {
            self.send(ranks_end, position as u8, own.as_slice())?;
        }
        self.barrier()?;
        if session.rank() == self.near[0] {
            let offers = owners.iter().map(|_| self.receive(bundlers_end, 1, RecvFlags::empty()));
            let mut offers = offers.collect::<Result<Vec<_>>>()?;
            offers.sort_by_key(|&(position, _)| position);
            let bundle: Vec<_> = offers.iter().flat_map(|(_, fds)| fds).map(AsFd::as_fd).collect();
            segment.copies.store(0, Release);
            self.send(bundlers_end, 0, &bundle)?;
        }
        self.barrier()?;
        let (_, copies) = self.receive(ranks_end, owners.len(), RecvFlags::PEEK)?;
        // The last rank removes the bundle, which would otherwise keep the files alive.
        if segment.copies.fetch_add(1, AcqRel) as usize + 1 == self.near.len() {
            rustix::io::read(ranks_end, &mut [0]).map_err(|cause| self.system_error(cause))?;
        }
        if copies.len() == owners.len() { Ok(copies) } else { Err(self.lost()) }
    }

    fn send(&self, socket: &OwnedFd, tag: u8, fds: &[BorrowedFd<'_>]) -> Result<()> {
        let began = Stopwatch::start();
        loop {
            match descriptors::send(socket, &[tag], fds) {
                Err(Errno::TOOMANYREFS) if began.elapsed() < CONGESTION_TIMEOUT => {
                    self.session.abort_flag().check()?;
                    std::thread::sleep(Duration::from_millis(2));
                }
                outcome => return outcome.map_err(|cause| self.system_error(cause)),
            }
        }
    }

    /// Takes a message that a barrier has shown to be there.
    fn receive(&self, socket: &OwnedFd, count: usize, flags: RecvFlags) -> Result<(u8, Vec<OwnedFd>)> {
        let mut tag = [0];
        let (_, fds) =
            descriptors::receive(socket, &mut tag, count, flags).map_err(|cause| self.system_error(cause))?;
        Ok((tag[0], fds))
    }

    fn system_error(&self, cause: Errno) -> Error {
        Error::system(
            &format!("passing descriptors for {} on rank {}", self.name, self.session.rank()),
            cause,
        )
    }

    fn lost(&self) -> Error {
        let message = format!(
            "rank {} lost a descriptor in {}; please report this bug",
            self.session.rank(),
            self.name
        );
        Error::new(ErrorKind::Internal, message)
    }
}
