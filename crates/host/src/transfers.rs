//! Carries out a group of sends and receives, none of which holds up another peer's or the other direction's.

use std::fmt;
use std::ops::Range;

use unisono_bootstrap::{Error, ErrorKind, Result, Session};
use unisono_plan::{Direction, Transfer};

use crate::queue::Message;
use crate::wait::Waiter;

/// How far one transfer has come.
pub(crate) trait Passage {
    fn new(transfer: &Transfer) -> Self;
    fn is_done(&self) -> bool;
}

/// What transfers pass through.
pub(crate) trait Carrier {
    type Passage: Passage;

    fn session(&self) -> &Session;

    /// Moves one piece if it can, and says whether it did.
    ///
    /// # Safety
    /// The buffer of the lane's transfer must be valid.
    unsafe fn advance(&mut self, lane: &mut Lane<Self::Passage>, streaming: bool) -> Result<bool>;

    /// Waits until one of the lanes, none of which could move, can. `peers` are theirs.
    fn wait(&mut self, lanes: &[Lane<Self::Passage>], peers: &[usize]) -> Result<()>;
}

/// The transfers with one peer in one direction, which pass in order.
pub(crate) struct Lane<P> {
    pub peer: usize,
    pub direction: Direction,
    /// The length of the transfer that is passing.
    pub bytes: u64,
    pub passage: P,
    /// The transfers behind that, as places in the order.
    queued: Range<usize>,
}

/// Room that groups reuse, so that a repeated one allocates nothing.
pub(crate) struct Transfers<P = Message> {
    /// The group's indices, sorted by lane.
    order: Vec<usize>,
    lanes: Vec<Lane<P>>,
    awaited: Vec<usize>,
}

impl<P> Default for Transfers<P> {
    fn default() -> Self {
        Self { order: Vec::new(), lanes: Vec::new(), awaited: Vec::new() }
    }
}

impl<P: Passage> Transfers<P> {
    /// Receives of `streaming_bytes` or more bypass the cache.
    ///
    /// # Safety
    /// Each buffer must be valid, and no other may overlap one that receives. This rank's transfers with itself
    /// must pair up in order, with equal sizes.
    pub unsafe fn run(
        &mut self,
        carrier: &mut impl Carrier<Passage = P>,
        group: &[Transfer],
        streaming_bytes: u64,
    ) -> Result<()> {
        let (rank, ranks) = (carrier.session().rank(), carrier.session().ranks());
        let own = |direction| group.iter().filter(move |own| own.peer == rank && own.direction == direction);
        for (from, to) in own(Direction::Send).zip(own(Direction::Receive)).filter(|(from, _)| from.bytes > 0)
        {
            // SAFETY: the caller vouches for both buffers.
            unsafe {
                (to.address as *mut u8)
                    .copy_from(from.address as *const u8, from.bytes.min(to.bytes) as usize)
            };
        }
        self.open_lanes(group, rank, ranks);
        while !self.lanes.is_empty() {
            carrier.session().abort_flag().check()?;
            let mut any_moved = false;
            for lane in &mut self.lanes {
                let streaming = lane.bytes >= streaming_bytes;
                // SAFETY: the caller vouches for the buffer.
                any_moved |= unsafe { carrier.advance(lane, streaming) }?;
            }
            self.lanes.retain_mut(|lane| {
                let next = |lane: &mut Lane<P>| lane.queued.next().map(|next| &group[self.order[next]]);
                !lane.passage.is_done()
                    || next(lane)
                        .map(|next| (lane.bytes, lane.passage) = (next.bytes, P::new(next)))
                        .is_some()
            });
            if !any_moved {
                self.awaited.clear();
                self.awaited.extend(self.lanes.iter().map(|lane| lane.peer));
                carrier.wait(&self.lanes, &self.awaited)?;
            }
        }
        Ok(())
    }

    fn open_lanes(&mut self, group: &[Transfer], rank: usize, ranks: usize) {
        // Sends come first, and ranks do not all turn to the same peer first.
        let lane_of = |index: usize| (group[index].direction, (group[index].peer + ranks - rank) % ranks);
        self.order.clear();
        self.order.extend((0..group.len()).filter(|&index| group[index].peer != rank));
        self.order.sort_unstable_by_key(|&index| (lane_of(index), index));
        self.lanes.clear();
        let mut start = 0;
        for indices in self.order.chunk_by(|&a, &b| lane_of(a) == lane_of(b)) {
            let (first, queued) = (&group[indices[0]], start + 1..start + indices.len());
            start = queued.end;
            self.lanes.push(Lane {
                peer: first.peer,
                direction: first.direction,
                bytes: first.bytes,
                passage: P::new(first),
                queued,
            });
        }
        self.awaited.clear();
        self.awaited.reserve(self.lanes.len());
    }
}

impl Passage for Message {
    #[inline]
    fn new(transfer: &Transfer) -> Self {
        Self::new(transfer.address, transfer.bytes)
    }

    #[inline]
    fn is_done(&self) -> bool {
        self.is_done()
    }
}

/// On one machine, transfers pass through the segment's queues.
impl Carrier for Waiter {
    type Passage = Message;

    #[inline]
    fn session(&self) -> &Session {
        &self.session
    }

    #[inline]
    unsafe fn advance(&mut self, lane: &mut Lane<Message>, streaming: bool) -> Result<bool> {
        let (segment, rank) = (&*self.segment, self.segment.rank);
        // SAFETY: this rank is at that end of the queue, and the caller vouches for the buffer.
        let moved = unsafe {
            match lane.direction {
                Direction::Send => Ok(segment.queue(rank, lane.peer).send(&mut lane.passage)),
                Direction::Receive => segment.queue(lane.peer, rank).receive(&mut lane.passage, streaming),
            }
        };
        let moved = moved.map_err(|sent| lane.mismatch(&self.session, sent))?;
        if moved {
            self.wake(lane.peer);
        }
        Ok(moved)
    }

    #[inline]
    fn wait(&mut self, lanes: &[Lane<Message>], peers: &[usize]) -> Result<()> {
        let (segment, rank) = (&*self.segment, self.segment.rank);
        let can_move = |lane: &Lane<Message>| match lane.direction {
            Direction::Send => segment.queue(rank, lane.peer).has_room(),
            Direction::Receive => segment.queue(lane.peer, rank).has_data(),
        };
        self.until(peers, &lanes[0], || lanes.iter().any(can_move))
    }
}

impl<P> Lane<P> {
    /// Fails the session because the peer has `sent` another length.
    #[cold]
    pub fn mismatch(&self, session: &Session, sent: u64) -> Error {
        let [sender, receiver] = [self.peer, session.rank()].map(|rank| session.describe(rank));
        let message = format!(
            "{sender} sent {sent} bytes but {receiver} called receive for {} bytes; give a send and its receive the \
             same size",
            self.bytes
        );
        session.fail(Error::new(ErrorKind::InvalidUsage, message).blaming(self.peer))
    }
}

impl<P> fmt::Display for Lane<P> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (bytes, peer) = (self.bytes, self.peer);
        match self.direction {
            Direction::Send => write!(f, "a send of {bytes} bytes to rank {peer}"),
            Direction::Receive => write!(f, "a receive of {bytes} bytes from rank {peer}"),
        }
    }
}
