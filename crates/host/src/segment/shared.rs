//! The accesses through which ranks signal, and move what a signal publishes. `tests/signalling` puts a model of
//! memory in this module's place.

pub(crate) use std::ptr::copy_nonoverlapping;
pub(crate) use std::sync::atomic::AtomicU64;

pub(crate) use unisono_numeric::copy;

/// A value that shares no cache line, and no pair of lines, with another.
#[derive(Default)]
#[repr(C, align(128))]
pub(crate) struct Apart<T>(pub T);

/// # Safety
/// The address must be that of a flag, or of a word that holds one.
#[inline(always)]
pub(crate) unsafe fn word<'a>(address: *const u8) -> &'a AtomicU64 {
    // SAFETY: such words are aligned, and peers reach them only as atomics.
    unsafe { AtomicU64::from_ptr(address.cast_mut().cast()) }
}
