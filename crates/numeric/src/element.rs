//! The Rust types that a buffer can hold.

use std::cmp::Ordering;
use std::fmt;

use bytemuck::{Pod, Zeroable};
use half::{bf16, f16};

use crate::{DType, minifloat};

/// A Rust type that stands for one [`DType`]. It cannot be implemented outside this library.
pub trait Element: Pod + Send + Sync + PartialEq + fmt::Debug + sealed::Sealed {
    /// The type, as a value.
    const DTYPE: DType;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! elements {
    ($($element:ty => $dtype:ident),*) => {$(
        impl sealed::Sealed for $element {}

        impl Element for $element {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}

elements! {
    i8 => I8, u8 => U8, i16 => I16, u16 => U16, i32 => I32, u32 => U32, i64 => I64, u64 => U64,
    f16 => F16, bf16 => BF16, f32 => F32, f64 => F64, F8E4M3 => F8E4M3, F8E5M2 => F8E5M2,
    F8E4M3Fnuz => F8E4M3Fnuz, F8E5M2Fnuz => F8E5M2Fnuz
}

macro_rules! float8 {
    ($(#[$doc:meta])* $name:ident, $format:expr) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Default, Pod, Zeroable)]
        #[repr(transparent)]
        pub struct $name(u8);

        impl $name {
            /// Rounds to nearest even. Anything too large, infinity included, saturates; NaN stays NaN.
            #[inline]
            pub fn from_f32(value: f32) -> Self {
                Self($format.narrow(value) as u8)
            }

            /// The same value, exactly.
            #[inline]
            pub fn to_f32(self) -> f32 {
                $format.widen(self.0.into())
            }

            /// The value that `bits` encodes.
            #[inline]
            pub const fn from_bits(bits: u8) -> Self {
                Self(bits)
            }

            /// The value's encoding.
            #[inline]
            pub const fn to_bits(self) -> u8 {
                self.0
            }
        }

        impl PartialEq for $name {
            fn eq(&self, other: &Self) -> bool {
                self.to_f32() == other.to_f32()
            }
        }

        impl PartialOrd for $name {
            fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
                self.to_f32().partial_cmp(&other.to_f32())
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Debug::fmt(&self.to_f32(), formatter)
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(&self.to_f32(), formatter)
            }
        }
    };
}

float8! {
    /// An OCP 8-bit float with 4 exponent bits and 3 mantissa bits. It reaches 448 and has no infinities.
    F8E4M3, minifloat::E4M3
}

float8! {
    /// An OCP 8-bit float with 5 exponent bits and 2 mantissa bits. It reaches 57,344.
    F8E5M2, minifloat::E5M2
}

float8! {
    /// The 8-bit float with 4 exponent bits of AMD's gfx942. It reaches 240, and has neither infinities nor -0.
    F8E4M3Fnuz, minifloat::E4M3_FNUZ
}

float8! {
    /// The 8-bit float with 5 exponent bits of AMD's gfx942. It reaches 57,344, and has neither infinities nor -0.
    F8E5M2Fnuz, minifloat::E5M2_FNUZ
}
