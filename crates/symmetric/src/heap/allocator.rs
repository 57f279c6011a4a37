//! Hands out the offsets of a heap. The same calls give the same offsets on every PE.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

/// How many of the holes that may be too small for an alignment are tried before one that is surely large enough.
const TRIES: usize = 8;

/// Best fit. Both maps go from a block's start to its end, and no two free blocks touch.
#[derive(Debug)]
pub struct Allocator {
    free: BTreeMap<usize, usize>,
    /// The room and the start of each free block.
    by_room: BTreeSet<(usize, usize)>,
    taken: BTreeMap<usize, usize>,
    least_alignment: usize,
    capacity: usize,
}

impl Allocator {
    pub fn new(offsets: Range<usize>, least_alignment: usize) -> Self {
        let (free, by_room, taken) = Default::default();
        let mut allocator = Self { free, by_room, taken, least_alignment, capacity: offsets.len() };
        allocator.add_hole(offsets);
        allocator
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// A place where `bytes` fit, if there is any.
    pub fn find(&self, bytes: usize, alignment: usize) -> Option<Range<usize>> {
        let alignment = alignment.max(self.least_alignment);
        let enough = (bytes.saturating_add(alignment - self.least_alignment), 0);
        let tight = self.by_room.range((bytes, 0)..enough);
        tight.clone().take(TRIES).chain(self.by_room.range(enough..)).chain(tight).find_map(|(_, hole)| {
            let start = hole.checked_next_multiple_of(alignment)?;
            Some(start..start.checked_add(bytes)?).filter(|block| block.end <= self.free[hole])
        })
    }

    /// Takes a block that is free and not empty.
    pub fn take(&mut self, block: Range<usize>) {
        let (&start, &end) = self.free.range(..=block.start).next_back().expect("the block is free");
        self.remove_hole(start);
        self.add_hole(start..block.start);
        self.add_hole(block.end..end);
        self.taken.insert(block.start, block.end);
    }

    /// Frees the block that starts at `start`, if there is one.
    pub fn release(&mut self, start: usize) -> Option<Range<usize>> {
        let end = self.taken.remove(&start)?;
        let before = self.free.range(..start).next_back().filter(|&(_, &its_end)| its_end == start);
        let merged_start = before.map_or(start, |(&from, _)| from);
        self.remove_hole(merged_start);
        let merged_end = self.remove_hole(end).unwrap_or(end);
        self.add_hole(merged_start..merged_end);
        Some(start..end)
    }

    fn add_hole(&mut self, hole: Range<usize>) {
        if !hole.is_empty() {
            self.free.insert(hole.start, hole.end);
            self.by_room.insert((self.room(&hole), hole.start));
        }
    }

    /// Gives its end, if one starts there.
    fn remove_hole(&mut self, start: usize) -> Option<usize> {
        let end = self.free.remove(&start)?;
        self.by_room.remove(&(self.room(&(start..end)), start));
        Some(end)
    }

    /// The largest block that a hole can hold.
    fn room(&self, hole: &Range<usize>) -> usize {
        hole.start.checked_next_multiple_of(self.least_alignment).map_or(0, |start| (start..hole.end).len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn allocate(allocator: &mut Allocator, bytes: usize, alignment: usize) -> Range<usize> {
        let block = allocator.find(bytes, alignment).unwrap();
        allocator.take(block.clone());
        block
    }

    #[test]
    fn blocks_are_aligned_and_apart_and_merge_when_freed() {
        let mut allocator = Allocator::new(8..1000, 8);
        let blocks = [(100, 64), (10, 1), (300, 256)]
            .map(|(bytes, alignment)| allocate(&mut allocator, bytes, alignment));
        assert_eq!(blocks, [64..164, 8..18, 256..556]);
        assert_eq!((allocator.find(441, 1), allocator.find(usize::MAX, 16)), (None, None));
        assert_eq!(allocator.release(65), None);
        for block in blocks {
            assert_eq!(allocator.release(block.start), Some(block));
        }
        assert_eq!((allocator.find(992, 1), allocator.by_room.len()), (Some(8..1000), 1));
    }

    #[test]
    fn the_smallest_hole_is_used_and_none_is_overlooked() {
        let mut allocator = Allocator::new(0..6400, 64);
        let blocks = Vec::from_iter((0..100).map(|_| allocate(&mut allocator, 1, 1)));
        for index in [0, 1, 2, 64].into_iter().chain((5..60).step_by(2)) {
            allocator.release(blocks[index].start);
        }
        assert_eq!(allocate(&mut allocator, 64, 1), 320..384);
        assert_eq!(allocate(&mut allocator, 65, 1), 0..65);
        assert_eq!(allocate(&mut allocator, 64, 4096), 4096..4160);
        assert_eq!(allocator.find(1, 4096), None);
    }
}
