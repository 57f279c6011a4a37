//! The queue of messages from one rank to another.
//!
//! A message is its length and then its data, and starts on a cache line. Data that does not fit in the length's
//! line starts on the next. A long message passes through in pieces.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use unisono_numeric::Sink;

use super::shared::{Apart, AtomicU64, copy};

const LINE: u64 = 64;
const LENGTH: u64 = size_of::<u64>() as u64;

/// The bytes that have passed each end, in whole lines.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Counters {
    written: Apart<AtomicU64>,
    read: Apart<AtomicU64>,
    /// The sender's last sight of `read`, which spares it a look at the receiver's line.
    seen_read: Apart<AtomicU64>,
}

/// A buffer on its way into or out of a queue.
#[derive(Clone, Copy)]
pub(crate) struct Message {
    pub address: u64,
    pub bytes: u64,
    /// How much of the queue it has passed through so far.
    passed: u64,
}

/// The part of a message that one move handles.
struct Piece {
    in_ring: *mut u8,
    in_buffer: *mut u8,
    bytes: usize,
}

impl Message {
    pub fn new(address: u64, bytes: u64) -> Self {
        Self { address, bytes, passed: 0 }
    }

    pub fn is_done(&self) -> bool {
        self.passed == self.extent()
    }

    fn data_offset(&self) -> u64 {
        if self.bytes <= LINE - LENGTH { LENGTH } else { LINE }
    }

    fn extent(&self) -> u64 {
        (self.data_offset() + self.bytes).next_multiple_of(LINE)
    }

    /// Passes through the next `room` bytes of a queue, which lie at `place`.
    fn pass(&mut self, place: *mut u8, room: u64) -> Piece {
        let skipped = self.data_offset().saturating_sub(self.passed);
        let done = self.passed + skipped - self.data_offset();
        self.passed += room;
        Piece {
            in_ring: place.wrapping_add(skipped as usize),
            in_buffer: (self.address + done) as *mut u8,
            bytes: (room - skipped).min(self.bytes - done) as usize,
        }
    }
}

pub(crate) struct Queue<'a> {
    counters: &'a Counters,
    ring: *mut u8,
    capacity: u64,
}

impl<'a> Queue<'a> {
    /// # Safety
    /// `ring` must be `capacity` bytes, a power of two, that start on a line and go with these counters alone.
    pub unsafe fn new(counters: &'a Counters, ring: *mut u8, capacity: usize) -> Self {
        Self { counters, ring, capacity: capacity as u64 }
    }

    /// For the sender.
    pub fn has_room(&self) -> bool {
        self.counters.written.0.load(Relaxed) - self.counters.read.0.load(Acquire) < self.capacity
    }

    /// For the receiver.
    pub fn has_data(&self) -> bool {
        self.counters.written.0.load(Acquire) != self.counters.read.0.load(Relaxed)
    }

    /// Writes the next piece of the message, and says whether there was room for any.
    ///
    /// # Safety
    /// The caller must be the queue's sender, and the message readable and not done.
    pub unsafe fn send(&self, message: &mut Message) -> bool {
        let Counters { written, read, seen_read } = self.counters;
        let position = written.0.load(Relaxed);
        if position - seen_read.0.load(Relaxed) > self.capacity / 2 {
            seen_read.0.store(read.0.load(Acquire), Relaxed);
        }
        let (place, room) = self.span(position, seen_read.0.load(Relaxed) + self.capacity, message);
        if room == 0 {
            return false;
        }
        // SAFETY: the receiver has left the span, and the piece lies within both it and the buffer.
        unsafe {
            if message.passed == 0 {
                place.cast::<u64>().write(message.bytes);
            }
            let piece = message.pass(place, room);
            copy(
                piece.in_buffer,
                &[Sink { address: piece.in_ring, partial: false, streaming: false }],
                piece.bytes,
            );
        }
        written.0.store(position + room, Release);
        true
    }

    /// Reads the next piece of the message, and says whether there was any. If the message that was sent has
    /// another length, it reads nothing and fails with that length.
    ///
    /// # Safety
    /// The caller must be the queue's receiver, and the message writable and not done.
    pub unsafe fn receive(&self, message: &mut Message, streaming: bool) -> Result<bool, u64> {
        let Counters { written, read, .. } = self.counters;
        let position = read.0.load(Relaxed);
        let (place, room) = self.span(position, written.0.load(Acquire), message);
        if room == 0 {
            return Ok(false);
        }
        // SAFETY: the sender has filled the span, and the piece lies within both it and the buffer.
        unsafe {
            if message.passed == 0 && place.cast::<u64>().read() != message.bytes {
                return Err(place.cast::<u64>().read());
            }
            let piece = message.pass(place, room);
            copy(piece.in_ring, &[Sink { address: piece.in_buffer, partial: false, streaming }], piece.bytes);
        }
        read.0.store(position + room, Release);
        Ok(true)
    }

    /// The next stretch of the ring for a message. It is short enough for both ends to be busy at once.
    fn span(&self, position: u64, limit: u64, message: &Message) -> (*mut u8, u64) {
        let offset = position & (self.capacity - 1);
        let wanted = (message.extent() - message.passed).min(self.capacity / 8);
        (self.ring.wrapping_add(offset as usize), wanted.min(limit - position).min(self.capacity - offset))
    }
}
