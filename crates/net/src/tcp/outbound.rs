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
/// One system call takes further frames until it has this many bytes, or has run out of slices.
const GATHERED_BYTES: usize = 256 << 10;
const MOST_SLICES: usize = 25;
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

impl Piece {
    #[inline]
    fn is_due(&self, link: u32) -> bool {
        self.origin.link == link || self.borrowed == 0 || self.last == Some(VOID)
    }

    #[inline]
    fn length(&self) -> usize {
        self.own + self.borrowed + self.last.as_slice().len()
    }
}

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
        self.pieces.front().is_some_and(|piece| piece.is_due(link))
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
            let (offered, mut sent) = self.offer(link, &mut write)?;
            let is_full = sent < offered;
            self.written += sent as u64;
            // An encrypted stream also counts what it took from an earlier offer, which may have been longer.
            while let Some(piece) = self.pieces.front_mut().filter(|_| sent > 0) {
                let own = sent.min(piece.own);
                self.bytes.drain(..own);
                let Some(rest) = sent.checked_sub(piece.length()) else {
                    (piece.own, piece.borrowed) = (piece.own - own, piece.borrowed - (sent - own));
                    piece.source = piece.source.wrapping_add(sent - own);
                    break;
                };
                has_left(piece.origin);
                (sent, _) = (rest, self.pieces.pop_front());
            }
            if is_full {
                break;
            }
        }
        if self.pieces.is_empty() {
            // The next bytes then start at the front, and need no moving.
            self.bytes.clear();
        }
        Ok(self.written > before)
    }

    /// Writes the first frames together, and gives how many bytes were offered and how many were taken.
    #[inline]
    fn offer(
        &mut self,
        link: u32,
        write: impl FnOnce(&[IoSlice<'_>]) -> Result<usize>,
    ) -> Result<(usize, usize)> {
        let (mut slices, mut count, mut offered) = ([IoSlice::new(&[]); MOST_SLICES], 0, 0);
        // Neighbours' own bytes share a slice, unless a source lies between them.
        let (mut rest, mut own) = (&*self.bytes.make_contiguous(), 0);
        for piece in self.pieces.iter_mut().take_while(|piece| piece.is_due(link)) {
            piece.is_begun = true;
            (own, offered) = (own + piece.own, offered + piece.own);
            if let Some(last) = &piece.last {
                let middle = match *last {
                    VOID => &FILLER[..piece.borrowed.min(FILLER.len())],
                    // SAFETY: any bytes are this link's source, valid until it has been reported, which comes after this.
                    _ => unsafe { std::slice::from_raw_parts(piece.source, piece.borrowed) },
                };
                let is_whole = middle.len() == piece.borrowed;
                let last = if is_whole { std::slice::from_ref(last) } else { &[] };
                slices[count..][..3].copy_from_slice(&[&rest[..own], middle, last].map(IoSlice::new));
                (rest, own, count, offered) =
                    (&rest[own..], 0, count + 3, offered + middle.len() + last.len());
                if !is_whole || count + 3 >= MOST_SLICES {
                    break;
                }
            }
            if offered >= GATHERED_BYTES {
                break;
            }
        }
        slices[count] = IoSlice::new(&rest[..own]);
        Ok((offered, write(&slices[..count + usize::from(own > 0)])?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_that_wait_together_leave_in_one_write_but_for_another_links_source() {
        let (mut outbound, source) = (Outbound::default(), [7; 2 * LONGEST_COPIED]);
        for (number, link) in (0..).zip([1, 1, 1, 2]) {
            let origin = Origin { link, peer: 0, number };
            outbound.push(origin, &Frame::default(), b"a header");
            let frame = Frame { bytes: source.len() as u64, ..Frame::default() };
            // SAFETY: the source stays until the end.
            unsafe { outbound.push_stripe(origin, &frame, &[], source.as_ptr()) };
        }
        for (link, expected) in [(1, &[0, 0, 1, 1, 2, 2, 3][..]), (2, &[3])] {
            let (mut writes, mut left) = (0, Vec::new());
            let write = |slices: &[IoSlice<'_>]| {
                writes += 1;
                Ok(slices.iter().map(|slice| slice.len()).sum())
            };
            outbound.flush(link, write, |origin| left.push(origin.number)).unwrap();
            assert_eq!((writes, &left[..]), (1, expected));
        }
    }
}
