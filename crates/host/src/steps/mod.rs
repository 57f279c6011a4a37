//! Carries out one round of a plan: its waits, its steps and its signals.

mod framed;

use unisono_bootstrap::{Error, Result};
use unisono_numeric::{
    MAX_SOURCES, Op, Reduction, Sink, Source, copy, copy_from_peer, copy_long, prefetch, reduce,
};
use unisono_plan::{Chosen, Operand, Phase, Place, Protocol, Route, Step};

use crate::fetch::Fetcher;
use crate::frames::{Lines, Words};
use crate::rounds::Rounds;
use crate::segment::Segment;
use crate::staging::Staging;
use crate::visits::{self, Visit};

/// How much of a direct step is done between looks at the abort flag.
const DIRECT_PIECE: usize = 1 << 20;

const FETCHED_AHEAD: usize = 256;

/// Room that steps reuse, so that a call allocates nothing.
pub(crate) struct Workspace {
    /// By rank: the addresses of its input and output in this process.
    pub buffers: Box<[[u64; 2]]>,
    sources: Vec<Source>,
    sinks: Vec<Sink>,
    /// Holds a piece of each framed source, and of the result.
    scratch: Box<[framed::Cell]>,
}

// SAFETY: the pointers in the lists mean nothing between steps.
unsafe impl Send for Workspace {}

impl Workspace {
    pub fn new(ranks: usize) -> Self {
        const { assert!(unisono_bootstrap::MAX_RANKS <= MAX_SOURCES) };
        Self {
            buffers: vec![[0; 2]; ranks].into(),
            sources: Vec::with_capacity(ranks),
            sinks: Vec::with_capacity(ranks + 1),
            scratch: framed::scratch(ranks),
        }
    }
}

/// What stays the same through all rounds of a call.
pub(crate) struct Job<'a> {
    pub segment: &'a Segment,
    pub chosen: &'a Chosen,
    pub staging: Staging,
    /// `None` where there is nothing to combine.
    pub reduction: Option<Reduction>,
    /// Whether stores to outputs bypass the cache.
    pub streams: bool,
    /// Whether copies ask ahead for the lines that they store to, and so bypass no cache.
    pub claims: bool,
    /// How to read peers' buffers, if they are not mapped.
    pub fetcher: Option<&'a Fetcher>,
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
    /// Whether each of two ranks has the slots that the plan gives the other.
    is_traded: bool,
}

impl<'a> Round<'a> {
    #[inline]
    pub fn new(job: &'a Job<'a>, rounds: &'a mut Rounds, workspace: &'a mut Workspace, offset: u64) -> Self {
        let (Staging { ring, trades }, round) = (job.staging, rounds.round());
        let is_traded = trades && round & job.segment.area(ring).depth != 0;
        Self { job, rounds, workspace, offset, areas: job.segment.areas(ring, round), is_traded }
    }

