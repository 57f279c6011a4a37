//! One vector register: what the loops need of it, and a portable way to do each thing.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::arithmetic::Operator;
use super::codec::Codec;
use super::{Reduction, Sink, Source, kernel};
use crate::minifloat;

/// Implements `reduce` and `copy` of a [`Vector`], with these processor features switched on.
macro_rules! entry_points {
    ($($features:literal)?) => {
        $(#[target_feature(enable = $features)])?
        unsafe fn reduce<C: Codec, O: Operator, const N: usize>(
            reduction: Reduction,
            sources: &[Source],
            sinks: &[Sink],
            range: Range<usize>,
        ) {
            // SAFETY: the same contract.
            unsafe { kernel::reduce::<Self, C, O, N>(reduction, sources, sinks, range) }
        }

        $(#[target_feature(enable = $features)])?
        unsafe fn copy<const N: usize>(source: *const u8, sinks: &[Sink], claims: bool, range: Range<usize>) {
            // SAFETY: the same contract.
            unsafe { kernel::copy::<Self, N>(source, sinks, claims, range) }
        }
    };
}
#[cfg(target_arch = "x86_64")]
pub(super) use entry_points;

/// The register of one instruction set.
///
/// The other methods may use that instruction set freely: they are only ever inlined into `reduce` and
/// `copy`, whose callers vouch for it.
pub(super) trait Vector: Pod {
    const BYTES: usize = size_of::<Self>();

    /// [`kernel::reduce`], compiled for this instruction set, which must be present.
    unsafe fn reduce<C: Codec, O: Operator, const N: usize>(
        reduction: Reduction,
        sources: &[Source],
        sinks: &[Sink],
        range: Range<usize>,
    );

    /// [`kernel::copy`], compiled for this instruction set, which must be present.
    unsafe fn copy<const N: usize>(source: *const u8, sinks: &[Sink], claims: bool, range: Range<usize>);

    /// Reads the first `bytes` bytes, at most a whole vector, and zeroes the rest. Best for a constant size.
    #[inline(always)]
    unsafe fn load(address: *const u8, bytes: usize) -> Self {
        let mut vector = Self::zeroed();
        // SAFETY: the caller vouches for the address, and the bytes fit in a vector.
        unsafe { address.copy_to_nonoverlapping((&raw mut vector).cast(), bytes) };
        vector
    }

    /// Writes the first `bytes` bytes, at most a whole vector. Best for a constant size.
    #[inline(always)]
    unsafe fn store(self, address: *mut u8, bytes: usize) {
        // SAFETY: the caller vouches for the address, and the bytes lie within the vector.
        unsafe { address.copy_from_nonoverlapping((&raw const self).cast(), bytes) }
    }

    /// Writes the whole vector to an address that is aligned to it, past the cache where the processor can.
    #[inline(always)]
    unsafe fn stream(self, address: *mut u8) {
        // SAFETY: the caller vouches for the address, and fences afterwards.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            super::x86::stream((&raw const self).cast(), address, Self::BYTES);
            #[cfg(not(target_arch = "x86_64"))]
            self.store(address, Self::BYTES);
        }
    }

    /// `load` for a size that is known only at run time, and is not zero.
    #[inline(always)]
    unsafe fn load_ragged(address: *const u8, bytes: usize) -> Self {
        // SAFETY: the same contract.
        unsafe {
            if bytes == Self::BYTES { Self::load(address, Self::BYTES) } else { Self::load(address, bytes) }
        }
    }

    /// `store` for a size that is known only at run time, and is not zero.
    #[inline(always)]
    unsafe fn store_ragged(self, address: *mut u8, bytes: usize) {
        // SAFETY: the same contract.
        unsafe {
            if bytes == Self::BYTES { self.store(address, Self::BYTES) } else { self.store(address, bytes) }
        }
    }

    /// Converts as many leading lanes as both types have room for, and zeroes the rest.
    #[inline(always)]
    fn map<From: Pod, To: Pod>(self, function: impl Fn(From) -> To) -> Self {
        let mut result = Self::zeroed();
        let (from, to) = ((&raw const self).cast::<From>(), (&raw mut result).cast::<To>());
        for lane in 0..const { Self::BYTES / larger(size_of::<From>(), size_of::<To>()) } {
            // SAFETY: the lane lies within both vectors, which are plain data and aligned for any lane.
            unsafe { to.add(lane).write(function(from.add(lane).read())) };
        }
        result
    }

    /// Combines two vectors lane by lane.
    #[inline(always)]
    fn zip<T: Pod>(mut self, other: Self, function: impl Fn(T, T) -> T) -> Self {
        let (left, right) = ((&raw mut self).cast::<T>(), (&raw const other).cast::<T>());
        for lane in 0..Self::BYTES / size_of::<T>() {
            // SAFETY: the lane lies within both vectors, which are plain data and aligned for any lane.
            unsafe { left.add(lane).write(function(left.add(lane).read(), right.add(lane).read())) };
        }
        self
    }

    /// Packs 32-bit lanes whose values fit in 16 bits.
    #[inline(always)]
    fn pack_u16(self) -> Self {
        self.map(|lane: u32| lane as u16)
    }

    /// Packs 32-bit lanes whose values fit in 8 bits.
    #[inline(always)]
    fn pack_u8(self) -> Self {
        self.map(|lane: u32| lane as u8)
    }

    #[inline(always)]
    fn widen_f16(self) -> Self {
        self.map(|code: u16| minifloat::HALF.widen(code.into()))
    }

    #[inline(always)]
    fn narrow_f16(self) -> Self {
        self.map(|value: f32| minifloat::HALF.narrow(value)).pack_u16()
    }
}

const fn larger(left: usize, right: usize) -> usize {
    if left > right { left } else { right }
}

#[cfg(target_arch = "x86_64")]
type Register = std::arch::x86_64::__m128i;
#[cfg(target_arch = "aarch64")]
type Register = std::arch::aarch64::uint8x16_t;
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
type Register = [u64; 2];

/// The 16-byte register that needs no detection: NEON on AArch64, SSE2 on x86-64.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Baseline(Register);

// SAFETY: a register is 16 plain bytes, and any bits are valid.
unsafe impl Zeroable for Baseline {}
// SAFETY: as above.
unsafe impl Pod for Baseline {}

impl Vector for Baseline {
    entry_points!();
}
