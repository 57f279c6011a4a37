//! One round's symbolic memory, which notices accesses that no wait puts in order.

use super::{
    Finding, FlawKind,
    precedence::{Moment, Precedence},
    script::{Script, Spot},
    value::Value,
};
use crate::{Place, Protocol, Topology};

#[derive(Clone, Copy, Default)]
struct Cell {
    value: Option<Value>,
    write: Moment,
    /// The last read since that write, in `reads`.
    read: u32,
}

pub(super) struct Memory {
    cells: Vec<Cell>,
    /// By rank and place: where its cells begin.
    starts: Vec<[usize; 3]>,
    /// Each with the read of its cell before it. The first entry stands for none.
    reads: Vec<(Moment, u32)>,
    has_flags: bool,
    topology: Topology,
}

impl Memory {
    pub fn new(script: &Script, in_place: &[bool]) -> Self {
        let (mut starts, mut end) = (Vec::new(), 0);
        for (rank, &in_place) in in_place.iter().enumerate() {
            let (inputs, outputs) = (script.length(Place::Input, rank), script.length(Place::Output, rank));
            let (input, output) = if in_place { script.shape.in_place_parts(rank) } else { (0, inputs) };
            let slots = end + (input + inputs).max(output + outputs);
            starts.push([end + input, end + output, slots]);
            end = slots + script.outline.slots;
        }
        Self {
            cells: vec![Cell::default(); end],
            starts,
            reads: vec![Default::default()],
            has_flags: script.outline.variant.protocol != Protocol::Simple,
            topology: script.topology.clone(),
        }
    }

    #[inline]
    pub fn cell(&self, spot: Spot) -> usize {
        self.starts[usize::from(spot.rank)][spot.place as usize] + spot.index as usize
    }

    /// What the spot holds. The read counts against later writes only once it has been [noted](Self::note_read).
    #[inline]
    pub fn read(&self, spot: Spot, order: &mut Precedence) -> Result<Value, Finding> {
        let (cell, is_slot) = (self.cells[self.cell(spot)], spot.place == Place::Slot);
        let is_flagged = is_slot && self.has_flags;
        let Some(value) = cell.value else {
            let kind = if is_flagged { FlawKind::Deadlock } else { FlawKind::EarlyRead };
            return Err((kind, format!("{spot:?} is read, but no earlier phase writes it")));
        };
        if !(is_flagged && cell.write.time < order.now.time || order.is_past(cell.write)) {
            return Err((
                FlawKind::EarlyRead,
                format!("{spot:?} may be read before rank {} writes it", cell.write.rank),
            ));
        }
        if is_slot && cell.write.rank != u32::from(spot.sender) {
            return Err((FlawKind::Malformed, format!("{spot:?} is written by rank {}", cell.write.rank)));
        }
        Ok(value)
    }

    #[inline]
    pub fn note_read(&mut self, spot: Spot, now: Moment) {
        let cell = self.cell(spot);
        self.reads.push((now, self.cells[cell].read));
        self.cells[cell].read = self.reads.len() as u32 - 1;
    }

    pub fn is_written(&self, spot: Spot) -> bool {
        self.cells[self.cell(spot)].value.is_some()
    }

    /// `None` is something that no plan should use.
    #[inline]
    pub fn write(&mut self, spot: Spot, value: Option<Value>, order: &mut Precedence) -> Result<(), Finding> {
        let index = self.cell(spot);
        let cell = self.cells[index];
        // What a network has delivered lies in the inbox, apart from the flagged slot that its receiver writes.
        let is_flagged = self.has_flags && spot.place == Place::Slot;
        let lies_apart = is_flagged
            && order.now.rank == u32::from(spot.rank)
            && !self.topology.share_machine(spot.rank.into(), cell.write.rank as usize);
        if cell.value.is_some() && !lies_apart {
            if is_flagged {
                return Err((FlawKind::EarlyOverwrite, format!("{spot:?} is filled twice in one round")));
            }
            check_past(spot, self.last_uses(cell), order)?;
        }
        self.cells[index] = Cell { value, write: order.now, read: 0 };
        Ok(())
    }

    /// The accesses to a rank's slots that all others come before.
    pub fn last_uses_of_slots(&self, rank: usize, slots: usize) -> impl Iterator<Item = Moment> {
        let cells = &self.cells[self.starts[rank][Place::Slot as usize]..][..slots];
        cells.iter().filter(|cell| cell.value.is_some()).flat_map(|&cell| self.last_uses(cell))
    }

    /// A read has been shown to follow the write, so it stands for both.
    fn last_uses(&self, cell: Cell) -> impl Iterator<Item = Moment> {
        let at = |read: u32| (read != 0).then(|| self.reads[read as usize]);
        let reads = std::iter::successors(at(cell.read), move |&(_, before)| at(before));
        reads.map(|(moment, _)| moment).chain((cell.read == 0).then_some(cell.write))
    }
}

/// Checks that the spot can be written now, after these accesses.
#[inline]
pub(super) fn check_past(
    spot: Spot,
    mut uses: impl Iterator<Item = Moment>,
    order: &mut Precedence,
) -> Result<(), Finding> {
    uses.find(|&moment| !order.is_past(moment)).map_or(Ok(()), |moment| {
        Err((FlawKind::EarlyOverwrite, format!("{spot:?} may be written while rank {} uses it", moment.rank)))
    })
}
