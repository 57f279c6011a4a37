//! Picks the compiled loop for a processor, a type and an operator.

use std::ops::Range;

use half::{bf16, f16};

use super::arithmetic::{Add, And, Max, Min, Multiply, Operator, Or, ScaledAdd, Xor};
use super::codec::Codec;
use super::kernel::{RAGGED, WHOLE};
use super::schedule;
use super::vector::{Baseline, Vector};
#[cfg(target_arch = "x86_64")]
use super::x86::{Avx2, Avx512};
use super::{MAX_SOURCES, Reduction, Sink, Source};
use crate::{DType, F8E4M3, F8E4M3Fnuz, F8E5M2, F8E5M2Fnuz, Op};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum InstructionSet {
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    /// What every processor of the target has: NEON on AArch64, SSE2 on x86-64.
    Baseline,
}

impl InstructionSet {
    /// Those that this processor has, best first.
    pub fn present() -> impl Iterator<Item = Self> {
        [
            #[cfg(target_arch = "x86_64")]
            Avx512::is_present().then_some(Self::Avx512),
            #[cfg(target_arch = "x86_64")]
            Avx2::is_present().then_some(Self::Avx2),
            Some(Self::Baseline),
        ]
        .into_iter()
        .flatten()
    }

    #[inline]
    pub fn best() -> Self {
        static BEST: std::sync::OnceLock<InstructionSet> = std::sync::OnceLock::new();
        *BEST.get_or_init(|| Self::present().next().unwrap_or(Self::Baseline))
    }

    /// # Safety
    ///
    /// As for [`super::reduce`], and the instruction set must be present.
    #[inline]
    pub unsafe fn reduce(self, reduction: Reduction, sources: &[Source], sinks: &[Sink], count: usize) {
        let Reduction { dtype, op, ranks } = reduction;
        assert!((1..=MAX_SOURCES).contains(&sources.len()), "a reduction takes 1 to {MAX_SOURCES} sources");
        assert!(ranks > 0 || op != Op::Average, "an average needs at least one rank");
        let kernels = match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => const { &kernels::<Avx512>() },
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => const { &kernels::<Avx2>() },
            Self::Baseline => const { &kernels::<Baseline>() },
        };
        let kernel =
            kernels[dtype as usize][op as usize].as_ref().expect("bitwise operators need an integer type");
        let stride = |sink: &Sink| if sink.partial { dtype.accumulator_size() } else { dtype.size() };
        // SAFETY: the list was checked above, the schedule keeps within `count`, gives `whole` only whole blocks
        // and fences, and the caller vouches for the rest.
        unsafe {
            let ragged = |range| (kernel.ragged)(reduction, sources, sinks, range);
            let whole = |range| (kernel.whole)(reduction, sources, sinks, range);
            schedule::cover(count, kernel.block, sinks, stride, ragged, whole)
        }
    }

    /// # Safety
    ///
    /// As for [`super::copy`], and the instruction set must be present.
    pub unsafe fn copy(self, source: *const u8, sinks: &[Sink], claims: bool, bytes: usize) {
        // SAFETY: the caller vouches for the memory and the instruction set.
        unsafe {
            match (self, sinks) {
                (_, [sink]) if sink.address.cast_const() == source => {}
                #[cfg(target_arch = "x86_64")]
                (Self::Avx512, _) => copy::<Avx512>(source, sinks, claims, bytes),
                #[cfg(target_arch = "x86_64")]
                (Self::Avx2, _) => copy::<Avx2>(source, sinks, claims, bytes),
                (Self::Baseline, _) => copy::<Baseline>(source, sinks, claims, bytes),
            }
        }
    }
}

unsafe fn copy<V: Vector>(source: *const u8, sinks: &[Sink], claims: bool, bytes: usize) {
    // SAFETY: the schedule keeps within `bytes`, gives `whole` only whole blocks and fences, and the caller
    // vouches for the rest.
    unsafe {
        let ragged = |range| V::copy::<RAGGED>(source, sinks, claims, range);
        let whole = |range| V::copy::<WHOLE>(source, sinks, claims, range);
        schedule::cover(bytes, WHOLE * V::BYTES, sinks, |_| 1, ragged, whole)
    }
}

type Loop = unsafe fn(Reduction, &[Source], &[Sink], Range<usize>);

/// The loops for one type and operator. They are apart so that a short call pays for no long one's set-up.
#[derive(Clone, Copy)]
struct Kernel {
    ragged: Loop,
    whole: Loop,
    /// The elements in a whole block.
    block: usize,
}

type Row = [Option<Kernel>; Op::ALL.len()];

/// The loops by type and operator, in the order of their numbers.
const fn kernels<V: Vector>() -> [Row; DType::ALL.len()] {
    [
        integers::<V, i8, u8>(),
        integers::<V, u8, u8>(),
        integers::<V, i16, u16>(),
        integers::<V, u16, u16>(),
        integers::<V, i32, u32>(),
        integers::<V, u32, u32>(),
        integers::<V, i64, u64>(),
        integers::<V, u64, u64>(),
        floats::<V, f16>(),
        floats::<V, bf16>(),
        floats::<V, f32>(),
        floats::<V, f64>(),
        floats::<V, F8E4M3>(),
        floats::<V, F8E5M2>(),
        floats::<V, F8E4M3Fnuz>(),
        floats::<V, F8E5M2Fnuz>(),
    ]
}

const fn kernel<V: Vector, C: Codec, O: Operator>() -> Option<Kernel> {
    Some(Kernel {
        ragged: V::reduce::<C, O, RAGGED>,
        whole: V::reduce::<C, O, WHOLE>,
        block: WHOLE * V::BYTES / size_of::<C::Accumulator>(),
    })
}

const fn floats<V: Vector, C: Codec>() -> Row {
    let (sum, scaled) = (kernel::<V, C, Add>(), kernel::<V, C, ScaledAdd>());
    let (min, max) = (kernel::<V, C, Min>(), kernel::<V, C, Max>());
    [sum, kernel::<V, C, Multiply>(), min, max, scaled, scaled, None, None, None]
}

/// Operators that are blind to the sign share the loop of the `Unsigned` type.
const fn integers<V: Vector, C: Codec, Unsigned: Codec>() -> Row {
    [
        kernel::<V, Unsigned, Add>(),
        kernel::<V, Unsigned, Multiply>(),
        kernel::<V, C, Min>(),
        kernel::<V, C, Max>(),
        kernel::<V, C, ScaledAdd>(),
        kernel::<V, Unsigned, ScaledAdd>(),
        kernel::<V, Unsigned, And>(),
        kernel::<V, Unsigned, Or>(),
        kernel::<V, Unsigned, Xor>(),
    ]
}
