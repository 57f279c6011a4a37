//! What comes to a link from one peer.

use std::collections::{BTreeMap, VecDeque};

use unisono_bootstrap::{Error, ErrorKind, Result};

use super::connection::{Buffer, Connection, Listener, Request, Slots};
use super::header::{DATA, HEADER_BYTES, HEADERS, Header, INLINE_BYTES, INLINE_WRITE, MESSAGE, PIECE};
use crate::events::Events;
use crate::link::Event;

/// The link's registered memory, by key.
pub type Regions = BTreeMap<u64, Buffer>;

#[derive(Default)]
pub struct Receiver {
    /// Before the slots, which they use.
    pub lanes: [Lane; 2],
    slots: Option<Slots>,
    /// The receives that wait for headers, and how many have come before them.
    requests: VecDeque<Request>,
    headers: u64,
    /// The pieces that have been announced, and the requests of the first of them.
    pieces: VecDeque<Buffer>,
    transfers: VecDeque<Request>,
    /// That of the first piece, once it has been received.
    flush: Option<Request>,
    pieces_done: u64,
    /// Each event that waits for so many pieces: a write's word, or a message.
    held: VecDeque<(u64, Result<u16, Vec<u8>>)>,
}

#[derive(Default)]
pub struct Lane {
    pub connection: Option<Connection>,
    pub listener: Option<Listener>,
    /// Set by a failure, which is also how a peer's leaving shows. What came before it is still taken.
    posts_no_more: bool,
    is_broken: bool,
}

impl Lane {
    fn open(&mut self) -> Result<Option<&mut Connection>> {
        if let Some(listener) = self.listener.as_ref().filter(|_| !self.is_broken) {
            self.connection = listener.accept().inspect_err(|_| self.is_broken = true)?;
            self.listener.take_if(|_| self.connection.is_some());
        }
        Ok(self.connection.as_mut().filter(|_| !self.is_broken))
    }

    /// # Safety
    /// As for [`Connection::transfer`].
    unsafe fn post(&mut self, buffer: &Buffer) -> Result<Option<Request>> {
        let posts = !self.posts_no_more;
        let Some(connection) = self.open()?.filter(|_| posts) else { return Ok(None) };
        // SAFETY: the caller's promise.
        unsafe { connection.transfer(buffer) }.inspect_err(|_| self.posts_no_more = true)
    }

    /// # Safety
    /// The request is the lane's, and not known to be done.
    unsafe fn test(&mut self, request: Option<&Request>) -> Result<Option<usize>> {
        let Some((connection, &request)) = self.open()?.zip(request) else { return Ok(None) };
        // SAFETY: the caller's promise.
        unsafe { connection.test(request) }.inspect_err(|_| self.is_broken = true)
    }
}

impl Receiver {
    /// A number that grows whenever something comes.
    pub fn progress(&self) -> u64 {
        self.headers + self.pieces_done
    }

    /// An error of the kind `Remote` is the peer's fault. After any other, it may be called again.
    pub fn advance(&mut self, peer: usize, regions: &Regions, events: &mut Events) -> Result<()> {
        let outcome = self.take_headers(peer, regions, events).and(self.take_pieces());
        while self.held.front().is_some_and(|(pieces, _)| *pieces <= self.pieces_done) {
            match self.held.pop_front().expect("it was there").1 {
                Ok(word) => events.push(Event::Written { peer, word }),
                Err(bytes) => events.push(Event::Message { peer, bytes: &bytes }),
            }
        }
        outcome
    }

