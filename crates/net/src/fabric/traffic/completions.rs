//! Turns a provider's completions into events, and its failures into errors.

use std::time::{Duration, Instant};

use unisono_bootstrap::{Error, ErrorKind, Result, Session};

use super::{
    ACKNOWLEDGEMENT, Arrival, Completion, ENDING, FAREWELL, MESSAGE, Operation, Peer, Stamp, Traffic,
};
use crate::link::Event;

/// A transfer fails when its peer has died or left, which the session learns in this time and explains better.
const GRACE: Duration = Duration::from_secs(5);

impl Traffic {
    pub(super) fn complete(&mut self, session: &Session, completion: Completion) -> Result<()> {
        let Completion { context, bytes, data, error } = completion;
        if let Some(data) = data {
            self.receives
                .idle
                .extend(self.receives.find(context).filter(|_| self.endpoint.writes_take_receives()));
            return self.arrive(session, Stamp(data), Arrival::Piece(Stamp(data).word()));
        }
        if let Some(slot) = self.receives.find(context) {
            self.receives.idle.push(slot);
            return self.receive(session, slot, bytes);
        }
        // An error that belongs to no operation of ours is a stranger's doing, or one that its sender hears of too.
        let Some(slot) = self.sends.find(context) else { return Ok(()) };
        let operation = self.operations[slot];
        if operation.notice.is_some() && error.is_none() {
            self.notices.push(slot);
            return Ok(());
        }
        self.sends.idle.push(slot);
        if let Some(number) = operation.number {
            self.failures.extend(error.map(|error| (operation, error, Instant::now())));
            self.peer(operation.peer).ledger.complete(number);
            self.note_sent(operation.peer);
        }
        Ok(())
    }

    fn receive(&mut self, session: &Session, slot: usize, bytes: usize) -> Result<()> {
        // SAFETY: the provider has given the slot back.
        let message = unsafe { self.receives.contents(slot) }.get(..bytes).unwrap_or_default();
        let Some((header, body)) = message.split_first_chunk() else { return Ok(()) };
        let (header, body) = (u128::from_le_bytes(*header), body.to_vec());
        if header as u64 != self.token {
            return Ok(());
        }
        let stamp = Stamp((header >> 64) as u32);
        let (kind, word) = (u32::from((header >> 96) as u16), (header >> 112) as u16);
        let arrival = match (kind, body.first_chunk(), self.sender(stamp)?) {
            (ACKNOWLEDGEMENT | FAREWELL, Some(count), Some(Peer { ledger, has_heard_farewell, .. })) => {
                ledger.acknowledged = u64::from_le_bytes(*count).clamp(ledger.acknowledged, ledger.posted);
                *has_heard_farewell |= kind == FAREWELL;
                self.mark_busy(stamp.sender());
                return Ok(());
            }
            (MESSAGE, ..) => Arrival::Message(body),
            (ENDING, ..) => Arrival::Piece(Some(word)),
            _ => Arrival::Piece(stamp.word()),
        };
        self.arrive(session, stamp, arrival)
    }

    /// `None` if it is no rank.
    fn sender(&mut self, stamp: Stamp) -> Result<Option<&mut Peer>> {
        if stamp.sender() < self.records.len() { self.meet(stamp.sender()).map(Some) } else { Ok(None) }
    }

    fn arrive(&mut self, session: &Session, stamp: Stamp, arrival: Arrival) -> Result<()> {
        let rank = stamp.sender();
        if !self.sender(stamp)?.is_some_and(|peer| peer.sorter.add(stamp, arrival)) {
            let own = session.describe(self.rank);
            let message =
                format!("the fabric brought {own} an operation twice, or one from no rank ({:#x})", stamp.0);
            return Err(Error::new(ErrorKind::Remote, message));
        }
        while let Some(arrival) = self.peer(rank).sorter.take() {
            match arrival {
                Arrival::Piece(None) => {}
                Arrival::Piece(Some(word)) => self.events.push(Event::Written { peer: rank, word }),
                Arrival::Message(bytes) => self.events.push(Event::Message { peer: rank, bytes: &bytes }),
            }
        }
        if self.owes(rank) {
            self.mark_busy(rank);
        }
        Ok(())
    }

    pub(super) fn judge_failures(&mut self, session: &Session) -> Result<()> {
        if self.is_closing {
            self.failures.clear();
        }
        self.failures.retain(|&(Operation { peer, number, .. }, ..)| {
            let Peer { ledger, has_heard_farewell, .. } = &self.peers[&peer];
            number >= Some(ledger.acknowledged) && !has_heard_farewell && !session.has_left(peer)
        });
        let Some((operation, error, _)) = self.failures.first().filter(|(.., at)| at.elapsed() > GRACE)
        else {
            return Ok(());
        };
        let (own, peer, link) = (self.rank, session.describe(operation.peer), self.endpoint.offer.name());
        let message = format!("rank {own} cannot reach {peer} through {link}: {error}");
        Err(Error::new(ErrorKind::Remote, message).blaming(operation.peer))
    }
}
