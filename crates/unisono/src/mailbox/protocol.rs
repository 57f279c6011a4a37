//! Moves tagged messages, without ever blocking, through the inboxes on one machine and the link between machines.
//!
//! A short message is sent *eagerly*, while the sender has credit with its receiver. Any other is *offered*, and its
//! data follows when a receive has *accepted* it. So what a rank holds for receives that it has not posted is bounded.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable, bytes_of};
use rustix::event::{PollFd, PollFlags, poll};
use unisono_bootstrap::{Session, SlowWait};
use unisono_net::link::{Event, Link, MESSAGE_BYTES, Memory, Region, Write};
use unisono_plan::Direction;

use super::inbox::{Inboxes, PACKET_BYTES};
use super::matching::Matching;
use super::transfer::{Envelope, Transfer};
use crate::{Error, ErrorKind, Result, refuse};

const HEAD: usize = size_of::<Head>();
const EAGER_BYTES: usize = MESSAGE_BYTES - HEAD;
/// How many bytes of eager packets may be unmatched at a peer.
const CREDIT: usize = 64 << 10;
/// How often pending transfers are checked for timeouts and for peers that have left.
const REVIEW: Duration = Duration::from_millis(20);
const LONGEST_REVIEW_GAP: Duration = Duration::from_secs(5);
/// How long the link gets to deliver what a rank sent before it left.
const LAST_DATA: Duration = Duration::from_secs(1);

const EAGER: u64 = 1;
const OFFER: u64 = 2;
const ACCEPT: u64 = 3;
const DATA: u64 = 4;
const REFUND: u64 = 5;

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Head {
    kind: u64,
    tag: i64,
    /// Of the message, or of the credit that comes back.
    bytes: u64,
    /// The send that is offered or accepted.
    id: u64,
    /// Where the link is to write an accepted message.
    key: u64,
    base: u64,
}

enum Message {
    Eager(Vec<u8>),
    Offer { id: u64, bytes: usize },
}

/// What waits for room in an inbox: a head, and the part of a send's bytes that is still to go with such heads.
struct Outgoing(Head, Option<(Arc<Transfer>, usize)>);

/// A receive that has accepted a message. A peer's are filled in order.
struct Filling {
    receive: Arc<Transfer>,
    bytes: usize,
    filled: usize,
    region: Option<Region>,
}

#[derive(Default)]
struct Peer {
    outbox: VecDeque<Outgoing>,
    filling: VecDeque<Filling>,
    /// The sends that the link is writing.
    writing: VecDeque<Arc<Transfer>>,
    /// The credit that this rank has used, and what it has yet to refund.
    spent: usize,
    owed: usize,
}

struct Pending {
    transfer: Arc<Transfer>,
    has_warned: bool,
    /// Since when no rank that could end it has been left.
    alone_since: Option<Instant>,
}

pub(super) struct Protocol {
    /// `None` once closed, so that a request which outlives the mailbox does not keep the rank a member.
    session: Option<Arc<Session>>,
    inboxes: Arc<Inboxes>,
    link: Option<Box<dyn Link>>,
    matching: Matching<Arc<Transfer>, Message>,
    peers: BTreeMap<usize, Peer>,
    /// The peers whose outboxes are not empty.
    blocked: BTreeSet<usize>,
    /// Eager sends that the link may still hold, and would lose if the process ended.
    unflushed: Vec<Arc<Transfer>>,
    pending: BTreeMap<u64, Pending>,
    next_review: Instant,
}

impl Protocol {
    pub fn new(session: Arc<Session>, inboxes: Arc<Inboxes>, link: Option<Box<dyn Link>>) -> Self {
        let (peers, blocked, unflushed, pending) = Default::default();
        let (session, matching, next_review) = (Some(session), Matching::new(), Instant::now());
        Self { session, inboxes, link, matching, peers, blocked, unflushed, pending, next_review }
    }

    pub fn has_work(&self) -> bool {
        !self.pending.is_empty()
            || !self.blocked.is_empty()
            || self.link.as_ref().is_some_and(|link| !link.is_flushed())
    }

