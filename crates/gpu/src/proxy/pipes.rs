//! Relays the pipes of sends and receives between this rank's ends and those on other machines.

use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use unisono_transport::Result;

use super::border::{Border, End};
use super::wire::{Load, Wire};
use crate::layout::Pipe;
use crate::rank_set::members;

const COUNTER: usize = offset_of!(Pipe, counter);

pub struct Pipes {
    border: Arc<Border>,
    /// Each end, with the count of its slots that the other end has been told of.
    ends: Vec<(End, u64)>,
}

impl Pipes {
    pub fn new(border: &Arc<Border>) -> Self {
        let pipes = members(border.far).flat_map(|peer| (0..border.pipes).map(move |pipe| (peer, pipe)));
        let ends = pipes.flat_map(|(peer, pipe)| [true, false].map(|sends| (End { peer, pipe, sends }, 0)));
        Self { border: border.clone(), ends: ends.collect() }
    }

    /// Says whether there was anything to pass on.
    pub fn advance(&mut self, wire: &mut Wire) -> Result<bool> {
        let (border, mut any) = (&*self.border, false);
        for (end, told) in &mut self.ends {
            let (End { peer, pipe, sends }, count) = (*end, border.pipe(*end, true, COUNTER).load(Acquire));
            if count == *told {
                continue;
            }
            for slot in (*told..count).filter(|_| sends) {
                let [size, bytes] = [offset_of!(Pipe, sizes), offset_of!(Pipe, lengths)]
                    .map(|field| border.pipe(*end, true, of_slot(field, slot)).load(Relaxed));
                let (from, to) = (
                    border.pipe_slot(true, peer, pipe, slot),
                    border.pipe_slot(false, wire.rank(), pipe, slot),
                );
                wire.fill(peer, pipe, Load { from, to, bytes }, size)?;
            }
            if !sends {
                wire.report_emptied(peer, pipe, count)?;
            }
            (*told, any) = (count, true);
        }
        Ok(any)
    }

    pub fn note_filled(&self, pipe: usize, peer: usize, size: u64) {
        let word = |field| self.border.pipe(End { peer, pipe, sends: false }, false, field);
        let slot = word(COUNTER).load(Relaxed);
        word(of_slot(offset_of!(Pipe, sizes), slot)).store(size, Relaxed);
        word(COUNTER).store(slot + 1, Release);
    }

    pub fn note_emptied(&self, pipe: usize, peer: usize, count: u64) {
        self.border.pipe(End { peer, pipe, sends: true }, false, COUNTER).store(count, Release);
    }
}

/// A pipe's two slots are used in turn.
fn of_slot(field: usize, slot: u64) -> usize {
    field + 8 * (slot % 2) as usize
}
