//! Lets an endpoint fall silent before it is closed.
//!
//! So no peer takes the closing for a loss of its data, and no message arrives in the middle of it.

use super::{Peer, Traffic};
use unisono_bootstrap::Session;

/// It uses freed memory if it finds an unread message while it closes (seen in libfabric 1.17, over verbs and tcp).
const FRAGILE_LAYER: &str = ";ofi_rxm";
/// A provider may take one entry from its own queue at each read. These empty a peer's whole window.
const LAST_READS: u64 = 2 * super::super::order::WINDOW;

impl Traffic {
    /// Gives up what waits, and has a farewell sent to every peer that this rank has had to do with.
    pub fn begin_closing(&mut self) {
        self.peers.values_mut().for_each(|peer| peer.waiting.clear());
        if !std::mem::replace(&mut self.is_closing, true) {
            self.busy = self.peers.keys().copied().collect();
        }
    }

    pub(super) fn is_parting_from(&self, peer: &Peer) -> bool {
        peer.has_heard_farewell || (self.is_closing && peer.ledger.posted + peer.sorter.sorted > 0)
    }

    /// Whether all farewells have been answered, but for those to ranks whose endpoints are gone.
    pub fn has_parted(&self, session: &Session) -> bool {
        let held = (0..self.sends.count).filter(|slot| !self.sends.idle.contains(slot));
        let awaited: Vec<_> = held.map(|slot| self.operations[slot].peer).collect();
        self.peers.iter().all(|(&rank, peer)| {
            let has_parted = peer.has_heard_farewell && peer.has_said_farewell && !awaited.contains(&rank);
            has_parted
                || !self.is_parting_from(peer)
                || session.has_left(rank) && session.lost().contains(&rank)
        })
    }

    /// Closes the endpoint. One that is fragile, and that peers may still send to, only loses its regions.
    pub fn close(mut self, is_silent: bool) {
        if !is_silent && self.endpoint.offer.provider().ends_with(FRAGILE_LAYER) {
            self.endpoint.deregister_all();
            return std::mem::forget(self);
        }
        for _ in 0..LAST_READS {
            self.completions.clear();
            if !is_silent || self.endpoint.read(&mut self.completions).is_err() {
                return;
            }
        }
    }
}
