//! Symbolic memory that notices accesses which no wait puts in order.

use std::collections::HashMap;

use super::{Finding, FlawKind, value::Value};
use crate::Protocol;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Cell {
    Input { rank: usize, part: usize },
    Output { rank: usize, part: usize },
    Slot { rank: usize, protocol: Protocol, area: usize, index: usize },
}

impl Cell {
    fn is_flagged(self) -> bool {
        matches!(self, Self::Slot { protocol: Protocol::LL | Protocol::LL128, .. })
    }

    /// The first slot of its area, which stands for the area.
    fn area(self) -> Option<Self> {
        let Self::Slot { rank, protocol, area, .. } = self else { return None };
        Some(Self::Slot { rank, protocol, area, index: 0 })
    }
}

/// How far one rank knows that each rank has come.
#[derive(Clone)]
pub(super) struct Clock {
    rank: usize,
    times: Vec<u32>,
}

impl Clock {
    pub fn new(rank: usize, ranks: usize) -> Self {
        Self { rank, times: vec![0; ranks] }
    }

    pub fn tick(&mut self) {
        self.times[self.rank] += 1;
    }

    pub fn join(&mut self, other: &Self) {
        self.times.iter_mut().zip(&other.times).for_each(|(mine, theirs)| *mine = (*mine).max(*theirs));
    }
}

#[derive(Clone, Copy)]
struct Access {
    rank: usize,
    time: u32,
    phase: u64,
    step: u64,
}

#[derive(Default)]
struct History {
    /// With the call that wrote it.
    value: Option<(Value, usize)>,
    write: Option<Access>,
    reads: Vec<Access>,
}

#[derive(Default)]
pub(super) struct Memory {
    cells: HashMap<Cell, History>,
    /// Plans cut an area differently, so any slot of one call may overlap any slot of another. This
    /// holds each rank's last access to an area in each call.
    areas: HashMap<Cell, HashMap<(usize, usize), Access>>,
    phase: u64,
    step: u64,
}

impl Memory {
    pub fn next_phase(&mut self) {
        self.phase += 1;
    }

    pub fn next_step(&mut self) {
        self.step += 1;
    }

    fn access(&self, clock: &Clock) -> Access {
        Access { rank: clock.rank, time: clock.times[clock.rank], phase: self.phase, step: self.step }
    }

    fn is_before(&self, earlier: Access, clock: &Clock) -> bool {
        let same_step = earlier.step == self.step && earlier.rank == clock.rank;
        same_step || earlier.phase < self.phase && earlier.time <= clock.times[earlier.rank]
    }

    pub fn read(&mut self, cell: Cell, call: usize, clock: &Clock) -> Result<Value, Finding> {
        let unwritten = if cell.is_flagged() { FlawKind::Deadlock } else { FlawKind::EarlyRead };
        self.read_or(unwritten, cell, call, clock)
    }

    pub fn read_output(&mut self, cell: Cell, call: usize, clock: &Clock) -> Result<Value, Finding> {
        self.read_or(FlawKind::LostContribution, cell, call, clock)
    }

    fn read_or(
        &mut self,
        unwritten: FlawKind,
        cell: Cell,
        call: usize,
        clock: &Clock,
    ) -> Result<Value, Finding> {
        let written = self.cells.get(&cell).and_then(|history| history.value.clone().zip(history.write));
        let Some(((value, _), write)) = written.filter(|((_, written_in), _)| *written_in == call) else {
            return Err((unwritten, format!("{cell:?} is read, but no earlier phase writes it")));
        };
        let flag_orders_it = cell.is_flagged() && write.phase < self.phase;
        if !flag_orders_it && !self.is_before(write, clock) {
            return Err((
                FlawKind::EarlyRead,
                format!("{cell:?} may be read before rank {} writes it", write.rank),
            ));
        }
        let access = self.note_area(cell, call, clock);
        self.cells.entry(cell).or_default().reads.push(access);
        Ok(value)
    }

    pub fn write(&mut self, cell: Cell, value: Value, call: usize, clock: &Clock) -> Result<(), Finding> {
        let other_calls = cell.area().and_then(|area| self.areas.get(&area)).into_iter().flatten();
        let other_calls = other_calls.filter(|((used_in, _), _)| *used_in != call).map(|(_, access)| *access);
        self.check_overwrite(cell, other_calls, clock)?;
        let previous = self.cells.get(&cell).and_then(|history| history.value.as_ref());
        if cell.is_flagged() && previous.is_some_and(|(_, written_in)| *written_in == call) {
            return Err((FlawKind::EarlyOverwrite, format!("{cell:?} is written twice under one flag")));
        }
        self.forget(cell, clock)?;
        let write = Some(self.note_area(cell, call, clock));
        self.cells.insert(cell, History { value: Some((value, call)), write, reads: Vec::new() });
        Ok(())
    }

    /// Overwrites the cell with something that no plan should use.
    pub fn forget(&mut self, cell: Cell, clock: &Clock) -> Result<(), Finding> {
        let history = self.cells.remove(&cell).unwrap_or_default();
        self.check_overwrite(cell, history.reads.into_iter().chain(history.write), clock)
    }

    fn check_overwrite(
        &self,
        cell: Cell,
        mut earlier: impl Iterator<Item = Access>,
        clock: &Clock,
    ) -> Result<(), Finding> {
        earlier.find(|&access| !self.is_before(access, clock)).map_or(Ok(()), |access| {
            Err((
                FlawKind::EarlyOverwrite,
                format!("{cell:?} may be written while rank {} uses it", access.rank),
            ))
        })
    }

    fn note_area(&mut self, cell: Cell, call: usize, clock: &Clock) -> Access {
        let access = self.access(clock);
        if let Some(area) = cell.area() {
            self.areas.entry(area).or_default().insert((call, clock.rank), access);
        }
        access
    }
}
