//! The memory that a rank lets its peers' requests reach, and the *places* by which they name it.

use std::collections::BTreeMap;
use std::sync::{PoisonError, RwLock};

/// A place is a range's number above this many bits of offset.
const OFFSET_BITS: u32 = 44;

/// Numbered ranges of addresses. Any thread may change them.
#[derive(Debug, Default)]
pub struct Ranges(RwLock<BTreeMap<u64, (usize, usize)>>);

impl Ranges {
    /// Numbers are below this.
    pub const COUNT: u64 = 1 << (64 - OFFSET_BITS);

    /// Names an offset in a range. In range 0, it is the offset itself.
    #[inline]
    pub fn place(number: u64, offset: usize) -> u64 {
        number << OFFSET_BITS | offset as u64
    }

    /// Opens a range to peers, or changes it.
    ///
    /// # Safety
    /// It stays valid for their [`Target`](super::Target) until it is closed, or they have stopped.
    pub unsafe fn open(&self, number: u64, address: usize, bytes: usize) {
        self.0
            .write()
            .unwrap_or_else(PoisonError::into_inner)
            .insert(number, (address, bytes.min(1 << OFFSET_BITS)));
    }

    /// Waits for a request that is using the range, and refuses later ones.
    pub fn close(&self, number: u64) {
        self.0.write().unwrap_or_else(PoisonError::into_inner).remove(&number);
    }

    /// Runs `access` on the address of `place`, if `bytes` from there on lie in an open range.
    pub fn with<T>(&self, place: u64, bytes: usize, access: impl FnOnce(usize) -> T) -> Option<T> {
        let ranges = self.0.read().unwrap_or_else(PoisonError::into_inner);
        let (&(address, extent), offset) =
            (ranges.get(&(place >> OFFSET_BITS))?, (place % (1 << OFFSET_BITS)) as usize);
        (offset.checked_add(bytes)? <= extent).then(|| access(address + offset))
    }
}