    /// Only a bad argument or a closed mailbox is an error here. Any other is the transfer's outcome.
    pub fn post(&mut self, transfer: &Arc<Transfer>) -> Result<()> {
        let Some(session) = &self.session else {
            refuse!(InvalidUsage, "it has been closed; make another communicator")
        };
        if let Some(peer) = transfer.peer.filter(|&peer| peer >= session.ranks()) {
            refuse!(
                InvalidArgument,
                "peer {peer} is out of range; the ranks are 0 to {}",
                session.ranks() - 1
            );
        }
        self.pending.insert(
            transfer.id,
            Pending { transfer: transfer.clone(), has_warned: false, alone_since: None },
        );
        // Refunds and earlier messages come first.
        let posted = self.step().and_then(|_| match (transfer.direction, transfer.peer) {
            (Direction::Send, Some(peer)) => self.start_send(transfer, peer),
            _ => self.start_receive(transfer),
        });
        posted.unwrap_or_else(|error| self.fail(error));
        Ok(())
    }

    /// Says whether anything has moved.
    pub fn advance(&mut self) -> bool {
        if self.session.is_none() {
            return false;
        }
        let has_moved = self.step().map_err(|error| self.fail(error)).unwrap_or(true);
        let now = Instant::now();
        if now >= self.next_review {
            self.review(now);
            // It visits every pending transfer, and must stay a small share of the time however many there are.
            self.next_review = now + REVIEW.max(now.elapsed() * 100).min(LONGEST_REVIEW_GAP);
        }
        has_moved
    }

    /// Sleeps until something may move, after nothing has for `idle`.
    pub fn sleep(&mut self, idle: Duration, is_over: impl Fn() -> bool) {
        // A reader wakes only those whose packets it reads.
        let at_most = if self.blocked.is_empty() { REVIEW } else { (idle / 4).min(REVIEW) };
        let slept = self.inboxes.sleep(is_over, |bell| match &mut self.link {
            Some(link) => link.sleep(Some(bell), at_most),
            None => {
                let _ = poll(&mut [PollFd::new(&bell, PollFlags::IN)], at_most.try_into().ok().as_ref());
                Ok(())
            }
        });
        slept.unwrap_or_else(|error| self.fail(error));
    }

    pub fn time_out(&mut self, transfer: &Transfer, timeout: Duration) {
        if !transfer.has_ended() {
            let (rank, whom) = (self.session().rank(), whom(self.session(), transfer));
            let message = format!("rank {rank} timed out after {timeout:?} waiting for {whom} at {transfer}");
            self.give_up(transfer, blame(Error::new(ErrorKind::Timeout, message), transfer));
        }
    }

    pub fn give_up(&mut self, transfer: &Transfer, error: Error) {
        let Transfer { tag, peer, id, .. } = *transfer;
        if !self.matching.has_rival(tag, peer, id) && self.matching.withdraw(tag, peer, id) {
            self.end(transfer, Err(error));
        } else if !transfer.has_ended() {
            self.fail(error);
        }
    }

    /// Fails the communicator, and ends every transfer with its first cause.
    pub fn fail(&mut self, error: Error) {
        let cause = self.session.as_ref().map_or(error.clone(), |session| session.fail(error));
        self.end_all(&cause);
    }

    pub fn close(&mut self) {
        self.end_all(&Error::new(
            ErrorKind::Aborted,
            "the communicator was closed before the transfer had ended",
        ));
        self.session = None;
    }

    fn session(&self) -> &Session {
        self.session.as_ref().expect("it is open")
    }

    fn end_all(&mut self, cause: &Error) {
        // The link may use the buffers until it has been dropped.
        self.link = None;
        (self.peers, self.blocked, self.unflushed) = Default::default();
        self.matching = Matching::new();
        std::mem::take(&mut self.pending)
            .into_values()
            .for_each(|pending| pending.transfer.end(Err(cause.clone())));
    }

    fn end(&mut self, transfer: &Transfer, outcome: Result<Envelope>) {
        self.pending.remove(&transfer.id);
        transfer.end(outcome);
    }

    fn end_send(&mut self, send: &Transfer) {
        self.end(send, Ok(Envelope { peer: send.peer.expect("a send has one"), bytes: send.bytes }));
    }

    fn start_send(&mut self, send: &Arc<Transfer>, peer: usize) -> Result<()> {
        if peer == self.session().rank() {
            self.arrive(peer, send.tag, Message::Eager(part(send, 0, send.bytes).to_vec()))?;
            self.end_send(send);
            return Ok(());
        }
        if self.session().has_left(peer) {
            self.end(send, Err(self.session().departure(peer, send)));
            return Ok(());
        }
        let head = Head { tag: send.tag, bytes: send.bytes as u64, id: send.id, ..Head::default() };
        let spent = &mut self.peers.entry(peer).or_default().spent;
        if send.bytes > EAGER_BYTES || *spent + HEAD + send.bytes > CREDIT {
            return self.transmit(peer, Head { kind: OFFER, ..head }, None);
        }
        *spent += HEAD + send.bytes;
        self.transmit(peer, Head { kind: EAGER, ..head }, Some(send))
    }

