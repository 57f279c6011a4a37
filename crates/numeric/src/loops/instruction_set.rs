//! Picks the compiled loop for a processor, a type and an operator.

use half::{bf16, f16};

use super::arithmetic::{Add, And, Max, Min, Multiply, Operator, Or, Xor};
use super::codec::Codec;
use super::vector::{Baseline, Vector};
#[cfg(target_arch = "x86_64")]
use super::x86::{Avx2, Avx512};
use super::{MAX_SOURCES, Reduction, Sink, Source};
use crate::{DType, F8E4M3, F8E5M2, Op};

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
    pub unsafe fn reduce(self, reduction: Reduction, sources: &[Source], sinks: &[Sink], count: usize) {
        let Reduction { dtype, op, ranks } = reduction;
        assert!((1..=MAX_SOURCES).contains(&sources.len()), "a reduction takes 1 to 256 sources");
        assert!(ranks > 0 || op != Op::Average, "an average needs at least one rank");
        let kernels = match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => const { &kernels::<Avx512>() },
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => const { &kernels::<Avx2>() },
            Self::Baseline => const { &kernels::<Baseline>() },
        };
        let kernel = kernels[dtype as usize][op as usize].expect("bitwise operators need an integer type");
        // SAFETY: the lists were checked above, and the caller vouches for the rest.
        unsafe { kernel(reduction, sources, sinks, count) }
    }

    /// # Safety
    ///
    /// As for [`super::copy`], and the instruction set must be present.
    pub unsafe fn copy(self, source: *const u8, sinks: &[Sink], bytes: usize) {
        // SAFETY: the caller vouches for the memory and the instruction set.
        unsafe {
            match (self, sinks) {
                (_, [sink]) if sink.address.cast_const() == source => {}
                (_, [sink]) if !sink.streaming => sink.address.copy_from_nonoverlapping(source, bytes),
                #[cfg(target_arch = "x86_64")]
                (Self::Avx512, _) => Avx512::copy(source, sinks, bytes),
                #[cfg(target_arch = "x86_64")]
                (Self::Avx2, _) => Avx2::copy(source, sinks, bytes),
                (Self::Baseline, _) => Baseline::copy(source, sinks, bytes),
            }
        }
    }
}

type Kernel = Option<unsafe fn(Reduction, &[Source], &[Sink], usize)>;
type Row = [Kernel; Op::ALL.len()];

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
    ]
}

const fn kernel<V: Vector, C: Codec, O: Operator>() -> Kernel {
    Some(V::reduce::<C, O>)
}

const fn floats<V: Vector, C: Codec>() -> Row {
    let sum = kernel::<V, C, Add>();
    let (min, max) = (kernel::<V, C, Min>(), kernel::<V, C, Max>());
    [sum, kernel::<V, C, Multiply>(), min, max, sum, sum, None, None, None]
}

/// Operators that are blind to the sign share the loop of the `Unsigned` type.
const fn integers<V: Vector, C: Codec, Unsigned: Codec>() -> Row {
    [
        kernel::<V, Unsigned, Add>(),
        kernel::<V, Unsigned, Multiply>(),
        kernel::<V, C, Min>(),
        kernel::<V, C, Max>(),
        kernel::<V, C, Add>(),
        kernel::<V, Unsigned, Add>(),
        kernel::<V, Unsigned, And>(),
        kernel::<V, Unsigned, Or>(),
        kernel::<V, Unsigned, Xor>(),
    ]
}
