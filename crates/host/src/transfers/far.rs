//! Passes a send or a receive between machines, in pieces that each say how long the whole is.

use unisono_bootstrap::Result;
use unisono_net::connection::{Connection, EAGER_BYTES, Header, Label};
use unisono_numeric::{Sink, copy};

use crate::network::{Network, PIECE, POOL};

/// Up to this, a transfer's pieces are eager, so its sender need not wait for the receiver.
const BUFFERED: u64 = 128 << 10;
/// How many pieces of one transfer may have room at once.
const AHEAD: u64 = 4;

/// The numbers of the rooms that no piece has.
pub(super) struct Pool(Vec<u8>);

impl Pool {
    pub fn new() -> Self {
        Self((0..POOL as u8).collect())
    }

    /// Half of them are kept for pieces that are on their way, so that late senders cannot hold up the others.
    fn take(&mut self, is_announced: bool) -> Option<u8> {
        if is_announced || self.0.len() > POOL / 2 { self.0.pop() } else { None }
    }
}

fn offset(room: u8) -> usize {
    usize::from(room) * PIECE
}

pub(super) struct Pieces {
    peer: usize,
    address: u64,
    bytes: u64,
    /// The length of all pieces but the last. Even an empty transfer has one.
    each: u64,
    count: u64,
    /// How many have been queued or given room, and how many have passed.
    begun: u64,
    ended: u64,
    /// For those in between, unless they are eager.
    rooms: [Option<u8>; AHEAD as usize],
}

impl Pieces {
    pub fn new(peer: usize, address: u64, bytes: u64) -> Self {
        let each = if bytes <= BUFFERED { EAGER_BYTES } else { PIECE } as u64;
        let count = bytes.div_ceil(each).max(1);
        Self { peer, address, bytes, each, count, begun: 0, ended: 0, rooms: Default::default() }
    }

    pub fn is_done(&self) -> bool {
        self.ended == self.count
    }

    /// Says whether it has got further. The lane's last send waits for the earlier ones too.
    ///
    /// # Safety
    /// The buffer must stay valid until the last send is done.
    pub unsafe fn send(&mut self, network: &Network, is_last: bool) -> Result<bool> {
        let (connections, to) = (&mut *network.connections.borrow_mut(), self.connection(network));
        let label = Label { words: [self.bytes, 0], ..Label::default() };
        for number in std::mem::replace(&mut self.begun, self.count)..self.count {
            let (source, bytes) = self.piece(number);
            // SAFETY: the caller vouches for the buffer.
            unsafe { connections.send(to, Header { label, bytes }, source) };
        }
        connections.flush()?;
        if !is_last || connections.has_sent(to) {
            self.ended = self.count;
        }
        Ok(self.is_done())
    }

    /// Says whether it has got further, or else gives the other length that was sent, having written nothing.
    ///
    /// # Safety
    /// The buffer must be writable.
    pub unsafe fn receive(
        &mut self,
        network: &Network,
        pool: &mut Pool,
        streaming: bool,
    ) -> Result<Result<bool, u64>> {
        let (connections, from) = (&mut *network.connections.borrow_mut(), self.connection(network));
        while self.begun < self.count.min(self.ended + AHEAD) {
            let (_, bytes) = self.piece(self.begun);
            let is_announced = connections.header(from, (self.begun - self.ended) as usize).is_some();
            let room = (bytes > EAGER_BYTES).then(|| pool.take(is_announced));
            if room == Some(None) {
                break;
            }
            connections.expect(from, room.flatten().map_or(0, offset), bytes);
            self.rooms[(self.begun % AHEAD) as usize] = room.flatten();
            self.begun += 1;
        }
        let (Some(header), (address, bytes)) = (connections.header(from, 0), self.piece(self.ended)) else {
            return Ok(Ok(false));
        };
        if header.label.words[0] != self.bytes {
            return Ok(Err(header.label.words[0]));
        }
        if header.bytes != bytes {
            return Err(connections.garbled(self.peer));
        }
        if self.begun == self.ended || !connections.has_arrived(from) {
            return Ok(Ok(false));
        }
        // SAFETY: the piece lies in the caller's buffer, and the message is as long, as is its room.
        unsafe {
            connections.take(from, address);
            if let Some(room) = self.rooms[(self.ended % AHEAD) as usize] {
                copy(
                    network.memory.address().add(offset(room)),
                    &[Sink { address, partial: false, streaming }],
                    bytes,
                );
                pool.0.push(room);
            }
        }
        self.ended += 1;
        Ok(Ok(true))
    }

    fn connection(&self, network: &Network) -> Connection {
        Connection { peer: self.peer, lane: network.channels }
    }

    fn piece(&self, number: u64) -> (*mut u8, usize) {
        let start = number * self.each;
        ((self.address + start) as *mut u8, (self.bytes - start).min(self.each) as usize)
    }
}
