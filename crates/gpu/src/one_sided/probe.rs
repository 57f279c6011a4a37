//! Proves that each PE's atomic operations work on the heaps of other GPUs.

use bytemuck::Zeroable;
use unisono_bootstrap::{Result, Session};

use super::GpuHeap;
use super::layout::{Atomic, Call, Header, Kind, MOST_NEAR_PES};

const ADDED: u64 = 0x5a5a_0000_0001;
const SWAPPED: u64 = 0xa5a5_0000_0002;

impl GpuHeap {
    /// A control call. Each PE changes a word of its own on the `others`, and all learn of one pair for which that failed.
    pub(super) fn probe(&self, session: &Session, others: &[usize]) -> Result<Option<(usize, usize)>> {
        // The teams' scratch has no use under IPC.
        let (own, word_of) =
            (session.rank(), |pe: usize| self.pe.heap + (size_of::<Header>() + 8 * pe) as u64);
        self.zero(word_of(0), 8 * MOST_NEAR_PES)?;
        session.all_gather("heap zeroed", &())?;
        let mut broken = None;
        for &pe in others {
            for (op, expected, value) in [(Atomic::Add, 0, ADDED), (Atomic::CompareSwap, ADDED, SWAPPED)] {
                let (kind, op, to) = (Kind::Atomic as u32, op as u32, word_of(own));
                let call = Call { kind, op, to, bytes: 8, value, expected, pe: pe as i32, ..Call::zeroed() };
                // SAFETY: the word is in the heap.
                if unsafe { self.perform(&call) }? != expected {
                    broken = Some((own, pe));
                }
            }
        }
        session.all_gather("heap probed", &())?;
        for &pe in others {
            if self.load(word_of(pe), 8)? != SWAPPED {
                broken = Some((pe, own));
            }
        }
        Ok(session.all_gather("heap probes", &broken)?.into_iter().flatten().next())
    }
}
