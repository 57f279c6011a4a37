//! Collective allocation: the PEs compare what they ask for, and all get the same answer.

use std::ops::Range;
use std::sync::atomic::Ordering;

use unisono_bootstrap::{Error, ErrorKind, Result, lock};

use super::allocator::Allocator;
use super::regions::HEAP;
use crate::communicator::{barrier, exchange};
use crate::pe::Pe;
use crate::refuse;

/// What a PE asks of the heap, in the form in which it is compared.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Wish([u64; 3]);

impl Wish {
    const NO_BLOCK: u64 = u64::MAX;

    fn describe(self) -> String {
        match self.0 {
            [Self::NO_BLOCK, 0, 0] => "ends the job".to_owned(),
            [Self::NO_BLOCK, bytes, 1] => format!("allocates {bytes} bytes"),
            [Self::NO_BLOCK, bytes, alignment] => format!("allocates {bytes} bytes aligned to {alignment}"),
            [offset, 0, _] => format!("frees the block at offset {offset:#x}"),
            [offset, bytes, _] => format!("resizes the block at offset {offset:#x} to {bytes} bytes"),
        }
    }
}

impl Pe {
    /// A new block, or `None` on every PE if there is no room. `bytes` is not 0.
    pub fn allocate(&self, bytes: usize, alignment: usize, zeroed: bool) -> Result<Option<usize>> {
        let allocator = &mut *lock(&self.allocator);
        self.agree(allocator, Wish([Wish::NO_BLOCK, bytes as u64, alignment as u64]))?;
        let Some(block) = self.place(allocator, bytes, alignment)? else { return Ok(None) };
        let address = self.heap.start + block.start;
        match &self.gpu {
            _ if !zeroed => {}
            Some(gpu) => gpu.zero(address as u64, bytes).map_err(|error| self.fail(error))?,
            // SAFETY: the block lies in the heap, and no PE uses it before the barrier.
            None => unsafe { (address as *mut u8).write_bytes(0, bytes) },
        }
        barrier(&*self.world).map(|()| Some(address))
    }

    /// Frees a block once every PE has asked to.
    pub fn free(&self, address: usize) -> Result<()> {
        let allocator = &mut *lock(&self.allocator);
        self.release(allocator, address, 0).map(|block| self.discard(block))
    }

    /// Moves a block of a host heap into one of `bytes`, which is not 0. Without room, the block stays as it is.
    pub fn resize(&self, address: usize, bytes: usize) -> Result<Option<usize>> {
        assert!(self.gpu.is_none(), "no interface resizes a GPU's blocks");
        let allocator = &mut *lock(&self.allocator);
        let old = self.release(allocator, address, bytes)?;
        let Some(new) = self.place(allocator, bytes, 1)? else {
            allocator.take(old);
            return Ok(None);
        };
        let moved = self.heap.start + new.start;
        // SAFETY: both blocks lie in the heap, and no PE uses either between the meetings.
        unsafe { (moved as *mut u8).copy_from(address as *const u8, old.len().min(bytes)) };
        self.discard(old.start..old.end.min(new.start));
        self.discard(old.start.max(new.end)..old.end);
        barrier(&*self.world).map(|()| Some(moved))
    }

    /// Gives a block up without waiting. It is reused by an allocation after every PE has done the same.
    pub fn abandon(&self, address: usize) {
        lock(&self.abandoned).push((address - self.heap.start) as u64);
    }

    /// The last meeting of a job, which no other call can be mistaken for.
    pub fn finish(&self) -> Result<()> {
        self.agree(&mut lock(&self.allocator), Wish([Wish::NO_BLOCK, 0, 0]))
    }

    /// The most that the heap can hold.
    pub fn capacity(&self) -> usize {
        lock(&self.allocator).capacity()
    }

    fn discard(&self, offsets: Range<usize>) {
        if self.gpu.is_none() {
            self.heap.discard(offsets);
        }
    }

    fn release(&self, allocator: &mut Allocator, address: usize, new_bytes: usize) -> Result<Range<usize>> {
        let unknown = || format!("{address:#x} was not allocated from the symmetric heap, or has been freed");
        let Some(offset) = self.heap.offset(address, 0) else { refuse!(InvalidArgument, "{}", unknown()) };
        self.agree(allocator, Wish([offset as u64, new_bytes as u64, 0]))?;
        allocator.release(offset).ok_or_else(|| Error::new(ErrorKind::InvalidArgument, unknown()))
    }

    fn place(
        &self,
        allocator: &mut Allocator,
        bytes: usize,
        alignment: usize,
    ) -> Result<Option<Range<usize>>> {
        let Some(block) = allocator.find(bytes, alignment).filter(|_| alignment <= self.heap.alignment)
        else {
            return Ok(None);
        };
        let has_grown = match &self.gpu {
            Some(gpu) => gpu.grow(block.end),
            None => self.heap.unlock(block.end).map(|()| true),
        };
        if !has_grown.map_err(|error| self.fail(error))? {
            return Ok(None);
        }
        allocator.take(block.clone());
        if self.heap.bytes.fetch_max(block.end, Ordering::Relaxed) < block.end && self.progress.is_some() {
            // SAFETY: the progress thread stops before the heap is unmapped.
            unsafe { self.ranges.open(HEAP, self.heap.start, block.end) };
        }
        Ok(Some(block))
    }

    /// Completes this PE's calls, meets the others, and frees what all of them have abandoned.
    fn agree(&self, allocator: &mut Allocator, wish: Wish) -> Result<()> {
        // Taken before the calls are completed, since the last call on a block precedes its abandonment.
        let mut abandoned = lock(&self.abandoned).clone();
        self.quiet()?;
        let all = exchange(&*self.world, &[&wish.0[..], &[abandoned.len() as u64]].concat())?;
        let (all, _) = all.as_chunks::<4>();
        let wish_of = |pe: usize| Wish([all[pe][0], all[pe][1], all[pe][2]]);
        if let Some(odd) = (1..self.count).find(|&pe| wish_of(pe) != wish_of(0)) {
            let (its, first) = (wish_of(odd).describe(), wish_of(0).describe());
            let message = format!("PE {odd} {its} but PE 0 {first}; make the same calls on every PE");
            return Err(self.fail(Error::new(ErrorKind::InvalidUsage, message).blaming(odd)));
        }
        if all.iter().any(|words| words[3] == 0) {
            return Ok(());
        }
        let longest = all.iter().map(|words| words[3] as usize).max().unwrap_or(0);
        abandoned.resize(longest, Wish::NO_BLOCK);
        abandoned.sort_unstable();
        let lists = exchange(&*self.world, &abandoned)?;
        abandoned.retain(|offset| lists.chunks(longest).all(|list| list.binary_search(offset).is_ok()));
        abandoned
            .iter()
            .filter_map(|&offset| allocator.release(offset as usize))
            .for_each(|it| self.discard(it));
        lock(&self.abandoned).retain(|offset| abandoned.binary_search(offset).is_err());
        Ok(())
    }
}
