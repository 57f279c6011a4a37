//! What waits to be written to one stream.
//!
//! A write's source is read only within its own link's calls, since the link's user may free it as soon as it has failed.

use std::collections::VecDeque;
use std::io::IoSlice;

use bytemuck::bytes_of;
use rustix::io::Result;

use super::frame::{Frame, VOID, WHOLE};

/// Up to this, a copy and a plain send are quicker than a gathering one.
const LONGEST_COPIED: usize = 2048;
static FILLER: [u8; 16 << 10] = [0; 16 << 10];

/// Which of this endpoint's links has queued a frame, for which rank, and under which number.
#[derive(Clone, Copy, Default)]
pub struct Origin {
    pub link: u32,
    pub peer: usize,
    pub number: u32,
}

/// What is left of a frame: bytes of the queue's own, then bytes of the user's, and after those a last one.
#[derive(Clone, Copy)]
struct Piece {
    origin: Origin,
    own: usize,
    source: *const u8,
    borrowed: usize,
    last: Option<u8>,
    /// Whether the stream has been offered any of it.
    is_begun: bool,
}

#[derive(Default)]
pub struct Outbound {
    /// The pieces' own bytes.
    bytes: VecDeque<u8>,
    pieces: VecDeque<Piece>,
    /// How many bytes have left.
    pub written: u64,
}

// SAFETY: a source is read only for its link, whose user keeps it valid on any thread.
unsafe impl Send for Outbound {}

impl Outbound {
    /// Queues a stripe that is made of `head` and then bytes from `source`.
    ///
    /// # Safety
    /// The source must be readable in all flushes for its link, until the stripe has left or is cancelled.
    #[inline]
    pub unsafe fn push_stripe(&mut self, origin: Origin, frame: &Frame, head: &[u8], source: *const u8) {
        let bytes = frame.bytes as usize - head.len();
        if bytes > LONGEST_COPIED {
            return self.queue(origin, &[bytes_of(frame), head], source, bytes);
        }
        // SAFETY: the caller vouches for the source.
        let copied = if bytes == 0 { &[] } else { unsafe { std::slice::from_raw_parts(source, bytes) } };
        self.queue(origin, &[bytes_of(frame), head, copied, &[WHOLE]], source, 0);
    }

    #[inline]
    pub fn push(&mut self, origin: Origin, frame: &Frame, message: &[u8]) {
        self.queue(origin, &[bytes_of(frame), message], std::ptr::null(), 0);
    }

    #[inline]
    fn queue(&mut self, origin: Origin, own: &[&[u8]], source: *const u8, borrowed: usize) {
        own.iter().for_each(|&bytes| self.bytes.extend(bytes));
        let (own, last) = (own.iter().map(|bytes| bytes.len()).sum(), (borrowed > 0).then_some(WHOLE));
        self.pieces.push_back(Piece { origin, own, source, borrowed, last, is_begun: false });
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.pieces.is_empty()
    }

    /// The link whose frame comes first.
    #[inline]
    pub fn next_link(&self) -> Option<u32> {
        self.pieces.front().map(|piece| piece.origin.link)
    }

    /// Whether a flush for `link` has something to write.
    #[inline]
    pub fn is_due(&self, link: u32) -> bool {
        self.pieces
            .front()
            .is_some_and(|piece| piece.origin.link == link || piece.borrowed == 0 || piece.last == Some(VOID))
    }

    /// Gives up frames. One that has begun is filled up, and its receiver ignores it.
    pub fn cancel(&mut self, is_cancelled: impl Fn(Origin) -> bool) {
        let mut bytes = std::mem::take(&mut self.bytes);
        self.pieces.retain_mut(|piece| {
            let (own, stays) = (bytes.drain(..piece.own), piece.is_begun || !is_cancelled(piece.origin));
            self.bytes.extend(own.filter(|_| stays));
            if is_cancelled(piece.origin) && piece.borrowed > 0 {
                piece.last = Some(VOID);
            }
            stays
        });
    }

    /// Writes what the stream takes, reports each frame that has left, and says whether anything has moved.
    #[inline]
    pub fn flush(
        &mut self,
        link: u32,
        mut write: impl FnMut(&[IoSlice<'_>]) -> Result<usize>,
        mut has_left: impl FnMut(Origin),
    ) -> Result<bool> {
        let before = self.written;
        while self.is_due(link) {
            let piece = &mut self.pieces[0];
            let middle = match piece.last {
                _ if piece.borrowed == 0 => &[],
                Some(VOID) => &FILLER[..piece.borrowed.min(FILLER.len())],
                // SAFETY: the source is this link's, and valid until it has been reported, which comes after this.
                _ => unsafe { std::slice::from_raw_parts(piece.source, piece.borrowed) },
            };
            let last = piece.last.filter(|_| middle.len() == piece.borrowed);
            let slices = [&self.bytes.make_contiguous()[..piece.own], middle, last.as_slice()];
            let (offered, count) =
                (slices.iter().map(|slice| slice.len()).sum(), if piece.last.is_some() { 3 } else { 1 });
            piece.is_begun = true;
            let sent = write(&slices.map(IoSlice::new)[..count])?;
            self.written += sent as u64;
            if sent >= piece.own + piece.borrowed + piece.last.as_slice().len() {
                self.bytes.drain(..piece.own);
                has_left(piece.origin);
                self.pieces.pop_front();
                continue;
            }
            let own = sent.min(piece.own);
            self.bytes.drain(..own);
            piece.own -= own;
            (piece.source, piece.borrowed) =
                (piece.source.wrapping_add(sent - own), piece.borrowed - (sent - own));
            if sent < offered {
                break;
            }
        }
        if self.pieces.is_empty() {
            // The next bytes then start at the front, and need no moving.
            self.bytes.clear();
        }
        Ok(self.written > before)
    }
}