    fn start_receive(&mut self, receive: &Arc<Transfer>) -> Result<()> {
        match self.matching.take_message(receive.tag, receive.peer) {
            Some((source, message)) => return self.deliver(receive, source, message),
            None => self.matching.keep_receive(receive.tag, receive.peer, receive.id, receive.clone()),
        }
        Ok(())
    }

    fn arrive(&mut self, source: usize, tag: i64, message: Message) -> Result<()> {
        match self.matching.take_receive(tag, source) {
            Some(receive) => return self.deliver(&receive, source, message),
            None => self.matching.keep_message(tag, source, message),
        }
        Ok(())
    }

    /// A message that is too long is dropped, and only its receive fails.
    fn deliver(&mut self, receive: &Arc<Transfer>, source: usize, message: Message) -> Result<()> {
        let bytes = match &message {
            Message::Eager(data) => data.len(),
            Message::Offer { bytes, .. } => *bytes,
        };
        let outcome = if receive.make_room(bytes) {
            Ok(Envelope { peer: source, bytes })
        } else {
            let Transfer { tag, bytes: room, .. } = **receive;
            let room =
                if room == usize::MAX { "no memory for them".to_owned() } else { format!("room for {room}") };
            let problem =
                format!("rank {source} sent {bytes} bytes with tag {tag}, but the receive has {room}");
            Err(Error::new(ErrorKind::InvalidUsage, problem).blaming(source))
        };
        match message {
            Message::Offer { id, .. } if outcome.is_ok() && bytes > 0 => {
                return self.accept(receive, source, id, bytes);
            }
            Message::Offer { id, .. } => {
                self.transmit(source, Head { kind: ACCEPT, id, ..Head::default() }, None)?
            }
            Message::Eager(data) => {
                outcome.iter().for_each(|_| fill(receive, 0, &data));
                self.refund(source, HEAD + bytes)?;
            }
        }
        self.end(receive, outcome);
        Ok(())
    }

    fn accept(&mut self, receive: &Arc<Transfer>, source: usize, id: u64, bytes: usize) -> Result<()> {
        // SAFETY: the buffer is valid until the receive has ended, which is after the region has.
        let register =
            |link: &mut Box<dyn Link>| unsafe { link.register(receive.at(0), bytes, Memory::Host) };
        let region = self.link_to(source).map(register).transpose()?;
        let filling = Filling { receive: receive.clone(), bytes, filled: 0, region };
        self.peers.entry(source).or_default().filling.push_back(filling);
        let Region { key, base, .. } = region.unwrap_or_default();
        self.transmit(source, Head { kind: ACCEPT, tag: 0, bytes: bytes as u64, id, key, base }, None)
    }

    fn refund(&mut self, source: usize, bytes: usize) -> Result<()> {
        let (is_own, owed) =
            (source == self.session().rank(), &mut self.peers.entry(source).or_default().owed);
        *owed += if is_own { 0 } else { bytes };
        if *owed < CREDIT / 4 {
            return Ok(());
        }
        let bytes = std::mem::take(owed) as u64;
        self.transmit(source, Head { kind: REFUND, bytes, ..Head::default() }, None)
    }

    fn link_to(&mut self, peer: usize) -> Option<&mut Box<dyn Link>> {
        let is_far = !self.session().is_near(peer);
        self.link.as_mut().filter(|_| is_far)
    }

    /// Sends a head, with all the bytes of `send` if there is one. That ends when they have left.
    fn transmit(&mut self, peer: usize, head: Head, send: Option<&Arc<Transfer>>) -> Result<()> {
        if send.is_none() && self.session().has_left(peer) {
            return Ok(());
        }
        if let Some(link) = self.link_to(peer) {
            link.send(peer, &[bytes_of(&head), send.map_or(&[], |send| part(send, 0, send.bytes))].concat())?;
            let is_flushed = link.is_flushed();
            self.unflushed.extend(send.cloned());
            if is_flushed {
                self.end_unflushed();
            }
        } else {
            let outgoing = Outgoing(head, send.map(|send| (send.clone(), 0)));
            self.peers.entry(peer).or_default().outbox.push_back(outgoing);
            self.flush(peer);
        }
        Ok(())
    }

