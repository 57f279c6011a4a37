//! Teams: which PEs they have, and how they are split off from each other.

mod collectives;
mod connect;
mod programs;
mod streams;

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::{Arc, OnceLock};

use unisono_bootstrap::{Error, ErrorKind, Result, UniqueId};
use unisono_gpu::one_sided::layout::{MOST_TEAMS, Members, NODE_SLOT, SHARED_SLOT, WORLD_SLOT};

use crate::communicator::{Communicator, barrier, exchange};
use crate::pe::Pe;
use crate::refuse;
use crate::span::Span;
pub use collectives::Prefix;
use programs::Programs;

/// A team as one of its members holds it. Dropping it waits for no peer.
pub struct Team {
    /// Set once the members have decided whether to have them. Before `pe`, since its kernels use the heap.
    pub(crate) programs: OnceLock<Option<Programs>>,
    pub(crate) pe: Arc<Pe>,
    /// In the world's numbering.
    pub(crate) span: Span,
    pub(crate) number: usize,
    /// `None` for an active set, which kernels never see.
    pub(crate) slot: Option<usize>,
    contexts: usize,
    /// Tells it from all other teams.
    pub(crate) id: UniqueId,
    splits: AtomicU64,
    /// Joined at the first collective, since many teams only ever number PEs.
    communicator: OnceLock<Result<Box<dyn Communicator>>>,
}

impl Team {
    /// The teams that a job starts with, by slot: all PEs, those within reach of loads and stores, and those of
    /// this machine. Every PE calls it once, and the heap may be used when it returns.
    pub fn predefined(pe: &Arc<Pe>) -> Result<[Self; 3]> {
        let teams = Self::predefined_without_programs(pe)?;
        teams[WORLD_SLOT].start_programs().map(|()| teams)
    }

    /// The same, for a heap on which no collective moves data.
    pub(crate) fn predefined_without_programs(pe: &Arc<Pe>) -> Result<[Self; 3]> {
        let all = Span { start: 0, stride: 1, size: pe.count };
        let make = |slot: usize, span| {
            pe.slots.claim(slot);
            Self::new(
                pe,
                pe.session().id().derive(format!("team {slot} {span:?}").as_bytes()),
                span,
                Some(slot),
                0,
            )
        };
        let teams = [make(WORLD_SLOT, all)?, make(SHARED_SLOT, pe.shared())?, make(NODE_SLOT, pe.node)?];
        barrier(&*pe.world).map(|()| teams)
    }

    /// One of the older interface's sets of PEs, which its members make without meeting.
    pub fn active_set(pe: &Arc<Pe>, span: Span) -> Result<Self> {
        let Span { start, stride, size } = span;
        let world = Span { start: 0, stride: 1, size: pe.count };
        let Some(span) = span.within(world).filter(|span| span.index_of(pe.number).is_some()) else {
            refuse!(
                InvalidArgument,
                "the active set of {size} PEs from {start} with stride {stride} must hold this PE, and none beyond PE {}",
                pe.count - 1
            )
        };
        Self::new(pe, pe.session().id().derive(format!("set {span:?}").as_bytes()), span, None, 0)
    }

    fn new(pe: &Arc<Pe>, id: UniqueId, span: Span, slot: Option<usize>, contexts: usize) -> Result<Self> {
        let number = span.index_of(pe.number).expect("only members make a team");
        if let (Some(gpu), Some(slot)) = (pe.gpu(), slot) {
            gpu.set_team(slot, Some((span.seen_by(number), contexts))).map_err(|error| pe.fail(error))?;
        }
        let (programs, splits, communicator) = Default::default();
        Ok(Self { programs, pe: pe.clone(), span, number, slot, contexts, id, splits, communicator })
    }

    /// The PE that holds it.
    #[inline]
    pub fn pe(&self) -> &Arc<Pe> {
        &self.pe
    }

    /// Its members, in the world's numbering.
    #[inline]
    pub fn span(&self) -> Span {
        self.span
    }

    /// Its members, as the device header describes them.
    pub fn members(&self) -> Members {
        self.span.seen_by(self.number)
    }

    /// This PE's number in it.
    pub fn number(&self) -> usize {
        self.number
    }

    /// The number by which kernels know it.
    pub fn slot(&self) -> Option<usize> {
        self.slot
    }

    /// How many contexts it was asked to allow.
    pub fn contexts(&self) -> usize {
        self.contexts
    }

    /// The world's number for its member `index`.
    #[inline]
    pub fn member(&self, index: usize) -> Result<usize> {
        let Some(pe) = self.span.member(index) else {
            refuse!(
                InvalidArgument,
                "PE {} is out of range; the PEs are 0 to {}",
                index as isize,
                self.span.size - 1
            )
        };
        Ok(pe)
    }

    pub(crate) fn world_numbers(&self) -> Vec<usize> {
        (0..self.span.size).filter_map(|index| self.span.member(index)).collect()
    }

