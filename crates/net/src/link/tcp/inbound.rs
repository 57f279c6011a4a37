//! The decoder: turns one peer's streams into events, and puts its writes in place.

use std::ops::Range;

use rustix::io::Errno;

use super::frame::{self, FRAME_BYTES, Frame, MOST_STREAMS};
use crate::link::{Event, MESSAGE_BYTES, Region};

/// Frames are read through a buffer, so that a small one takes one system call. Longer data goes straight to its place.
const BUFFER_BYTES: usize = 16 << 10;
const _: () = assert!(FRAME_BYTES + MESSAGE_BYTES <= BUFFER_BYTES);

/// The ranges that peers may write to, by their addresses. A region's base is not used.
pub(super) type Regions = Vec<(Region, usize)>;

/// Reads what has arrived on a stream, and gives 0 if that is nothing.
pub(super) trait Read: FnMut(usize, &mut [u8]) -> Result<usize, Errno> {}
impl<F: FnMut(usize, &mut [u8]) -> Result<usize, Errno>> Read for F {}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Fault {
    Broken(Errno),
    Garbled,
    OutOfRange { offset: u64, bytes: u64 },
}

pub(super) struct Inbound {
    peer: usize,
    buffer: Box<[u8]>,
    /// What has been read into the buffer and not yet decoded.
    unread: Range<usize>,
    arriving: Option<Arriving>,
    pub has_said_farewell: bool,
}

/// A write of which some is missing.
struct Arriving {
    key: u32,
    offset: u64,
    bytes: u64,
    word: u16,
    /// By stream.
    missing: [Range<usize>; MOST_STREAMS],
}

impl Inbound {
    pub fn new(peer: usize) -> Self {
        Self {
            peer,
            buffer: vec![0; BUFFER_BYTES].into(),
            unread: 0..0,
            arriving: None,
            has_said_farewell: false,
        }
    }

    /// Whether the decoder can go on only with bytes from `stream`.
    #[inline]
    pub fn awaits(&self, stream: usize) -> bool {
        match &self.arriving {
            Some(arriving) => !arriving.missing[stream].is_empty(),
            None => stream == 0 && !self.has_said_farewell,
        }
    }

