//! Carries out one round of a plan: its waits, its steps and its signals.

use unisono_numeric::{MAX_SOURCES, Op, Reduction, Sink, Source, copy, reduce};
use unisono_plan::{Chosen, Operand, Phase, Place, Protocol, Route, Step};
use unisono_transport::Result;

use crate::frames::{self, Frames, Lines, Words};
use crate::rounds::Rounds;
use crate::segment::Segment;
use crate::visits::{self, Visit};

/// How much of a framed step is unpacked at a time: whole frames and whole elements, in whole cache lines.
const FRAMED_PIECE: usize = 32 * Lines::PAYLOAD;

/// How much of a direct step is done between looks at the alarm.
const DIRECT_PIECE: usize = 1 << 20;

/// How many times larger than its element the widest accumulator is.
const MOST_WIDENING: usize = 4;

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Cell(#[expect(dead_code, reason = "reached through pointers")] [u8; FRAMED_PIECE]);

/// Room that steps reuse, so that a call allocates nothing.
pub(crate) struct Workspace {
    /// By rank: the addresses of its input and output in this process.
    pub buffers: Box<[[u64; 2]]>,
    sources: Vec<Source>,
    sinks: Vec<Sink>,
    /// Holds a piece of each framed source, and of the result.
    scratch: Box<[Cell]>,
}

// SAFETY: the pointers in the lists mean nothing between steps.
unsafe impl Send for Workspace {}

impl Workspace {
    pub fn new(ranks: usize) -> Self {
        const { assert!(unisono_transport::MAX_RANKS <= MAX_SOURCES) };
        Self {
            buffers: vec![[0; 2]; ranks].into(),
            sources: Vec::with_capacity(ranks),
            sinks: Vec::with_capacity(ranks + 1),
            scratch: vec![Cell([0; FRAMED_PIECE]); ranks + 2 * MOST_WIDENING].into(),
        }
    }
}

/// What stays the same through all rounds of a call.
pub(crate) struct Job<'a> {
    pub segment: &'a Segment,
    pub chosen: &'a Chosen,
    /// `None` where there is nothing to combine.
    pub reduction: Option<Reduction>,
    /// Whether stores to outputs bypass the cache.
    pub streams: bool,
}

/// A round that has been begun.
pub(crate) struct Round<'a> {
    job: &'a Job<'a>,
    rounds: &'a mut Rounds,
    workspace: &'a mut Workspace,
    /// Where the round's chunk begins in each part.
    offset: u64,
    /// Rank 0's area, and the distance to the next rank's.
    areas: (*mut u8, usize),
}

impl<'a> Round<'a> {
    #[inline]
    pub fn new(job: &'a Job<'a>, rounds: &'a mut Rounds, workspace: &'a mut Workspace, offset: u64) -> Self {
        let areas = rounds.segment().areas(job.chosen.plan.variant.protocol, rounds.round());
        Self { job, rounds, workspace, offset, areas }
    }

    /// # Safety
    /// The workspace must hold the buffers of every rank that the plan names, valid for the job's geometry.
    #[inline]
    pub unsafe fn run(&mut self) -> Result<()> {
        let plan = &*self.job.chosen.plan;
        for (number, phase) in plan.phases.iter().enumerate() {
            if plan.variant.route == Route::Push {
                // A rank that disagrees must not overwrite what another has put in a third one's slots.
                phase.signals.iter().try_for_each(|&peer| self.rounds.hear(peer, 0))?;
            }
            // SAFETY: the caller vouches for the buffers.
            unsafe {
                match plan.variant.protocol {
                    Protocol::LL => self.framed_phase::<Words>(phase),
                    Protocol::LL128 => self.framed_phase::<Lines>(phase),
                    Protocol::Simple => self.plain_phase(number, phase),
                }?;
            }
            if !phase.signals.is_empty() {
                self.rounds.waiter.wake_all();
            }
        }
        Ok(())
    }

    unsafe fn plain_phase(&mut self, number: usize, phase: &Phase) -> Result<()> {
        phase.waits.iter().try_for_each(|&peer| self.rounds.hear(peer, number))?;
        if !self.job.chosen.plan.variant.route.is_direct() {
            for step in &phase.steps {
                // SAFETY: the peers that fill the step's sources have signalled.
                unsafe { self.plain_piece(step, 0, self.length(step)) };
            }
        } else if !phase.steps.is_empty() {
            let _visit = Visit::begin(self.job.segment);
            for step in &phase.steps {
                let length = self.length(step);
                for start in (0..length).step_by(DIRECT_PIECE) {
                    visits::check(self.rounds)?;
                    // SAFETY: the owners of the buffers wait for the visit to end.
                    unsafe { self.plain_piece(step, start, DIRECT_PIECE.min(length - start)) };
                }
            }
        }
        if !phase.signals.is_empty() {
            self.rounds.signal(number + 1);
        }
        Ok(())
    }

    /// Does `bytes` of a step from `start` on. Only a step without partial results can start past 0.
    #[inline]
    unsafe fn plain_piece(&mut self, step: &Step, start: usize, bytes: usize) {
        self.workspace.sinks.clear();
        for operand in &step.destinations {
            let sink = self.sink(operand, start);
            self.workspace.sinks.push(sink);
        }
        let Some(reduction) = self.job.reduction.filter(|_| step.reduces) else {
            let source = self.address(&step.sources[0]).wrapping_add(start);
            // SAFETY: a checked plan's operands are in bounds, ready, and the same memory or apart.
            return unsafe { copy(source, &self.workspace.sinks, bytes) };
        };
        self.workspace.sources.clear();
        for operand in &step.sources {
            let source = self.source(operand, self.address(operand).wrapping_add(start), reduction);
            self.workspace.sources.push(source);
        }
        // SAFETY: as for the copy.
        unsafe { self.reduce(reduction, bytes) }
    }

