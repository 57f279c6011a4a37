//! What travels over a peer's streams.
//!
//! The first stream carries *frames*: 24 bytes that say what follows, and then that. A long write is cut into
//! *stripes*, of which the first follows its frame and each other has a stream to itself.

use std::ops::Range;

use crate::link::{HEAD_BYTES, MESSAGE_BYTES};
use unisono_bootstrap::first_bytes;

pub(super) const FRAME_BYTES: usize = 24;
pub(super) const MOST_STREAMS: usize = 4;

/// A shorter stripe is not worth its system calls.
pub(super) const SHORTEST_STRIPE: usize = 64 << 10;
const _: () = assert!(HEAD_BYTES <= SHORTEST_STRIPE);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Frame {
    Write {
        key: u32,
        offset: u64,
        bytes: u64,
        stripes: u8,
        word: u16,
    },
    Message {
        bytes: usize,
    },
    /// Nothing follows. A stream that ends without this has broken.
    Farewell,
}

impl Frame {
    #[inline]
    pub fn encode(self) -> [u8; FRAME_BYTES] {
        let (kind, stripes, word, key, offset, bytes) = match self {
            Self::Write { key, offset, bytes, stripes, word } => (1, stripes, word, key, offset, bytes),
            Self::Message { bytes } => (2, 0, 0, 0, 0, bytes as u64),
            Self::Farewell => (3, 0, 0, 0, 0, 0),
        };
        let mut frame = [0; FRAME_BYTES];
        frame[..2].copy_from_slice(&[kind, stripes]);
        frame[2..4].copy_from_slice(&word.to_le_bytes());
        frame[4..8].copy_from_slice(&key.to_le_bytes());
        frame[8..16].copy_from_slice(&offset.to_le_bytes());
        frame[16..].copy_from_slice(&bytes.to_le_bytes());
        frame
    }

    /// `None` for bytes that no rank sends.
    #[inline]
    pub fn decode(frame: &[u8; FRAME_BYTES]) -> Option<Self> {
        let [offset, bytes] = [8, 16].map(|start| u64::from_le_bytes(first_bytes(&frame[start..])));
        let (word, key) =
            (u16::from_le_bytes(first_bytes(&frame[2..])), u32::from_le_bytes(first_bytes(&frame[4..])));
        match (frame[0], frame[1]) {
            (1, stripes) if (1..=MOST_STREAMS).contains(&stripes.into()) => {
                Some(Self::Write { key, offset, bytes, stripes, word })
            }
            (2, 0) if bytes <= MESSAGE_BYTES as u64 => Some(Self::Message { bytes: bytes as usize }),
            (3, 0) => Some(Self::Farewell),
            _ => None,
        }
    }
}

/// The part of a write of `bytes` that a stream carries. It is empty past the last stripe.
#[inline]
pub(super) fn stripe(bytes: usize, stripes: usize, stream: usize) -> Range<usize> {
    let length = bytes.div_ceil(stripes);
    length.saturating_mul(stream).min(bytes)..length.saturating_mul(stream + 1).min(bytes)
}
