//! The AVX2 and AVX-512 registers, and stores that bypass the cache.

use std::arch::x86_64::*;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::arithmetic::Operator;
use super::codec::Codec;
use super::vector::{Vector, entry_points};
use super::{Reduction, Sink, Source, kernel};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(super) struct Avx2(__m256i);

impl Avx2 {
    /// Runs `work`. Whatever is inlined into it may use AVX2.
    #[target_feature(enable = "avx2")]
    pub fn enable(work: impl FnOnce()) {
        work()
    }

    pub fn is_present() -> bool {
        is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c")
    }
}

impl Vector for Avx2 {
    entry_points!("avx2,f16c");

    #[inline(always)]
    unsafe fn stream(self, address: *mut u8) {
        // SAFETY: AVX2 is present, and the caller vouches for the address.
        unsafe { _mm256_stream_si256(address.cast(), self.0) }
    }

    #[inline(always)]
    fn pack_u16(self) -> Self {
        // SAFETY: this runs only within `reduce`, so AVX2 is present.
        unsafe {
            let (low, high) = (_mm256_castsi256_si128(self.0), _mm256_extracti128_si256::<1>(self.0));
            Self(_mm256_zextsi128_si256(_mm_packus_epi32(low, high)))
        }
    }

    #[inline(always)]
    fn pack_u8(self) -> Self {
        // SAFETY: this runs only within `reduce`, so AVX2 is present.
        unsafe { Self(_mm256_packus_epi16(self.pack_u16().0, _mm256_setzero_si256())) }
    }

    #[inline(always)]
    fn widen_f16(self) -> Self {
        // SAFETY: this runs only within `reduce`, so F16C is present.
        unsafe { Self(_mm256_castps_si256(_mm256_cvtph_ps(_mm256_castsi256_si128(self.0)))) }
    }

    #[inline(always)]
    fn narrow_f16(self) -> Self {
        // SAFETY: this runs only within `reduce`, so F16C is present.
        unsafe {
            let halves = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(_mm256_castsi256_ps(self.0));
            Self(_mm256_zextsi128_si256(halves))
        }
    }
}

#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Avx512(__m512i);

// SAFETY: a register is 64 plain bytes, and any bits are valid.
unsafe impl Zeroable for Avx512 {}
// SAFETY: as above.
unsafe impl Pod for Avx512 {}

impl Avx512 {
    pub fn is_present() -> bool {
        is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("bmi2")
    }

    /// Runs `work`. Whatever is inlined into it may use AVX-512.
    #[target_feature(enable = "avx512bw,avx512dq,avx512vl,bmi2")]
    pub fn enable(work: impl FnOnce()) {
        work()
    }
}

impl Vector for Avx512 {
    entry_points!("avx512bw,avx512dq,avx512vl,bmi2");

    #[inline(always)]
    unsafe fn stream(self, address: *mut u8) {
        // SAFETY: AVX-512 is present, and the caller vouches for the address.
        unsafe { _mm512_stream_si512(address.cast(), self.0) }
    }

    #[inline(always)]
    unsafe fn load_ragged(address: *const u8, bytes: usize) -> Self {
        // SAFETY: AVX-512 is present, and the mask keeps to the bytes that the caller vouches for.
        unsafe { Self(_mm512_maskz_loadu_epi8(_bzhi_u64(u64::MAX, bytes as u32), address.cast())) }
    }

    #[inline(always)]
    unsafe fn store_ragged(self, address: *mut u8, bytes: usize) {
        // SAFETY: AVX-512 is present, and the mask keeps to the bytes that the caller vouches for.
        unsafe { _mm512_mask_storeu_epi8(address.cast(), _bzhi_u64(u64::MAX, bytes as u32), self.0) }
    }

    #[inline(always)]
    fn pack_u16(self) -> Self {
        // SAFETY: this runs only within `reduce`, so AVX-512 is present.
        unsafe { Self(_mm512_zextsi256_si512(_mm512_cvtepi32_epi16(self.0))) }
    }

    #[inline(always)]
    fn pack_u8(self) -> Self {
        // SAFETY: this runs only within `reduce`, so AVX-512 is present.
        unsafe { Self(_mm512_zextsi128_si512(_mm512_cvtepi32_epi8(self.0))) }
    }

    #[inline(always)]
    fn widen_f16(self) -> Self {
        // SAFETY: this runs only within `reduce`, so AVX-512 is present.
        unsafe { Self(_mm512_castps_si512(_mm512_cvtph_ps(_mm512_castsi512_si256(self.0)))) }
    }

    #[inline(always)]
    fn narrow_f16(self) -> Self {
        // SAFETY: this runs only within `reduce`, so AVX-512 is present.
        unsafe {
            let halves = _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(_mm512_castsi512_ps(self.0));
            Self(_mm512_zextsi256_si512(halves))
        }
    }
}

/// The alignment, and the unit of size, of [`stream`].
pub(super) const STREAM_UNIT: usize = 16;

/// Copies past the cache. The processor joins the units into whole lines.
///
/// # Safety
///
/// Both ranges must be valid, `to` and `bytes` must be multiples of [`STREAM_UNIT`], and [`fence_streams`]
/// must follow before `to` is accessed again.
#[inline(always)]
pub(super) unsafe fn stream(from: *const u8, to: *mut u8, bytes: usize) {
    for unit in 0..bytes / STREAM_UNIT {
        // SAFETY: the unit lies within both ranges, and the caller has aligned it.
        unsafe {
            _mm_stream_si128(
                to.cast::<__m128i>().add(unit),
                _mm_loadu_si128(from.cast::<__m128i>().add(unit)),
            )
        }
    }
}

#[inline(always)]
pub(super) fn fence_streams() {
    // SAFETY: every x86-64 processor has SSE.
    unsafe { _mm_sfence() }
}
