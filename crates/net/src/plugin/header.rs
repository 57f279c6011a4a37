//! What travels over a plugin's connections, which only match sends with receives, in order.
//!
//! So a sender has two *lanes* to a peer. Receives wait in one for headers, which bring messages and short writes
//! along. The header of a longer write tells the receiver where to post a receive in the other.

use bytemuck::{Pod, Zeroable};

use crate::link::{HEAD_BYTES, MESSAGE_BYTES};

// The lanes.
pub const HEADERS: usize = 0;
pub const DATA: usize = 1;

pub const HEADER_BYTES: usize = size_of::<Header>();
/// The most that a header brings along.
pub const INLINE_BYTES: usize = HEAD_BYTES + MESSAGE_BYTES;

// A header's kinds.
pub const MESSAGE: u32 = 1;
pub const INLINE_WRITE: u32 = 2;
/// A piece of a write follows in the other lane.
pub const PIECE: u32 = 3;

/// The bit in the key of a region that is on a GPU.
pub const ON_GPU: u64 = 1;

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Header {
    pub kind: u32,
    /// 1 if it ends a write.
    pub is_last: u16,
    pub word: u16,
    pub key: u64,
    pub offset: u64,
    pub bytes: u64,
}
