//! Passes sends and receives through the pipes, in pieces that each say how long the whole is.

use unisono_bootstrap::{Result, Session};
use unisono_numeric::{Sink, copy};
use unisono_plan::{Direction, Transfer};

use super::pipes::{Pipe, Pipes, Reservation, TRANSFERS};
use super::ring::{HEAD, Label};
use crate::transfers::{Carrier, Lane, Passage, Transfers};

pub(super) struct Progress {
    address: u64,
    /// `None` once the last piece has passed. Even an empty transfer has one.
    passed: Option<u64>,
    /// For the next piece of a send.
    reservation: Option<Reservation>,
}

impl Passage for Progress {
    fn new(transfer: &Transfer) -> Self {
        Self { address: transfer.address, passed: Some(0), reservation: None }
    }

    fn is_done(&self) -> bool {
        self.passed.is_none()
    }
}

/// # Safety
/// As for [`Transfers::run`].
pub(super) unsafe fn run(
    transfers: &mut Transfers<Progress>,
    pipes: &mut Pipes,
    group: &[Transfer],
    streaming_bytes: u64,
) -> Result<()> {
    // SAFETY: the caller's promise is passed on, and the buffers are in use until the link has settled.
    unsafe { transfers.run(pipes, group, streaming_bytes) }?;
    pipes.settle(&"the end of a group of sends")
}

impl Carrier for Pipes {
    type Passage = Progress;

    fn session(&self) -> &Session {
        &self.session
    }

    unsafe fn advance(&mut self, lane: &mut Lane<Progress>, streaming: bool) -> Result<bool> {
        let (pipe, progress) = (Pipe { peer: lane.peer, lane: TRANSFERS }, &mut lane.passage);
        let passed = progress.passed.expect("a lane that is done is not advanced");
        let bytes = (lane.bytes - passed).min(self.rings[TRANSFERS].most as u64) as usize;
        let piece = (progress.address + passed) as *mut u8;
        let copy_piece = |from: *const u8, address, streaming| {
            if bytes > 0 {
                // SAFETY: the piece lies in the caller's buffer, and the parcel is as long.
                unsafe { copy(from, &[Sink { address, partial: false, streaming }], bytes) };
            }
        };
        if lane.direction == Direction::Send {
            let label = Label { words: [lane.bytes, 0], ..Label::default() };
            let reservation =
                progress.reservation.map_or_else(|| self.reserve(pipe, label, bytes, HEAD + bytes), Ok)?;
            progress.reservation = Some(reservation).filter(|reservation| !self.has_room(reservation));
            if progress.reservation.is_some() {
                return Ok(false);
            }
            self.mapped(&reservation).into_iter().for_each(|ring| copy_piece(piece, ring, false));
            // SAFETY: there is room, and the caller vouches for the buffer.
            unsafe { self.send(&reservation, [(0, piece.cast_const(), bytes)].into_iter()) }?;
        } else if self.has_parcel(pipe) {
            let (head, data) = self.take(pipe)?;
            if head.label.words[0] != lane.bytes {
                return Err(lane.mismatch(&self.session, head.label.words[0]));
            }
            if head.bytes != bytes as u64 {
                return Err(self.garbled(pipe.peer));
            }
            copy_piece(data, piece, streaming);
            self.release(pipe, &head)?;
        } else {
            return Ok(false);
        }
        lane.passage.passed = Some(passed + bytes as u64).filter(|&passed| passed < lane.bytes);
        // Lanes in shared memory could otherwise keep the link waiting for as long as they move.
        if lane.passage.passed.is_some() {
            self.poll(Some(pipe.peer))?;
        }
        Ok(true)
    }

    fn wait(&mut self, lanes: &[Lane<Progress>], peers: &[usize]) -> Result<()> {
        let can_move = |pipes: &Self, lane: &Lane<Progress>| match &lane.passage.reservation {
            Some(reservation) => pipes.has_room(reservation),
            None => pipes.has_parcel(Pipe { peer: lane.peer, lane: TRANSFERS }),
        };
        self.until(peers, &lanes[0], |pipes| lanes.iter().any(|lane| can_move(pipes, lane)))
    }
}
