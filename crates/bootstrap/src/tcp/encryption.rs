//! Encrypts a stream by the Noise protocol, under a key that both ends hold.
//!
//! Each end sends one handshake message. After that the stream is made of *records*: two Noise messages, of which
//! the first holds the length of the second. So an altered length is noticed at once, like any other altered byte.

use std::io::{IoSlice, IoSliceMut};
use std::ops::Range;

use rustix::io::Errno;
use snow::{Builder, HandshakeState, TransportState};

type Result<T, E = Errno> = std::result::Result<T, E>;

const PROTOCOL: &str = "Noise_NNpsk0_25519_AESGCM_SHA256";
const TAG_BYTES: usize = 16;
const LENGTH_BYTES: usize = size_of::<u16>() + TAG_BYTES;
const LONGEST_TEXT: usize = u16::MAX as usize - TAG_BYTES;
/// About this much is moved by one system call.
const BATCH_BYTES: usize = 4 * LONGEST_TEXT;
const LEAST_READ: usize = 16 << 10;

/// The length of either handshake message.
pub(crate) const OPENING_BYTES: usize = 32 + TAG_BYTES;

/// The caller's side of a handshake, while it waits for the reply.
pub(crate) struct Opening(Box<HandshakeState>);

/// One end of an encrypted stream.
pub(crate) struct Cipher {
    noise: TransportState,
    /// The records that are being sent, and how much text they hold.
    sealed: Vec<u8>,
    unsent: Range<usize>,
    sealed_text: usize,
    /// The text of a record that is made of several of the writer's slices.
    gathered: Vec<u8>,
    received: Vec<u8>,
    unopened: Range<usize>,
    /// That of the record's second message, once its first has been opened.
    next_length: Option<usize>,
    /// The text of a record that did not fit the reader's slice.
    opened: Vec<u8>,
    unread: Range<usize>,
}

fn builder<'a>(key: &'a [u8; 32], context: &'a [u8]) -> Result<Builder<'a>, snow::Error> {
    Builder::new(PROTOCOL.parse()?).psk(0, key)?.prologue(context)
}

impl Opening {
    /// Gives the first message. Both ends must have the same `context`.
    pub fn new(key: &[u8; 32], context: &[u8]) -> Result<(Self, [u8; OPENING_BYTES])> {
        let mut message = [0; OPENING_BYTES];
        let mut state = builder(key, context).and_then(Builder::build_initiator).map_err(|_| Errno::AGAIN)?;
        state.write_message(&[], &mut message).map_err(|_| Errno::AGAIN)?;
        Ok((Self(Box::new(state)), message))
    }

    pub fn finish(mut self, reply: &[u8]) -> Result<Cipher> {
        self.0.read_message(reply, &mut []).and_then(|_| Cipher::new(*self.0)).map_err(|_| Errno::BADMSG)
    }
}

impl Cipher {
    /// The listener's side of a handshake. It gives the reply.
    pub fn accept(key: &[u8; 32], context: &[u8], message: &[u8]) -> Result<(Self, [u8; OPENING_BYTES])> {
        let mut reply = [0; OPENING_BYTES];
        let mut respond = || {
            let mut state = builder(key, context)?.build_responder()?;
            state.read_message(message, &mut [])?;
            state.write_message(&[], &mut reply)?;
            Self::new(state)
        };
        respond().map(|cipher| (cipher, reply)).map_err(|_| Errno::BADMSG)
    }

    fn new(handshake: HandshakeState) -> Result<Self, snow::Error> {
        Ok(Self {
            noise: handshake.into_transport_mode()?,
            sealed: Vec::new(),
            unsent: 0..0,
            sealed_text: 0,
            gathered: Vec::new(),
            received: Vec::new(),
            unopened: 0..0,
            next_length: None,
            opened: Vec::new(),
            unread: 0..0,
        })
    }

