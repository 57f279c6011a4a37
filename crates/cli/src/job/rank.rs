//! One rank of a job: its device, its streams, its memory and its communicators.

use std::sync::Arc;

use serde::Serialize;
use unisono::raw::{self, Allocation, Call, StreamHandle};
use unisono::{Communicator, Config, Device, Graph, Stream, UniqueId, Window};

use super::Job;
use super::meeting::{Meeting, now};
use super::worker::{Message, Parent};
use crate::failure::{Context, Result};

/// A rank. It owns whatever would wait for the GPU when dropped, so that an error is reported first.
///
/// Ranks that are threads share a context, in which allocating, freeing and copying to the host may wait
/// for any kernel. So they do such things only between a [`settle`](Self::settle) and the next meeting.
pub struct Rank {
    pub job: Job,
    pub number: usize,
    pub device: Device,
    pub meeting: Meeting,
    id: UniqueId,
    parent: &'static Parent,
    windows: Vec<Window>,
    /// The first is the one under test.
    communicators: Vec<Arc<Communicator>>,
    allocations: Vec<Allocation>,
    /// The first is the rank's own. The host has none.
    streams: Vec<Stream>,
}

impl Rank {
    pub(super) fn new(job: Job, number: usize, id: UniqueId, parent: &'static Parent) -> Result<Self> {
        let device = job.device(number);
        let meeting = Meeting::join(&id, number, job.ranks)?;
        let (windows, communicators, allocations, streams) = Default::default();
        let mut rank =
            Self { job, number, device, meeting, id, parent, windows, communicators, allocations, streams };
        rank.open_streams(1)?;
        Ok(rank)
    }

    /// Brings the rank's streams up to `count`.
    ///
    /// A context deals its hardware queues to streams in turn. So that no two share one, all ranks call this before
    /// they [`join`](Self::join), which makes streams too.
    pub fn open_streams(&mut self, count: usize) -> Result<()> {
        while self.device != Device::Host && self.streams.len() < count {
            self.streams.push(Stream::new(self.device)?);
        }
        Ok(())
    }

    /// The time, on a clock that all ranks share. A launcher's may be on several machines, so each of them counts
    /// from its own `origin`, a time that it takes beside a meeting.
    pub fn clock(&self, origin: i64) -> i64 {
        now() - if self.job.launched.is_some() { origin } else { 0 }
    }

    /// Sends an event to the command.
    pub fn tell(&self, event: impl Serialize) -> Result<()> {
        self.parent.send(&Message::Event(event))
    }

    /// Joins a new communicator of all ranks. The first is the one under test.
    pub fn join(&mut self, config: &Config) -> Result<Arc<Communicator>> {
        self.settle()?;
        let id = match self.communicators.len() {
            0 => self.id,
            earlier => self.id.derive(&earlier.to_le_bytes()),
        };
        let communicator =
            Arc::new(Communicator::join_with(&id, self.number, self.job.ranks, self.device, config)?);
        self.communicators.push(communicator.clone());
        Ok(communicator)
    }

    /// Memory on the rank's device, which lasts as long as the rank.
    pub fn allocate(&mut self, bytes: usize) -> Result<*mut u8> {
        let allocation = Allocation::new(self.device, bytes)?;
        let address = allocation.address();
        self.allocations.push(allocation);
        Ok(address)
    }

    /// Registers an allocation with a communicator, as every rank must at the same point.
    ///
    /// # Safety
    /// The range must be one that [`allocate`](Self::allocate) gave.
    pub unsafe fn register(
        &mut self,
        communicator: &Communicator,
        address: *mut u8,
        bytes: usize,
    ) -> Result<()> {
        self.settle()?;
        // SAFETY: the allocation outlives the window.
        let window = unsafe { raw::register(communicator, address, bytes) }.context("cannot register")?;
        match window {
            Some(window) => self.windows.push(window),
            None if self.number == 0
                && self.job.ranks > 1
                && self.job.registered
                && !self.job.host_staging =>
            {
                crate::output::complain(
                    "these ranks cannot share their memory, so a buffer stays unregistered",
                );
            }
            None => {}
        }
        self.settle()
    }

    pub fn stream(&self) -> StreamHandle {
        self.streams.first().map(Stream::raw).unwrap_or_default()
    }

    /// The rank's own stream, and then those that [`open_streams`](Self::open_streams) added.
    pub fn streams(&self) -> &[Stream] {
        &self.streams
    }

    /// Queues one group of calls.
    ///
    /// # Safety
    /// Their buffers must stay valid until the stream has drained.
    pub unsafe fn submit(&self, communicator: &Communicator, calls: &[Call]) -> unisono::Result<()> {
        // SAFETY: the caller vouches for the buffers, and the stream is ours.
        unsafe { raw::submit(communicator, calls, &[self.stream()]) }
    }

    /// Copies between the device and the host, and waits for it.
    ///
    /// # Safety
    /// Both ranges must be valid, and must not overlap.
    pub unsafe fn copy(&self, to: *mut u8, from: *const u8, bytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for the ranges, which are not used after the wait.
        unsafe { raw::copy(self.device, self.stream(), to, from, bytes) }?;
        self.synchronize()
    }

    /// Records what `queue` queues.
    pub fn capture(&self, queue: impl FnOnce() -> unisono::Result<()>) -> Result<Graph> {
        Ok(self.streams.first().expect("only GPU jobs use graphs").capture(queue)?)
    }

    pub fn replay(&self, graph: &Graph) -> Result<()> {
        Ok(graph.launch(self.streams.first().expect("only GPU jobs use graphs"))?)
    }

    /// Waits for this rank's streams, and reports a failed call of the communicator under test.
    ///
    /// A failed call holds its stream, so any other communicator in use must [finish](Communicator::finish) first.
    pub fn synchronize(&self) -> Result<()> {
        self.communicators.first().map(|communicator| communicator.finish()).transpose()?;
        Ok(self.streams.iter().try_for_each(Stream::synchronize)?)
    }

    /// Waits for every rank's stream.
    pub fn settle(&self) -> Result<()> {
        self.synchronize()?;
        self.meeting.wait()
    }

    /// Frees the communicators together with the other ranks.
    pub(super) fn leave(&mut self) -> Result<()> {
        self.settle()?;
        self.windows.clear();
        self.communicators.clear();
        self.meeting.wait()
    }
}
