//! Carries out one round of a program: its waits, its steps and its signals, on each channel in turn.

mod far;
mod framed;

use unisono_bootstrap::{Error, Result};
use unisono_net::connection::Connection;
use unisono_numeric::{Op, Reduction, Sink, Source, copy, copy_from_peer, copy_long, prefetch, reduce};
use unisono_plan::program::{Operand, Phase, Program, Space, Step};
use unisono_plan::{Geometry, Protocol, Route};

use crate::direct::fetch::Fetcher;
use crate::direct::visits::{self, Visit};
use crate::network::Network;
use crate::rounds::Rounds;
use crate::segment::Segment;
use crate::segment::frames::{Lines, Words};
use crate::segment::staging::Staging;

/// How much of a direct step is done between looks at the abort flag.
const DIRECT_PIECE: usize = 1 << 20;

const FETCHED_AHEAD: usize = 256;

/// Room that steps reuse, so that a call allocates nothing.
pub(crate) struct Workspace {
    /// By near place: the addresses of its input and output in this process.
    pub buffers: Box<[[u64; 2]]>,
    /// By place: the pre-multiplier that has come from another machine.
    scalars: Vec<u64>,
    /// By channel: where it has sent messages whose sources may be in use.
    unsent: Box<[Vec<Connection>]>,
    sources: Vec<Source>,
    sinks: Vec<Sink>,
    /// Holds a piece of each framed source, and of the result.
    scratch: Vec<framed::Cell>,
}

// SAFETY: the pointers in the lists mean nothing between steps.
unsafe impl Send for Workspace {}

impl Workspace {
    pub fn new(places: usize, channels: usize) -> Self {
        Self {
            buffers: vec![[0; 2]; places].into(),
            scalars: Vec::new(),
            unsent: vec![Vec::new(); channels].into(),
            sources: Vec::with_capacity(places),
            sinks: Vec::with_capacity(places + 1),
            scratch: vec![framed::Cell::EMPTY],
        }
    }
}

/// What stays the same through all rounds of a call.
pub(crate) struct Execution<'a> {
    pub segment: &'a Segment,
    pub network: Option<&'a Network>,
    pub program: &'a Program,
    pub geometry: &'a Geometry,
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

impl Execution<'_> {
    #[inline]
    fn is_framed(&self) -> bool {
        self.program.variant.protocol != Protocol::Simple
    }
}

/// A round that has been begun.
pub(crate) struct Round<'a> {
    execution: &'a Execution<'a>,
    rounds: &'a mut Rounds,
    workspace: &'a mut Workspace,
    /// Where the round's chunk begins in each channel's span, and its greatest length.
    chunk: (u64, u64),
    /// Where the channel's first slot of the first place lies, and the distances to the next place's and the next slot.
    /// They run backwards where two ranks have traded, so that each has the slots that the program gives the other.
    slots: (*mut u8, usize, usize),
    /// The same slot in the first channel, and the distance to the next channel's.
    areas: (*mut u8, usize),
    /// The channel that has the turn, how often its phase has run before, and where its chunk begins in each part.
    channel: usize,
    time: usize,
    offset: u64,
}

impl<'a> Round<'a> {
    #[inline]
    pub fn new(
        execution: &'a Execution<'a>,
        rounds: &'a mut Rounds,
        workspace: &'a mut Workspace,
        start: u64,
    ) -> Self {
        let (Staging { ring, trades }, round) = (execution.staging, rounds.round());
        let (Execution { program, geometry, .. }, area) = (execution, execution.segment.area(ring));
        let ((mut first, mut place), mut slot) =
            (execution.segment.areas(ring, round), geometry.slot as usize);
        if trades && round & area.depth != 0 {
            first = first.wrapping_add(place + program.slots.saturating_sub(1) * slot);
            (place, slot) = (place.wrapping_neg(), slot.wrapping_neg());
        }
        let (chunk, areas) =
            ((start, geometry.chunk.min(geometry.span - start)), (first, area.bytes as usize));
        Self {
            execution,
            rounds,
            workspace,
            chunk,
            areas,
            slots: (first, place, slot),
            channel: 0,
            time: 0,
            offset: 0,
        }
    }

