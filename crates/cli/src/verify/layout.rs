//! Lays a batch of cases out in a rank's two arenas, and says what must be found there afterwards.
//!
//! The host prepares a picture of each arena and later checks a copy of it. So a batch costs two copies
//! whatever it holds, every device meets the same reference, and no byte around a buffer goes unchecked.

use std::ops::Range;
use std::ptr::null_mut;

use unisono::DType;
use unisono::raw::Call;
use unisono::verify::Mismatch;

use super::case::{Case, Grouped};
use crate::exercise::Buffers;
use crate::stretch::Stretch;

const GUARD_BYTES: usize = 128;
const GUARD: u8 = 0xa5;
const ALIGNMENT: usize = 128;

/// One thing for the plain arena, and one for the registered one.
pub type PerArena<T> = [T; 2];

/// A group of calls, with its last case.
pub type Group = (Case, Vec<Call>);

/// A buffer with guards on both sides.
#[derive(Clone, Debug)]
struct Region {
    arena: usize,
    span: Range<usize>,
    /// Where the buffer begins in the arena.
    start: usize,
}

/// A case with its places. In place, the input's region is also the output's.
struct Placed {
    case: Case,
    regions: Vec<Region>,
    /// Where input and output begin in their arenas.
    starts: [usize; 2],
    /// In the plain arena.
    scalar_at: Option<usize>,
}

/// One rank's view of a batch.
pub struct Layout {
    rank: usize,
    placed: Vec<Placed>,
    /// Each arena begins with two spaces of this size, in which relayed cases run.
    relay_bytes: usize,
    used: PerArena<usize>,
}

fn region_bytes(bytes: usize) -> usize {
    (bytes + 2 * GUARD_BYTES + Case::LARGEST_OFFSET * 8).next_multiple_of(ALIGNMENT)
}

fn buffer_bytes(case: &Case) -> Vec<usize> {
    let exercise = &case.exercise;
    let (input, output) = exercise.operation.parts(exercise.ranks);
    match case.in_place {
        true => vec![exercise.bytes()],
        false => vec![input * exercise.part_bytes(), output * exercise.part_bytes()],
    }
}

/// The most that a case takes of one arena, on any rank, apart from relay space.
pub fn footprint(case: &Case) -> usize {
    buffer_bytes(case).into_iter().map(region_bytes).sum::<usize>() + ALIGNMENT
}

fn relay_bytes(cases: &[Case]) -> usize {
    let relayed = cases.iter().filter(|case| case.relayed);
    relayed.map(|case| region_bytes(case.exercise.bytes())).max().unwrap_or(0)
}

/// The size of arena that is enough for a batch on any rank.
pub fn arena_bytes(cases: &[Case]) -> usize {
    2 * relay_bytes(cases) + cases.iter().map(footprint).sum::<usize>()
}

impl Layout {
    pub fn new(cases: &[Case], rank: usize) -> Self {
        let relay_bytes = relay_bytes(cases);
        let mut used = [2 * relay_bytes; 2];
        let mut take = |arena: usize, bytes| {
            used[arena] += bytes;
            used[arena] - bytes..used[arena]
        };
        let place = |&case: &Case| {
            let placing = case.placing(rank);
            let region = |(side, bytes): (usize, usize)| {
                let arena = usize::from(placing.registered[side]);
                let span = take(arena, region_bytes(bytes));
                let start = span.start + GUARD_BYTES + placing.offsets[side] * case.exercise.dtype.size();
                Region { arena, span, start }
            };
            let regions: Vec<_> = buffer_bytes(&case).into_iter().enumerate().map(region).collect();
            let (input, output) = if case.in_place { case.exercise.in_place_starts(rank) } else { (0, 0) };
            let starts = [regions[0].start + input, regions[regions.len() - 1].start + output];
            let scalar_at = case.scalar_by_address.then(|| take(0, ALIGNMENT).start);
            Placed { case, regions, starts, scalar_at }
        };
        let placed = cases.iter().map(place).collect();
        Self { rank, placed, relay_bytes, used }
    }

    /// Draws what the arenas hold before the calls.
    pub fn draw(&self, pictures: &mut PerArena<Vec<u8>>) {
        for (picture, used) in pictures.iter_mut().zip(self.used) {
            picture.clear();
            picture.resize(used, GUARD);
        }
        for Placed { case, regions, starts, scalar_at } in &self.placed {
            if let Some(input) = case.exercise.input(self.rank) {
                input.fill(&mut pictures[regions[0].arena][bytes_of(&input, starts[0])]);
            }
            if let Some(at) = *scalar_at {
                let size = case.exercise.dtype.size();
                let scalar = case.exercise.scalar(self.rank).to_le_bytes();
                pictures[0][at..at + size].copy_from_slice(&scalar[..size]);
            }
        }
    }

