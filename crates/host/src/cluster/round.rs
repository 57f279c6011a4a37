//! Carries out one round of a schedule: takes each stage's parcels, makes its moves, and sends what they yield.
//!
//! Data is reduced where it has arrived. It is written straight into the ring of a peer on this machine, and the
//! link sends it from wherever it lies already.

use std::fmt;

use unisono_bootstrap::Result;
use unisono_numeric::{Reduction, Sink, Source, copy, reduce};
use unisono_plan::{Call, Geometry, Signature};

use super::pages::Pages;
use super::pipes::{COLLECTIVES, Pipe, Pipes, Reservation};
use super::reducer::Reducer;
use super::ring::{HEAD, Head, Label};
use super::schedule::{Cargo, Move, Parcel, Schedule, Spot, Stage};

/// Up to this, the slots of a parcel are copied together rather than written one by one.
const MOST_GATHERED: usize = 64 << 10;

/// Room that rounds reuse, so that a repeated call allocates nothing.
pub(super) struct Workspace {
    own_slots: Pages,
    /// Holds what the link sends and no other memory holds, and how much of it the stage has used.
    staging: Pages,
    staged: usize,
    /// By the stage's cargo: its address, null until a move has decided it, and its sender's scalar.
    cargo: Vec<(*mut u8, u64)>,
    heads: Vec<Head>,
    /// Each with where its data is gathered, if it is.
    reservations: Vec<(Reservation, Option<*mut u8>)>,
    sources: Vec<Source>,
    sinks: Vec<Sink>,
}

// SAFETY: the pointers in the lists mean nothing between rounds.
unsafe impl Send for Workspace {}

impl Workspace {
    pub fn new(area: usize) -> Result<Self> {
        let (cargo, heads, reservations, sources, sinks) = Default::default();
        let (own_slots, staging) = (Pages::new(area)?, Pages::new(area)?);
        Ok(Self { own_slots, staging, staged: 0, cargo, heads, reservations, sources, sinks })
    }

    #[inline]
    fn stage(&mut self, bytes: usize) -> *mut u8 {
        let start = self.staged;
        self.staged += bytes.next_multiple_of(HEAD);
        assert!(self.staged <= self.staging.bytes);
        self.staging.address.wrapping_add(start)
    }
}

/// One round of one call.
pub(super) struct Job<'a> {
    pub call: &'a Call,
    pub label: Label,
    pub geometry: &'a Geometry,
    /// `None` where there is nothing to combine.
    pub reduction: Option<Reduction>,
    /// Whether stores to the output bypass the cache.
    pub streams: bool,
    /// Where the round's chunk begins in each part.
    pub offset: u64,
}

