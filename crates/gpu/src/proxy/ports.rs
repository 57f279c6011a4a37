//! Carries the pieces of sends and receives between this rank's kernel and other machines.
//!
//! A launch deals the *ports* out among its far peers, so their number does not depend on the job. Each holds one piece
//! at a time. A peer may have dealt its own otherwise, so pieces cross the network in the order of their messages' bytes.

use std::collections::{BTreeMap, VecDeque};
use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use unisono_bootstrap::Result;
use unisono_net::connection::{Connection, Connections, Header, Label};

use super::buffers::ProxyBuffers;
use crate::layout::{PORT_SLOT_BYTES, PORTS, Port};

/// The channels have the ones after it.
pub const LANE: usize = 0;

pub struct Ports {
    buffers: Arc<ProxyBuffers>,
    /// How many pieces each has been seen to ask for.
    asked: [u64; PORTS as usize],
    /// Those that have not had their turn.
    waiting: Vec<Piece>,
    /// Where each message that has been begun goes on.
    offsets: BTreeMap<End, u64>,
    /// Those that the connections have, by rail and in order.
    moving: BTreeMap<(usize, End), VecDeque<Piece>>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct End {
    peer: usize,
    sends: bool,
}

#[derive(Clone, Copy)]
struct Piece {
    port: usize,
    end: End,
    /// The size of its message, and its place there.
    bytes: u64,
    offset: u64,
    length: usize,
    /// What its connection calls it, once it is being sent.
    number: u64,
}

impl Ports {
    pub fn new(buffers: &Arc<ProxyBuffers>) -> Self {
        let (waiting, offsets, moving) = Default::default();
        Self { buffers: buffers.clone(), asked: [0; _], waiting, offsets, moving }
    }

    /// Says whether any piece has moved.
    pub fn advance(&mut self, rails: &mut [Connections]) -> Result<bool> {
        self.listen();
        Ok(self.start(rails) | self.answer(rails)?)
    }

    fn listen(&mut self) {
        for (port, seen) in self.asked.iter_mut().enumerate() {
            let asked = self.buffers.port(port, offset_of!(Port, asked)).load(Acquire);
            if std::mem::replace(seen, asked) == asked {
                continue;
            }
            let word = |field| self.buffers.port(port, field).load(Relaxed);
            let peer = self.buffers.far[word(offset_of!(Port, place)) as usize - self.buffers.near];
            self.waiting.push(Piece {
                port,
                end: End { peer, sends: word(offset_of!(Port, sends)) != 0 },
                bytes: word(offset_of!(Port, bytes)),
                offset: word(offset_of!(Port, offset)),
                length: word(offset_of!(Port, length)) as usize,
                number: 0,
            });
        }
    }

    /// A port takes a link's messages in order, so the piece at the awaited offset is of the message that has been begun.
    fn start(&mut self, rails: &mut [Connections]) -> bool {
        let (buffers, before) = (&*self.buffers, self.waiting.len());
        self.waiting.sort_unstable_by_key(|piece| piece.offset);
        self.waiting.retain_mut(|piece| {
            if piece.offset != self.offsets.get(&piece.end).copied().unwrap_or(0) {
                return true;
            }
            match piece.offset + piece.length as u64 {
                next if next < piece.bytes => self.offsets.insert(piece.end, next),
                _ => self.offsets.remove(&piece.end),
            };
            let rail = (piece.offset / u64::from(PORT_SLOT_BYTES)) as usize % rails.len();
            if piece.end.sends {
                let label = Label { words: [piece.bytes, 0], ..Label::default() };
                let (header, source) = (Header { label, bytes: piece.length }, piece.address(buffers));
                // SAFETY: the slots outlive the connections, and the kernel leaves this one until it has its answer.
                piece.number = unsafe { rails[rail].send(piece.connection(), header, source) };
            } else {
                rails[rail].expect(piece.connection(), buffers.port_slot(piece.port) as usize, piece.length);
            }
            self.moving.entry((rail, piece.end)).or_default().push_back(*piece);
            false
        });
        self.waiting.len() < before
    }

    fn answer(&mut self, rails: &mut [Connections]) -> Result<bool> {
        let (buffers, mut any) = (&*self.buffers, false);
        for (&(rail, _), pieces) in &mut self.moving {
            while let Some(&piece) = pieces.front()
                && let Some(bytes) = piece.finish(buffers, &mut rails[rail])?
            {
                buffers.port(piece.port, offset_of!(Port, sent_bytes)).store(bytes, Relaxed);
                buffers.port(piece.port, offset_of!(Port, answered)).store(self.asked[piece.port], Release);
                pieces.pop_front();
                any = true;
            }
        }
        self.moving.retain(|_, pieces| !pieces.is_empty());
        Ok(any)
    }
}

impl Piece {
    /// The size that the sender has given the message, once the piece has left or come, or is known not to fit.
    fn finish(&self, buffers: &ProxyBuffers, connections: &mut Connections) -> Result<Option<u64>> {
        if self.end.sends {
            return Ok(connections.is_sent(self.connection(), self.number).then_some(self.bytes));
        }
        let Some(Header { label, bytes }) = connections.header(self.connection(), 0) else { return Ok(None) };
        if label.words[0] == self.bytes {
            if bytes != self.length {
                return Err(connections.garbled(self.end.peer));
            }
            if !connections.has_arrived(self.connection()) {
                return Ok(None);
            }
            // SAFETY: the slot is as long as the piece, and lies in host memory if that is eager.
            unsafe { connections.take(self.connection(), self.address(buffers)) };
        }
        Ok(Some(label.words[0]))
    }

    fn address(&self, buffers: &ProxyBuffers) -> *mut u8 {
        buffers.piece(self.port, self.length)
    }

    fn connection(&self) -> Connection {
        Connection { peer: self.end.peer, lane: LANE }
    }
}
