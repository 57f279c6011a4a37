//! Byte strings in shared memory.

use std::sync::atomic::{AtomicU8, AtomicU32, Ordering::Relaxed};

/// Up to `CAPACITY` bytes. It does no ordering: the writer publishes it through some other word.
#[repr(C)]
pub(crate) struct Text<const CAPACITY: usize> {
    length: AtomicU32,
    bytes: [AtomicU8; CAPACITY],
}

impl<const CAPACITY: usize> Text<CAPACITY> {
    /// Stores as much of `bytes` as fits.
    pub fn write(&self, bytes: &[u8]) {
        self.bytes.iter().zip(bytes).for_each(|(cell, &byte)| cell.store(byte, Relaxed));
        self.length.store(bytes.len().min(CAPACITY) as u32, Relaxed);
    }

    pub fn bytes(&self) -> impl ExactSizeIterator<Item = u8> {
        self.bytes.iter().take(self.length.load(Relaxed) as usize).map(|cell| cell.load(Relaxed))
    }

    pub fn read(&self) -> String {
        String::from_utf8_lossy(&self.bytes().collect::<Vec<_>>()).into_owned()
    }
}