impl Job<'_> {
    /// # Safety
    /// The call's buffers must be valid for the geometry.
    #[inline]
    pub unsafe fn run(
        &self,
        schedule: &Schedule,
        pipes: &mut Pipes,
        workspace: &mut Workspace,
        reducer: &mut dyn Reducer,
    ) -> Result<()> {
        for stage in &schedule.0 {
            // SAFETY: the caller vouches for the buffers, and a checked plan fills the slots that it hands in.
            unsafe {
                self.run_stage(stage, pipes, workspace)?;
                for &what in &stage.network_reductions {
                    reducer.reduce(what, self, pipes, workspace)?;
                }
            }
        }
        pipes.settle(self)
    }

    /// # Safety
    /// As for [`Self::run`].
    #[inline]
    pub unsafe fn run_stage(
        &self,
        stage: &Stage,
        pipes: &mut Pipes,
        workspace: &mut Workspace,
    ) -> Result<()> {
        workspace.cargo.clear();
        workspace.cargo.resize(stage.cargo.len(), (std::ptr::null_mut(), 0));
        self.reserve(stage, pipes, workspace)?;
        self.take(stage, pipes, workspace)?;
        for (reservation, _) in &workspace.reservations {
            pipes.until(&[reservation.pipe.peer], self, |pipes| pipes.has_room(reservation))?;
        }
        // SAFETY: the sources have come and the destinations are free. Nothing changes what the link sends
        // from until it has settled.
        unsafe {
            stage.moves.iter().for_each(|step| self.make(step, workspace));
            self.send(stage, pipes, workspace)?;
        }
        pipes.settle(self)?;
        for (parcel, head) in stage.incoming.iter().zip(&workspace.heads) {
            pipes.release(pipe(parcel), head)?;
        }
        Ok(())
    }

    #[inline]
    fn take(&self, stage: &Stage, pipes: &mut Pipes, workspace: &mut Workspace) -> Result<()> {
        workspace.heads.clear();
        for parcel in &stage.incoming {
            pipes.until(&[parcel.peer], self, |pipes| pipes.has_parcel(pipe(parcel)))?;
            let (head, data) = pipes.take(pipe(parcel))?;
            if head.label.digest != self.label.digest {
                let sides = [self.label, head.label].map(|label| (label.call, label.words));
                return Err(pipes.session.disagree(parcel.peer, sides, Signature::describe));
            }
            if head.bytes != self.parcel_bytes(stage, parcel) as u64 {
                return Err(pipes.garbled(parcel.peer));
            }
            for (index, start, _) in self.layout(stage, parcel) {
                workspace.cargo[index] = (data.wrapping_add(start).cast_mut(), head.label.scalar);
            }
            workspace.heads.push(head);
        }
        Ok(())
    }

    #[inline]
    fn reserve(&self, stage: &Stage, pipes: &mut Pipes, workspace: &mut Workspace) -> Result<()> {
        let most_staged = stage.outgoing.iter().map(|parcel| parcel.cargo.len()).sum::<usize>()
            * self.geometry.slot as usize;
        if most_staged > workspace.staging.bytes {
            workspace.staging = Pages::new(most_staged)?;
        }
        workspace.staged = 0;
        workspace.reservations.clear();
        for parcel in &stage.outgoing {
            let (bytes, (parcels, slots)) = (self.parcel_bytes(stage, parcel), parcel.in_a_round);
            let in_flight = parcels * HEAD + slots * self.geometry.slot as usize;
            let reservation = pipes.reserve(pipe(parcel), self.label, bytes, in_flight)?;
            let mapped = pipes.mapped(&reservation);
            let gathers = mapped.is_none() && parcel.cargo.len() > 1 && bytes <= MOST_GATHERED;
            let gathered = gathers.then(|| workspace.stage(bytes));
            if let Some(data) = mapped.or(gathered) {
                self.layout(stage, parcel)
                    .for_each(|(index, start, _)| workspace.cargo[index].0 = data.wrapping_add(start));
            }
            workspace.reservations.push((reservation, gathered));
        }
        Ok(())
    }

    #[inline]
    unsafe fn send(&self, stage: &Stage, pipes: &mut Pipes, workspace: &Workspace) -> Result<()> {
        for (parcel, (reservation, gathered)) in stage.outgoing.iter().zip(&workspace.reservations) {
            let piece = |(index, start, bytes): (usize, usize, usize)| {
                (start, workspace.cargo[index].0.cast_const(), bytes)
            };
            // SAFETY: the caller vouches for the room and the pieces.
            unsafe {
                match gathered {
                    Some(data) => pipes.send(
                        reservation,
                        [(0, data.cast_const(), self.parcel_bytes(stage, parcel))].into_iter(),
                    ),
                    None => pipes.send(reservation, self.layout(stage, parcel).map(piece)),
                }
            }?;
        }
        Ok(())
    }

    #[inline]
    unsafe fn make(&self, step: &Move, workspace: &mut Workspace) {
        let bytes = self.bytes(step.part, false);
        if bytes == 0 {
            return;
        }
        workspace.sources.clear();
        for &(spot, partial) in &step.sources {
            let scalar =
                if let Spot::Cargo(index) = spot { workspace.cargo[index].1 } else { self.label.scalar };
            let address = self.address(spot, workspace);
            workspace.sources.push(Source { address, partial, scalar });
        }
        workspace.sinks.clear();
        for &(spot, partial) in &step.destinations {
            let (address, streaming) =
                (self.address(spot, workspace), self.streams && matches!(spot, Spot::Output(_)));
            workspace.sinks.extend((!address.is_null()).then_some(Sink { address, partial, streaming }));
        }
        let (reduction, first) = (self.reduction.filter(|_| step.reduces), workspace.sources[0]);
        for &(spot, partial) in &step.destinations {
            let Spot::Cargo(index) = spot else { continue };
            if workspace.cargo[index].0.is_null() {
                // The link sends a copy from its source, and a result from another place that gets it.
                let twin = workspace.sinks.iter().find(|sink| sink.partial == partial && !sink.streaming);
                let held =
                    reduction.map_or(Some(first.address.cast_mut()), |_| twin.map(|sink| sink.address));
                workspace.cargo[index].0 = held.unwrap_or_else(|| {
                    let address = workspace.stage(self.bytes(step.part, partial));
                    workspace.sinks.push(Sink { address, partial, streaming: false });
                    address
                });
            }
        }
        // SAFETY: a checked plan's operands are in bounds, ready, and the same memory or apart.
        unsafe {
            match reduction {
                Some(reduction) => {
                    reduce(reduction, &workspace.sources, &workspace.sinks, bytes / reduction.dtype.size())
                }
                None => workspace
                    .sinks
                    .iter()
                    .for_each(|&sink| copy(first.address, &[sink], self.bytes(step.part, first.partial))),
            }
        }
    }

    /// Each of the parcel's cargo, with its offset and its length.
    #[inline]
    fn layout(&self, stage: &Stage, parcel: &Parcel) -> impl Iterator<Item = (usize, usize, usize)> {
        parcel.cargo.clone().scan(0, |end: &mut usize, index| {
            let Cargo { part, partial, .. } = stage.cargo[index];
            let (start, bytes) = (end.next_multiple_of(HEAD), self.bytes(part, partial));
            *end = start + bytes;
            Some((index, start, bytes))
        })
    }

    #[inline]
    fn parcel_bytes(&self, stage: &Stage, parcel: &Parcel) -> usize {
        self.layout(stage, parcel).last().map_or(0, |(_, start, bytes)| start + bytes)
    }

    #[inline]
    fn bytes(&self, part: usize, partial: bool) -> usize {
        let (dtype, bytes) = (
            self.call.signature.dtype,
            self.geometry.length(part, self.offset, self.geometry.chunk) as usize,
        );
        if partial { bytes / dtype.size() * dtype.accumulator_size() } else { bytes }
    }

    #[inline]
    fn address(&self, spot: Spot, workspace: &Workspace) -> *mut u8 {
        let in_buffer =
            |start: u64, part: usize| (start + part as u64 * self.geometry.stride + self.offset) as *mut u8;
        match spot {
            Spot::Input(part) => in_buffer(self.call.input, part),
            Spot::Output(part) => in_buffer(self.call.output, part),
            Spot::Own(slot) => workspace.own_slots.address.wrapping_add(slot * self.geometry.slot as usize),
            Spot::Cargo(index) => workspace.cargo[index].0,
        }
    }
}

#[inline]
fn pipe(parcel: &Parcel) -> Pipe {
    Pipe { peer: parcel.peer, lane: COLLECTIVES }
}

/// Names the call.
impl fmt::Display for Job<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "collective call {}, {}", self.label.call, self.call.signature)
    }
}
