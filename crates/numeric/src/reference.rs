//! The arithmetic rules, one element at a time, written for plainness and apart from the vector loops.
//!
//! Elements and accumulators are passed as their bits, zero-extended.

use half::{bf16, f16};

use crate::{DType, F8E4M3, F8E4M3Fnuz, F8E5M2, F8E5M2Fnuz, Op};

/// The bits that an element of `dtype` occupies.
#[inline]
pub(crate) fn mask(dtype: DType) -> u64 {
    u64::MAX >> (64 - 8 * dtype.size())
}

/// The accumulator that holds `element`.
#[inline]
pub(crate) fn widen(dtype: DType, element: u64) -> u64 {
    let wide = match dtype {
        DType::F16 => f16::from_bits(element as u16).to_f32(),
        DType::BF16 => bf16::from_bits(element as u16).to_f32(),
        DType::F8E4M3 => F8E4M3::from_bits(element as u8).to_f32(),
        DType::F8E5M2 => F8E5M2::from_bits(element as u8).to_f32(),
        DType::F8E4M3Fnuz => F8E4M3Fnuz::from_bits(element as u8).to_f32(),
        DType::F8E5M2Fnuz => F8E5M2Fnuz::from_bits(element as u8).to_f32(),
        _ => return element,
    };
    wide.to_bits().into()
}

/// The element nearest to `accumulator`.
#[inline]
pub(crate) fn narrow(dtype: DType, accumulator: u64) -> u64 {
    match dtype {
        DType::F16 => f16::from_f32(single(accumulator)).to_bits().into(),
        DType::BF16 => bf16::from_f32(single(accumulator)).to_bits().into(),
        DType::F8E4M3 => F8E4M3::from_f32(single(accumulator)).to_bits().into(),
        DType::F8E5M2 => F8E5M2::from_f32(single(accumulator)).to_bits().into(),
        DType::F8E4M3Fnuz => F8E4M3Fnuz::from_f32(single(accumulator)).to_bits().into(),
        DType::F8E5M2Fnuz => F8E5M2Fnuz::from_f32(single(accumulator)).to_bits().into(),
        _ => accumulator,
    }
}

pub(crate) fn is_nan(dtype: DType, element: u64) -> bool {
    match dtype {
        DType::F64 => f64::from_bits(element).is_nan(),
        _ => dtype.is_float() && single(widen(dtype, element)).is_nan(),
    }
}

/// The accumulator that a rank with this `element` and pre-multiplier contributes.
#[inline]
pub(crate) fn contribution(dtype: DType, op: Op, element: u64, scalar: u64) -> u64 {
    match op {
        Op::PreMulSum => combine(dtype, Op::Product, widen(dtype, element), widen(dtype, scalar)),
        _ => widen(dtype, element),
    }
}

macro_rules! combine_floats {
    ($op:expr, $left:expr, $right:expr) => {{
        let (left, right) = ($left, $right);
        match $op {
            Op::Product => left * right,
            Op::Min | Op::Max if left.is_nan() => right,
            Op::Min | Op::Max if right.is_nan() => left,
            Op::Min => std::cmp::min_by(left, right, |a, b| a.total_cmp(b)),
            Op::Max => std::cmp::max_by(left, right, |a, b| a.total_cmp(b)),
            _ => left + right,
        }
    }};
}

/// Combines two accumulators.
#[inline]
pub(crate) fn combine(dtype: DType, op: Op, left: u64, right: u64) -> u64 {
    if dtype == DType::F64 {
        return combine_floats!(op, f64::from_bits(left), f64::from_bits(right)).to_bits();
    }
    if dtype.is_float() {
        return combine_floats!(op, single(left), single(right)).to_bits().into();
    }
    match op {
        Op::Sum | Op::Average | Op::PreMulSum => left.wrapping_add(right) & mask(dtype),
        Op::Product => left.wrapping_mul(right) & mask(dtype),
        Op::Min => std::cmp::min_by_key(left, right, |&bits| integer(dtype, bits)),
        Op::Max => std::cmp::max_by_key(left, right, |&bits| integer(dtype, bits)),
        Op::And => left & right,
        Op::Or => left | right,
        Op::Xor => left ^ right,
    }
}

/// Combines the accumulators `leaf(first..first + count)` in the canonical order.
///
/// Pairing neighbours and carrying an odd one up puts a whole power of two on the left of every join.
pub(crate) fn canonical(
    dtype: DType,
    op: Op,
    first: usize,
    count: usize,
    leaf: &impl Fn(usize) -> u64,
) -> u64 {
    if count == 1 {
        return leaf(first);
    }
    let half = count.next_power_of_two() / 2;
    let left = canonical(dtype, op, first, half, leaf);
    let right = canonical(dtype, op, first + half, count - half, leaf);
    combine(dtype, op, left, right)
}

/// The element that a complete accumulator becomes.
#[inline]
pub(crate) fn finish(dtype: DType, op: Op, ranks: u32, accumulator: u64) -> u64 {
    match dtype {
        _ if op != Op::Average => narrow(dtype, accumulator),
        DType::F64 => (f64::from_bits(accumulator) / f64::from(ranks)).to_bits(),
        _ if dtype.is_float() => narrow(dtype, (single(accumulator) / ranks as f32).to_bits().into()),
        _ => (integer(dtype, accumulator) / i128::from(ranks)) as u64 & mask(dtype),
    }
}

#[inline]
fn single(bits: u64) -> f32 {
    f32::from_bits(bits as u32)
}

#[inline]
fn integer(dtype: DType, bits: u64) -> i128 {
    let negative = dtype.is_signed() && bits > mask(dtype) / 2;
    i128::from(bits) - if negative { i128::from(mask(dtype)) + 1 } else { 0 }
}
