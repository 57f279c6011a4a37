//! The fields and the range of each float type.

use crate::DType;

#[derive(Clone, Copy, Default)]
pub(super) struct Format {
    pub mantissa_bits: u32,
    pub bias: i32,
    /// The bits of the largest finite value.
    pub largest: u64,
}

impl Format {
    /// All zero for an integer type.
    pub fn of(dtype: DType) -> Self {
        let (mantissa_bits, bias, largest) = match dtype {
            DType::F16 => (10, 15, 0x7bff),
            DType::BF16 => (7, 127, 0x7f7f),
            DType::F32 => (23, 127, f32::MAX.to_bits().into()),
            DType::F64 => (52, 1023, f64::MAX.to_bits()),
            DType::F8E4M3 => (3, 7, 0x7e),
            DType::F8E5M2 => (2, 15, 0x7b),
            DType::F8E4M3Fnuz => (3, 8, 0x7f),
            DType::F8E5M2Fnuz => (2, 16, 0x7f),
            _ => return Self::default(),
        };
        Self { mantissa_bits, bias, largest }
    }

    /// The bits of the smallest normal value.
    pub fn smallest_normal(self) -> u64 {
        1 << self.mantissa_bits
    }

    /// The exponent of the smallest normal value.
    pub fn lowest_exponent(self) -> i32 {
        1 - self.bias
    }

    /// The exponent of the largest finite value.
    pub fn highest_exponent(self) -> i32 {
        (self.largest >> self.mantissa_bits) as i32 - self.bias
    }
}
