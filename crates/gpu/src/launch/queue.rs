//! Pinned memory for work that is too long for a kernel's arguments.

use std::{
    collections::VecDeque,
    sync::atomic::{AtomicU64, Ordering},
};

use unisono_bootstrap::Result;

use crate::{
    driver::{Gpu, PinnedMemory},
    layout::MOST_BLOCKS,
};

/// A word for each block to acknowledge with, and then the work.
pub struct Slot(PinnedMemory);

const HEADER_BYTES: usize = 8 * MOST_BLOCKS as usize;

impl Slot {
    pub fn acknowledgements(&self) -> u64 {
        self.0.address()
    }

    pub fn words(&self) -> u64 {
        self.0.address() + HEADER_BYTES as u64
    }

    fn flags(&self) -> &[AtomicU64] {
        // SAFETY: the memory is aligned and begins with these words, which kernels write atomically.
        unsafe { std::slice::from_raw_parts(self.0.host().cast(), MOST_BLOCKS as usize) }
    }

    fn is_acknowledged(&self) -> bool {
        self.flags().iter().all(|flag| flag.load(Ordering::Acquire) != 0)
    }
}

/// The slots of eager launches, oldest first. A full queue grows, since a call must not wait for peers.
#[derive(Default)]
pub struct Queue(VecDeque<Slot>);

impl Queue {
    /// A slot that holds `words`, for a launch of `blocks`.
    pub fn fill(&mut self, gpu: &Gpu, words: &[u64], blocks: u32) -> Result<Slot> {
        let bytes = HEADER_BYTES + size_of_val(words);
        let oldest = self.0.front().is_some_and(Slot::is_acknowledged).then(|| self.0.pop_front()).flatten();
        let slot = match oldest.filter(|slot| slot.0.len() >= bytes) {
            Some(slot) => slot,
            None => Slot(PinnedMemory::allocate(gpu, bytes.next_power_of_two())?),
        };
        for (block, flag) in slot.flags().iter().enumerate() {
            flag.store((block >= blocks as usize).into(), Ordering::Relaxed);
        }
        // SAFETY: the slot is long enough, and no kernel is using it.
        unsafe {
            slot.0
                .host()
                .add(HEADER_BYTES)
                .cast::<u64>()
                .copy_from_nonoverlapping(words.as_ptr(), words.len())
        };
        Ok(slot)
    }

    pub fn await_acknowledgement(&mut self, slot: Slot) {
        self.0.push_back(slot);
    }
}