    /// # Safety
    /// The workspace must hold the buffers of every place that the program names, valid for the geometry.
    #[inline]
    pub unsafe fn run(&mut self) -> Result<()> {
        let (&Execution { program, network, .. }, channels) =
            (self.execution, self.execution.geometry.channels as usize);
        network.into_iter().for_each(|network| self.expect_messages(network));
        // Each channel's phase counts as a turn, and a peer's previous phase is so many turns back.
        let mut turns = 0;
        for phase in &program.phases {
            let (mut channel, mut time) = (0, 0);
            while time < phase.repeats {
                self.turn_to(channel, time);
                turns += 1;
                (channel, time) = if channel + 1 < channels { (channel + 1, time) } else { (0, time + 1) };
                if let Some(network) = network {
                    self.receive(network, phase)?;
                    self.settle(network)?;
                }
                // SAFETY: the caller vouches for the buffers, and the channel settles at its next turn.
                unsafe {
                    match program.variant.protocol {
                        Protocol::LL => self.framed_phase::<Words>(phase),
                        Protocol::LL128 => self.framed_phase::<Lines>(phase),
                        Protocol::Simple => self.plain_phase(phase, turns, channels),
                    }?;
                    self.rounds.waiter.wake_all();
                    network.map_or(Ok(()), |network| self.send(network, phase))?;
                }
            }
        }
        if program.variant.protocol == Protocol::LL128 && program.variant.route == Route::Pull {
            self.claim_next_slots();
        }
        Ok(())
    }

    #[inline]
    fn turn_to(&mut self, channel: usize, time: usize) {
        (self.channel, self.time) = (channel, time);
        self.offset = channel as u64 * self.execution.geometry.span + self.chunk.0;
        self.slots.0 = self.areas.0.wrapping_add(channel * self.areas.1);
    }