    #[inline]
    unsafe fn framed_phase<F: Frames>(&mut self, phase: &Phase) -> Result<()> {
        if !F::SHOWS_DIGEST {
            phase.waits.iter().try_for_each(|&peer| self.rounds.hear(peer, 0))?;
        }
        for step in &phase.steps {
            let (length, mut start) = (self.length(step), 0);
            while start < length {
                let bytes = FRAMED_PIECE.min(length - start);
                // SAFETY: the piece lies within the step.
                unsafe {
                    match self.job.reduction.filter(|_| step.reduces) {
                        Some(reduction) => self.reduce_framed::<F>(step, reduction, start, bytes),
                        None => self.copy_framed::<F>(step, start, bytes),
                    }?;
                }
                start += bytes;
            }
        }
        Ok(())
    }

    #[inline]
    unsafe fn copy_framed<F: Frames>(&mut self, step: &Step, start: usize, bytes: usize) -> Result<()> {
        let source = &step.sources[0];
        // SAFETY: a checked plan's operands are in bounds, and the same memory or apart. A cell holds a piece.
        unsafe {
            let data = if source.place == Place::Slot {
                let landing = match step.destinations.last().filter(|last| last.place != Place::Slot) {
                    Some(buffer) => self.address(buffer).add(start),
                    None => self.workspace.scratch.as_mut_ptr().cast(),
                };
                self.unpack::<F>(source, start, landing, bytes)?;
                landing
            } else {
                self.address(source).add(start)
            };
            for destination in &step.destinations {
                if destination.place == Place::Slot {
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
        let widening = |operand: &Operand| match operand.partial {
            true => reduction.dtype.accumulator_size() / reduction.dtype.size(),
            false => 1,
        };
        let is_slot = |operand: &&Operand| operand.place == Place::Slot;
        let cells = self.workspace.scratch.len();
        let scratch = self.workspace.scratch.as_mut_ptr();
        let (result, mut used) = (scratch.cast::<u8>(), MOST_WIDENING);
        self.workspace.sources.clear();
        self.workspace.sinks.clear();
        // SAFETY: as for a copy. Each framed source has cells of its own, and the result has the first ones.
        unsafe {
            for operand in &step.sources {
                let data = if is_slot(&operand) {
                    let (landing, times) = (scratch.add(used).cast(), widening(operand));
                    used += times;
                    assert!(used <= cells, "a step has more framed sources than there is room for");
                    self.unpack::<F>(operand, start * times, landing, bytes * times)?;
                    landing
                } else {
                    self.address(operand).add(start)
                };
                let source = self.source(operand, data, reduction);
                self.workspace.sources.push(source);
            }
            for operand in step.destinations.iter().filter(|operand| !is_slot(operand)) {
                let sink = self.sink(operand, start);
                self.workspace.sinks.push(sink);
            }
            let slots = step.destinations.iter().filter(is_slot);
            let partial = slots.clone().next().map(|slot| slot.partial);
            self.workspace.sinks.extend(partial.map(|partial| Sink {
                address: result,
                partial,
                streaming: false,
            }));
            self.reduce(reduction, bytes);
            for slot in slots {
                assert!(Some(slot.partial) == partial, "a step's slots hold one kind of result");
                self.pack::<F>(slot, start * widening(slot), result, bytes * widening(slot));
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

    #[inline]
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
        self.rounds.note_heard(slot.sender);
        Ok(())
    }

    /// Combines the workspace's sources into its sinks.
    #[inline]
    unsafe fn reduce(&self, reduction: Reduction, bytes: usize) {
        let count = bytes >> reduction.dtype.size().trailing_zeros();
        // SAFETY: the caller has listed operands that are valid for `bytes` of elements.
        unsafe { reduce(reduction, &self.workspace.sources, &self.workspace.sinks, count) }
    }

    #[inline]
    fn length(&self, step: &Step) -> usize {
        let geometry = &self.job.chosen.geometry;
        geometry.length(step.part, self.offset, geometry.chunk) as usize
    }

    #[inline]
    fn address(&self, operand: &Operand) -> *mut u8 {
        let geometry = &self.job.chosen.geometry;
        let in_buffer = |buffer: usize| {
            let start = self.workspace.buffers[operand.rank][buffer];
            (start + operand.index as u64 * geometry.stride + self.offset) as *mut u8
        };
        match operand.place {
            Place::Input => in_buffer(0),
            Place::Output => in_buffer(1),
            Place::Slot => self
                .areas
                .0
                .wrapping_add(operand.rank * self.areas.1 + operand.index * geometry.slot as usize),
        }
    }

    /// The operand's sender must have been heard.
    #[inline]
    fn source(&self, operand: &Operand, address: *const u8, reduction: Reduction) -> Source {
        let scalar =
            if reduction.op == Op::PreMulSum { self.rounds.header(operand.sender).scalar() } else { 0 };
        Source { address, partial: operand.partial, scalar }
    }

    #[inline]
    fn sink(&self, operand: &Operand, start: usize) -> Sink {
        let streaming = self.job.streams && operand.place == Place::Output;
        Sink { address: self.address(operand).wrapping_add(start), partial: operand.partial, streaming }
    }
}