    fn end_unflushed(&mut self) {
        std::mem::take(&mut self.unflushed).iter().for_each(|send| self.end_send(send));
    }

    /// Moves what fits from a peer's outbox to its inbox, and says whether anything did.
    fn flush(&mut self, peer: usize) -> bool {
        let mut has_moved = false;
        loop {
            let outbox = &mut self.peers.entry(peer).or_default().outbox;
            let Some(Outgoing(head, rest)) = outbox.front_mut() else {
                self.blocked.remove(&peer);
                return has_moved;
            };
            let payload =
                rest.as_ref().map_or(&[][..], |(send, sent)| part(send, *sent, PACKET_BYTES - HEAD));
            if !self.inboxes.send(peer, bytes_of(head), payload) {
                self.blocked.insert(peer);
                return has_moved;
            }
            has_moved = true;
            let bytes = payload.len();
            if let Some((send, sent)) = rest {
                *sent += bytes;
                if *sent < send.bytes {
                    continue;
                }
            }
            if let Some(Outgoing(_, Some((send, _)))) = outbox.pop_front() {
                self.end_send(&send);
            }
        }
    }

    fn step(&mut self) -> Result<bool> {
        self.session().abort_flag().check()?;
        let mut has_moved = self.inboxes.clone().receive(|source, packet| self.handle(source, packet))?;
        for peer in self.blocked.clone() {
            has_moved |= self.flush(peer);
        }
        Ok(has_moved | self.poll_link()?)
    }

    fn poll_link(&mut self) -> Result<bool> {
        let Some(link) = &mut self.link else { return Ok(false) };
        let (mut messages, mut written, mut sent) = (Vec::new(), Vec::new(), Vec::new());
        let has_moved = link.poll(None, &mut |event| match event {
            Event::Message { peer, bytes } => messages.push((peer, bytes.to_vec())),
            Event::Written { peer, .. } => written.push(peer),
            Event::Sent { peer, .. } => sent.push(peer),
        })?;
        if link.is_flushed() {
            self.end_unflushed();
        }
        for peer in sent {
            let send = self.peers.entry(peer).or_default().writing.pop_front();
            send.inspect(|send| self.end_send(send));
        }
        written.into_iter().try_for_each(|peer| self.end_filling(peer))?;
        messages.iter().try_for_each(|(peer, packet)| self.handle(*peer, packet)).map(|()| has_moved)
    }

    fn handle(&mut self, source: usize, packet: &[u8]) -> Result<()> {
        let (head, payload) = packet.split_at_checked(HEAD).ok_or_else(|| garbled(source))?;
        let head: Head = bytemuck::pod_read_unaligned(head);
        let (peer, bytes) = (self.peers.entry(source).or_default(), head.bytes as usize);
        match head.kind {
            EAGER => self.arrive(source, head.tag, Message::Eager(payload.to_vec())),
            OFFER => self.arrive(source, head.tag, Message::Offer { id: head.id, bytes }),
            ACCEPT => self.send_data(source, head),
            REFUND => {
                peer.spent = peer.spent.saturating_sub(bytes);
                Ok(())
            }
            DATA => {
                let fits = |filling: &&mut Filling| filling.filled + payload.len() <= filling.bytes;
                let filling = peer.filling.front_mut().filter(fits).ok_or_else(|| garbled(source))?;
                fill(&filling.receive, filling.filled, payload);
                filling.filled += payload.len();
                if filling.filled == filling.bytes { self.end_filling(source) } else { Ok(()) }
            }
            _ => Err(garbled(source)),
        }
    }

    fn send_data(&mut self, peer: usize, Head { id, bytes, key, base, .. }: Head) -> Result<()> {
        let send = self.pending.get(&id).map(|pending| pending.transfer.clone());
        let send = send.filter(|send| send.direction == Direction::Send && send.peer == Some(peer));
        // It may have been ended because the peer has left since.
        let Some(send) = send else { return Ok(()) };
        if bytes == 0 {
            self.end_send(&send);
        } else if let Some(link) = self.link_to(peer) {
            let (source, target) = (send.at(0).cast_const(), Region { key, base, bytes });
            let write =
                Write { head: &[], source, bytes: send.bytes, registered: None, target, offset: 0, word: 0 };
            // SAFETY: the send ends only after the write's event, or the link's drop.
            unsafe { link.write(peer, &write) }?;
            self.peers.entry(peer).or_default().writing.push_back(send);
        } else {
            self.transmit(peer, Head { kind: DATA, ..Head::default() }, Some(&send))?;
        }
        Ok(())
    }

