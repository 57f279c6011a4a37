//! Strided copies and atomic operations on memory that this process has mapped.

use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};

use unisono_gpu::one_sided::layout::Atomic;

/// The shape of a strided transfer, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Blocks {
    /// How many there are.
    pub count: usize,
    /// The size of each.
    pub bytes: usize,
    /// From one to the next where they are written.
    pub to_stride: isize,
    /// From one to the next where they are read.
    pub from_stride: isize,
}

impl Blocks {
    pub(crate) fn one(bytes: usize) -> Self {
        Self { count: 1, bytes, to_stride: 0, from_stride: 0 }
    }

    /// The lowest address and the length of what the blocks span, if they start at `first`.
    pub(crate) fn extent(self, first: usize, stride: isize) -> (usize, usize) {
        let reach = stride.unsigned_abs().saturating_mul(self.count.saturating_sub(1));
        (if stride < 0 { first.wrapping_sub(reach) } else { first }, reach.saturating_add(self.bytes))
    }
}

/// # Safety
/// Both sides are valid for the blocks.
pub(crate) unsafe fn copy_blocks(to: *mut u8, from: *const u8, blocks: Blocks) {
    let copy_all = |bytes| {
        for index in 0..blocks.count as isize {
            // SAFETY: the caller's promise.
            unsafe {
                to.offset(index * blocks.to_stride).copy_from(from.offset(index * blocks.from_stride), bytes)
            };
        }
    };
    // A constant size makes each copy one load and one store.
    match blocks.bytes {
        4 => copy_all(4),
        8 => copy_all(8),
        bytes => copy_all(bytes),
    }
}

/// # Safety
/// The word is mapped and aligned.
#[inline(always)]
pub(crate) unsafe fn update(op: Atomic, address: usize, bytes: usize, value: u64, expected: u64) -> u64 {
    macro_rules! with {
        ($atomic:ty) => {{
            // SAFETY: the caller's promise.
            let (word, value) = (unsafe { <$atomic>::from_ptr(address as *mut _) }, value as _);
            u64::from(match op {
                Atomic::Fetch => word.load(Acquire),
                Atomic::Set => {
                    word.store(value, Release);
                    0
                }
                Atomic::Swap => word.swap(value, SeqCst),
                Atomic::CompareSwap => {
                    word.compare_exchange(expected as _, value, SeqCst, SeqCst).unwrap_or_else(|old| old)
                }
                Atomic::Add => word.fetch_add(value, SeqCst),
                Atomic::And => word.fetch_and(value, SeqCst),
                Atomic::Or => word.fetch_or(value, SeqCst),
                Atomic::Xor => word.fetch_xor(value, SeqCst),
            })
        }};
    }
    match bytes {
        1 => with!(AtomicU8),
        2 => with!(AtomicU16),
        4 => with!(AtomicU32),
        _ => with!(AtomicU64),
    }
}
