//! Says how kernels are to apply an operator to a type.

use unisono_numeric::{DType, Op};

use crate::layout::{Arithmetic, Finish, Fold, Format};

pub fn format(dtype: DType) -> Format {
    match (dtype.with_fp8(false), dtype.size()) {
        (DType::F32, _) => Format::F32,
        (DType::BF16, _) => Format::BF16,
        (DType::F16, _) => Format::F16,
        (DType::F64, _) => Format::F64,
        (DType::F8E4M3, _) => Format::E4M3,
        (DType::F8E5M2, _) => Format::E5M2,
        (_, 1) => Format::I8,
        (_, 2) => Format::I16,
        (_, 4) => Format::I32,
        _ => Format::I64,
    }
}

/// The type in which partial results of `dtype` travel.
pub fn accumulator(dtype: DType) -> DType {
    if dtype.accumulator_size() > dtype.size() { DType::F32 } else { dtype }
}

fn one(dtype: DType) -> u64 {
    match dtype {
        DType::F64 => 1f64.to_bits(),
        DType::F32 => 1f32.to_bits().into(),
        DType::BF16 => 0x3f80,
        DType::F16 => 0x3c00,
        DType::F8E4M3 => 0x38,
        DType::F8E5M2 => 0x3c,
        DType::F8E4M3Fnuz | DType::F8E5M2Fnuz => 0x40,
        _ => 1,
    }
}

pub fn of(dtype: DType, op: Op, ranks: usize) -> Arithmetic {
    let bits = 8 * dtype.size();
    let (all, top) = (u64::MAX >> (64 - bits), 1 << (bits - 1));
    let (is_float, is_fnuz) = (dtype.is_float(), dtype != dtype.with_fp8(false));
    let is_signed = matches!(dtype, DType::I8 | DType::I16 | DType::I32 | DType::I64);
    let (nan, sign) = (if is_fnuz { top } else { all }, if is_signed { top } else { 0 });
    let (fold, identity, flip) = match op {
        Op::Product => (Fold::Multiply, one(dtype), 0),
        Op::Min if is_float => (Fold::Least, nan, 0),
        Op::Max if is_float => (Fold::Least, nan, top),
        Op::Min => (Fold::Least, all ^ sign, sign),
        Op::Max => (Fold::Least, sign, all ^ sign),
        Op::And => (Fold::And, all, 0),
        Op::Or => (Fold::And, 0, all),
        Op::Xor => (Fold::Xor, 0, 0),
        // -0 keeps a -0, where there is one.
        _ => (Fold::Add, if is_float && !is_fnuz { top } else { 0 }, 0),
    };
    let finish = match op {
        Op::Average if is_float && ranks.is_power_of_two() => Finish::Scale,
        Op::Average => Finish::Divide,
        _ => Finish::Nothing,
    };
    let inverse = match (is_float, bits) {
        (true, 64) => (1.0 / ranks as f64).to_bits(),
        (true, _) => (1.0 / ranks as f32).to_bits().into(),
        (false, 64) => u64::MAX / ranks as u64,
        (false, _) => u64::from(u32::MAX) / ranks as u64,
    };
    let repeated = |element: u64| element * (u64::MAX / all);
    Arithmetic {
        identity: repeated(identity),
        flip: repeated(flip),
        inverse,
        divisor: ranks as u16,
        format: format(dtype) as u8,
        fold: fold as u8,
        finish: finish as u8,
        weighs: (op == Op::PreMulSum).into(),
        is_signed: is_signed.into(),
        element_bytes: dtype.size() as u8,
    }
}
