//! Relays the pipes of sends and receives between this rank's ends and those on other machines.
//!
//! A pipe has two lanes, after the channels': one for its pieces, and one on which the receiver counts those that its
//! kernel has emptied.

use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use unisono_bootstrap::Result;
use unisono_net::connection::{Connection, Connections, Header, Label};

use super::buffers::{End, ProxyBuffers};
use crate::layout::Pipe;

pub struct Pipes {
    buffers: Arc<ProxyBuffers>,
    /// By far peer, and then by pipe.
    pairs: Vec<Pair>,
}

/// This rank's two ends of a pipe. Pieces are counted from the first.
#[derive(Default)]
struct Pair {
    peer: usize,
    place: usize,
    pipe: usize,
    has_news: bool,
    sent: u64,
    /// The pieces that have been given room, handed to the kernel, and reported as emptied.
    expected: u64,
    filled: u64,
    emptied: u64,
}

impl Pipes {
    pub fn new(buffers: &Arc<ProxyBuffers>) -> Self {
        let pairs = buffers.far.iter().zip(buffers.near..).flat_map(|(&peer, place)| {
            (0..buffers.pipes).map(move |pipe| Pair { peer, place, pipe, ..Pair::default() })
        });
        Self { buffers: buffers.clone(), pairs: pairs.collect() }
    }

    /// How many there are, with the channels'.
    pub fn lanes(&self) -> usize {
        self.buffers.channels + 2 * self.buffers.pipes
    }

    pub fn note_news(&mut self, Connection { peer, lane }: Connection) {
        let ProxyBuffers { channels, pipes, far, .. } = &*self.buffers;
        if let (Some(lane), Ok(index)) = (lane.checked_sub(*channels), far.binary_search(&peer)) {
            self.pairs[index * pipes + lane / 2].has_news = true;
        }
    }

    /// Says whether there was anything to pass on.
    pub fn advance(&mut self, connections: &mut Connections) -> Result<bool> {
        let (buffers, mut any) = (&*self.buffers, false);
        for pair in &mut self.pairs {
            any |= pair.send(buffers, connections);
            let emptied = buffers.pipe(pair.end(false), true, offset_of!(Pipe, received)).load(Acquire);
            if std::mem::take(&mut pair.has_news) || emptied != pair.emptied {
                any = true;
                pair.receive(emptied, buffers, connections)?;
            }
        }
        Ok(any)
    }
}

impl Pair {
    /// Passes on the pieces that the kernel has posted, and says whether there were any.
    fn send(&mut self, buffers: &ProxyBuffers, connections: &mut Connections) -> bool {
        let (before, end) = (self.sent, self.end(true));
        loop {
            let word = |field| buffers.pipe(end, true, of_slot(field, self.sent));
            let posted = word(offset_of!(Pipe, posted)).load(Acquire);
            if posted as u16 != (self.sent + 1) as u16 {
                return self.sent != before;
            }
            let bytes = word(offset_of!(Pipe, offer)).load(Relaxed) as usize;
            let source = buffers.address(buffers.pipe_slot(true, self.peer, self.pipe, self.sent), bytes);
            // SAFETY: the payload outlives the connections, and the kernel leaves the slot until the peer has emptied it.
            unsafe { connections.send(self.lanes(buffers)[0], header(posted, bytes), source) };
            self.sent += 1;
        }
    }

    /// Reports that the kernel has `emptied` so many pieces, and hands it what has come.
    fn receive(&mut self, emptied: u64, buffers: &ProxyBuffers, connections: &mut Connections) -> Result<()> {
        let ([pieces, counts], room) = (self.lanes(buffers), buffers.pipe_slot_bytes as usize);
        let slot = |count| buffers.pipe_slot(false, self.peer, self.pipe, count);
        // A pipe that has never been used is given no room, so it needs no connection.
        while self.expected < emptied + 2 && (self.expected > 0 || connections.header(pieces, 0).is_some()) {
            connections.expect(pieces, slot(self.expected) as usize, room);
            self.expected += 1;
        }
        // SAFETY: counts have no data, and a piece fits the slot that has been given to it.
        unsafe {
            if std::mem::replace(&mut self.emptied, emptied) != emptied {
                connections.send(counts, header(emptied, 0), std::ptr::null());
            }
            while let Some(Header { label, bytes }) = connections.header(counts, 0) {
                if bytes > 0 {
                    return Err(connections.garbled(self.peer));
                }
                connections.expect(counts, 0, 0);
                connections.take(counts, std::ptr::null_mut());
                buffers
                    .pipe(self.end(true), false, offset_of!(Pipe, received))
                    .store(label.words[0], Release);
            }
            while let Some(Header { label, bytes }) = connections.header(pieces, 0) {
                if bytes > room || self.filled == self.expected {
                    return Err(connections.garbled(self.peer));
                }
                if !connections.has_arrived(pieces) {
                    break;
                }
                connections.take(pieces, buffers.address(slot(self.filled), bytes));
                let field = of_slot(offset_of!(Pipe, posted), self.filled);
                buffers.pipe(self.end(false), false, field).store(label.words[0], Release);
                self.filled += 1;
            }
        }
        Ok(())
    }

    fn end(&self, sends: bool) -> End {
        End { place: self.place, pipe: self.pipe, sends }
    }

    /// For pieces, and for counts.
    fn lanes(&self, buffers: &ProxyBuffers) -> [Connection; 2] {
        [0, 1].map(|lane| Connection { peer: self.peer, lane: buffers.channels + 2 * self.pipe + lane })
    }
}

/// `word` is for the other end's [`Pipe`].
fn header(word: u64, bytes: usize) -> Header {
    Header { label: Label { words: [word, 0], ..Label::default() }, bytes }
}

/// A pipe's two slots are used in turn.
fn of_slot(field: usize, slot: u64) -> usize {
    field + 8 * (slot % 2) as usize
}
