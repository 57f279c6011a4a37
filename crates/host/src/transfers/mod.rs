//! Carries out a group of sends and receives, none of which holds up another peer's or the other direction's.

mod far;

use std::fmt;
use std::ops::Range;

use unisono_bootstrap::{Error, ErrorKind, Result};
use unisono_plan::{Direction, Transfer};

use crate::segment::Segment;
use crate::segment::queue::Message;
use crate::wait::Waiter;
use far::{Pieces, Pool};

/// How far one transfer has come.
enum Passage {
    /// Through the segment's queue to or from a place.
    Near(usize, Message),
    Far(Pieces),
}

/// The transfers with one peer in one direction, which pass in order.
struct Lane {
    peer: usize,
    direction: Direction,
    /// The length of the transfer that is passing.
    bytes: u64,
    passage: Passage,
    /// The transfers behind that, as places in the order.
    queued: Range<usize>,
}

/// Room that groups reuse, so that a repeated one allocates nothing.
pub(crate) struct Transfers {
    /// The group's indices, sorted by lane.
    order: Vec<usize>,
    lanes: Vec<Lane>,
    awaited: Vec<usize>,
    pool: Pool,
}

impl Transfers {
    pub fn new() -> Self {
        Self { order: Vec::new(), lanes: Vec::new(), awaited: Vec::new(), pool: Pool::new() }
    }

    /// Receives of `streaming_bytes` or more bypass the cache.
    ///
    /// # Safety
    /// Each buffer must be valid, and no other may overlap one that receives. This rank's transfers with itself
    /// must pair up in order, with equal sizes.
    pub unsafe fn run(&mut self, waiter: &Waiter, group: &[Transfer], streaming_bytes: u64) -> Result<()> {
        let (segment, rank, ranks) = (&*waiter.segment, waiter.session.rank(), waiter.session.ranks());
        let own = |direction| group.iter().filter(move |own| own.peer == rank && own.direction == direction);
        for (from, to) in own(Direction::Send).zip(own(Direction::Receive)).filter(|(from, _)| from.bytes > 0)
        {
            // SAFETY: the caller vouches for both buffers.
            unsafe {
                (to.address as *mut u8)
                    .copy_from(from.address as *const u8, from.bytes.min(to.bytes) as usize)
            };
        }
        self.open_lanes(group, segment, rank, ranks);
        while !self.lanes.is_empty() {
            waiter.session.abort_flag().check()?;
            let mut any_moved = false;
            for lane in &mut self.lanes {
                // SAFETY: the caller vouches for the buffer.
                any_moved |= unsafe { lane.advance(waiter, &mut self.pool, lane.bytes >= streaming_bytes) }?;
            }
            self.lanes.retain_mut(|lane| {
                let next = |lane: &mut Lane| {
                    let next = &group[self.order[lane.queued.next()?]];
                    *lane = Lane::new(next, segment, lane.queued.clone());
                    Some(())
                };
                !lane.is_done() || next(lane).is_some()
            });
            if !any_moved {
                self.wait(waiter)?;
            } else if let Some(network) =
                waiter.network.as_ref().filter(|_| self.lanes.iter().any(Lane::is_far))
            {
                // Lanes in shared memory could otherwise keep the link waiting for as long as they move.
                network.poll(None)?;
            }
        }
        Ok(())
    }

    /// Waits until one of the lanes, none of which could move, may.
    fn wait(&mut self, waiter: &Waiter) -> Result<()> {
        let (segment, news) =
            (&*waiter.segment, || waiter.network.as_ref().map(|network| network.news.get()));
        let (lanes, seen) = (&self.lanes, news());
        let may_move = |lane: &Lane| match (&lane.passage, lane.direction) {
            (&Passage::Near(place, _), Direction::Send) => segment.queue(segment.place, place).has_room(),
            (&Passage::Near(place, _), Direction::Receive) => segment.queue(place, segment.place).has_data(),
            (Passage::Far(_), _) => news() != seen,
        };
        let is_ready = || lanes.iter().any(may_move);
        if !lanes.iter().any(Lane::is_far) && waiter.spin(is_ready) {
            return Ok(());
        }
        self.awaited.clear();
        self.awaited.extend(lanes.iter().map(|lane| lane.peer));
        waiter.poll_until(&self.awaited, &lanes[0], &is_ready)
    }

