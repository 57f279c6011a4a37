//! What waits to be written to one peer's streams.

use std::collections::VecDeque;
use std::io::IoSlice;

use rustix::io::Errno;

use super::frame::{self, Frame, MOST_STREAMS, SHORTEST_STRIPE};
use crate::link::Write;
use unisono_bootstrap::tcp::Socket;

/// Up to this, a copy and a plain send are quicker than a gathering one.
const LONGEST_COPIED: usize = 2048;

/// Bytes of the stream's own, and then bytes of the user's.
struct Piece {
    own: usize,
    source: *const u8,
    borrowed: usize,
}

#[derive(Default)]
struct Queue {
    /// The pieces' own bytes.
    bytes: VecDeque<u8>,
    pieces: VecDeque<Piece>,
    /// How many pieces have left.
    finished: u64,
}

#[derive(Default)]
pub(super) struct Outbound {
    queues: [Queue; MOST_STREAMS],
    /// Each unreported write's word, and what each queue must have finished before its source is free.
    writes: VecDeque<(u16, [u64; MOST_STREAMS])>,
}

// SAFETY: the link's user keeps the sources valid, whichever thread it moves the link to.
unsafe impl Send for Outbound {}

impl Outbound {
    pub fn stripes_for(bytes: usize, streams: usize) -> usize {
        (bytes / SHORTEST_STRIPE).clamp(1, streams.max(1))
    }

    /// # Safety
    /// The source must be readable until the write is [reported](Self::next_sent).
    #[inline]
    pub unsafe fn push_write(&mut self, write: &Write<'_>, streams: usize) {
        let (head, length) = (write.head.len(), write.head.len() + write.bytes);
        let (key, stripes) = (write.target.key as u32, Self::stripes_for(length, streams));
        let frame = Frame::Write {
            key,
            offset: write.offset,
            bytes: length as u64,
            stripes: stripes as u8,
            word: write.word,
        };
        if write.bytes <= LONGEST_COPIED {
            let start = if write.bytes == 0 { std::ptr::dangling() } else { write.source };
            // SAFETY: the caller vouches for the source.
            let source = unsafe { std::slice::from_raw_parts(start, write.bytes) };
            self.queues[0].push(&[&frame.encode(), write.head, source], write.source, 0);
        } else {
            let first = frame::stripe(length, stripes, 0).end - head;
            self.queues[0].push(&[&frame.encode(), write.head], write.source, first);
            for stream in 1..stripes {
                let stripe = frame::stripe(length, stripes, stream);
                self.queues[stream].push(&[], write.source.wrapping_add(stripe.start - head), stripe.len());
            }
        }
        let ends = self.queues.each_ref().map(|queue| queue.finished + queue.pieces.len() as u64);
        self.writes.push_back((write.word, ends));
    }

    pub fn push(&mut self, frame: Frame, message: &[u8]) {
        self.queues[0].push(&[&frame.encode(), message], std::ptr::null(), 0);
    }

    #[inline]
    pub fn is_waiting(&self, stream: usize) -> bool {
        !self.queues[stream].pieces.is_empty()
    }

    #[inline]
    pub fn is_flushed(&self) -> bool {
        !(0..MOST_STREAMS).any(|stream| self.is_waiting(stream))
    }

    /// Whether there is nothing to write or to report.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.writes.is_empty() && self.is_flushed()
    }

    /// Whether the source of the oldest write is free.
    #[inline]
    pub fn has_sent(&self) -> bool {
        let is_sent = |(_, ends): &(u16, [u64; MOST_STREAMS])| {
            self.queues.iter().zip(ends).all(|(queue, &end)| queue.finished >= end)
        };
        self.writes.front().is_some_and(is_sent)
    }

    /// Reports the oldest write by its word, if its source is free.
    #[inline]
    pub fn next_sent(&mut self) -> Option<u16> {
        self.has_sent().then(|| self.writes.pop_front())?.map(|(word, _)| word)
    }

    /// Gives up all that waits, for a peer that is gone.
    pub fn discard(&mut self) {
        for queue in &mut self.queues {
            *queue = Queue { finished: queue.finished + queue.pieces.len() as u64, ..Queue::default() };
        }
    }

    /// Writes what the socket takes, and says whether that was anything.
    #[inline]
    pub fn flush(&mut self, stream: usize, socket: &Socket) -> Result<bool, Errno> {
        let (queue, mut has_moved) = (&mut self.queues[stream], false);
        while let Some(piece) = queue.pieces.front_mut() {
            let own = &queue.bytes.make_contiguous()[..piece.own];
            let sent = if piece.borrowed == 0 {
                socket.write(own)?
            } else {
                // SAFETY: the source is valid until its write has been reported, which comes after this.
                let parts = [own, unsafe { std::slice::from_raw_parts(piece.source, piece.borrowed) }]
                    .map(IoSlice::new);
                socket.write_vectored(&parts)?
            };
            let own = sent.min(piece.own);
            queue.bytes.drain(..own);
            *piece = Piece {
                own: piece.own - own,
                source: piece.source.wrapping_add(sent - own),
                borrowed: piece.borrowed - (sent - own),
            };
            has_moved |= sent > 0;
            if piece.own + piece.borrowed > 0 {
                break;
            }
            queue.pieces.pop_front();
            queue.finished += 1;
        }
        if queue.pieces.is_empty() {
            // The next bytes then start at the front, and need no moving.
            queue.bytes.clear();
        }
        Ok(has_moved)
    }
}

impl Queue {
    #[inline]
    fn push(&mut self, own: &[&[u8]], source: *const u8, borrowed: usize) {
        own.iter().for_each(|&bytes| self.bytes.extend(bytes));
        self.pieces.push_back(Piece { own: own.iter().map(|bytes| bytes.len()).sum(), source, borrowed });
    }
}
