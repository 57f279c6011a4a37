//! The decoder: takes one stream's frames apart, and puts its writes in place.

use std::io::IoSliceMut;
use std::ops::Range;

use rustix::io::{Errno, Result};

use super::frame::{FAREWELL, FRAME_BYTES, Frame, MESSAGE, STRIPE, VOID, WHOLE};

/// Frames are read through a buffer, so that a small one takes one system call. Longer data goes straight to its place.
const BUFFER_BYTES: usize = 17 << 10;
/// A connection's longest eager message then takes one system call.
pub const MESSAGE_BYTES: usize = BUFFER_BYTES - FRAME_BYTES;

/// Takes what the decoder finds.
pub trait Receiver {
    /// Where a stripe goes, or `None` if it is skipped. It is asked again for each part, since a region may go away.
    fn target(&mut self, frame: &Frame) -> Option<&mut [u8]>;

    /// A stripe is in place, or a message has come.
    fn arrive(&mut self, frame: &Frame, message: &[u8]);
}

pub struct Inbound {
    buffer: Box<[u8]>,
    /// What has been read into the buffer and not yet decoded.
    unread: Range<usize>,
    /// A stripe, and how many of its bytes have come.
    arriving: Option<(Frame, u64)>,
    pub has_said_farewell: bool,
}

impl Inbound {
    pub fn new() -> Self {
        Self { buffer: vec![0; BUFFER_BYTES].into(), unread: 0..0, arriving: None, has_said_farewell: false }
    }

