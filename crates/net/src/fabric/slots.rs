//! The registered buffers and the contexts that a link's operations use.

use super::abi::Context;
use super::endpoint::{Endpoint, Local};
use crate::link::Memory;
use unisono_bootstrap::{Result, SharedMemory};

/// Equal slots, each with its context in front. They must outlive the endpoint.
pub struct Slots {
    memory: SharedMemory,
    key: u64,
    pub count: usize,
    pub bytes: usize,
    /// Those that the provider does not hold.
    pub idle: Vec<usize>,
}

impl Slots {
    pub fn new(count: usize, bytes: usize) -> Result<Self> {
        let bytes = bytes.next_multiple_of(size_of::<Context>());
        // Unlike private pages, these stay where the card has them when the process forks.
        let mut memory = SharedMemory::create(count * (size_of::<Context>() + bytes))?;
        memory.close_fd();
        Ok(Self { memory, key: 0, count, bytes, idle: (0..count).rev().collect() })
    }

    /// # Safety
    /// The endpoint is dropped first.
    pub unsafe fn register(&mut self, endpoint: &mut Endpoint) -> Result<()> {
        // SAFETY: the caller's promise.
        self.key =
            unsafe { endpoint.register(self.memory.address(), self.memory.len(), Memory::Host, false) }?.key;
        Ok(())
    }

    fn spacing(&self) -> usize {
        size_of::<Context>() + self.bytes
    }

    /// The first `bytes` of a slot.
    pub fn local(&self, slot: usize, bytes: usize) -> Local {
        assert!(slot < self.count && bytes <= self.bytes);
        let context = self.memory.address().wrapping_add(slot * self.spacing()).cast::<Context>();
        Local { address: context.wrapping_add(1).cast(), bytes, key: self.key, context }
    }

    /// # Safety
    /// The provider does not hold the slot.
    pub unsafe fn contents(&mut self, slot: usize) -> &mut [u8] {
        // SAFETY: the slot lies in the mapping, and the caller vouches that it is ours.
        unsafe { std::slice::from_raw_parts_mut(self.local(slot, 0).address.cast_mut(), self.bytes) }
    }

    /// The slot whose context this is.
    pub fn find(&self, context: usize) -> Option<usize> {
        Some(context.checked_sub(self.memory.address() as usize)? / self.spacing())
            .filter(|&slot| slot < self.count)
    }
}
