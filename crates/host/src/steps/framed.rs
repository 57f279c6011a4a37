//! Steps under LL and LL128: slots are unpacked a piece at a time, and results are packed into slots.

use unisono_bootstrap::Result;
use unisono_numeric::{Reduction, Sink};
use unisono_plan::Route;
use unisono_plan::program::{Operand, Phase, Space, Step};

use super::Round;
use crate::segment::frames::{self, Frames, Lines};
use crate::segment::staging::Ring;

/// How much of a framed step is unpacked at a time: whole frames and whole elements, in whole cache lines.
const FRAMED_PIECE: usize = 32 * Lines::PAYLOAD;

/// How many times larger than its element the widest accumulator is.
const MOST_WIDENING: usize = 4;

#[derive(Clone, Copy)]
#[repr(align(64))]
pub(super) struct Cell(#[expect(dead_code, reason = "reached through pointers")] [u8; FRAMED_PIECE]);

impl Cell {
    pub const EMPTY: Self = Self([0; FRAMED_PIECE]);
}

#[inline]
fn slots(operands: &[Operand]) -> impl Iterator<Item = &Operand> + Clone {
    operands.iter().filter(|operand| operand.space == Space::Slot)
}

impl Round<'_> {
    #[inline]
    pub(super) unsafe fn framed_phase<F: Frames>(&mut self, phase: &Phase) -> Result<()> {
        let is_pushed = self.execution.program.variant.route == Route::Push;
        for step in phase.steps.iter().filter(|_| is_pushed || !F::SHOWS_DIGEST) {
            // A rank that disagrees must not overwrite what another has put in a third one's slots.
            let owners = slots(&step.destinations).filter(|_| is_pushed).map(|slot| slot.place);
            let senders = slots(&step.sources).filter(|_| !F::SHOWS_DIGEST).map(|slot| slot.sender);
            owners.chain(senders).try_for_each(|peer| self.rounds.wait_for(peer, 0))?;
        }
        if phase.senders > 1 {
            self.watch_first_frames::<F>(phase);
            self.fetch_sources(phase);
        }
        for step in &phase.steps {
            let (length, mut start) = (self.length(step), 0);
            while start < length {
                let bytes = FRAMED_PIECE.min(length - start);
                // SAFETY: the piece lies within the step.
                unsafe {
                    match self.execution.reduction.filter(|_| step.reduces) {
                        Some(reduction) => self.reduce_framed::<F>(step, reduction, start, bytes),
                        None => self.copy_framed::<F>(step, start, bytes),
                    }?;
                }
                start += bytes;
            }
        }
        Ok(())
    }

    /// Bets that the next round is like this one, and takes back the lines that it would fill from the peers
    /// that last read them. Its stores then need not wait for that.
    #[inline]
    pub(super) fn claim_next_slots(&mut self) {
        let (next, _) = self.rounds.segment().areas(Ring::LL128, self.rounds.round() + 1);
        let shift = next.addr().wrapping_sub(self.areas.0.addr());
        for phase in &self.execution.program.phases {
            for time in 0..phase.repeats {
                self.turn_to(0, time);
                for step in &phase.steps {
                    for slot in slots(&step.destinations) {
                        Lines::claim(self.address(slot).wrapping_add(shift), self.length(step));
                    }
                }
            }
        }
    }

    /// Spins on all senders at once, so that their cache misses overlap.
    fn watch_first_frames<F: Frames>(&self, phase: &Phase) {
        let flag = F::flag(self.rounds.round(), self.rounds.digest());
        // SAFETY: a slot that holds any data starts with a frame.
        let has_arrived = |(slot, _)| unsafe { F::has_arrived(slot, flag) };
        self.rounds.waiter.spin(|| self.slots_read(phase).fold(true, |all, slot| all & has_arrived(slot)));
    }

    #[inline]
    unsafe fn copy_framed<F: Frames>(&mut self, step: &Step, start: usize, bytes: usize) -> Result<()> {
        let source = &step.sources[0];
        // SAFETY: a checked program's operands are in bounds, and the same memory or apart. A cell holds a piece.
        unsafe {
            let data = if source.space == Space::Slot {
                let landing = match step.destinations.last().filter(|last| last.space != Space::Slot) {
                    Some(buffer) => self.address(buffer).add(start),
                    None => self.workspace.scratch.as_mut_ptr().cast(),
                };
                self.unpack::<F>(source, start, landing, bytes)?;
                landing
            } else {
                self.address(source).add(start)
            };
            for destination in &step.destinations {
                if destination.space == Space::Slot {
                    self.pack::<F>(destination, start, data, bytes);
                } else if self.address(destination).add(start) != data {
                    self.address(destination).add(start).copy_from_nonoverlapping(data, bytes);
                }
            }
        }
        Ok(())
    }

    #[inline]
    unsafe fn reduce_framed<F: Frames>(
        &mut self,
        step: &Step,
        reduction: Reduction,
        start: usize,
        bytes: usize,
    ) -> Result<()> {
        let cells = (step.sources.len() + 1) * MOST_WIDENING;
        if self.workspace.scratch.len() < cells {
            self.workspace.scratch.resize(cells, Cell::EMPTY);
        }
        let is_slot = |operand: &&Operand| operand.space == Space::Slot;
        let scratch = self.workspace.scratch.as_mut_ptr();
        let (result, mut used) = (scratch.cast::<u8>(), MOST_WIDENING);
        self.workspace.sources.clear();
        self.workspace.sinks.clear();
        // SAFETY: as for a copy. Each framed source has cells of its own, and the result has the first ones.
        unsafe {
            for operand in &step.sources {
                let times = self.widening(operand);
                let data = if is_slot(&operand) {
                    let landing = scratch.add(used).cast();
                    used += times;
                    self.unpack::<F>(operand, start * times, landing, bytes * times)?;
                    landing
                } else {
                    self.address(operand).add(start * times)
                };
                let source = self.source(operand, data, reduction);
                self.workspace.sources.push(source);
            }
            for operand in step.destinations.iter().filter(|operand| !is_slot(operand)) {
                let sink = self.sink(operand, start * self.widening(operand));
                self.workspace.sinks.push(sink);
            }
            let slots = slots(&step.destinations);
            let partial = slots.clone().next().map(|slot| slot.is_partial);
            self.workspace.sinks.extend(partial.map(|partial| Sink {
                address: result,
                partial,
                streaming: false,
            }));
            self.reduce(reduction, bytes);
            for slot in slots {
                assert!(Some(slot.is_partial) == partial, "a step's slots hold one kind of result");
                self.pack::<F>(slot, start * self.widening(slot), result, bytes * self.widening(slot));
            }
        }
        Ok(())
    }

    #[inline]
    unsafe fn pack<F: Frames>(&self, slot: &Operand, start: usize, data: *const u8, bytes: usize) {
        let flag = F::flag(self.rounds.round(), self.rounds.digest());
        // SAFETY: the slot is this rank's to write in this round, and the geometry leaves room for the frames.
        unsafe { frames::pack::<F>(self.address(slot).add(start / F::PAYLOAD * F::FRAME), data, bytes, flag) }
    }

    #[inline(always)]
    unsafe fn unpack<F: Frames>(
        &mut self,
        slot: &Operand,
        start: usize,
        data: *mut u8,
        bytes: usize,
    ) -> Result<()> {
        let flag = F::flag(self.rounds.round(), self.rounds.digest());
        // SAFETY: the frames lie in the slot, and the wait succeeds only when its frame has arrived.
        unsafe {
            let first = self.address(slot).add(start / F::PAYLOAD * F::FRAME);
            let await_frame = |frame| self.rounds.until(slot.sender, || F::has_arrived(frame, flag));
            frames::unpack::<F, _>(first, data, bytes, flag, await_frame)?;
        }
        self.rounds.note_seen(slot.sender);
        Ok(())
    }
}
