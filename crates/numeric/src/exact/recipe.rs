//! Works out, once, the constants from which the host and the device make an exact sequence.

use bytemuck::{Pod, Zeroable};

use super::Pattern;
use super::format::Format;
use super::pattern::Kind;
use super::random::draw;
use super::rules::{Rule, inverse};
use crate::{Op, reference};

/// The argument of the kernels `unisono_fill` and `unisono_check`: `VerifierArgs` in `verifier.cu`.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct KernelArgs {
    pub(super) recipe: Recipe,
    pub(super) first: u64,
    pub(super) address: u64,
    pub(super) count: u64,
    pub(super) result: u64,
}

const _: () = assert!(size_of::<KernelArgs>() == 120, "the kernels take this many bytes");

/// The `rank` of a recipe for the reduction's result.
pub(super) const RESULT: u32 = u32::MAX;

/// One exact sequence. `Recipe` in `verifier_rules.h` has the same layout.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Recipe {
    pub key: u64,
    /// What a term of a sum is multiplied by, so that the rank's scalar cancels.
    pub factor: u64,
    /// The bits that an element's base, and each rank's noise, may have. See `Recipe::term`.
    pub base_mask: u64,
    pub noise_mask: u64,
    /// The place of the greatest value among those that min and max draw from.
    pub last_place: u64,
    pub rule: u32,
    pub dtype: u32,
    pub op: u32,
    pub width: u32,
    /// Both zero for an integer.
    pub mantissa_bits: u32,
    pub bias: i32,
    pub ranks: u32,
    pub rank: u32,
    /// How many ranks are active in each element.
    pub active: u32,
    /// A float sum is scaled by one of `exponents` powers of two.
    pub lowest_exponent: i32,
    pub exponents: u32,
    pub padding: u32,
}

impl Recipe {
    /// For one rank's input or, with no rank, for the result.
    pub fn new(pattern: Pattern, rank: Option<u32>) -> Self {
        let Pattern { kind, dtype, op, ranks, seed } = pattern;
        let format = Format::of(dtype);
        let rule = if kind == Kind::Bits { Rule::Bits } else { Rule::of(dtype, op) };
        let mut recipe = Self {
            key: draw(seed, 0),
            factor: 1,
            rule: rule as u32,
            dtype: dtype as u32,
            op: op as u32,
            width: 8 * dtype.size() as u32,
            mantissa_bits: format.mantissa_bits,
            bias: format.bias,
            ranks,
            rank: rank.unwrap_or(RESULT),
            active: ranks,
            ..Self::default()
        };
        match rule {
            Rule::Bits => recipe.key = draw(recipe.key, recipe.rank.into()),
            Rule::FloatSum => {
                recipe.share_budget(format.mantissa_bits + 1);
                recipe.choose_exponents(format, op);
            }
            // The terms are exponents, and their sum must stay within the type's range either way.
            Rule::FloatProduct => recipe.share_budget(format.lowest_exponent().unsigned_abs().ilog2()),
            Rule::Extreme => {
                recipe.active = 1;
                recipe.last_place = match dtype.is_float() {
                    true => 2 * (format.largest - format.smallest_normal()) + 1,
                    false => reference::mask(dtype),
                };
            }
            Rule::Union => recipe.active = ranks.min(recipe.width / 2),
            Rule::IntegerSum | Rule::IntegerProduct | Rule::Xor => {}
        }
        match rank {
            Some(rank) if op == Op::PreMulSum && dtype.is_float() => {
                let (sign, exponent) = float_scalar(seed, rank);
                recipe.factor = sign as u64;
                recipe.lowest_exponent -= exponent;
            }
            Some(rank) if op == Op::PreMulSum => recipe.factor = inverse(integer_scalar(seed, rank)),
            _ => {}
        }
        recipe
    }

    /// The bits of a rank's pre-multiplier.
    pub fn scalar(pattern: Pattern, rank: u32) -> u64 {
        if pattern.dtype.is_float() {
            let (sign, exponent) = float_scalar(pattern.seed, rank);
            Self::new(pattern, None).float(sign, exponent)
        } else {
            integer_scalar(pattern.seed, rank) & reference::mask(pattern.dtype)
        }
    }

    /// Sizes the terms so that their magnitudes add up to less than `2^bits`.
    fn share_budget(&mut self, bits: u32) {
        // A term needs two bits to differ from its neighbours, so narrow types take turns among many ranks.
        self.active = u64::from(self.ranks).min(1 << (bits - 2)) as u32;
        let half_share = (1u64 << (bits - 1)) / u64::from(self.active).next_power_of_two();
        self.base_mask = half_share - 1;
        self.noise_mask = (half_share - 1) & !1 | 2;
    }

    /// Keeps every input and every partial sum normal and finite, and averages too where there is room.
    fn choose_exponents(&mut self, format: Format, op: Op) {
        let margin = i32::from(op == Op::PreMulSum);
        let highest = format.highest_exponent() - format.mantissa_bits as i32 - 1 - margin;
        let divided = if op == Op::Average { self.ranks.next_power_of_two().ilog2() as i32 } else { 0 };
        self.lowest_exponent = (format.lowest_exponent() + margin + divided).min(highest);
        self.exponents = (highest - self.lowest_exponent + 1) as u32;
    }
}

/// A sign and a power of two: never 1, and never the same as a neighbouring rank's.
fn float_scalar(seed: u64, rank: u32) -> (i64, i32) {
    [(1, 1), (-1, -1), (-1, 0), (1, -1), (-1, 1)][(draw(seed, 1) % 5 + u64::from(rank)) as usize % 5]
}

/// Odd, so that it has an inverse, and never 1 in any width.
fn integer_scalar(seed: u64, rank: u32) -> u64 {
    draw(draw(seed, 1), rank.into()) | 3
}
