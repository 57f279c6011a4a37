//! Hands out the offsets of a heap. The same calls give the same offsets on every PE.

use std::collections::BTreeMap;
use std::ops::Range;

/// First fit. Both maps go from a block's start to its end, and no two free blocks touch.
#[derive(Debug)]
pub struct Allocator {
    free: BTreeMap<usize, usize>,
    taken: BTreeMap<usize, usize>,
}

impl Allocator {
    pub fn new(offsets: Range<usize>) -> Self {
        Self { free: BTreeMap::from([(offsets.start, offsets.end)]), taken: BTreeMap::new() }
    }

    /// The first place where `bytes` fit.
    pub fn find(&self, bytes: usize, alignment: usize) -> Option<Range<usize>> {
        self.free.iter().find_map(|(&start, &end)| {
            let start = start.checked_next_multiple_of(alignment)?;
            Some(start..start.checked_add(bytes)?).filter(|block| block.end <= end)
        })
    }

    /// Takes a block that is free and not empty.
    pub fn take(&mut self, block: Range<usize>) {
        let (&start, &end) = self.free.range(..=block.start).next_back().expect("the block is free");
        self.free.remove(&start);
        self.free.extend([(start, block.start), (block.end, end)].into_iter().filter(|(from, to)| from < to));
        self.taken.insert(block.start, block.end);
    }

    /// Frees the block that starts at `start`, if there is one.
    pub fn release(&mut self, start: usize) -> Option<Range<usize>> {
        let end = self.taken.remove(&start)?;
        let before = self.free.range(..start).next_back().filter(|&(_, &its_end)| its_end == start);
        let (merged_start, merged_end) = (before.map_or(start, |(&from, _)| from), self.free.remove(&end));
        self.free.insert(merged_start, merged_end.unwrap_or(end));
        Some(start..end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_are_aligned_and_apart_and_merge_when_freed() {
        let mut allocator = Allocator::new(8..1000);
        let blocks = [(100, 64), (10, 8), (300, 256)].map(|(bytes, alignment)| {
            let block = allocator.find(bytes, alignment).unwrap();
            allocator.take(block.clone());
            block
        });
        assert_eq!(blocks, [64..164, 8..18, 256..556]);
        assert_eq!((allocator.find(445, 1), allocator.find(usize::MAX, 8)), (None, None));
        assert_eq!(allocator.release(65), None);
        for block in blocks {
            assert_eq!(allocator.release(block.start), Some(block));
        }
        assert_eq!(allocator.find(992, 1), Some(8..1000));
    }
}
