//! Control calls that pass descriptors between ranks.
//!
//! Descriptors move in batches through the board's relay. Their owners send them one way; the lowest rank bundles them into
//! one message going the other way; and every rank peeks at that message, which gives it copies. So one batch is
//! in flight however many ranks there are, well under the kernel's limit, and no rank needs a socket per peer.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::{AcqRel, Release};
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::RecvFlags;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::os::descriptors;
use crate::session::control::Call;
use crate::{Error, ErrorKind, MAX_RANKS, Result, Session, SharedMemory, Stopwatch};

/// The limit on descriptors in flight is per user, so other jobs can use it up for a moment.
const CONGESTION_PATIENCE: Duration = Duration::from_secs(5);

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

impl Call<'_> {
    fn share<T: Serialize + DeserializeOwned>(
        &mut self,
        value: &T,
        fd: Option<BorrowedFd<'_>>,
        mut each: impl FnMut(usize, T, Option<OwnedFd>) -> Result<()>,
    ) -> Result<()> {
        let offers: Vec<(T, bool)> = self.exchange(&(value, fd.is_some()))?;
        let owners: Vec<_> = self.near.iter().copied().filter(|&rank| offers[rank].1).collect();
        let mut batches = owners.chunks(self.batch_size());
        let mut copies = Vec::new().into_iter();
        for (rank, (value, has_fd)) in offers.into_iter().enumerate() {
            let has_fd = has_fd && self.session.is_near(rank);
            if has_fd && copies.len() == 0 {
                copies = self.relay(batches.next().unwrap_or_default(), fd)?.into_iter();
            }
            each(rank, value, if has_fd { copies.next() } else { None })?;
        }
        Ok(())
    }

    /// Smaller when ranks are threads, since each holds a batch and they share one descriptor table.
    fn batch_size(&self) -> usize {
        let mut processes: Vec<_> = self.session.members().iter().map(|member| member.process).collect();
        processes.sort_unstable();
        let crowd = processes.chunk_by(|a, b| a == b).map(<[_]>::len).max().unwrap_or(1);
        (MAX_RANKS / crowd).min(descriptors::MOST)
    }

    /// Gives this machine's ranks copies of the descriptors of `owners`, in that order.
    fn relay(&mut self, owners: &[usize], own: Option<BorrowedFd<'_>>) -> Result<Vec<OwnedFd>> {
        let (session, board) = (self.session, self.session.board());
        let [ranks_end, bundlers_end] = &board.relay;
        if let Some(position) = owners.iter().position(|&owner| owner == session.rank()) {
            self.send(ranks_end, position as u8, own.as_slice())?;
        }
        self.barrier()?;
        if session.rank() == self.near[0] {
            let offers = owners.iter().map(|_| self.receive(bundlers_end, 1, RecvFlags::empty()));
            let mut offers = offers.collect::<Result<Vec<_>>>()?;
            offers.sort_by_key(|&(position, _)| position);
            let bundle: Vec<_> = offers.iter().flat_map(|(_, fds)| fds).map(AsFd::as_fd).collect();
            board.copies.store(0, Release);
            self.send(bundlers_end, 0, &bundle)?;
        }
        self.barrier()?;
        let (_, copies) = self.receive(ranks_end, owners.len(), RecvFlags::PEEK)?;
        // The last rank removes the bundle, which would otherwise keep the files alive.
        if board.copies.fetch_add(1, AcqRel) as usize + 1 == self.near.len() {
            rustix::io::read(ranks_end, &mut [0]).map_err(|cause| self.system_error(cause))?;
        }
        if copies.len() == owners.len() { Ok(copies) } else { Err(self.lost()) }
    }

    fn send(&self, socket: &OwnedFd, tag: u8, fds: &[BorrowedFd<'_>]) -> Result<()> {
        let began = Stopwatch::start();
        loop {
            match descriptors::send(socket, &[tag], fds) {
                Err(Errno::TOOMANYREFS) if began.elapsed() < CONGESTION_PATIENCE => {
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
