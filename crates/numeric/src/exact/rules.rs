//! Makes one element of an exact input or result. `verifier_rules.h` does the same on a device.
//!
//! Two ideas make a result cost no more than an input. Inputs **telescope**: rank `r` holds the difference
//! (or quotient) of random **links** `r + 1` and `r`, so that only the end links survive the reduction.
//! And where a type has no room for every rank, a window of **active** ranks moves along from element to
//! element. A rank's **position** counts from the window's start.

use super::random::{below, draw};
use super::recipe::{RESULT, Recipe};
use crate::{DType, Op, loops, reference};

#[derive(Clone, Copy)]
#[repr(u32)]
pub(super) enum Rule {
    Bits,
    IntegerSum,
    IntegerProduct,
    Xor,
    Union,
    Extreme,
    FloatSum,
    FloatProduct,
}

impl Rule {
    const ALL: [Self; 8] = {
        use Rule::*;
        [Bits, IntegerSum, IntegerProduct, Xor, Union, Extreme, FloatSum, FloatProduct]
    };

    pub fn of(dtype: DType, op: Op) -> Self {
        match op {
            Op::Sum | Op::Average | Op::PreMulSum if dtype.is_float() => Self::FloatSum,
            Op::Sum | Op::Average | Op::PreMulSum => Self::IntegerSum,
            Op::Product if dtype.is_float() => Self::FloatProduct,
            Op::Product => Self::IntegerProduct,
            Op::Min | Op::Max => Self::Extreme,
            Op::And | Op::Or => Self::Union,
            Op::Xor => Self::Xor,
        }
    }
}

/// The counter of an element's second random word, which no link has.
const SPARE: u64 = 1 << 32;

/// What a rule knows of one element.
#[derive(Clone, Copy)]
struct Site {
    /// Random, and the same for every rank.
    key: u64,
    /// The positions to combine: one for an input, and all for the result.
    from: u32,
    to: u32,
}

impl Site {
    #[inline(always)]
    fn link(self, position: u32) -> u64 {
        draw(self.key, position.into())
    }
}

impl Recipe {
    /// Makes the elements from index `first` on. Bits above the type's width mean nothing.
    pub fn generate(self, first: u64, elements: &mut [u64]) {
        // Each element briefly holds its position, so that the rules' loops are plain enough to vectorise.
        self.write_positions(first, elements);
        loops::with_wide_vectors(
            #[inline(always)]
            || match Rule::ALL[self.rule as usize] {
                Rule::Bits => self.apply(Rule::Bits, first, elements),
                Rule::IntegerSum => self.apply(Rule::IntegerSum, first, elements),
                Rule::IntegerProduct => self.apply(Rule::IntegerProduct, first, elements),
                Rule::Xor => self.apply(Rule::Xor, first, elements),
                Rule::Union => self.apply(Rule::Union, first, elements),
                Rule::Extreme => self.apply(Rule::Extreme, first, elements),
                Rule::FloatSum => self.apply(Rule::FloatSum, first, elements),
                Rule::FloatProduct => self.apply(Rule::FloatProduct, first, elements),
            },
        );
        if self.rank == RESULT && self.op == Op::Average as u32 {
            let dtype = DType::ALL[self.dtype as usize];
            for element in elements {
                let sum = reference::widen(dtype, *element & reference::mask(dtype));
                *element = reference::finish(dtype, Op::Average, self.ranks, sum);
            }
        }
    }

    /// Replaces positions by elements. It is inlined with a constant `rule`, to give each rule its own loop.
    #[inline(always)]
    fn apply(self, rule: Rule, first: u64, elements: &mut [u64]) {
        let span = if self.rank == RESULT { self.ranks } else { 1 };
        for (offset, element) in elements.iter_mut().enumerate() {
            let (key, from) = (draw(self.key, first.wrapping_add(offset as u64)), *element as u32);
            let site = Site { key, from, to: from + span };
            *element = match rule {
                Rule::Bits => key,
                Rule::IntegerSum => self.integer_sum(site),
                Rule::IntegerProduct => integer_product(site),
                Rule::Xor => site.link(site.to) ^ site.link(site.from),
                Rule::Union => self.union(site),
                Rule::Extreme => self.extreme(site),
                Rule::FloatSum => self.float_sum(site),
                Rule::FloatProduct => self.float_product(site),
            };
        }
    }

    fn write_positions(&self, first: u64, positions: &mut [u64]) {
        let (rank, ranks, active) = (u64::from(self.rank), u64::from(self.ranks), u64::from(self.active));
        if self.rank == RESULT {
            positions.fill(0);
        } else if active == ranks {
            positions.fill(rank);
        } else {
            let mut start = first % ranks * active % ranks;
            for position in positions {
                *position = if rank < start { rank + ranks - start } else { rank - start };
                start = if start + active < ranks { start + active } else { start + active - ranks };
            }
        }
    }

