//! What a link has on its way to each peer and from it: the user's calls, the provider's operations, and the events.

mod closing;
mod completions;
mod posting;

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use serde::{Deserialize, Serialize};
use unisono_bootstrap::{Error, Result, Session, random};

use super::endpoint::{Completion, Endpoint};
use super::order::{Ledger, Sorter, Stamp};
use super::slots::Slots;
use crate::events::Events;
use crate::link::{Event, MESSAGE_BYTES, Region, Write};

const SENDS: usize = 64;
const RECEIVES: usize = 64;
const PIECE_BYTES: usize = 64 << 10;
/// Every message starts with the receiver's token (8 bytes), a stamp (4), its kind (2) and a write's word (2).
const HEADER_BYTES: usize = 16;
const MESSAGE: u32 = 0;
const NOTICE: u32 = 1;
const ACKNOWLEDGEMENT: u32 = 2;
/// The last acknowledgement, after which its sender sends that peer nothing. It is answered with another.
const FAREWELL: u32 = 3;
/// A notice that ends a write, whatever its word.
const ENDING: u32 = 4;

/// What a rank's peers need in order to reach it.
#[derive(Serialize, Deserialize)]
pub struct Record {
    address: Vec<u8>,
    /// Messages that do not start with it are a stranger's.
    token: u64,
    writes_carry_data: bool,
    pub serves_gpus: bool,
}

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
}

#[derive(Default)]
struct Peer {
    address: u64,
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
    /// By rank.
    records: Vec<Record>,
    /// By rank, for those that it has had to do with.
    peers: BTreeMap<usize, Peer>,
    /// The peers that have something waiting, or are owed an acknowledgement.
    busy: Vec<usize>,
    operations: Vec<Operation>,
    /// The slots whose notices are due.
    notices: Vec<usize>,
    completions: Vec<Completion>,
    pub events: Events,
    failures: Vec<(Operation, Error, Instant)>,
    is_closing: bool,
}

impl Traffic {
    pub fn new(endpoint: Endpoint, rank: usize) -> Result<Self> {
        let (records, peers, busy, notices, completions, events, failures) = Default::default();
        let mut this = Self {
            sends: Slots::new(SENDS, PIECE_BYTES)?,
            receives: Slots::new(RECEIVES, HEADER_BYTES + MESSAGE_BYTES)?,
            writes_carry_data: endpoint.offer.writes_carry_data(),
            operations: vec![Operation::default(); SENDS],
            is_closing: false,
            endpoint,
            rank,
            token: u64::from_le_bytes(random()?),
            records,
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

    pub fn record(&self) -> Result<Record> {
        let Self { token, writes_carry_data, .. } = *self;
        Ok(Record {
            address: self.endpoint.address()?,
            token,
            writes_carry_data,
            serves_gpus: self.endpoint.serves_gpus,
        })
    }

    /// Learns of all ranks.
    pub fn introduce(&mut self, records: Vec<Record>) {
        self.writes_carry_data = records.iter().all(|record| record.writes_carry_data);
        self.records = records;
    }

    /// The provider learns of a peer only when it is first needed.
    fn meet(&mut self, rank: usize) -> Result<&mut Peer> {
        if !self.peers.contains_key(&rank) {
            let address = self.endpoint.insert(&self.records[rank].address)?;
            self.peers.insert(rank, Peer { address, ..Peer::default() });
        }
        Ok(self.peer(rank))
    }

    fn peer(&mut self, rank: usize) -> &mut Peer {
        self.peers.get_mut(&rank).expect("it has been met")
    }

    pub fn send(&mut self, peer: usize, message: &[u8]) -> Result<()> {
        self.queue(peer, Waiting::Message(message.to_vec()))
    }

    /// # Safety
    /// As for [`Link::write`](crate::link::Link::write).
    pub unsafe fn write(&mut self, peer: usize, write: &Write<'_>) -> Result<()> {
        let Write { bytes, target, offset, word, .. } = *write;
        let (head, source, key) =
            (write.head.to_vec(), write.source as usize, write.registered.map(|own| own.key));
        self.queue(peer, Waiting::Write { head, source, bytes, key, target, offset, word })
    }

    fn queue(&mut self, peer: usize, waiting: Waiting) -> Result<()> {
        self.meet(peer)?.waiting.push_back(waiting);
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
            if self.peer(peer).waiting.is_empty()
                && (!self.owes(peer) || session.has_left(peer) && session.lost().contains(&peer))
            {
                self.busy.remove(index);
            }
        }
        self.judge_failures(session).map(|()| has_moved)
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
        let is_done = |(&rank, peer): (&usize, &Peer)| {
            (peer.waiting.is_empty() && holds(peer)) || peer.has_heard_farewell || session.has_left(rank)
        };
        self.failures.is_empty() && self.peers.iter().all(is_done)
    }

    /// Whether the peer is due an acknowledgement or a farewell.
    fn owes(&self, rank: usize) -> bool {
        let peer = &self.peers[&rank];
        !peer.has_said_farewell && (peer.sorter.owes_acknowledgement() || self.is_parting_from(peer))
    }

    fn note_sent(&mut self, rank: usize) {
        let peer = self.peers.get_mut(&rank).expect("it has been met");
        while let Some(&(word, _)) =
            peer.unsent.front().filter(|(_, needed)| *needed <= peer.ledger.completed)
        {
            peer.unsent.pop_front();
            self.events.push(Event::Sent { peer: rank, word });
        }
    }
}