    fn open_lanes(&mut self, group: &[Transfer], segment: &Segment, rank: usize, ranks: usize) {
        // Sends come first, and ranks do not all turn to the same peer first.
        let lane_of = |index: usize| (group[index].direction, (group[index].peer + ranks - rank) % ranks);
        self.order.clear();
        self.order.extend((0..group.len()).filter(|&index| group[index].peer != rank));
        self.order.sort_unstable_by_key(|&index| (lane_of(index), index));
        self.lanes.clear();
        let mut start = 0;
        for indices in self.order.chunk_by(|&a, &b| lane_of(a) == lane_of(b)) {
            self.lanes.push(Lane::new(&group[indices[0]], segment, start + 1..start + indices.len()));
            start += indices.len();
        }
        self.awaited.clear();
        self.awaited.reserve(self.lanes.len());
    }
}

impl Lane {
    #[inline]
    fn new(
        &Transfer { peer, direction, address, bytes, .. }: &Transfer,
        segment: &Segment,
        queued: Range<usize>,
    ) -> Self {
        let passage = match segment.place_of(peer) {
            Some(place) => Passage::Near(place, Message::new(address, bytes)),
            None => Passage::Far(Pieces::new(peer, address, bytes)),
        };
        Self { peer, direction, bytes, passage, queued }
    }

    fn is_far(&self) -> bool {
        matches!(self.passage, Passage::Far(_))
    }

    #[inline]
    fn is_done(&self) -> bool {
        match &self.passage {
            Passage::Near(_, message) => message.is_done(),
            Passage::Far(pieces) => pieces.is_done(),
        }
    }

    /// Moves a piece if it can, and says whether it did.
    ///
    /// # Safety
    /// The transfer's buffer must be valid.
    #[inline]
    unsafe fn advance(&mut self, waiter: &Waiter, pool: &mut Pool, streaming: bool) -> Result<bool> {
        let (segment, own) = (&*waiter.segment, waiter.segment.place);
        let network = || waiter.network.as_ref().expect("a rank with a far peer has a network");
        // SAFETY: this rank is at that end of the queue, and the caller vouches for the buffer.
        let moved = unsafe {
            match (&mut self.passage, self.direction) {
                (Passage::Near(place, message), Direction::Send) => {
                    Ok(segment.queue(own, *place).send(message))
                }
                (Passage::Near(place, message), _) => segment.queue(*place, own).receive(message, streaming),
                (Passage::Far(pieces), Direction::Send) => {
                    Ok(pieces.send(network(), self.queued.is_empty())?)
                }
                (Passage::Far(pieces), _) => pieces.receive(network(), pool, streaming)?,
            }
        };
        if let (Ok(true), Passage::Near(place, _)) = (moved, &self.passage) {
            waiter.wake(*place);
        }
        moved.map_err(|sent| self.mismatch(waiter, sent))
    }

    /// The error for a peer that has `sent` another length.
    #[cold]
    fn mismatch(&self, Waiter { session, .. }: &Waiter, sent: u64) -> Error {
        let [sender, receiver] = [self.peer, session.rank()].map(|rank| session.describe(rank));
        let message = format!(
            "{sender} sent {sent} bytes but {receiver} called receive for {} bytes; give a send and its receive the \
             same size",
            self.bytes
        );
        Error::new(ErrorKind::InvalidUsage, message).blaming(self.peer)
    }
}

impl fmt::Display for Lane {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (bytes, peer) = (self.bytes, self.peer);
        match self.direction {
            Direction::Send => write!(f, "a send of {bytes} bytes to rank {peer}"),
            Direction::Receive => write!(f, "a receive of {bytes} bytes from rank {peer}"),
        }
    }
}
