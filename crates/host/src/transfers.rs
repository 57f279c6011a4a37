//! Carries out a group of sends and receives, none of which holds up another peer's or the other direction's.

use std::fmt;
use std::ops::Range;

use unisono_plan::{Direction, Transfer};
use unisono_transport::{Error, ErrorKind, Result};

use crate::queue::Message;
use crate::wait::Waiter;

/// The transfers with one peer in one direction, which pass in order.
struct Lane {
    peer: usize,
    direction: Direction,
    message: Message,
    /// The transfers behind `message`, as places in the order.
    queued: Range<usize>,
}

/// Room that groups reuse, so that a repeated one allocates nothing.
#[derive(Default)]
pub(crate) struct Transfers {
    /// The group's indices, sorted by lane.
    order: Vec<usize>,
    lanes: Vec<Lane>,
    awaited: Vec<usize>,
}

impl Transfers {
    /// Receives of `streaming_bytes` or more bypass the cache.
    ///
    /// # Safety
    /// Each buffer must be valid, and no other may overlap one that receives. This rank's transfers with itself
    /// must pair up in order, with equal sizes.
    pub unsafe fn run(&mut self, waiter: &Waiter, group: &[Transfer], streaming_bytes: u64) -> Result<()> {
        let (segment, rank) = (&*waiter.segment, waiter.segment.rank);
        let own = |direction| group.iter().filter(move |own| own.peer == rank && own.direction == direction);
        for (from, to) in own(Direction::Send).zip(own(Direction::Receive)).filter(|(from, _)| from.bytes > 0)
        {
            // SAFETY: the caller vouches for both buffers.
            unsafe {
                (to.address as *mut u8)
                    .copy_from(from.address as *const u8, from.bytes.min(to.bytes) as usize)
            };
        }
        self.open_lanes(group, rank, segment.ranks);
        while !self.lanes.is_empty() {
            waiter.session.alarm().check()?;
            let mut any_moved = false;
            for lane in &mut self.lanes {
                // SAFETY: the caller vouches for the buffer.
                any_moved |= unsafe { lane.advance(waiter, streaming_bytes) }?;
            }
            self.lanes.retain_mut(|lane| {
                !lane.message.is_done()
                    || lane
                        .queued
                        .next()
                        .map(|next| lane.message = message(&group[self.order[next]]))
                        .is_some()
            });
            if !any_moved {
                self.awaited.clear();
                self.awaited.extend(self.lanes.iter().map(|lane| lane.peer));
                let can_move = |lane: &Lane| match lane.direction {
                    Direction::Send => segment.queue(rank, lane.peer).has_room(),
                    Direction::Receive => segment.queue(lane.peer, rank).has_data(),
                };
                waiter.until(&self.awaited, &self.lanes[0], || self.lanes.iter().any(can_move))?;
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
                message: message(first),
                queued,
            });
        }
        self.awaited.clear();
        self.awaited.reserve(self.lanes.len());
    }
}

fn message(transfer: &Transfer) -> Message {
    Message::new(transfer.address, transfer.bytes)
}

impl Lane {
    /// Moves one piece if it can, and says whether it did.
    unsafe fn advance(&mut self, waiter: &Waiter, streaming_bytes: u64) -> Result<bool> {
        let (segment, rank) = (&*waiter.segment, waiter.segment.rank);
        let streaming = self.message.bytes >= streaming_bytes;
        // SAFETY: this rank is at that end of the queue, and the caller vouches for the buffer.
        let moved = unsafe {
            match self.direction {
                Direction::Send => Ok(segment.queue(rank, self.peer).send(&mut self.message)),
                Direction::Receive => segment.queue(self.peer, rank).receive(&mut self.message, streaming),
            }
        };
        let moved = moved.map_err(|sent| self.mismatch(waiter, sent))?;
        if moved {
            waiter.wake(self.peer);
        }
        Ok(moved)
    }

    #[cold]
    fn mismatch(&self, waiter: &Waiter, sent: u64) -> Error {
        let [sender, receiver] = [self.peer, waiter.segment.rank].map(|rank| waiter.session.describe(rank));
        let message = format!(
            "{sender} sent {sent} bytes but {receiver} called receive for {} bytes; give a send and its receive the \
             same size",
            self.message.bytes
        );
        waiter.fail(Error::new(ErrorKind::InvalidUsage, message).blaming(self.peer))
    }
}

impl fmt::Display for Lane {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (bytes, peer) = (self.message.bytes, self.peer);
        match self.direction {
            Direction::Send => write!(f, "a send of {bytes} bytes to rank {peer}"),
            Direction::Receive => write!(f, "a receive of {bytes} bytes from rank {peer}"),
        }
    }
}
