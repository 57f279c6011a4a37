//! Runs several communicators of the same ranks at once, which each rank starts in an order of its own.
//!
//! A rank's first call then waits for one that its peer has queued last, so none may hold up another.

use std::sync::Arc;
use std::thread;

use unisono::raw::{self, StreamHandle};
use unisono::{Communicator, Config, Device, Graph};

use super::layout::Group;
use super::trial::blame;
use crate::failure::{Context, Result};
use crate::job::{Placement, Rank};

const WANTED: usize = 3;

/// How many communicators all ranks can keep busy at once, each on a stream that this opens. It is collective.
pub fn make_room(rank: &mut Rank) -> Result<usize> {
    let job = rank.job;
    let mut room = WANTED;
    if rank.device != Device::Host {
        // A kernel that waits takes a hardware queue of its process, and at least one multiprocessor.
        let (_, queues) = job.vendor().hardware_queues();
        let in_process = if job.placement == Placement::Threads { job.ranks_per_gpu() } else { 1 };
        room = room.min(queues / in_process).min(job.multiprocessors() / job.ranks_per_gpu());
    }
    let room = -rank.meeting.greatest([-(room as i64)])?[0] as usize;
    rank.open_streams(room)?;
    Ok(room)
}

/// The communicator under test, and the others.
pub struct Neighbours(pub Vec<Arc<Communicator>>);

impl Neighbours {
    pub fn join(rank: &mut Rank, first: &Arc<Communicator>, count: usize) -> Result<Self> {
        let others = (1..count).map(|_| rank.join(&Config::new()));
        std::iter::once(Ok(first.clone())).chain(others).collect::<Result<_>>().map(Self)
    }

    /// A graph of each communicator's share of the groups, or none if the job uses no graphs.
    pub fn capture(&self, rank: &Rank, groups: &[Group]) -> Result<Vec<Graph>> {
        let streams = rank.streams().iter().enumerate().filter(|_| rank.job.graph);
        streams
            .map(|(index, stream)| Ok(stream.capture(|| self.submit(index, stream.raw(), groups))?))
            .collect()
    }

    /// Starts every communicator's share, and waits for all.
    pub fn run(&self, rank: &Rank, groups: &[Group], graphs: &[Graph]) -> Result<()> {
        let mut order = (0..self.0.len()).map(|turn| (turn + rank.number) % self.0.len());
        if rank.device == Device::Host {
            return thread::scope(|scope| {
                let start = |index| {
                    let work = move || self.submit(index, StreamHandle::default(), groups);
                    thread::Builder::new().spawn_scoped(scope, work).context("cannot start a thread")
                };
                let threads = order.map(start).collect::<Result<Vec<_>>>()?;
                threads
                    .into_iter()
                    .try_for_each(|thread| Ok(thread.join().expect("a panic ends the process")?))
            });
        }
        order.try_for_each(|index| match (&rank.streams()[index], graphs.get(index)) {
            (stream, Some(graph)) => graph.launch(stream),
            (stream, None) => self.submit(index, stream.raw(), groups),
        })?;
        Ok(self.0.iter().try_for_each(|communicator| communicator.finish())?)
    }

    /// The groups are dealt to the communicators in turn.
    fn submit(&self, index: usize, stream: StreamHandle, groups: &[Group]) -> unisono::Result<()> {
        groups.iter().skip(index).step_by(self.0.len()).try_for_each(|(case, calls)| {
            // SAFETY: the layout keeps every buffer within the arenas, which last as long as the rank and its streams.
            unsafe { raw::submit(&self.0[index], calls, &[stream]) }.map_err(blame(case))
        })
    }
}
