//! Turns a provider's completions into events, and its failures into errors.

use std::time::{Duration, Instant};

use super::{ACKNOWLEDGEMENT, Arrival, Completion, FAREWELL, MESSAGE, Operation, Peer, Stamp, Traffic};
use unisono_bootstrap::{Error, ErrorKind, Result, Session};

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
            self.peers[operation.peer].ledger.complete(number);
            self.note_sent(operation.peer);
        }
        Ok(())
    }

    fn receive(&mut self, session: &Session, slot: usize, bytes: usize) -> Result<()> {
        // SAFETY: the provider has given the slot back.
        let message = unsafe { self.receives.contents(slot) }.get(..bytes).unwrap_or_default();
        let Some((header, body)) = message.split_first_chunk() else { return Ok(()) };
        let header = u128::from_le_bytes(*header);
        if header as u64 != self.token {
            return Ok(());
        }
        let stamp = Stamp((header >> 64) as u32);
        let arrival = match ((header >> 96) as u32, body.first_chunk(), self.peers.get_mut(stamp.sender())) {
            (
                kind @ (ACKNOWLEDGEMENT | FAREWELL),
                Some(count),
                Some(Peer { ledger, has_heard_farewell, .. }),
            ) => {
                ledger.acknowledged = u64::from_le_bytes(*count).clamp(ledger.acknowledged, ledger.posted);
                *has_heard_farewell |= kind == FAREWELL;
                self.mark_busy(stamp.sender());
                return Ok(());
            }
            (MESSAGE, ..) => Arrival::Message(body.to_vec()),
            _ => Arrival::Piece(stamp.word()),
        };
        self.arrive(session, stamp, arrival)
    }

    fn arrive(&mut self, session: &Session, stamp: Stamp, arrival: Arrival) -> Result<()> {
        let rank = stamp.sender();
        if !self.peers.get_mut(rank).is_some_and(|peer| peer.sorter.add(stamp, arrival)) {
            let own = session.describe(self.rank);
            let message =
                format!("the fabric brought {own} an operation twice, or one from no rank ({:#x})", stamp.0);
            return Err(Error::new(ErrorKind::Remote, message));
        }
        let sorter = &mut self.peers[rank].sorter;
        self.events.extend(std::iter::from_fn(|| sorter.take()).map(|arrival| (rank, arrival)));
        if self.owes(rank) {
            self.mark_busy(rank);
        }
        Ok(())
    }

    pub(super) fn judge_failures(&mut self, session: &Session) -> Result<()> {
        self.failures.retain(|&(Operation { peer, number, .. }, ..)| {
            let Peer { ledger, has_heard_farewell, .. } = &self.peers[peer];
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