    fn end_filling(&mut self, source: usize) -> Result<()> {
        let filling = self.peers.entry(source).or_default().filling.pop_front();
        let Filling { receive, bytes, region, .. } = filling.ok_or_else(|| garbled(source))?;
        self.link.as_mut().zip(region).into_iter().for_each(|(link, region)| link.deregister(region));
        self.end(&receive, Ok(Envelope { peer: source, bytes }));
        Ok(())
    }

    /// Ends the transfers that are overdue, or whose peers have left.
    fn review(&mut self, now: Instant) {
        // One slow peer must not hold up the sends to others.
        self.end_unflushed();
        let session = self.session.clone().expect("it is open");
        let (rank, timeout) = (session.rank(), session.timeout());
        let is_last = std::cell::LazyCell::new(|| {
            session.ranks() > 1 && (0..session.ranks()).all(|peer| peer == rank || session.has_left(peer))
        });
        let grace = if self.link.is_some() { LAST_DATA } else { REVIEW };
        let (mut deserted, mut overdue) = (Vec::new(), Vec::new());
        for Pending { transfer, has_warned, alone_since } in self.pending.values_mut() {
            if alone_since.is_some_and(|since| since.elapsed() >= grace) {
                deserted.push(transfer.clone());
            } else if transfer.peer.map_or_else(|| *is_last, |peer| session.has_left(peer)) {
                alone_since.get_or_insert(now);
            } else if let Some(waited) = transfer.waited() {
                let wait = SlowWait { rank, what: transfer, waited, timeout };
                let judged = wait.judge(|| whom(&session, transfer), || !std::mem::replace(has_warned, true));
                overdue.extend(judged.err().map(|error| (transfer.clone(), blame(error, transfer))));
            }
        }
        for peer in self.blocked.clone().into_iter().filter(|&peer| session.has_left(peer)) {
            self.blocked.remove(&peer);
            self.peers.entry(peer).or_default().outbox.clear();
        }
        deserted.iter().for_each(|transfer| self.end_deserted(transfer));
        // The latest first, so that receives which time out together can all be withdrawn.
        overdue.into_iter().rev().for_each(|(transfer, error)| self.give_up(&transfer, error));
    }

    /// The communicator goes on, unless data was on its way.
    fn end_deserted(&mut self, transfer: &Transfer) {
        let Transfer { tag, peer, id, direction, .. } = *transfer;
        let error = peer.map_or_else(
            || {
                Error::new(
                    ErrorKind::Remote,
                    format!("every other rank left while this one waited at {transfer}"),
                )
            },
            |peer| self.session().departure(peer, transfer),
        );
        let is_written =
            peer.and_then(|peer| self.peers.get(&peer)).is_some_and(|peer| !peer.writing.is_empty());
        if self.matching.withdraw(tag, peer, id) || direction == Direction::Send && !is_written {
            self.end(transfer, Err(error));
        } else if !transfer.has_ended() {
            self.fail(error);
        }
    }
}

/// Up to `most` bytes of a pending send, from `offset` on.
fn part(send: &Transfer, offset: usize, most: usize) -> &[u8] {
    match (send.bytes - offset).min(most) {
        0 => &[],
        // SAFETY: they lie in the send's buffer, which is valid until it has ended.
        bytes => unsafe { std::slice::from_raw_parts(send.at(offset), bytes) },
    }
}

fn fill(receive: &Transfer, offset: usize, data: &[u8]) {
    assert!(offset + data.len() <= receive.bytes);
    // SAFETY: that lies in the buffer of a receive that has not ended.
    unsafe { receive.at(offset).copy_from_nonoverlapping(data.as_ptr(), data.len()) };
}

fn whom(session: &Session, transfer: &Transfer) -> String {
    transfer.peer.map_or_else(|| "any other rank".to_owned(), |peer| session.describe(peer))
}

fn blame(error: Error, transfer: &Transfer) -> Error {
    transfer.peer.into_iter().fold(error, Error::blaming)
}

fn garbled(source: usize) -> Error {
    Error::new(ErrorKind::Remote, format!("rank {source} sent a packet that fits no transfer"))
        .blaming(source)
}
