//! What a link has on its way to each peer and from it: the user's calls, the provider's operations, and the events.

mod closing;
mod completions;
mod posting;

use std::collections::VecDeque;
use std::time::Instant;

use super::endpoint::{Completion, Endpoint};
use super::order::{Ledger, Sorter, Stamp};
use super::slots::Slots;
use crate::link::{Event, MESSAGE_BYTES, Region, Write};
use unisono_bootstrap::{Error, ErrorKind, Result, Session};

const SENDS: usize = 64;
const RECEIVES: usize = 64;
const PIECE_BYTES: usize = 64 << 10;
/// Every message starts with the receiver's token (8 bytes), a stamp (4) and its kind (4).
const HEADER_BYTES: usize = 16;
const MESSAGE: u32 = 0;
const NOTICE: u32 = 1;
const ACKNOWLEDGEMENT: u32 = 2;
/// The last acknowledgement, after which its sender sends that peer nothing. It is answered with another.
const FAREWELL: u32 = 3;

/// What has not been posted yet.
enum Waiting {
    Message(Vec<u8>),
    Write {
        head: Vec<u8>,
        source: usize,
        bytes: usize,
        key: Option<u64>,
        target: Region,
        offset: u64,
        word: u16,
    },
}

enum Arrival {
    Piece(Option<u16>),
    Message(Vec<u8>),
    Sent(u16),
}

#[derive(Default)]
struct Peer {
    address: u64,
    token: u64,
    waiting: VecDeque<Waiting>,
    /// Each posted write's word, and how many operations must have completed before its source is free.
    unsent: VecDeque<(u16, u64)>,
    /// How many must have completed before the rest arrive by themselves.
    flushed_at: u64,
    ledger: Ledger,
    sorter: Sorter<Arrival>,
    has_heard_farewell: bool,
    has_said_farewell: bool,
}

/// What a slot is being sent for.
#[derive(Clone, Copy, Default)]
struct Operation {
    peer: usize,
    /// An acknowledgement has none.
    number: Option<u64>,
    notice: Option<Stamp>,
}

pub struct Traffic {
    /// Before the slots, so that it is closed first.
    pub endpoint: Endpoint,
    sends: Slots,
    receives: Slots,
    rank: usize,
    token: u64,
    writes_carry_data: bool,
    peers: Vec<Peer>,
    /// The peers that have something waiting, or are owed an acknowledgement.
    busy: Vec<usize>,
    operations: Vec<Operation>,
    /// The slots whose notices are due.
    notices: Vec<usize>,
    completions: Vec<Completion>,
    events: Vec<(usize, Arrival)>,
    failures: Vec<(Operation, Error, Instant)>,
    is_closing: bool,
}

impl Traffic {
    /// Messages that do not start with `token` are a stranger's.
    pub fn new(endpoint: Endpoint, rank: usize, token: u64) -> Result<Self> {
        let (peers, busy, notices, completions, events, failures) = Default::default();
        let mut this = Self {
            sends: Slots::new(SENDS, PIECE_BYTES)?,
            receives: Slots::new(RECEIVES, HEADER_BYTES + MESSAGE_BYTES)?,
            writes_carry_data: endpoint.offer.writes_carry_data(),
            operations: vec![Operation::default(); SENDS],
            is_closing: false,
            endpoint,
            rank,
            token,
            peers,
            busy,
            notices,
            completions,
            events,
            failures,
        };
        // SAFETY: the fields are dropped in order.
        unsafe { this.sends.register(&mut this.endpoint).and(this.receives.register(&mut this.endpoint)) }?;
        this.post_receives().map(|()| this)
    }

    /// Learns of the next rank.
    pub fn add_peer(&mut self, address: &[u8], token: u64, writes_carry_data: bool) -> Result<()> {
        self.writes_carry_data &= writes_carry_data;
        self.peers.push(Peer { address: self.endpoint.insert(address)?, token, ..Peer::default() });
        Ok(())
    }