    /// Reads once from each stream that it awaits, decodes all that it can, and says whether anything came.
    ///
    /// # Safety
    /// The regions must be writable.
    #[inline]
    pub unsafe fn advance(
        &mut self,
        mut read: impl Read,
        regions: &Regions,
        each: &mut dyn FnMut(Event<'_>),
    ) -> Result<bool, Fault> {
        let mut has_moved = false;
        if self.arriving.is_none() && !self.has_said_farewell {
            self.buffer.copy_within(self.unread.clone(), 0);
            self.unread = 0..self.unread.len();
            let bytes = read(0, &mut self.buffer[self.unread.end..]).map_err(Fault::Broken)?;
            if bytes == 0 {
                return Ok(false);
            }
            (self.unread.end, has_moved) = (self.unread.end + bytes, true);
        }
        while self.arriving.is_some() || self.decode_frame(each)? {
            let Some(Arriving { key, offset, bytes, word, missing }) = &mut self.arriving else { continue };
            // It is looked up each time, since the region may have been deregistered in between.
            let is_target = |(region, _): &&(Region, usize)| {
                region.key == u64::from(*key) && region.holds(*offset, *bytes)
            };
            let &(_, address) =
                regions.iter().find(is_target).ok_or(Fault::OutOfRange { offset: *offset, bytes: *bytes })?;
            for (stream, missing) in
                missing.iter_mut().enumerate().filter(|(_, missing)| missing.start < missing.end)
            {
                let start = std::ptr::with_exposed_provenance_mut(address + *offset as usize + missing.start);
                // SAFETY: the stripe lies within the write, and the write within a region.
                let target = unsafe { std::slice::from_raw_parts_mut(start, missing.len()) };
                let mut filled = if stream == 0 { target.len().min(self.unread.len()) } else { 0 };
                target[..filled].copy_from_slice(&self.buffer[self.unread.start..][..filled]);
                self.unread.start += filled;
                if filled < target.len() {
                    filled += read(stream, &mut target[filled..]).map_err(Fault::Broken)?;
                }
                missing.start += filled;
                has_moved |= filled > 0;
            }
            if !missing.iter().all(Range::is_empty) {
                break;
            }
            each(Event::Written { peer: self.peer, word: *word });
            self.arriving = None;
        }
        Ok(has_moved)
    }

    /// Says whether the buffer held a frame.
    #[inline]
    fn decode_frame(&mut self, each: &mut dyn FnMut(Event<'_>)) -> Result<bool, Fault> {
        let unread = &self.buffer[self.unread.clone()];
        let Some((frame, rest)) = unread.split_first_chunk().filter(|_| !self.has_said_farewell) else {
            return Ok(false);
        };
        match Frame::decode(frame).ok_or(Fault::Garbled)? {
            Frame::Write { key, offset, bytes, stripes, word } => {
                let missing =
                    std::array::from_fn(|stream| frame::stripe(bytes as usize, stripes.into(), stream));
                self.arriving = Some(Arriving { key, offset, bytes, word, missing });
            }
            Frame::Message { bytes } => {
                let Some(message) = rest.get(..bytes) else { return Ok(false) };
                each(Event::Message { peer: self.peer, bytes: message });
                self.unread.start += bytes;
            }
            Frame::Farewell => self.has_said_farewell = true,
        }
        self.unread.start += FRAME_BYTES;
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use fastrand::Rng;

    use super::*;

    const GUARD: usize = 64;
    const ROOM: usize = 40_000;

    type Streams = [VecDeque<u8>; MOST_STREAMS];

    #[derive(Debug, PartialEq)]
    struct Outcome {
        /// A write's word, or a message.
        events: Vec<Result<u16, Vec<u8>>>,
        memory: Vec<u8>,
    }

    fn traffic(random: &mut Rng) -> (Streams, Outcome) {
        let (mut streams, mut sent) = (Streams::default(), Outcome { events: vec![], memory: vec![0; ROOM] });
        for _ in 0..random.usize(1..8) {
            let (is_write, scale) = (random.bool(), random.u32(..12));
            let mut data = vec![0; random.usize(..=if is_write { ROOM } else { MESSAGE_BYTES } >> scale)];
            random.fill(&mut data);
            let (offset, stripes, word) =
                (random.usize(..=ROOM - data.len()), random.u8(1..=4), random.u16(..));
            if is_write {
                let frame =
                    Frame::Write { key: 7, offset: offset as u64, bytes: data.len() as u64, stripes, word };
                streams[0].extend(frame.encode());
                for (index, stream) in streams.iter_mut().enumerate() {
                    stream.extend(&data[frame::stripe(data.len(), stripes.into(), index)]);
                }
                sent.memory[offset..][..data.len()].copy_from_slice(&data);
            } else {
                streams[0].extend(Frame::Message { bytes: data.len() }.encode().iter().chain(&data));
            }
            sent.events.push(if is_write { Ok(word) } else { Err(data) });
        }
        streams[0].extend(Frame::Farewell.encode());
        (streams, sent)
    }

    /// Hands the decoder the streams in random pieces, and panics if it writes outside the region.
    fn decode(mut streams: Streams, random: &mut Rng) -> Result<Outcome, Fault> {
        let (mut memory, mut events, mut inbound) = (vec![0; ROOM + 2 * GUARD], vec![], Inbound::new(3));
        let address = memory.as_mut_ptr().expose_provenance() + GUARD;
        let regions = vec![(Region { key: 7, base: 0, bytes: ROOM as u64 }, address)];
        let mut read = |stream: usize, into: &mut [u8]| {
            assert!(!into.is_empty());
            let most = (ROOM >> random.u32(..17)).min(into.len());
            match streams[stream].is_empty() {
                true => Err(Errno::CONNRESET),
                false => Ok(std::io::Read::read(&mut streams[stream], &mut into[..most]).unwrap()),
            }
        };
        let mut note = |event: Event<'_>| match event {
            Event::Written { peer: 3, word } => events.push(Ok(word)),
            Event::Message { peer: 3, bytes } => events.push(Err(bytes.to_vec())),
            _ => panic!("{event:?}"),
        };
        let mut outcome = Ok(true);
        while outcome.is_ok() && !inbound.has_said_farewell {
            // SAFETY: the region lies in `memory`.
            outcome = unsafe { inbound.advance(&mut read, &regions, &mut note) };
        }
        assert!(memory[..GUARD].iter().chain(&memory[GUARD + ROOM..]).all(|&byte| byte == 0));
        outcome.map(|_| Outcome { events, memory: memory[GUARD..][..ROOM].to_vec() })
    }

    #[test]
    fn traffic_arrives_whole_however_it_is_cut() {
        for seed in 0..1000 {
            let random = &mut Rng::with_seed(seed);
            let (streams, sent) = traffic(random);
            assert!(decode(streams, random) == Ok(sent), "seed {seed}");
        }
    }

    #[test]
    fn damaged_traffic_stays_inside_the_region() {
        let mut faults = [0; 3];
        for seed in 0..5000 {
            let random = &mut Rng::with_seed(seed);
            let (mut streams, _) = traffic(random);
            for _ in 0..random.usize(1..4) {
                let reach = if random.bool() { FRAME_BYTES } else { streams[0].len() };
                streams[0][random.usize(..reach)] = [random.u8(..), random.u8(..5), 0xff][random.usize(..3)];
            }
            match decode(streams, random) {
                Ok(_) => {}
                Err(Fault::Broken(_)) => faults[0] += 1,
                Err(Fault::Garbled) => faults[1] += 1,
                Err(Fault::OutOfRange { .. }) => faults[2] += 1,
            }
        }
        assert!(faults.iter().all(|&count| count > 10), "{faults:?}");
    }

    #[test]
    fn a_write_must_lie_wholly_in_its_region() {
        for (key, offset, bytes) in
            [(7, ROOM as u64, 1), (7, 1, ROOM as u64), (7, u64::MAX, 2), (7, 2, u64::MAX), (8, 0, 0)]
        {
            let mut streams = Streams::default();
            streams[0].extend(
                Frame::Write { key, offset, bytes, stripes: 1, word: 0 }.encode().iter().chain(&[1; 64]),
            );
            assert_eq!(decode(streams, &mut Rng::with_seed(0)), Err(Fault::OutOfRange { offset, bytes }));
        }
    }
}
