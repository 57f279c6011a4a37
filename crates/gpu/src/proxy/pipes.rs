//! Relays the pipes of sends and receives between this rank's ends and those on other machines.

use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use unisono_bootstrap::Result;

use super::buffers::{End, ProxyBuffers};
use super::wire::{Load, Wire};
use crate::layout::Pipe;
use crate::topology::rank_set::members;

pub struct Pipes {
    buffers: Arc<ProxyBuffers>,
    /// Each end, with the count of its slots that the other end has been told of.
    ends: Vec<(End, u64)>,
}

impl Pipes {
    pub fn new(buffers: &Arc<ProxyBuffers>) -> Self {
        let pipes = members(buffers.far).flat_map(|peer| (0..buffers.pipes).map(move |pipe| (peer, pipe)));
        let ends = pipes.flat_map(|(peer, pipe)| [true, false].map(|sends| (End { peer, pipe, sends }, 0)));
        Self { buffers: buffers.clone(), ends: ends.collect() }
    }

    /// Says whether there was anything to pass on.
    pub fn advance(&mut self, wire: &mut Wire) -> Result<bool> {
        let (buffers, mut any) = (&*self.buffers, false);
        for (end, told) in &mut self.ends {
            let (End { peer, pipe, sends }, word) = (*end, |field| buffers.pipe(*end, true, field));
            if !sends {
                let count = word(offset_of!(Pipe, received)).load(Acquire);
                if std::mem::replace(told, count) != count {
                    wire.report_emptied(peer, pipe, count)?;
                    any = true;
                }
                continue;
            }
            loop {
                let posted = word(of_slot(offset_of!(Pipe, posted), *told)).load(Acquire);
                if posted as u16 != (*told + 1) as u16 {
                    break;
                }
                let bytes = word(of_slot(offset_of!(Pipe, offer), *told)).load(Relaxed);
                let (from, to) = (
                    buffers.pipe_slot(true, peer, pipe, *told),
                    buffers.pipe_slot(false, wire.rank(), pipe, *told),
                );
                wire.fill(peer, pipe, Load { from, to, bytes }, posted)?;
                (*told, any) = (*told + 1, true);
            }
        }
        Ok(any)
    }

    pub fn note_filled(&self, pipe: usize, peer: usize, posted: u64) {
        let field = of_slot(offset_of!(Pipe, posted), posted.wrapping_sub(1));
        self.buffers.pipe(End { peer, pipe, sends: false }, false, field).store(posted, Release);
    }

    pub fn note_emptied(&self, pipe: usize, peer: usize, count: u64) {
        self.buffers
            .pipe(End { peer, pipe, sends: true }, false, offset_of!(Pipe, received))
            .store(count, Release);
    }
}

/// A pipe's two slots are used in turn.
fn of_slot(field: usize, slot: u64) -> usize {
    field + 8 * (slot % 2) as usize
}
