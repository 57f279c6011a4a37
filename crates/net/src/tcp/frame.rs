//! What travels over a stream: a frame, the bytes that it announces, and after those of a write one more.
//!
//! A long write is cut into *stripes*, each with a frame and a stream of its own. So frames carry numbers, by which
//! the receiver restores their order.

use bytemuck::{Pod, Zeroable};

pub const FRAME_BYTES: usize = size_of::<Frame>();
pub const MOST_STREAMS: usize = 4;
/// A shorter stripe is not worth its system calls.
const SHORTEST_STRIPE: usize = 64 << 10;
const _: () = assert!(crate::link::HEAD_BYTES <= SHORTEST_STRIPE);

// A frame's kinds.
pub const STRIPE: u16 = 1;
pub const MESSAGE: u16 = 2;
/// Nothing follows. A stream that ends without this has broken.
pub const FAREWELL: u16 = 3;

// The byte after a stripe.
pub const WHOLE: u8 = 1;
/// Its sender has failed meanwhile, and has filled it up so that other communicators can go on using the stream.
pub const VOID: u8 = 2;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Frame {
    pub kind: u16,
    /// How many frames have this number.
    pub stripes: u16,
    pub word: u16,
    /// Its rank.
    pub sender: u16,
    /// The receiver's, among those of its endpoint.
    pub link: u32,
    /// Counts the sender's writes and messages to that link.
    pub number: u32,
    pub key: u64,
    pub offset: u64,
    pub bytes: u64,
}

/// How many of `streams` a write of `bytes` can use.
#[inline]
pub fn stripes_for(bytes: usize, streams: usize) -> usize {
    (bytes / SHORTEST_STRIPE).clamp(1, streams.max(1))
}