    /// Reads once and decodes all that it can. It gives how much came, and whether there was room for more.
    #[inline]
    pub fn advance(
        &mut self,
        read: impl FnOnce(&mut [IoSliceMut<'_>]) -> Result<usize>,
        receiver: &mut impl Receiver,
    ) -> Result<(usize, bool)> {
        self.buffer.copy_within(self.unread.clone(), 0);
        self.unread = 0..self.unread.len();
        // While a stripe lacks bytes, the buffer is empty.
        let missing =
            self.arriving.and_then(|(frame, filled)| receiver.target(&frame)?.get_mut(filled as usize..));
        let missing = missing.unwrap_or_default();
        let direct = missing.len();
        let mut rooms = [missing, &mut self.buffer[self.unread.end..]].map(IoSliceMut::new);
        let bytes = read(&mut rooms[usize::from(direct == 0)..])?;
        if let Some((_, filled)) = &mut self.arriving {
            *filled += bytes.min(direct) as u64;
        }
        self.unread.end += bytes.saturating_sub(direct);
        while !self.has_said_farewell && self.decode(receiver)? {}
        Ok((bytes, self.unread.end < BUFFER_BYTES))
    }

    /// Takes one step, and says whether the buffer held enough for it.
    #[inline]
    fn decode(&mut self, receiver: &mut impl Receiver) -> Result<bool> {
        let unread = &self.buffer[self.unread.clone()];
        if let Some((frame, filled)) = &mut self.arriving {
            let (part, rest) = unread.split_at((frame.bytes - *filled).min(unread.len() as u64) as usize);
            if !part.is_empty()
                && let Some(target) = receiver.target(frame)
            {
                target[*filled as usize..][..part.len()].copy_from_slice(part);
            }
            *filled += part.len() as u64;
            self.unread.start += part.len();
            match rest.first() {
                None => return Ok(false),
                Some(&WHOLE) if receiver.target(frame).is_some() => receiver.arrive(frame, &[]),
                Some(&(WHOLE | VOID)) => {}
                Some(_) => return Err(Errno::BADMSG),
            }
            self.unread.start += 1;
            self.arriving = None;
            return Ok(true);
        }
        let Some((frame, rest)) = unread.split_at_checked(FRAME_BYTES) else { return Ok(false) };
        let frame: Frame = bytemuck::pod_read_unaligned(frame);
        match frame.kind {
            STRIPE => self.arriving = Some((frame, 0)),
            MESSAGE if frame.bytes <= MESSAGE_BYTES as u64 && frame.stripes == 1 => {
                let Some(message) = rest.get(..frame.bytes as usize) else { return Ok(false) };
                receiver.arrive(&frame, message);
                self.unread.start += message.len();
            }
            FAREWELL => self.has_said_farewell = true,
            _ => return Err(Errno::BADMSG),
        }
        self.unread.start += FRAME_BYTES;
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;
    use std::io::{IoSlice, Read};

    use fastrand::Rng;

    use super::super::outbound::{Origin, Outbound};
    use super::*;

    const ROOM: usize = 40_000;
    /// The link that fails in the middle of its traffic.
    const FAILING: u32 = 1;

    /// Each frame that has arrived, with the bytes that it had brought by then.
    struct Log {
        memory: Vec<u8>,
        arrivals: Vec<(Frame, Vec<u8>)>,
    }

    impl Receiver for Log {
        fn target(&mut self, frame: &Frame) -> Option<&mut [u8]> {
            self.memory.get_mut(frame.offset as usize..)?.get_mut(..frame.bytes as usize)
        }

        fn arrive(&mut self, frame: &Frame, message: &[u8]) {
            let bytes = if frame.kind == STRIPE { self.target(frame).unwrap() } else { message }.to_vec();
            self.arrivals.push((*frame, bytes));
        }
    }

    /// Two links share a stream that takes random amounts. One's sources are spoilt as soon as it has failed.
    fn traffic(random: &mut Rng) -> (VecDeque<u8>, Vec<(Frame, Vec<u8>)>) {
        let draw = |number| {
            let (kind, longest) = if random.bool() { (STRIPE, ROOM) } else { (MESSAGE, MESSAGE_BYTES) };
            let scale = random.u32(..8);
            let mut data = vec![0; random.usize(..=longest >> scale)];
            random.fill(&mut data);
            let (offset, bytes) = (random.usize(..=ROOM - data.len()) as u64, data.len() as u64);
            (
                Frame { kind, stripes: 1, link: random.u32(..2), number, offset, bytes, ..Frame::default() },
                data,
            )
        };
        let sent: Vec<_> = (0..8).map(draw).collect();
        let (mut sources, mut outbound, mut wire) = (sent.clone(), Outbound::default(), VecDeque::new());
        for (frame, data) in &sources {
            let origin = Origin { link: frame.link, peer: 0, number: frame.number };
            match frame.kind {
                // SAFETY: the sources stay until the end.
                STRIPE => unsafe { outbound.push_stripe(origin, frame, &[], data.as_ptr()) },
                _ => outbound.push(origin, frame, data),
            }
        }
        outbound.push(Origin::default(), &Frame { kind: FAREWELL, ..Frame::default() }, &[]);
        let mut fuse = random.i32(1..20);
        while !outbound.is_empty() {
            let link = random.u32(..2);
            let write = |slices: &[IoSlice<'_>]| {
                let before = wire.len();
                wire.extend(slices.iter().flat_map(|slice| slice.iter()).take(ROOM >> random.u32(..17)));
                Ok(wire.len() - before)
            };
            outbound.flush(link, write, |_| {}).unwrap();
            fuse -= 1;
            if fuse == 0 {
                outbound.cancel(|origin| origin.link == FAILING);
                sources
                    .iter_mut()
                    .filter(|(frame, _)| frame.link == FAILING)
                    .for_each(|(_, data)| data.fill(0xee));
            }
        }
        (wire, sent)
    }

    /// Hands the decoder the stream in random pieces.
    fn decode(mut wire: VecDeque<u8>, random: &mut Rng) -> Result<Vec<(Frame, Vec<u8>)>> {
        let (mut inbound, mut log) = (Inbound::new(), Log { memory: vec![0; ROOM], arrivals: vec![] });
        while !inbound.has_said_farewell {
            let read = |rooms: &mut [IoSliceMut<'_>]| {
                assert!(rooms.iter().all(|room| !room.is_empty()));
                let mut source = (&mut wire).take(ROOM as u64 >> random.u32(..16));
                let mut fill = |room: &mut IoSliceMut<'_>| {
                    std::io::copy(&mut (&mut source).take(room.len() as u64), &mut &mut **room)
                };
                let bytes = rooms.iter_mut().map(|room| fill(room).unwrap() as usize).sum();
                if bytes == 0 { Err(Errno::CONNRESET) } else { Ok(bytes) }
            };
            inbound.advance(read, &mut log)?;
        }
        Ok(log.arrivals)
    }

    #[test]
    fn traffic_arrives_whole_however_it_is_cut_and_a_failed_link_spoils_nothing() {
        let mut lost = 0;
        for seed in 0..500 {
            let random = &mut Rng::with_seed(seed);
            let (wire, mut sent) = traffic(random);
            let arrivals = decode(wire, random).unwrap();
            sent.retain(|(frame, _)| {
                frame.link != FAILING || arrivals.iter().any(|(arrived, _)| arrived == frame)
            });
            assert!(arrivals == sent, "seed {seed}");
            lost += 8 - sent.len();
        }
        assert!(lost > 100, "{lost}");
    }

    #[test]
    fn damaged_traffic_is_an_error_or_stays_inside_the_region() {
        let mut outcomes = Vec::new();
        for seed in 0..1500 {
            let random = &mut Rng::with_seed(seed);
            let (mut wire, _) = traffic(random);
            for _ in 0..random.usize(1..4) {
                let reach = if random.bool() { FRAME_BYTES } else { wire.len() };
                wire[random.usize(..reach)] = [random.u8(..), random.u8(..5), 0xff][random.usize(..3)];
            }
            outcomes.push(decode(wire, random).map(drop));
        }
        for expected in [Ok(()), Err(Errno::BADMSG), Err(Errno::CONNRESET)] {
            assert!(outcomes.iter().filter(|&&outcome| outcome == expected).count() > 10, "{expected:?}");
        }
    }
}
