//! The calls on a host heap whose target is on another machine, and the places by which it knows their addresses.

use unisono_bootstrap::Result;
use unisono_gpu::one_sided::layout::Atomic;
use unisono_net::remote::{Action, Change, Ranges, Request};

use crate::access::SignalUpdate;
use crate::heap::regions::{FIRST_GLOBALS, HEAP};
use crate::memory::Blocks;
use crate::pe::Pe;
use crate::progress::Progress;
use crate::route::Route;

impl Pe {
    fn progress(&self) -> &Progress {
        self.progress.as_ref().expect("a host heap whose job spans machines has one")
    }

    /// The address has been found to be symmetric.
    pub(crate) fn place_of(&self, address: usize) -> u64 {
        let mut regions = [(HEAP, &self.heap)].into_iter().chain((FIRST_GLOBALS..).zip(&self.globals));
        // A put of no bytes may name any address.
        regions
            .find_map(|(number, region)| Some(Ranges::place(number, region.offset(address, 0)?)))
            .unwrap_or(0)
    }

    /// Puts from `local`, and then signals, or gets to `local`.
    ///
    /// # Safety
    /// The local side is valid for the blocks, for as long as the route demands.
    #[cold]
    pub(crate) unsafe fn transfer_far(
        &self,
        (is_put, local, place): (bool, usize, u64),
        blocks: Blocks,
        signal: Option<SignalUpdate>,
        route: Route,
    ) -> Result<()> {
        let signal = signal.map(|SignalUpdate { address, op, value }| Request {
            action: Action::Change(Change { op: op as u8, value, expected: 0, fetches: false }),
            place: self.place_of(address),
            bytes: size_of::<u64>(),
        });
        // SAFETY: the caller's promise.
        unsafe { self.progress().transfer(route, (is_put, local, place), blocks, signal) }
    }

    #[cold]
    pub(crate) fn atomic_far(
        &self,
        (op, fetches): (Atomic, bool),
        (address, bytes): (usize, usize),
        (value, expected): (u64, u64),
        route: Route,
    ) -> Result<u64> {
        let action =
            Action::Change(Change { op: op as u8, value, expected, fetches: fetches && op != Atomic::Set });
        self.progress().change(route, Request { action, place: self.place_of(address), bytes })
    }
}