    /// The groups of calls to make in order.
    pub fn groups(&self, arenas: PerArena<*mut u8>) -> Vec<Group> {
        let mut groups: Vec<Group> = Vec::new();
        for placed in &self.placed {
            let case = placed.case;
            let home = |region: &Region| arenas[region.arena].wrapping_add(region.span.start);
            let workplace = |side: usize| match &placed.regions[side] {
                region if case.relayed => arenas[region.arena].wrapping_add(side * self.relay_bytes),
                region => home(region),
            };
            let buffer = |end: usize, side: usize, is_used: bool| {
                let address =
                    workplace(side).wrapping_add(placed.starts[end] - placed.regions[side].span.start);
                if is_used || !case.placing(self.rank).unused_is_null { address } else { null_mut() }
            };
            let buffers = Buffers {
                input: buffer(0, 0, case.exercise.input(self.rank).is_some()),
                output: buffer(1, placed.regions.len() - 1, !case.exercise.expected(self.rank).is_empty()),
            };
            let scalar_at = placed.scalar_at.map(|at| arenas[0].wrapping_add(at).cast_const());
            let calls = case.exercise.calls(self.rank, buffers, scalar_at);

            // A transfer to oneself is a copy that keeps to the stream's own hardware queue.
            let relay = |inward: bool| {
                let copy = |(side, region): (usize, &Region)| {
                    let (from, to) = (home(region), workplace(side));
                    let (from, to) = if inward { (from, to) } else { (to, from) };
                    let bytes = region.span.len();
                    [
                        Call::send(from, bytes, DType::U8, self.rank),
                        Call::receive(to, bytes, DType::U8, self.rank),
                    ]
                };
                (case, placed.regions.iter().enumerate().flat_map(copy).collect())
            };
            match groups.last_mut() {
                _ if case.relayed => groups.extend([relay(true), (case, calls), relay(false)]),
                Some((last, group)) if self.joins(&case, last) => {
                    *last = case;
                    group.extend(calls);
                }
                _ => groups.push((case, calls)),
            }
        }
        groups
    }

    /// Whether this rank adds `case` to the group that ends with `last`.
    fn joins(&self, case: &Case, last: &Case) -> bool {
        // A group runs its collectives first. A rank that alone put one before a transfer would wait for ever.
        let is_collective = |case: &Case| case.exercise.operation.collective().is_some();
        let reorders = case.grouped == Grouped::ByRank && is_collective(case) && !is_collective(last);
        case.placing(self.rank).grouped && !last.relayed && !reorders
    }

    /// Describes each case that left something wrong.
    pub fn check(&self, before: &PerArena<Vec<u8>>, after: &PerArena<Vec<u8>>) -> Vec<String> {
        let describe = |placed: &Placed| {
            let fault =
                self.wrong_output(placed, after).or_else(|| self.stray_write(placed, before, after))?;
            let [input, output] = placed.case.placing(self.rank).offsets;
            let output = if placed.case.in_place { input } else { output };
            let (rank, ranks) = (self.rank, placed.case.exercise.ranks);
            Some(format!(
                "{}\n      rank {rank} of {ranks}, offsets {input} and {output}: {fault}",
                placed.case
            ))
        };
        self.placed.iter().filter_map(describe).collect()
    }

    fn wrong_output(&self, placed: &Placed, after: &PerArena<Vec<u8>>) -> Option<String> {
        let picture = &after[placed.regions[placed.regions.len() - 1].arena];
        let (mut wrong, mut first) = (0, None);
        for stretch in placed.case.exercise.expected(self.rank) {
            let verdict = stretch.check(&picture[bytes_of(&stretch, placed.starts[1])]);
            wrong += verdict.wrong;
            first =
                first.or(verdict.first.map(|at| Mismatch { index: at.index + stretch.start as u64, ..at }));
        }
        first.map(|Mismatch { index, expected, found }| {
            format!("{wrong} wrong, first element {index}: expected {expected:#x}, found {found:#x}")
        })
    }

    /// Looks at everything that must not change: guards, the input, and the unused parts of the output.
    fn stray_write(
        &self,
        placed: &Placed,
        before: &PerArena<Vec<u8>>,
        after: &PerArena<Vec<u8>>,
    ) -> Option<String> {
        placed.regions.iter().enumerate().find_map(|(side, region)| {
            let is_output = side == placed.regions.len() - 1;
            let outputs = if is_output { placed.case.exercise.expected(self.rank) } else { Vec::new() };
            let written = outputs.iter().map(|stretch| bytes_of(stretch, placed.starts[1]));
            let (before, after) = (&before[region.arena], &after[region.arena]);
            let mut from = region.span.start;
            let mut gaps = written
                .chain(std::iter::once(region.span.end..region.span.end))
                .map(|written| std::mem::replace(&mut from, written.end)..written.start);
            let mut gap = gaps.find(|gap| before[gap.clone()] != after[gap.clone()])?;
            let at = gap.find(|&at| before[at] != after[at])?;
            let (byte, name) = (at as i64 - region.start as i64, if is_output { "output" } else { "input" });
            Some(format!("byte {byte} of the {name} changed from {:#x} to {:#x}", before[at], after[at]))
        })
    }
}

fn bytes_of(stretch: &Stretch, buffer_start: usize) -> Range<usize> {
    let size = stretch.element_bytes();
    buffer_start + stretch.start * size..buffer_start + (stretch.start + stretch.count) * size
}

/// A case that lays out its own memory.
pub trait Script {
    fn description(&self) -> String;

    /// What it takes of an arena.
    fn bytes(&self) -> usize;

    /// Draws what the arenas hold before the calls.
    fn fill(&self, rank: usize, pictures: &mut PerArena<Vec<u8>>);

    /// They form one group.
    fn calls(&self, rank: usize, arenas: PerArena<*mut u8>) -> Vec<Call>;

    /// Describes the first wrong element, if there is one.
    fn check(&self, rank: usize, before: &PerArena<Vec<u8>>, after: &PerArena<Vec<u8>>) -> Option<String>;
}
