//! Elements as the low bytes of a word, which is how atomic operations and waits carry them.

use unisono_numeric::Element;

/// The word that holds `value`.
#[inline]
pub fn of<T: Element>(value: T) -> u64 {
    let mut word = [0; 8];
    word[..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&value));
    u64::from_le_bytes(word)
}

/// The element that `word` holds.
#[inline]
pub fn to<T: Element>(word: u64) -> T {
    bytemuck::pod_read_unaligned(&word.to_le_bytes()[..size_of::<T>()])
}
