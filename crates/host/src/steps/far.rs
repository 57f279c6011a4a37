//! A round's messages to and from other machines.
//!
//! Data is reduced where it has landed, and sent from wherever it lies already. A channel's messages are on their way
//! while the round works on its other channels.

use unisono_bootstrap::Result;
use unisono_net::connection::{Connection, Header};
use unisono_plan::Signature;
use unisono_plan::program::{Message, Operand, Phase, Space, Step};

use super::Round;
use crate::network::Network;

impl Round<'_> {
    /// Gives every message of the round its slot of the inbox. Where one is used again, the program has its sender wait.
    #[inline(never)]
    pub(super) fn expect_messages(&mut self, network: &Network) {
        let (program, connections) = (self.execution.program, &mut *network.connections.borrow_mut());
        self.workspace.scalars.resize(program.ranks.len(), 0);
        for (phase, time) in program.turns() {
            for channel in 0..self.execution.geometry.channels as usize {
                self.turn_to(channel, time);
                for message in &phase.receives {
                    let (offset, bytes) = self.landing(network, phase, message);
                    connections.expect(self.connection(message), offset, bytes);
                }
            }
        }
    }

    /// Waits until the phase's messages are in the inbox, and checks that they belong to this round.
    #[inline(never)]
    pub(super) fn receive(&mut self, network: &Network, phase: &Phase) -> Result<()> {
        let (connections, waiter, own) = (&network.connections, &self.rounds.waiter, self.rounds.label());
        for message in &phase.receives {
            let (from, (offset, bytes)) = (self.connection(message), self.landing(network, phase, message));
            let header = || connections.borrow().header(from, 0);
            waiter.poll_until(&[from.peer], self.rounds, &|| header().is_some())?;
            let Header { label, bytes: sent } = header().expect("it has come");
            if label.digest != own.digest {
                let sides = [own, label].map(|label| (label.call, label.words));
                return Err(waiter.session.disagree(from.peer, sides, Signature::describe));
            }
            if sent != bytes {
                return Err(connections.borrow().garbled(from.peer));
            }
            waiter.poll_until(&[from.peer], self.rounds, &|| connections.borrow().has_arrived(from))?;
            // SAFETY: the slot lies in the staging, and is as long as the message.
            unsafe { connections.borrow_mut().take(from, network.memory.address().add(offset)) };
            self.workspace.scalars[message.place] = label.scalar;
        }
        Ok(())
    }

    /// # Safety
    /// The phase's steps must be done, and the channel must [settle](Self::settle) before it does more.
    #[inline(never)]
    pub(super) unsafe fn send(&mut self, network: &Network, phase: &Phase) -> Result<()> {
        let (connections, label) = (&mut *network.connections.borrow_mut(), self.rounds.label());
        for message in &phase.sends {
            let (source, bytes) = phase.slot_of(message).map_or((std::ptr::null_mut(), 0), |(step, slot)| {
                (self.address(self.stand_in(step).unwrap_or(slot)), self.slot_length(step, slot))
            });
            let to = self.connection(message);
            // SAFETY: the caller vouches for the source.
            unsafe { connections.send(to, Header { label, bytes }, source) };
            self.workspace.unsent[self.channel].push(to);
        }
        connections.flush()
    }

    /// Waits until the sources of the channel's messages are free.
    #[inline(never)]
    pub(super) fn settle(&mut self, network: &Network) -> Result<()> {
        self.workspace.unsent[self.channel].drain(..).try_for_each(|to| {
            let has_sent = || network.connections.borrow().has_sent(to);
            self.rounds.waiter.poll_until(&[to.peer], self.rounds, &has_sent)
        })
    }

    /// The operand that holds what the step would put in the outbox, which it then leaves alone.
    #[inline]
    pub(super) fn stand_in<'s>(&self, step: &'s Step) -> Option<&'s Operand> {
        // A slot would not do, since a peer may fill it again while the link still reads it.
        let copied = step.sources.first().filter(|from| !step.reduces && from.space.is_buffer());
        let is_cached_output = |to: &&Operand| to.space == Space::Output && !self.execution.streams;
        copied
            .or_else(|| step.destinations.iter().find(is_cached_output))
            .filter(|_| !self.execution.is_framed())
    }

    #[inline(never)]
    pub(super) fn far_address(&self, slot: &Operand) -> *mut u8 {
        let network =
            self.execution.network.expect("only a program for several machines has an inbox or an outbox");
        network.memory.address().wrapping_add(match slot.space {
            Space::Inbox => network.inbox(self.channel, self.slot_offset(slot)),
            _ => network.outbox(self.channel, self.slot_offset(slot), self.execution.geometry.slot as usize),
        })
    }

    fn connection(&self, message: &Message) -> Connection {
        Connection { peer: self.execution.program.ranks[message.place], lane: self.channel }
    }

    /// The offset and the length of a message in the staging.
    fn landing(&self, network: &Network, phase: &Phase, message: &Message) -> (usize, usize) {
        phase.slot_of(message).map_or((0, 0), |(step, slot)| {
            (network.inbox(self.channel, self.slot_offset(slot)), self.slot_length(step, slot))
        })
    }

    fn slot_offset(&self, slot: &Operand) -> usize {
        slot.index.slot(self.time) * self.execution.geometry.slot as usize
    }

    fn slot_length(&self, step: &Step, slot: &Operand) -> usize {
        self.length(step) * self.widening(slot)
    }
}
