//! What proxies say to each other over a link.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use unisono_bootstrap::{Error, ErrorKind, Result, Session};
use unisono_net::link::{Event, Link, Region, Write};

use super::ProxyBuffers;

/// A write's word is a channel, perhaps with this bit, which ends a phase's writes to the peer.
const SIGNALS: u16 = 1 << 8;
/// The word of a write to a pipe, which a note follows.
const PIECE: u16 = u16::MAX;

/// The kinds of note.
const HEADER: u32 = 0;
const FILLED: u32 = 1;
const EMPTIED: u32 = 2;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Note {
    kind: u32,
    /// A channel or a pipe.
    lane: u32,
    /// What a pipe's note says stands in `round`.
    header: Header,
}

/// Says that the sender has begun a round, so that its inbox is free.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Header {
    pub round: u64,
    pub signature: [u64; 2],
    pub scalar: u64,
}

/// Its channel or pipe is in range.
pub enum Arrival {
    Header {
        channel: usize,
        header: Header,
    },
    /// All that the peer sent in a phase is in the inbox.
    Signal {
        channel: usize,
    },
    /// One of this rank's writes has left the outbox.
    Sent {
        channel: usize,
    },
    /// The peer has filled a pipe's next slot, and posted this word of its `Pipe`.
    Filled {
        pipe: usize,
        posted: u64,
    },
    /// The peer has emptied `count` slots of a pipe in all.
    Emptied {
        pipe: usize,
        count: u64,
    },
}

/// A copy from this rank's payload to a peer's.
pub struct Load {
    pub from: u64,
    pub to: u64,
    pub bytes: u64,
}

pub struct Wire {
    /// Before the buffers, whose payload it uses until it is dropped.
    link: Box<dyn Link>,
    buffers: Arc<ProxyBuffers>,
    session: Arc<Session>,
    /// Each rank's payload.
    regions: Vec<Region>,
}

impl Wire {
    /// A control call.
    pub fn new(session: &Arc<Session>, link: Box<dyn Link>, buffers: &Arc<ProxyBuffers>) -> Result<Self> {
        let regions = session.all_gather("payload", &buffers.region)?;
        Ok(Self { link, buffers: buffers.clone(), session: session.clone(), regions })
    }

    pub fn rank(&self) -> usize {
        self.session.rank()
    }

    pub fn send_header(&mut self, peer: usize, channel: usize, header: Header) -> Result<()> {
        self.link.send(peer, bytemuck::bytes_of(&Note { kind: HEADER, lane: channel as u32, header }))
    }

    /// The source must be left alone until its [`Arrival::Sent`].
    pub fn deliver(&mut self, peer: usize, channel: usize, load: Load, signals: bool) -> Result<()> {
        self.write(peer, load, channel as u16 | if signals { SIGNALS } else { 0 })
    }

    /// The source must be left alone until the peer has emptied the slot.
    pub fn fill(&mut self, peer: usize, pipe: usize, load: Load, posted: u64) -> Result<()> {
        self.write(peer, load, PIECE)?;
        self.tell(peer, FILLED, pipe, posted)
    }

    pub fn report_emptied(&mut self, peer: usize, pipe: usize, count: u64) -> Result<()> {
        self.tell(peer, EMPTIED, pipe, count)
    }

    fn tell(&mut self, peer: usize, kind: u32, pipe: usize, number: u64) -> Result<()> {
        let header = Header { round: number, ..Header::default() };
        self.link.send(peer, bytemuck::bytes_of(&Note { kind, lane: pipe as u32, header }))
    }

    fn write(&mut self, peer: usize, Load { from, to, bytes }: Load, word: u16) -> Result<()> {
        let (own, target) = (self.regions[self.rank()], self.regions[peer]);
        assert!(own.holds(from, bytes), "a load lies in the payload");
        let (source, bytes) = (self.buffers.payload().wrapping_add(from as usize), bytes as usize);
        let write = Write { head: &[], source, bytes, registered: Some(own), target, offset: to, word };
        // SAFETY: the source is in the payload, which outlives the link, and kernels are kept from it meanwhile.
        unsafe { self.link.write(peer, &write) }
    }

    /// Hands over what has arrived from each peer, and says whether anything happened.
    pub fn poll(&mut self, mut each: impl FnMut(usize, Arrival)) -> Result<bool> {
        let (ProxyBuffers { channels, pipes, .. }, mut garbler) = (&*self.buffers, None);
        let any = self.link.poll(None, &mut |event| {
            let channel_of =
                |word: u16| Some(usize::from(word & !SIGNALS)).filter(|channel| channel < channels);
            let (peer, arrival) = match event {
                Event::Written { word: PIECE, .. } | Event::Sent { word: PIECE, .. } => return,
                Event::Written { word, .. } if word & SIGNALS == 0 => return,
                Event::Written { peer, word } => {
                    (peer, channel_of(word).map(|channel| Arrival::Signal { channel }))
                }
                Event::Sent { peer, word } => {
                    (peer, channel_of(word).map(|channel| Arrival::Sent { channel }))
                }
                Event::Message { peer, bytes } => (peer, read(bytes, *channels, *pipes)),
            };
            match arrival {
                Some(arrival) => each(peer, arrival),
                None => garbler = Some(peer),
            }
        })?;
        garbler.map_or(Ok(any), |peer| {
            let message = format!("{} sent what no rank would", self.session.describe(peer));
            Err(Error::new(ErrorKind::Remote, message).blaming(peer))
        })
    }

    pub fn sleep(&mut self, bell: BorrowedFd<'_>, at_most: Duration) -> Result<()> {
        self.link.sleep(Some(bell), at_most)
    }
}

fn read(bytes: &[u8], channels: usize, pipes: usize) -> Option<Arrival> {
    let Note { kind, lane, header } = bytemuck::try_pod_read_unaligned(bytes).ok()?;
    match (kind, lane as usize) {
        (HEADER, channel) if channel < channels => Some(Arrival::Header { channel, header }),
        (FILLED, pipe) if pipe < pipes => Some(Arrival::Filled { pipe, posted: header.round }),
        (EMPTIED, pipe) if pipe < pipes => Some(Arrival::Emptied { pipe, count: header.round }),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn notes_out_of_range_are_refused() {
        let note = |kind, lane| bytemuck::bytes_of(&Note { kind, lane, header: Header::default() }).to_vec();
        assert!(matches!(read(&note(HEADER, 7), 8, 2), Some(Arrival::Header { channel: 7, .. })));
        for junk in [note(HEADER, 8), note(FILLED, 2), note(EMPTIED, 2), note(3, 0), note(0, 0)[1..].to_vec()]
        {
            assert!(read(&junk, 8, 2).is_none());
        }
    }
}