    unsafe fn plain_phase(&mut self, phase: &Phase, turns: usize, channels: usize) -> Result<()> {
        let route = self.execution.program.variant.route;
        if route == Route::Push {
            // A rank that disagrees must not overwrite what another has put in a third one's slots.
            self.rounds.wait_for_all(&phase.signals, 0)?;
        }
        self.rounds.wait_for_all(&phase.waits, turns.saturating_sub(channels))?;
        if phase.senders > 1 {
            self.fetch_sources(phase);
        }
        if !route.is_direct() {
            for step in &phase.steps {
                // SAFETY: the peers that fill the step's sources have signalled.
                unsafe { self.plain_piece(step, 0, self.length(step)) };
            }
        } else if !phase.steps.is_empty() {
            let _visit = Visit::begin(self.execution.segment);
            for step in &phase.steps {
                let length = self.length(step);
                for start in (0..length).step_by(DIRECT_PIECE) {
                    visits::check(self.rounds)?;
                    let bytes = DIRECT_PIECE.min(length - start);
                    // SAFETY: the owners of the buffers wait for the visit to end.
                    unsafe {
                        match self
                            .execution
                            .fetcher
                            .filter(|_| step.sources[0].place != self.execution.segment.place)
                        {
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
            self.rounds.signal(turns);
        }
        Ok(())
    }

    unsafe fn fetch_piece(&self, fetcher: &Fetcher, step: &Step, start: usize, bytes: usize) -> Result<()> {
        let (source, waiter) = (&step.sources[0], &self.rounds.waiter);
        for destination in &step.destinations {
            let [from, to] = [source, destination].map(|operand| self.address(operand).wrapping_add(start));
            // SAFETY: a program that reads has this rank's output as its only destination.
            if let Err(cause) = unsafe { fetcher.read(source.place, from, to, bytes) } {
                let doing = format!("reading the buffer of {}", waiter.session.describe(source.place));
                let is_gone = cause.raw_os_error() == Some(libc::ESRCH);
                // The watcher knows how a process ended.
                let outcome = if is_gone { self.rounds.until(source.place, || false) } else { Ok(()) };
                return outcome.and_then(|()| Err(Error::system(&doing, cause)));
            }
        }
        Ok(())
    }

    /// Does `bytes` of a step from `start` on. Only a step without partial results can start past 0.
    #[inline]
    unsafe fn plain_piece(&mut self, step: &Step, start: usize, bytes: usize) {
        if bytes == 0 {
            return;
        }
        let Some(reduction) = self.execution.reduction.filter(|_| step.reduces) else {
            let source = self.address(&step.sources[0]).wrapping_add(start);
            if self.execution.claims {
                self.list_sinks(step, start, false);
                if !self.workspace.sinks.is_empty() {
                    // SAFETY: a checked program's operands are in bounds, ready, and the same memory or apart.
                    unsafe { copy_long(source, &self.workspace.sinks, bytes) };
                }
                return;
            }
            // One at a time, each is a block move. That replaces whole cache lines, where vector stores would
            // first fetch them from the peer that read them last.
            for operand in step.destinations.iter().filter(|to| self.is_written(step, to)) {
                // SAFETY: as above.
                unsafe {
                    match (step.sources[0].space, operand.space) {
                        (Space::Slot, Space::Output) => {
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
            if self.is_written(step, operand) {
                let sink = self.sink(operand, start);
                self.workspace.sinks.push(Sink { streaming: sink.streaming && may_stream, ..sink });
            }
        }
    }

    #[inline]
    fn is_written(&self, step: &Step, destination: &Operand) -> bool {
        destination.space != Space::Outbox || self.stand_in(step).is_none()
    }

    /// The slots that hold data for the phase, each with the bytes of its step.
    #[inline]
    fn slots_read(&self, phase: &Phase) -> impl Iterator<Item = (*const u8, usize)> {
        let steps = phase.steps.iter().map(|step| (step, self.length(step))).filter(|&(_, bytes)| bytes > 0);
        steps.flat_map(move |(step, bytes)| {
            let slots = step.sources.iter().filter(|source| source.space == Space::Slot);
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
        let part = step.part.part(self.time, self.execution.program.parts);
        self.execution.geometry.length(part, self.offset, self.chunk.1) as usize
    }

    /// How many times longer than its elements the operand is.
    #[inline]
    fn widening(&self, operand: &Operand) -> usize {
        let dtype = self.execution.reduction.filter(|_| operand.is_partial).map(|reduction| reduction.dtype);
        dtype.map_or(1, |dtype| dtype.accumulator_size() / dtype.size())
    }

    #[inline(always)]
    fn address(&self, operand: &Operand) -> *mut u8 {
        let Execution { program, geometry, .. } = self.execution;
        match operand.space {
            Space::Input | Space::Output => {
                let start =
                    self.workspace.buffers[operand.place][usize::from(operand.space == Space::Output)];
                let part = operand.index.part(self.time, program.parts) as u64;
                (start + part * geometry.stride + self.offset) as *mut u8
            }
            Space::Slot => {
                let (first, place, slot) = self.slots;
                let slot = operand.index.slot(self.time).wrapping_mul(slot);
                first.wrapping_add(operand.place.wrapping_mul(place)).wrapping_add(slot)
            }
            Space::Inbox | Space::Outbox => self.far_address(operand),
        }
    }

    /// The header of the operand's sender must have been seen.
    #[inline]
    fn source(&self, operand: &Operand, address: *const u8, reduction: Reduction) -> Source {
        let scalar = match reduction.op {
            Op::PreMulSum if operand.space == Space::Inbox => self.workspace.scalars[operand.sender],
            Op::PreMulSum => self.rounds.header(operand.sender).scalar(),
            _ => 0,
        };
        Source { address, partial: operand.is_partial, scalar }
    }

    #[inline]
    fn sink(&self, operand: &Operand, start: usize) -> Sink {
        let streaming = self.execution.streams && operand.space == Space::Output;
        Sink { address: self.address(operand).wrapping_add(start), partial: operand.is_partial, streaming }
    }
}