    #[inline]
    pub(crate) fn communicator(&self) -> Result<&dyn Communicator> {
        if self.slot == Some(WORLD_SLOT) {
            return Ok(&*self.pe.world);
        }
        let join = || {
            let (session, members) = (self.pe.session(), self.world_numbers());
            let (id, abort_flag) =
                (session.child_id(&self.id.to_bytes(), &members), session.abort_flag().clone());
            self.pe.world.start((id, self.number, self.span.size), false, abort_flag)
        };
        self.communicator.get_or_init(join).as_deref().map_err(Error::clone)
    }

    /// Splits off `span`, in this team's numbering. Every member calls it, and those outside `span` get `None`.
    pub fn split(&self, span: Span, contexts: usize) -> Result<Option<Self>> {
        self.agree(span)?;
        let Some(members) = span.within(self.span) else {
            let Span { start, stride, size } = span;
            refuse!(
                InvalidArgument,
                "a team of {size} PEs from {} with stride {stride} does not fit in one of {}",
                start as isize,
                self.span.size
            )
        };
        self.child(members, contexts)
    }

    /// Lays the members out in rows of `columns`, and gives this PE's row and its column.
    pub fn split_grid(&self, columns: usize, contexts: [usize; 2]) -> Result<[Self; 2]> {
        self.agree(Span { start: 0, stride: columns as isize, size: 0 })?;
        if columns == 0 {
            refuse!(InvalidArgument, "a grid of teams needs at least one column");
        }
        let (size, columns) = (self.span.size, columns.min(self.span.size));
        let (x, row_start) = (self.number % columns, self.number / columns * columns);
        let row = Span { start: row_start, stride: 1, size: columns.min(size - row_start) };
        let column = Span { start: x, stride: columns as isize, size: (size - x).div_ceil(columns) };
        let make = |span: Span, contexts| {
            let child = self.child(span.within(self.span).expect("it lies in the grid"), contexts);
            child.map(|child| child.expect("this PE is in its own row and column"))
        };
        Ok([make(row, contexts[0])?, make(column, contexts[1])?])
    }

    fn agree(&self, span: Span) -> Result<()> {
        let all = exchange(self.communicator()?, &[span.start as u64, span.stride as u64, span.size as u64])?;
        let (all, _) = all.as_chunks::<3>();
        let Some(odd) = all.iter().position(|words| *words != all[0]) else { return Ok(()) };
        let side = |index| {
            Ok::<_, Error>(format!(
                "PE {} gives {:?}",
                self.member(index)?,
                all[index].map(|word| word as i64)
            ))
        };
        let message =
            format!("PEs disagree on a split's start, stride and size: {} but {}", side(odd)?, side(0)?);
        Err(self.pe.fail(Error::new(ErrorKind::InvalidUsage, message).blaming(self.member(odd)?)))
    }

    /// Members may give different spans, as long as those do not overlap.
    fn child(&self, span: Span, contexts: usize) -> Result<Option<Self>> {
        let (pe, communicator) = (&self.pe, self.communicator()?);
        let id = self.id.derive(format!("split {} {span:?}", self.splits.fetch_add(1, Relaxed)).as_bytes());
        let is_member = span.index_of(pe.number).is_some();
        loop {
            let taken = pe.slots.0.each_ref().map(|word| if is_member { word.load(Acquire) } else { 0 });
            let all = exchange(communicator, &taken)?;
            let is_free =
                |slot: &usize| all.chunks(taken.len()).all(|words| words[slot / 64] >> (slot % 64) & 1 == 0);
            let Some(slot) = (0..MOST_TEAMS).find(is_free) else {
                refuse!(System, "teams ran out: a PE can be in {MOST_TEAMS} at a time; destroy some")
            };
            // Another thread may be splitting another team, and have taken the slot since.
            let is_claimed = is_member && pe.slots.claim(slot);
            let child = is_claimed.then(|| Self::new(pe, id, span, Some(slot), contexts)).transpose()?;
            let own = [is_claimed == is_member, pe.has_room_for_programs()];
            let all = exchange(communicator, &own.map(u64::from))?;
            if all.chunks(2).any(|words| words[0] == 0) {
                continue;
            }
            // A call on a stream cannot wait for the members, so they connect now.
            let has_room = |member| self.span.index_of(member).is_some_and(|index| all[2 * index + 1] != 0);
            if let Some(child) = &child {
                child.connect(child.world_numbers().into_iter().all(has_room))?;
            }
            return Ok(child);
        }
    }
}

impl Drop for Team {
    fn drop(&mut self) {
        let Some(slot) = self.slot.filter(|&slot| slot > NODE_SLOT) else { return };
        if let Some(gpu) = self.pe.gpu().filter(|_| !self.pe.session().is_inherited()) {
            let _ = gpu.set_team(slot, None);
        }
        self.pe.slots.release(slot);
    }
}