    #[inline(always)]
    fn integer_sum(&self, site: Site) -> u64 {
        site.link(site.to).wrapping_sub(site.link(site.from)).wrapping_mul(self.factor)
    }

    /// Or, and by complement and. Each active rank has a bit that no other sets. The first also has all the
    /// result's other bits, of which the rest have a random part.
    #[inline(always)]
    fn union(&self, site: Site) -> u64 {
        let shift = below(draw(site.key, SPARE), u64::from(self.width / 2 + 1));
        let owned_before = |position: u32| ((1u64 << position.min(self.active)) - 1) << shift;
        let common = site.key & !owned_before(self.ranks);
        let share = if site.from == 0 { common } else { common & site.link(site.from) };
        let bits = share | (owned_before(site.to) ^ owned_before(site.from));
        if self.op == Op::And as u32 { !bits } else { bits }
    }

    /// Min, and by reflection max. The one active rank holds the result, and the others anything beyond it.
    #[inline(always)]
    fn extreme(&self, site: Site) -> u64 {
        let mut place = below(site.key, self.last_place);
        if site.from != 0 {
            place += 1 + below(site.link(site.from), self.last_place - place);
        }
        if self.op == Op::Max as u32 {
            place = self.last_place - place;
        }
        let (sign, first_positive) = (self.sign_bit(), self.last_place / 2 + 1);
        if self.mantissa_bits == 0 {
            return if DType::ALL[self.dtype as usize].is_signed() { place ^ sign } else { place };
        }
        let signed =
            if place < first_positive { sign | (first_positive - 1 - place) } else { place - first_positive };
        signed + (1 << self.mantissa_bits)
    }

    /// The sum of small integers, one for each active rank: an odd base plus a difference of even noise.
    /// None is zero, so each one matters.
    #[inline(always)]
    fn term(&self, site: Site) -> i64 {
        let (from, to) = (site.from.min(self.active), site.to.min(self.active));
        let noise = |position| (site.link(position) & self.noise_mask) as i64;
        let base = (site.key & self.base_mask | 1) as i64;
        let sum = i64::from(to - from) * base + noise(to) - noise(from);
        sum * (site.key as i64 >> 63 | 1)
    }

    #[inline(always)]
    fn float_sum(&self, site: Site) -> u64 {
        let exponent = self.lowest_exponent + below(draw(site.key, SPARE), self.exponents.into()) as i32;
        self.float(self.term(site) * self.factor as i64, exponent)
    }

    /// Every rank has a sign, each active rank a power of two, and the first two a share of the mantissa.
    #[inline(always)]
    fn float_product(&self, site: Site) -> u64 {
        let spare = draw(site.key, SPARE);
        let (mut significand, mut exponent) = (1, self.term(site) as i32);
        for position in site.from..site.to.min(2) {
            let bits = (self.mantissa_bits - position) / 2;
            significand *= (1 << bits | spare >> (32 * position) & ((1 << bits) - 1)) as i64;
            exponent -= bits as i32;
        }
        let negative = (site.link(site.to) ^ site.link(site.from)) >> 63 == 1;
        self.float(if negative { -significand } else { significand }, exponent)
    }

    /// The bits of `integer * 2^exponent`, which must be zero or normal, and need no rounding.
    #[inline(always)]
    pub fn float(&self, integer: i64, exponent: i32) -> u64 {
        if integer == 0 {
            return 0;
        }
        let fields = (integer.abs() as f64).to_bits() >> (52 - self.mantissa_bits);
        let rebias = i64::from(exponent + self.bias - 1023) << self.mantissa_bits;
        fields.wrapping_add_signed(rebias) | (u64::from(integer < 0) * self.sign_bit())
    }

    #[inline(always)]
    fn sign_bit(&self) -> u64 {
        1 << (self.width - 1)
    }
}

#[inline(always)]
fn integer_product(site: Site) -> u64 {
    (site.link(site.to) | 1).wrapping_mul(inverse(site.link(site.from) | 1))
}

/// The inverse of an odd number modulo 2^64. Five bits start right, and each Newton step doubles them.
#[inline(always)]
pub(super) fn inverse(odd: u64) -> u64 {
    let step = |guess: u64, _| guess.wrapping_mul(2u64.wrapping_sub(odd.wrapping_mul(guess)));
    (0..4).fold(odd.wrapping_mul(3) ^ 2, step)
}
