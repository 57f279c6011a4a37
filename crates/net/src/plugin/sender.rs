//! What a link has on its way to one peer.

use std::collections::VecDeque;
use std::sync::Arc;

use unisono_bootstrap::Result;

use super::abi::Handle;
use super::connection::{Buffer, Connection, Context, Request, Slots};
use super::header::{
    DATA, HEADER_BYTES, HEADERS, Header, INLINE_BYTES, INLINE_WRITE, MESSAGE, ON_GPU, PIECE,
};

/// A source that is not registered is copied through slots of this size.
const PIECE_BYTES: usize = 64 << 10;

/// What is left of a write, or a message.
pub struct Waiting {
    /// Its kind is that of a message, or else not yet chosen.
    pub header: Header,
    /// A write's head, or the message.
    pub own: Vec<u8>,
    pub source: *const u8,
    pub bytes: usize,
    /// The memory that holds the source, if it is registered.
    pub registered: Option<Buffer>,
}

#[derive(Default)]
pub struct Sender {
    pub lanes: [Lane; 2],
    pub waiting: VecDeque<Waiting>,
    /// Each unreported write's word, and how many transfers of data must be done before its source is free.
    unsent: VecDeque<(u16, u64)>,
}

#[derive(Default)]
pub struct Lane {
    /// Before the slots, which it uses.
    pub connection: Option<Connection>,
    /// The peer's, until the connection is made.
    pub handle: Option<Box<Handle>>,
    pub is_requested: bool,
    slots: Option<Slots>,
    /// The transfers that are not done, and the requests of the first of them.
    transfers: VecDeque<Buffer>,
    requests: VecDeque<Request>,
    done: u64,
}

impl Sender {
    pub fn is_flushed(&self) -> bool {
        self.waiting.is_empty() && self.lanes.iter().all(|lane| lane.transfers.is_empty())
    }

    /// Says whether anything moved. Only the link's user may have sources read.
    pub fn advance(&mut self, context: &Arc<Context>, reads_sources: bool) -> Result<bool> {
        let mut has_moved = false;
        while self.lanes.iter().all(|lane| lane.transfers.len() < Slots::COUNT)
            && self.waiting.front().is_some_and(|waiting| reads_sources || waiting.bytes == 0)
        {
            self.cut(context.device.longest_transfer)?;
            has_moved = true;
        }
        self.lanes.iter_mut().try_fold(has_moved, |any, lane| Ok(any | lane.advance(context)?))
    }

    /// Turns the first that waits, or its next piece, into transfers.
    fn cut(&mut self, longest: usize) -> Result<()> {
        let [headers, data] = self.lanes.get_disjoint_mut([HEADERS, DATA]).expect("they differ");
        let waiting = &mut self.waiting[0];
        let slot = headers.next_slot(HEADER_BYTES + INLINE_BYTES)?;
        let (length, is_from_gpu) =
            (waiting.own.len() + waiting.bytes, waiting.registered.is_some_and(|memory| memory.is_gpu));
        let is_inline =
            length == 0 || length <= INLINE_BYTES && waiting.header.key & ON_GPU == 0 && !is_from_gpu;
        let piece = match waiting.registered {
            _ if is_inline => waiting.copy_to(slot.part(slot.offset + HEADER_BYTES, INLINE_BYTES), true),
            Some(memory) if waiting.own.is_empty() => {
                let piece =
                    memory.part(waiting.source.addr() - memory.address.addr(), waiting.bytes.min(longest));
                waiting.skip(piece.bytes);
                piece
            }
            registered => {
                let room = data.next_slot(PIECE_BYTES)?;
                waiting.copy_to(room.part(room.offset, PIECE_BYTES.min(longest)), registered.is_none())
            }
        };
        let is_last = waiting.own.is_empty() && waiting.bytes == 0;
        let kind = if waiting.header.kind == MESSAGE {
            MESSAGE
        } else if is_inline {
            INLINE_WRITE
        } else {
            PIECE
        };
        let header = Header { kind, is_last: is_last.into(), bytes: piece.bytes as u64, ..waiting.header };
        // SAFETY: the slot is idle, and longer than a header.
        unsafe { slot.start().cast::<Header>().write_unaligned(header) };
        headers
            .transfers
            .push_back(slot.part(slot.offset, HEADER_BYTES + if is_inline { piece.bytes } else { 0 }));
        data.transfers.extend((!is_inline).then_some(piece));
        waiting.header.offset += piece.bytes as u64;
        if is_last {
            // Earlier pieces may be lent though the last was copied.
            let is_lent = waiting.registered.is_some();
            let needed = if is_lent { data.done + data.transfers.len() as u64 } else { 0 };
            self.unsent.extend((kind != MESSAGE).then_some((header.word, needed)));
            self.waiting.pop_front();
        }
        Ok(())
    }

    /// Reports the oldest write by its word, if its source is free.
    pub fn next_sent(&mut self) -> Option<u16> {
        let &(word, _) = self.unsent.front().filter(|(_, needed)| *needed <= self.lanes[DATA].done)?;
        self.unsent.pop_front().map(|_| word)
    }

    /// Gives up all that is on its way, for a peer that has left.
    pub fn discard(&mut self) {
        let writes = self.waiting.drain(..).filter(|waiting| waiting.header.kind != MESSAGE);
        self.unsent.extend(writes.map(|waiting| (waiting.header.word, 0)));
        for lane in &mut self.lanes {
            lane.done += lane.transfers.drain(..).len() as u64;
        }
    }
}

impl Waiting {
    fn skip(&mut self, bytes: usize) {
        (self.source, self.bytes) = (self.source.wrapping_add(bytes), self.bytes - bytes);
    }

    /// Moves its own bytes to `room`, and perhaps what fits of its source. It gives the part that it has filled.
    fn copy_to(&mut self, room: Buffer, reads_source: bool) -> Buffer {
        let own = self.own.len();
        let taken = if reads_source { self.bytes.min(room.bytes - own) } else { 0 };
        // SAFETY: the room is an idle slot, and the user keeps the source until it hears that it was sent.
        unsafe {
            room.start().copy_from_nonoverlapping(self.own.as_ptr(), own);
            room.start().add(own).copy_from_nonoverlapping(self.source, taken);
        }
        self.own.clear();
        self.skip(taken);
        room.part(room.offset, own + taken)
    }
}

impl Lane {
    /// Whether the peer must now be asked to listen.
    pub fn is_wanted(&self) -> bool {
        !self.is_requested && !self.transfers.is_empty()
    }

    fn next_slot(&mut self, bytes: usize) -> Result<Buffer> {
        let slots = self.slots.take().map_or_else(|| Slots::new(bytes), Ok)?;
        Ok(self.slots.insert(slots).slot(self.done + self.transfers.len() as u64))
    }

    fn advance(&mut self, context: &Arc<Context>) -> Result<bool> {
        if let Some(handle) = &mut self.handle {
            self.connection = context.connect(handle)?;
            self.handle.take_if(|_| self.connection.is_some());
        }
        let Some(connection) = &mut self.connection else { return Ok(false) };
        let before = (self.done, self.requests.len());
        // SAFETY: slots outlive the connection, regions are deregistered from it, and neither is reused too early.
        unsafe {
            while let Some(buffer) = self.transfers.get(self.requests.len())
                && let Some(request) = connection.transfer(buffer)?
            {
                self.requests.push_back(request);
            }
            while let Some(&request) = self.requests.front()
                && connection.test(request)?.is_some()
            {
                self.requests.pop_front();
                self.transfers.pop_front();
                self.done += 1;
            }
        }
        Ok(before != (self.done, self.requests.len()))
    }
}