    pub fn send(&mut self, peer: usize, message: &[u8]) -> Result<()> {
        if message.len() > MESSAGE_BYTES {
            let message =
                format!("a message of {} bytes is over the limit of {MESSAGE_BYTES}", message.len());
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        self.queue(peer, Waiting::Message(message.to_vec()))
    }

    /// # Safety
    /// As for [`Link::write`](crate::link::Link::write).
    pub unsafe fn write(&mut self, peer: usize, write: &Write<'_>) -> Result<()> {
        write.checked_length()?;
        let Write { bytes, target, offset, word, .. } = *write;
        let (head, source, key) =
            (write.head.to_vec(), write.source as usize, write.registered.map(|own| own.key));
        self.queue(peer, Waiting::Write { head, source, bytes, key, target, offset, word })
    }

    fn queue(&mut self, peer: usize, waiting: Waiting) -> Result<()> {
        self.peers[peer].waiting.push_back(waiting);
        self.mark_busy(peer);
        self.post_to(peer, true).map(drop)
    }

    fn mark_busy(&mut self, peer: usize) {
        if !self.busy.contains(&peer) {
            self.busy.push(peer);
        }
    }

    /// Whether anything happened. Only the link's user may have sources read.
    pub fn advance(&mut self, session: &Session, reads_sources: bool) -> Result<bool> {
        let mut completions = std::mem::take(&mut self.completions);
        self.endpoint.read(&mut completions)?;
        let mut has_moved = !completions.is_empty();
        completions.drain(..).try_for_each(|completion| self.complete(session, completion))?;
        self.completions = completions;
        self.post_receives()?;
        while let Some(&slot) = self.notices.last() {
            let Operation { peer, notice, .. } = self.operations[slot];
            if !self.post_message(slot, peer, NOTICE, notice.expect("it is due"), &[])? {
                break;
            }
            self.operations[slot].notice = None;
            self.notices.pop();
        }
        // Peers take turns at being first for the slots.
        let turn = self.busy.len().min(1);
        self.busy.rotate_left(turn);
        for index in (0..self.busy.len()).rev() {
            let peer = self.busy[index];
            has_moved |= self.post_to(peer, reads_sources)?;
            if self.peers[peer].waiting.is_empty() && (!self.owes(peer) || session.has_left(peer)) {
                self.busy.remove(index);
            }
        }
        self.judge_failures(session).map(|()| has_moved)
    }

    pub fn hand_over(&mut self, each: &mut dyn FnMut(Event<'_>)) -> bool {
        let has_events = self.has_events();
        for (peer, arrival) in self.events.drain(..) {
            match arrival {
                Arrival::Piece(None) => {}
                Arrival::Piece(Some(word)) => each(Event::Written { peer, word }),
                Arrival::Message(bytes) => each(Event::Message { peer, bytes: &bytes }),
                Arrival::Sent(word) => each(Event::Sent { peer, word }),
            }
        }
        has_events
    }

    pub fn has_events(&self) -> bool {
        !self.events.is_empty()
    }

    /// Whether something must be tried again although no completion may announce the time for it.
    pub fn must_retry(&self) -> bool {
        !(self.busy.is_empty() && self.notices.is_empty() && self.receives.idle.is_empty())
    }

    /// Whether all that remains are small operations that the provider has taken.
    pub fn is_flushed(&self, session: &Session) -> bool {
        self.holds_for_all(session, |peer| peer.ledger.completed >= peer.flushed_at)
    }

    /// Whether every operation has reached its peer.
    pub fn is_delivered(&self, session: &Session) -> bool {
        self.holds_for_all(session, |peer| {
            peer.ledger.completed.max(peer.ledger.acknowledged) == peer.ledger.posted
        })
    }

    fn holds_for_all(&self, session: &Session, holds: impl Fn(&Peer) -> bool) -> bool {
        let is_done = |(rank, peer): (usize, &Peer)| {
            (peer.waiting.is_empty() && holds(peer)) || peer.has_heard_farewell || session.has_left(rank)
        };
        self.failures.is_empty() && self.peers.iter().enumerate().all(is_done)
    }

    /// Whether the peer is due an acknowledgement or a farewell.
    fn owes(&self, rank: usize) -> bool {
        let peer = &self.peers[rank];
        !peer.has_said_farewell && (peer.sorter.owes_acknowledgement() || self.is_parting_from(peer))
    }

    fn note_sent(&mut self, rank: usize) {
        let peer = &mut self.peers[rank];
        while let Some(&(word, _)) =
            peer.unsent.front().filter(|(_, needed)| *needed <= peer.ledger.completed)
        {
            peer.unsent.pop_front();
            self.events.push((rank, Arrival::Sent(word)));
        }
    }
}