    /// Has `send` move the start of `text`, and says how much of it has left.
    ///
    /// Text counts only once all of its records have left, so the writer needs no flush. But what it has offered
    /// may have been sealed already: its next write must go on with the same bytes.
    pub fn write(
        &mut self,
        text: &[IoSlice<'_>],
        send: impl FnOnce(&[u8]) -> Result<usize>,
    ) -> Result<usize> {
        if self.unsent.is_empty() {
            self.seal(text).map_err(|_| Errno::OVERFLOW)?;
        }
        self.unsent.start += send(&self.sealed[self.unsent.clone()])?;
        Ok(if self.unsent.is_empty() { self.sealed_text } else { 0 })
    }

    fn seal(&mut self, text: &[IoSlice<'_>]) -> Result<(), snow::Error> {
        (self.unsent, self.sealed_text) = (0..0, 0);
        let (mut slices, mut slice) = (text.iter(), &[][..]);
        while self.sealed_text < BATCH_BYTES {
            self.gathered.clear();
            let whole = slice.split_off(..LONGEST_TEXT);
            while whole.is_none() && self.gathered.len() < LONGEST_TEXT {
                if slice.is_empty() {
                    let Some(next) = slices.next() else { break };
                    slice = next;
                }
                let (taken, rest) = slice.split_at(slice.len().min(LONGEST_TEXT - self.gathered.len()));
                self.gathered.extend_from_slice(taken);
                slice = rest;
            }
            let record = whole.unwrap_or(&self.gathered);
            if record.is_empty() {
                break;
            }
            for message in [&(record.len() as u16).to_le_bytes(), record] {
                let room = grown(&mut self.sealed, self.unsent.end + message.len() + TAG_BYTES);
                self.unsent.end += self.noise.write_message(message, &mut room[self.unsent.end..])?;
            }
            self.sealed_text += record.len();
        }
        Ok(())
    }

    /// Fills the start of `into`, by at most one call of `receive`. Bytes that were altered give `BADMSG`.
    pub fn read(
        &mut self,
        into: &mut [IoSliceMut<'_>],
        receive: impl FnOnce(&mut [u8]) -> Result<usize>,
    ) -> Result<usize> {
        if !self.has_unread() {
            self.received.copy_within(self.unopened.clone(), 0);
            self.unopened = 0..self.unopened.len();
            let wanted = into.iter().map(|slice| slice.len()).sum::<usize>().clamp(LEAST_READ, BATCH_BYTES);
            let room = self.next_message_bytes() + wanted;
            self.unopened.end += receive(&mut grown(&mut self.received, room)[self.unopened.end..])?;
        }
        let mut filled = 0;
        for mut slice in into.iter_mut().map(|slice| &mut **slice) {
            while !slice.is_empty() {
                if !self.has_unread() {
                    return Ok(filled);
                }
                let bytes = self.open(slice).map_err(|_| Errno::BADMSG)?;
                (slice, filled) = (&mut slice[bytes..], filled + bytes);
            }
        }
        Ok(filled)
    }

    /// Whether a read can go on without new bytes from the stream.
    pub fn has_unread(&self) -> bool {
        !self.unread.is_empty() || self.unopened.len() >= self.next_message_bytes()
    }

    fn next_message_bytes(&self) -> usize {
        self.next_length.map_or(LENGTH_BYTES, |length| length + TAG_BYTES)
    }

    /// Hands over text that was left, or opens the next message.
    fn open(&mut self, into: &mut [u8]) -> Result<usize, snow::Error> {
        if !self.unread.is_empty() {
            let bytes = self.unread.len().min(into.len());
            into[..bytes].copy_from_slice(&self.opened[self.unread.start..][..bytes]);
            self.unread.start += bytes;
            return Ok(bytes);
        }
        let message = &self.received[self.unopened.start..][..self.next_message_bytes()];
        let mut filled = 0;
        if self.next_length.is_none() {
            let mut length = [0; LENGTH_BYTES];
            self.noise.read_message(message, &mut length)?;
            self.next_length = Some(u16::from_le_bytes([length[0], length[1]]).into());
        } else {
            // The library works in the place of the text, where it wants room for the tag too.
            match into.len() >= message.len() {
                true => filled = self.noise.read_message(message, into)?,
                false => {
                    self.unread =
                        0..self.noise.read_message(message, grown(&mut self.opened, message.len()))?
                }
            }
            self.next_length = None;
        }
        self.unopened.start += message.len();
        Ok(filled)
    }
}

fn grown(buffer: &mut Vec<u8>, bytes: usize) -> &mut [u8] {
    buffer.resize(buffer.len().max(bytes), 0);
    buffer
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;
    use std::io::Read;

    use fastrand::Rng;

    use super::*;

    fn connect() -> (Cipher, Cipher) {
        let (opening, message) = Opening::new(&[1; 32], b"context").unwrap();
        let (listener, reply) = Cipher::accept(&[1; 32], b"context", &message).unwrap();
        (opening.finish(&reply).unwrap(), listener)
    }

    /// The stream takes random amounts.
    fn encrypt(cipher: &mut Cipher, mut text: &[u8], random: &mut Rng) -> VecDeque<u8> {
        let mut wire = VecDeque::new();
        while !text.is_empty() {
            let (first, second) = text.split_at(random.usize(..=text.len()) >> random.u32(..16));
            let send = |bytes: &[u8]| {
                let taken = bytes.len().min(500_000 >> random.u32(..20));
                wire.extend(&bytes[..taken]);
                Ok(taken)
            };
            text = &text[cipher.write(&[first, &[], second].map(IoSlice::new), send).unwrap()..];
        }
        wire
    }

    /// Gives the text, and whether the stream was sound to its end.
    fn decrypt(cipher: &mut Cipher, mut wire: VecDeque<u8>, random: &mut Rng) -> (Vec<u8>, Result<()>) {
        let mut text = Vec::new();
        while !wire.is_empty() || cipher.has_unread() {
            let mut room = vec![0; 1 + (300_000 >> random.u32(..20))];
            let cut = random.usize(..room.len());
            let (first, second) = room.split_at_mut(cut);
            let receive = |into: &mut [u8]| {
                assert!(!into.is_empty());
                let most = into.len().min(500_000 >> random.u32(..20));
                Ok(wire.read(&mut into[..most]).unwrap())
            };
            match cipher.read(&mut [first, second].map(IoSliceMut::new), receive) {
                Ok(bytes) => text.extend(&room[..bytes]),
                Err(cause) => return (text, Err(cause)),
            }
        }
        (text, Ok(()))
    }

    #[test]
    fn text_arrives_whole_however_it_is_cut_and_never_shows() {
        let (mut caller, mut listener) = connect();
        for seed in 0..100 {
            let random = &mut Rng::with_seed(seed);
            let mut text = vec![0; 1 + (random.usize(..600_000) >> random.u32(..12))];
            random.fill(&mut text);
            let mut wire = encrypt(&mut caller, &text, random);
            let sample = text.first_chunk::<8>();
            assert!(wire.make_contiguous().windows(8).take(1000).all(|seen| seen.first_chunk() != sample));
            assert!(decrypt(&mut listener, wire, random) == (text, Ok(())), "seed {seed}");
            std::mem::swap(&mut caller, &mut listener);
        }
    }

    #[test]
    fn any_altered_byte_and_a_replay_are_errors() {
        let (text, random) = (b"all that a rank says", &mut Rng::with_seed(0));
        for index in 0..LENGTH_BYTES + text.len() + TAG_BYTES {
            let (mut caller, mut listener) = connect();
            let mut wire = encrypt(&mut caller, text, random);
            wire[index] ^= 0x40;
            assert_eq!(decrypt(&mut listener, wire, random), (vec![], Err(Errno::BADMSG)), "byte {index}");
        }
        let (mut caller, mut listener) = connect();
        let wire = encrypt(&mut caller, text, random);
        assert_eq!(decrypt(&mut listener, wire.clone(), random).1, Ok(()));
        assert_eq!(decrypt(&mut listener, wire, random), (vec![], Err(Errno::BADMSG)));
    }

    #[test]
    fn a_handshake_needs_the_same_key_and_context() {
        let (opening, message) = Opening::new(&[1; 32], b"context").unwrap();
        assert!(Cipher::accept(&[2; 32], b"context", &message).is_err());
        assert!(Cipher::accept(&[1; 32], b"another", &message).is_err());
        assert!(opening.finish(&message).is_err());
    }
}