    /// # Safety
    /// The workspace must hold the buffers of every rank that the plan names, valid for the job's geometry.
    #[inline]
    pub unsafe fn run(&mut self) -> Result<()> {
        let plan = &*self.job.chosen.plan;
        for (number, phase) in plan.phases.iter().enumerate() {
            if plan.variant.route == Route::Push {
                // A rank that disagrees must not overwrite what another has put in a third one's slots.
                self.rounds.hear_all(&phase.signals, 0)?;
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
        if plan.variant.protocol == Protocol::LL128 && plan.variant.route == Route::Pull {
            self.claim_next_slots();
        }
        Ok(())
    }

    unsafe fn plain_phase(&mut self, number: usize, phase: &Phase) -> Result<()> {
        self.rounds.hear_all(&phase.waits, number)?;
        if phase.waits.len() > 1 {
            self.fetch_sources(phase);
        }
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
                    let bytes = DIRECT_PIECE.min(length - start);
                    // SAFETY: the owners of the buffers wait for the visit to end.
                    unsafe {
                        match self.job.fetcher.filter(|_| step.sources[0].rank != self.job.segment.rank) {
                            Some(fetcher) => self.fetch_piece(fetcher, step, start, bytes)?,
                            None => self.plain_piece(step, start, bytes),
                        }
                    }
                }
            }
            // An owner that has failed waits only so long, and may have changed what was read.
            visits::check(self.rounds)?;
        }
        if !phase.signals.is_empty() {
            self.rounds.signal(number + 1);
        }
        Ok(())
    }

    unsafe fn fetch_piece(&self, fetcher: &Fetcher, step: &Step, start: usize, bytes: usize) -> Result<()> {
        let (source, waiter) = (&step.sources[0], &self.rounds.waiter);
        for destination in &step.destinations {
            let [from, to] = [source, destination].map(|operand| self.address(operand).wrapping_add(start));
            // SAFETY: a plan that reads has this rank's output as its only destination.
            if let Err(cause) = unsafe { fetcher.read(source.rank, from, to, bytes) } {
                let doing = format!("reading the buffer of {}", waiter.session.describe(source.rank));
                let is_gone = cause.raw_os_error() == Some(libc::ESRCH);
                // The watcher knows how a process ended.
                let outcome = if is_gone { self.rounds.until(source.rank, || false) } else { Ok(()) };
                return outcome.and_then(|()| Err(waiter.fail(Error::system(&doing, cause))));
            }
        }
        Ok(())
    }

    /// Does `bytes` of a step from `start` on. Only a step without partial results can start past 0.
    #[inline]
    unsafe fn plain_piece(&mut self, step: &Step, start: usize, bytes: usize) {
        let Some(reduction) = self.job.reduction.filter(|_| step.reduces) else {
            let source = self.address(&step.sources[0]).wrapping_add(start);
            if self.job.claims {
                self.list_sinks(step, start, false);
                // SAFETY: a checked plan's operands are in bounds, ready, and the same memory or apart.
                return unsafe { copy_long(source, &self.workspace.sinks, bytes) };
            }
            // One at a time, each is a block move. That replaces whole cache lines, where vector stores would
            // first fetch them from the peer that read them last.
            for operand in &step.destinations {
                // SAFETY: as above.
                unsafe {
                    match (step.sources[0].place, operand.place) {
                        (Place::Slot, Place::Output) => {
                            copy_from_peer(source, &[self.sink(operand, start)], bytes)
                        }
                        _ => copy(source, &[self.sink(operand, start)], bytes),
                    }
                }
            }
            return;
        };
        self.list_sinks(step, start, true);
        self.workspace.sources.clear();
        for operand in &step.sources {
            let source = self.source(operand, self.address(operand).wrapping_add(start), reduction);
            self.workspace.sources.push(source);
        }
        // SAFETY: as for the copy.
        unsafe { self.reduce(reduction, bytes) }
    }

    #[inline]
    fn list_sinks(&mut self, step: &Step, start: usize, may_stream: bool) {
        self.workspace.sinks.clear();
        for operand in &step.destinations {
            let sink = self.sink(operand, start);
            self.workspace.sinks.push(Sink { streaming: sink.streaming && may_stream, ..sink });
        }
    }

    /// The slots that hold data for the phase, each with the bytes of its step.
    #[inline]
    fn slots_read(&self, phase: &Phase) -> impl Iterator<Item = (*const u8, usize)> {
        let steps = phase.steps.iter().map(|step| (step, self.length(step))).filter(|&(_, bytes)| bytes > 0);
        steps.flat_map(move |(step, bytes)| {
            let slots = step.sources.iter().filter(|source| source.place == Place::Slot);
            slots.map(move |slot| (self.address(slot).cast_const(), bytes))
        })
    }

    /// Asks for the start of every slot at once. Further on, the processor sees the pattern for itself.
    fn fetch_sources(&self, phase: &Phase) {
        self.slots_read(phase).for_each(|(slot, bytes)| {
            (0..bytes.min(FETCHED_AHEAD))
                .step_by(64)
                .for_each(|line| prefetch::for_reading(slot.wrapping_add(line)));
        });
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
            Place::Multicast => unreachable!("the host offers no multicast"),
            Place::Slot => {
                let (rank, index) = match self.is_traded {
                    true => (1 - operand.rank, self.job.chosen.plan.slots - 1 - operand.index),
                    false => (operand.rank, operand.index),
                };
                self.areas.0.wrapping_add(rank * self.areas.1 + index * geometry.slot as usize)
            }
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