    fn take_headers(&mut self, peer: usize, regions: &Regions, events: &mut Events) -> Result<()> {
        let lane = &mut self.lanes[HEADERS];
        if lane.open()?.is_none() {
            return Ok(());
        }
        let slots = self.slots.take().map_or_else(|| Slots::new(HEADER_BYTES + INLINE_BYTES), Ok)?;
        let slots = self.slots.insert(slots);
        // SAFETY: the request is the lane's oldest.
        while let Some(length) = unsafe { lane.test(self.requests.front()) }? {
            let slot = slots.slot(self.headers);
            self.requests.pop_front();
            self.headers += 1;
            // SAFETY: the plugin has given the slot back.
            let received = unsafe { std::slice::from_raw_parts(slot.start(), length.min(slot.bytes)) };
            let (header, body) = received.split_at_checked(HEADER_BYTES).ok_or_else(garbled)?;
            let header: Header = bytemuck::pod_read_unaligned(header);
            match header.kind {
                MESSAGE => {}
                PIECE => self.pieces.push_back(target(regions, &header)?),
                INLINE_WRITE if header.bytes == 0 => {}
                INLINE_WRITE => {
                    let target = Some(target(regions, &header)?)
                        .filter(|target| !target.is_gpu && target.bytes == body.len());
                    // SAFETY: the target has that length, and lies in registered memory of the host.
                    unsafe {
                        target
                            .ok_or_else(garbled)?
                            .start()
                            .copy_from_nonoverlapping(body.as_ptr(), body.len())
                    };
                }
                _ => return Err(garbled()),
            }
            let (pieces, word) = (self.pieces_done + self.pieces.len() as u64, header.word);
            match (header.kind == MESSAGE, self.pieces.is_empty() && self.held.is_empty()) {
                _ if header.is_last == 0 => {}
                (true, true) => events.push(Event::Message { peer, bytes: body }),
                (false, true) => events.push(Event::Written { peer, word }),
                (true, false) => self.held.push_back((pieces, Err(body.to_vec()))),
                (false, false) => self.held.push_back((pieces, Ok(word))),
            }
        }
        while self.requests.len() < Slots::COUNT {
            // SAFETY: the slot is idle, and outlives the connection.
            let Some(request) = unsafe { lane.post(&slots.slot(self.headers + self.requests.len() as u64)) }?
            else {
                break;
            };
            self.requests.push_back(request);
        }
        Ok(())
    }

    fn take_pieces(&mut self) -> Result<()> {
        let lane = &mut self.lanes[DATA];
        lane.open()?;
        // SAFETY: a piece lies in a region, which ends its receives before it goes, and each request is the oldest.
        unsafe {
            while let Some(piece) =
                self.pieces.get(self.transfers.len()).filter(|_| self.transfers.len() < Slots::COUNT)
                && let Some(request) = lane.post(piece)?
            {
                self.transfers.push_back(request);
            }
            while let Some(length) = lane.test(self.flush.as_ref().or(self.transfers.front()))? {
                let piece = &self.pieces[0];
                if self.flush.take().is_none() {
                    // The request is gone, so the lane stays broken unless all is well.
                    lane.is_broken = true;
                    if length != piece.bytes {
                        return Err(garbled());
                    }
                    if let Some(connection) = lane.connection.as_mut().filter(|_| piece.is_gpu) {
                        self.flush = connection.flush(piece)?;
                    }
                    lane.is_broken = false;
                }
                if self.flush.is_none() {
                    self.pieces.pop_front();
                    self.transfers.pop_front();
                    self.pieces_done += 1;
                }
            }
        }
        Ok(())
    }

    /// Lets go of a region. It says whether a write to it was on its way, in which case nothing more is received.
    pub fn deregister(&mut self, key: u64) -> bool {
        let is_in_use = self.pieces.iter().any(|piece| piece.key == key);
        match &mut self.lanes[DATA] {
            lane if is_in_use => *lane = Lane { is_broken: true, ..Lane::default() },
            // SAFETY: no request uses it.
            lane => lane.connection.iter_mut().for_each(|connection| unsafe { connection.deregister(key) }),
        }
        is_in_use
    }
}

fn target(regions: &Regions, &Header { key, offset, bytes, .. }: &Header) -> Result<Buffer> {
    let holds = |memory: &&Buffer| offset.checked_add(bytes).is_some_and(|end| end <= memory.extent as u64);
    let refusal = || {
        Error::new(
            ErrorKind::Remote,
            format!("it wrote {bytes} bytes at offset {offset}, outside the registered memory"),
        )
    };
    Ok(regions.get(&key).filter(holds).ok_or_else(refusal)?.part(offset as usize, bytes as usize))
}

#[cold]
fn garbled() -> Error {
    Error::new(ErrorKind::Remote, "what came from it makes no sense")
}
