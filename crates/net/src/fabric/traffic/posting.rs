//! Cuts writes and messages into a provider's operations.
//!
//! A source that is not registered is copied through slots, a piece at a time. Each piece brings its stamp as
//! completion data. Where writes cannot carry any, a *notice* with the stamp follows once the piece is in place.
//! One also follows a write whose word does not fit a stamp.

use super::{
    ACKNOWLEDGEMENT, ENDING, FAREWELL, HEADER_BYTES, MESSAGE, Operation, PIECE_BYTES, Peer, Stamp, Traffic,
    Waiting,
};
use crate::fabric::endpoint::Local;
use crate::link::MESSAGE_BYTES;
use unisono_bootstrap::Result;

impl Traffic {
    pub(super) fn post_receives(&mut self) -> Result<()> {
        while let Some(&slot) = self.receives.idle.last() {
            // SAFETY: the slot is the provider's until its completion.
            if !unsafe { self.endpoint.receive(self.receives.local(slot, self.receives.bytes)) }? {
                break;
            }
            self.receives.idle.pop();
        }
        Ok(())
    }

    /// Posts what the window, the slots and the provider have room for.
    pub(super) fn post_to(&mut self, peer: usize, reads_sources: bool) -> Result<bool> {
        let (idle, Peer { has_heard_farewell, waiting, unsent, ledger, .. }) =
            (self.sends.idle.len(), self.peer(peer));
        if *has_heard_farewell {
            // Nobody will read them.
            unsent.extend(waiting.drain(..).filter_map(|waiting| match waiting {
                Waiting::Write { word, .. } => Some((word, ledger.posted)),
                Waiting::Message(_) => None,
            }));
        }
        while let Some(&slot) = self.sends.idle.last() {
            let operation = if self.owes(peer) {
                self.post_acknowledgement(slot, peer)?
            } else if self.peer(peer).ledger.has_room()
                && let Some(mut waiting) = self.peer(peer).waiting.pop_front()
            {
                let may_post = reads_sources || !matches!(waiting, Waiting::Write { bytes: 1.., .. });
                let posted = if may_post { self.post_next(slot, peer, &mut waiting)? } else { None };
                if posted.is_none_or(|(_, is_last)| !is_last) {
                    self.peer(peer).waiting.push_front(waiting);
                }
                posted.map(|(operation, _)| operation)
            } else {
                None
            };
            let Some(operation) = operation else { break };
            self.peer(peer).ledger.posted += u64::from(operation.number.is_some());
            self.operations[slot] = operation;
            self.sends.idle.pop();
        }
        self.note_sent(peer);
        Ok(self.sends.idle.len() < idle)
    }

    fn post_acknowledgement(&mut self, slot: usize, peer: usize) -> Result<Option<Operation>> {
        let (sorted, stamp) = (self.peer(peer).sorter.sorted, Stamp::new(self.rank, 0, None));
        let kind = if self.is_parting_from(&self.peers[&peer]) { FAREWELL } else { ACKNOWLEDGEMENT };
        // A peer that has closed its endpoint needs none.
        let outcome = self.post_message(slot, peer, kind, stamp, &sorted.to_le_bytes());
        if !matches!(outcome, Ok(false)) {
            self.peer(peer).sorter.acknowledged = sorted;
            self.peer(peer).has_said_farewell = kind == FAREWELL;
        }
        Ok(matches!(outcome, Ok(true)).then_some(Operation { peer, number: None, notice: None }))
    }

    /// Posts a message, or the next piece of a write. It also says whether that was the last.
    fn post_next(
        &mut self,
        slot: usize,
        peer: usize,
        waiting: &mut Waiting,
    ) -> Result<Option<(Operation, bool)>> {
        let number = self.peer(peer).ledger.posted;
        let mut operation = Operation { peer, number: Some(number), notice: None };
        let (head, source, bytes, key, target, offset, word) = match waiting {
            Waiting::Message(body) => {
                let is_posted =
                    self.post_message(slot, peer, MESSAGE, Stamp::new(self.rank, number, None), body)?;
                return Ok(is_posted.then_some((operation, true)));
            }
            Waiting::Write { head, source, bytes, key, target, offset, word } => {
                (head, source, bytes, *key, *target, offset, *word)
            }
        };
        let longest = self.endpoint.longest_write();
        let (local, taken) = match key {
            Some(key) if head.is_empty() => {
                let bytes = longest.min(*bytes);
                (Local { address: *source as *const u8, bytes, key, ..self.sends.local(slot, 0) }, bytes)
            }
            _ => {
                let taken =
                    if key.is_some() { 0 } else { (PIECE_BYTES.min(longest) - head.len()).min(*bytes) };
                // SAFETY: the slot is idle, and the user keeps the source until it hears that it was sent.
                unsafe {
                    let (front, rest) = self.sends.contents(slot).split_at_mut(head.len());
                    front.copy_from_slice(head);
                    if taken > 0 {
                        rest.as_mut_ptr().copy_from_nonoverlapping(*source as *const u8, taken);
                    }
                }
                (self.sends.local(slot, head.len() + taken), taken)
            }
        };
        let stamp = Stamp::new(self.rank, number, (taken == *bytes).then_some(word));
        let is_last = local.bytes == 0 || stamp.word().is_some();
        let is_posted = if local.bytes == 0 {
            self.post_message(slot, peer, ENDING | u32::from(word) << 16, stamp, &[])?
        } else {
            operation.notice = (!self.writes_carry_data).then_some(stamp);
            let (address, data) = (self.peers[&peer].address, self.writes_carry_data.then_some(stamp.0));
            // SAFETY: the slot is the provider's until its completion, and so is a registered source.
            unsafe { self.endpoint.write(address, local, (target, *offset), data) }?
        };
        if !is_posted {
            return Ok(None);
        }
        (*source, *bytes, *offset) = (*source + taken, *bytes - taken, *offset + local.bytes as u64);
        head.clear();
        let peer = self.peer(peer);
        if local.bytes > MESSAGE_BYTES || operation.notice.is_some() {
            peer.flushed_at = number + 1;
        }
        if is_last {
            peer.unsent.push_back((word, if key.is_some() { number + 1 } else { 0 }));
        }
        Ok(Some((operation, is_last)))
    }

    pub(super) fn post_message(
        &mut self,
        slot: usize,
        peer: usize,
        kind: u32,
        stamp: Stamp,
        body: &[u8],
    ) -> Result<bool> {
        let (address, token) = (self.peers[&peer].address, self.records[peer].token);
        let header = u128::from(token) | u128::from(stamp.0) << 64 | u128::from(kind) << 96;
        // SAFETY: the slot is ours now, and the provider's from the send until its completion.
        unsafe {
            let (front, rest) = self.sends.contents(slot).split_at_mut(HEADER_BYTES);
            front.copy_from_slice(&header.to_le_bytes());
            rest[..body.len()].copy_from_slice(body);
            self.endpoint.send(address, self.sends.local(slot, HEADER_BYTES + body.len()))
        }
    }
}
