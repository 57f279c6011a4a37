//! The element types, as values.

use std::fmt;
use std::str::FromStr;

use crate::names::{self, UnknownName};

/// The type of a buffer's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u8)]
#[non_exhaustive]
pub enum DType {
    /// Signed 8-bit integer.
    I8,
    /// Unsigned 8-bit integer.
    U8,
    /// Signed 16-bit integer.
    I16,
    /// Unsigned 16-bit integer.
    U16,
    /// Signed 32-bit integer.
    I32,
    /// Unsigned 32-bit integer.
    U32,
    /// Signed 64-bit integer.
    I64,
    /// Unsigned 64-bit integer.
    U64,
    /// IEEE 754 half precision.
    F16,
    /// bfloat16, the upper half of a float32.
    BF16,
    /// IEEE 754 single precision.
    F32,
    /// IEEE 754 double precision.
    F64,
    /// OCP 8-bit float with 4 exponent bits and no infinities.
    F8E4M3,
    /// OCP 8-bit float with 5 exponent bits.
    F8E5M2,
    /// The 8-bit float with 4 exponent bits of AMD's gfx942, with one NaN and neither infinities nor -0.
    F8E4M3Fnuz,
    /// The same with 5 exponent bits.
    F8E5M2Fnuz,
}

impl DType {
    /// Every type, in the order of their numbers.
    pub const ALL: &[Self] = {
        use DType::*;
        &[I8, U8, I16, U16, I32, U32, I64, U64, F16, BF16, F32, F64, F8E4M3, F8E5M2, F8E4M3Fnuz, F8E5M2Fnuz]
    };

    /// The bytes in one element.
    #[inline]
    pub const fn size(self) -> usize {
        match self {
            Self::I8 | Self::U8 | Self::F8E4M3 | Self::F8E5M2 | Self::F8E4M3Fnuz | Self::F8E5M2Fnuz => 1,
            Self::I16 | Self::U16 | Self::F16 | Self::BF16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 => 8,
        }
    }

    /// The bytes in one partial result: narrow floats accumulate in float32, every other type in itself.
    #[inline]
    pub const fn accumulator_size(self) -> usize {
        if self.is_float() && self.size() < 4 { 4 } else { self.size() }
    }

    /// Whether this is a floating-point type.
    #[inline]
    pub const fn is_float(self) -> bool {
        self as u8 >= Self::F16 as u8
    }

    /// Whether the type has negative values, as every float does.
    #[inline]
    pub const fn is_signed(self) -> bool {
        !matches!(self, Self::U8 | Self::U16 | Self::U32 | Self::U64)
    }

    /// The 8-bit float with the same fields in the FNUZ encoding, or else in OCP's. Other types stay as they are.
    #[doc(hidden)]
    #[inline]
    pub const fn with_fp8(self, fnuz: bool) -> Self {
        match (self, fnuz) {
            (Self::F8E4M3, true) => Self::F8E4M3Fnuz,
            (Self::F8E5M2, true) => Self::F8E5M2Fnuz,
            (Self::F8E4M3Fnuz, false) => Self::F8E4M3,
            (Self::F8E5M2Fnuz, false) => Self::F8E5M2,
            _ => self,
        }
    }

    /// The printed name, then its aliases.
    fn spellings(self) -> &'static [&'static str] {
        match self {
            Self::I8 => &["int8", "i8", "char"],
            Self::U8 => &["uint8", "u8", "byte"],
            Self::I16 => &["int16", "i16", "short"],
            Self::U16 => &["uint16", "u16", "ushort"],
            Self::I32 => &["int32", "i32", "int"],
            Self::U32 => &["uint32", "u32", "uint"],
            Self::I64 => &["int64", "i64", "long"],
            Self::U64 => &["uint64", "u64", "ulong"],
            Self::F16 => &["float16", "f16", "fp16", "half"],
            Self::BF16 => &["bfloat16", "bf16"],
            Self::F32 => &["float32", "f32", "fp32", "float"],
            Self::F64 => &["float64", "f64", "fp64", "double"],
            Self::F8E4M3 => &["fp8e4m3", "f8e4m3", "e4m3", "fp8_e4m3", "float8_e4m3", "float8_e4m3fn"],
            Self::F8E5M2 => &["fp8e5m2", "f8e5m2", "e5m2", "fp8_e5m2", "float8_e5m2"],
            Self::F8E4M3Fnuz => &["fp8e4m3fnuz", "f8e4m3fnuz", "e4m3fnuz", "float8_e4m3fnuz"],
            Self::F8E5M2Fnuz => &["fp8e5m2fnuz", "f8e5m2fnuz", "e5m2fnuz", "float8_e5m2fnuz"],
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.spellings()[0])
    }
}

impl FromStr for DType {
    type Err = UnknownName;

    fn from_str(text: &str) -> Result<Self, UnknownName> {
        names::parse(text, "element type", Self::ALL, Self::spellings)
    }
}
