//! The host's inner loops: reduce or copy from many places to many, with the widest vectors at hand.

mod arithmetic;
mod codec;
mod instruction_set;
mod kernel;
mod schedule;
#[cfg(test)]
mod tests;
mod vector;
#[cfg(target_arch = "x86_64")]
mod x86;

use crate::{DType, Op};
use instruction_set::InstructionSet;

/// The most sources that one call to [`reduce`] combines.
pub const MAX_SOURCES: usize = 1 << 14;

/// Memory that a reduction reads.
#[derive(Clone, Copy, Debug)]
pub struct Source {
    /// The first byte, at any alignment.
    pub address: *const u8,
    /// Whether it holds a partial result, as accumulators, rather than elements.
    pub partial: bool,
    /// The bits of the owner's pre-multiplier in the element type. Only [`Op::PreMulSum`] reads it, and
    /// not for a partial source.
    pub scalar: u64,
}

/// Memory that a reduction or a copy writes.
#[derive(Clone, Copy, Debug)]
pub struct Sink {
    /// The first byte, at any alignment.
    pub address: *mut u8,
    /// Whether it takes raw accumulators rather than the finished, rounded result.
    pub partial: bool,
    /// Asks for stores that bypass the cache. It is a hint, followed on x86-64 for the first streaming sink
    /// and for others that lie a multiple of 16 bytes from it.
    pub streaming: bool,
}

/// What to compute.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Reduction {
    /// The type of the elements.
    pub dtype: DType,
    /// How they are combined.
    pub op: Op,
    /// What [`Op::Average`] divides by: at least 1.
    pub ranks: u32,
}

/// Combines `count` elements of each source, in the canonical order of the list, into every sink.
///
/// # Panics
///
/// If there are no sources or over [`MAX_SOURCES`], if the operator does not support the type, or if an
/// average is over no ranks.
///
/// # Safety
///
/// Each source must be readable, and each sink writable, for `count` elements (accumulators if it is
/// partial). A sink may be exactly the same memory as a source or another sink, but may not otherwise
/// overlap one. No other thread may write any of this memory, or read a sink, during the call.
#[inline]
pub unsafe fn reduce(reduction: Reduction, sources: &[Source], sinks: &[Sink], count: usize) {
    // SAFETY: the processor has the best instruction set, and the caller vouches for the memory.
    unsafe { InstructionSet::best().reduce(reduction, sources, sinks, count) }
}

/// Reads `bytes` bytes once and writes them to every sink, except a sink that is the source itself.
///
/// # Safety
///
/// The source must be readable, and each sink writable, for `bytes` bytes. Any two of them are exactly the
/// same memory or do not overlap. No other thread may write any of it, or read a sink, during the call.
#[inline]
pub unsafe fn copy(source: *const u8, sinks: &[Sink], bytes: usize) {
    // SAFETY: the processor has the best instruction set, and the caller vouches for the memory.
    unsafe {
        match sinks {
            [sink] if !sink.streaming && sink.address.cast_const() != source => {
                sink.address.copy_from_nonoverlapping(source, bytes)
            }
            _ => InstructionSet::best().copy(source, sinks, false, bytes),
        }
    }
}

/// Like [`copy`], for bytes that another core has just written. Vectors fetch those faster than a block move does.
///
/// # Safety
///
/// As for [`copy`].
#[inline]
pub unsafe fn copy_from_peer(source: *const u8, sinks: &[Sink], bytes: usize) {
    // SAFETY: the processor has the best instruction set, and the caller vouches for the memory.
    unsafe { InstructionSet::best().copy(source, sinks, false, bytes) }
}

/// Like [`copy`], for a piece of a message that outgrows the caches. It asks ahead for every line that it needs.
///
/// # Safety
///
/// As for [`copy`].
pub unsafe fn copy_long(source: *const u8, sinks: &[Sink], bytes: usize) {
    // SAFETY: the processor has the best instruction set, and the caller vouches for the memory.
    unsafe { InstructionSet::best().copy(source, sinks, true, bytes) }
}

/// Whether [`copy_long`] beats stores that bypass the cache. It does on Xeons before Ice Lake, which alone have
/// AVX-512 without VBMI, and which keep few such stores in flight.
pub fn streams_poorly() -> bool {
    #[cfg(target_arch = "x86_64")]
    return InstructionSet::best() == InstructionSet::Avx512 && !is_x86_feature_detected!("avx512vbmi");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// Runs `work`, compiled for the widest vectors that the processor has. Only code that is inlined into it gains.
#[inline]
pub(crate) fn with_wide_vectors(work: impl FnOnce()) {
    match InstructionSet::best() {
        // SAFETY: the processor has AVX-512.
        #[cfg(target_arch = "x86_64")]
        InstructionSet::Avx512 => unsafe { x86::Avx512::enable(work) },
        // SAFETY: the processor has AVX2.
        #[cfg(target_arch = "x86_64")]
        InstructionSet::Avx2 => unsafe { x86::Avx2::enable(work) },
        InstructionSet::Baseline => work(),
    }
}
