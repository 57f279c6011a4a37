//! The operators on accumulators, written for one lane in a form that the compiler vectorises.

use bytemuck::Pod;

use super::vector::Vector;

/// A type that partial results are kept in.
pub(super) trait Accumulator: Pod {
    fn plus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    fn lesser(self, other: Self) -> Self;
    fn greater(self, other: Self) -> Self;
    /// Divides by a rank count, which is not zero.
    fn shared_among(self, ranks: u32) -> Self;
}

macro_rules! integers {
    ($($integer:ty),* => |$sum:ident, $ranks:ident| $quotient:expr) => {$(
        impl Accumulator for $integer {
            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                self.wrapping_add(other)
            }

            #[inline(always)]
            fn times(self, other: Self) -> Self {
                self.wrapping_mul(other)
            }

            #[inline(always)]
            fn lesser(self, other: Self) -> Self {
                self.min(other)
            }

            #[inline(always)]
            fn greater(self, other: Self) -> Self {
                self.max(other)
            }

            #[inline(always)]
            fn shared_among(self, $ranks: u32) -> Self {
                let $sum = self;
                ($quotient) as Self
            }
        }
    )*};
}

// Vectors cannot divide integers. A float quotient truncates to the same value when the dividend has bits
// to spare in the mantissa.
integers!(i8, u8, i16, u16 => |sum, ranks| {
    // SAFETY: the divisor is at least 1, so the quotient is finite and no larger than the sum.
    unsafe { (f32::from(sum) / ranks.max(1) as f32).to_int_unchecked::<i32>() }
});
integers!(i32, u32 => |sum, ranks| {
    // SAFETY: the divisor is at least 1, so the quotient is finite and no larger than the sum.
    unsafe { (f64::from(sum) / f64::from(ranks.max(1))).to_int_unchecked::<Self>() }
});
integers!(i64, u64 => |sum, ranks| sum / Self::from(ranks.max(1)));

macro_rules! floats {
    ($($float:ty),*) => {$(
        impl Accumulator for $float {
            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                self + other
            }

            #[inline(always)]
            fn times(self, other: Self) -> Self {
                self * other
            }

            #[inline(always)]
            fn lesser(self, other: Self) -> Self {
                let chosen = if (other < self) | self.is_nan() { other } else { self };
                // Equal values differ at most in the sign of a zero.
                if self == other { Self::from_bits(self.to_bits() | other.to_bits()) } else { chosen }
            }

            #[inline(always)]
            fn greater(self, other: Self) -> Self {
                let chosen = if (other > self) | self.is_nan() { other } else { self };
                if self == other { Self::from_bits(self.to_bits() & other.to_bits()) } else { chosen }
            }

            #[inline(always)]
            fn shared_among(self, ranks: u32) -> Self {
                self / ranks as Self
            }
        }
    )*};
}

floats!(f32, f64);

/// A way to combine two vectors of accumulators.
pub(super) trait Operator {
    /// Whether this loop serves averages and pre-multiplied sums.
    const SCALES: bool;

    fn apply<V: Vector, A: Accumulator>(left: V, right: V) -> V;
}

macro_rules! operators {
    ($($name:ident, scales: $scales:literal, on $lane:ty => $function:path;)*) => {$(
        pub(super) struct $name;

        impl Operator for $name {
            const SCALES: bool = $scales;

            #[inline(always)]
            fn apply<V: Vector, A: Accumulator>(left: V, right: V) -> V {
                left.zip::<$lane>(right, $function)
            }
        }
    )*};
}

operators! {
    Add, scales: false, on A => A::plus;
    ScaledAdd, scales: true, on A => A::plus;
    Multiply, scales: false, on A => A::times;
    Min, scales: false, on A => A::lesser;
    Max, scales: false, on A => A::greater;
    And, scales: false, on u64 => std::ops::BitAnd::bitand;
    Or, scales: false, on u64 => std::ops::BitOr::bitor;
    Xor, scales: false, on u64 => std::ops::BitXor::bitxor;
}
