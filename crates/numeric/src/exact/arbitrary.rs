//! Makes floats that round, overflow and cancel, and reduces them by the scalar reference.

use super::Pattern;
use super::format::Format;
use super::random::{below, draw};
use crate::{Op, reference};

/// Makes the elements, from index `first` on, of one rank's input or, with no rank, of the result.
pub(super) fn generate(pattern: Pattern, rank: Option<u32>, first: u64, elements: &mut [u64]) {
    let Pattern { dtype, op, ranks, seed, .. } = pattern;
    let floats = Floats::new(pattern);
    for (offset, element) in elements.iter_mut().enumerate() {
        let key = draw(draw(seed, 0), first.wrapping_add(offset as u64));
        let leaf = |rank| {
            let scalar = if op == Op::PreMulSum { scalar(pattern, rank) } else { 0 };
            reference::contribution(dtype, op, floats.input(key, rank), scalar)
        };
        *element = match rank {
            Some(rank) => floats.input(key, rank as usize),
            None => {
                reference::finish(dtype, op, ranks, reference::canonical(dtype, op, 0, ranks as usize, &leaf))
            }
        };
    }
}

/// A pre-multiplier of either sign, from a half to two, with a full mantissa.
pub(super) fn scalar(pattern: Pattern, rank: usize) -> u64 {
    Floats::new(pattern).near_one(draw(draw(pattern.seed, 1), rank as u64))
}

struct Floats {
    pattern: Pattern,
    format: Format,
    sign_bit: u64,
}

impl Floats {
    fn new(pattern: Pattern) -> Self {
        Self { pattern, format: Format::of(pattern.dtype), sign_bit: 1 << (8 * pattern.dtype.size() - 1) }
    }

    /// The element's `key` picks one theme for all ranks. Special values drawn by each rank alone would turn
    /// nearly every result of many ranks into NaN.
    fn input(&self, key: u64, rank: usize) -> u64 {
        let own = draw(key, rank as u64);
        let spread = draw(own, 0);
        let top = self.format.highest_exponent() + self.format.bias;
        match key % 16 {
            0 => own & self.sign_bit,
            1 => self.special(own, spread),
            2 if below(key, self.pattern.ranks.into()) == rank as u64 => self.special(own, spread),
            3 => own & reference::mask(self.pattern.dtype),
            4 => self.with_exponent_field(own, (spread % 2) as i32),
            _ if self.pattern.op == Op::Product => self.near_one(own),
            5..=8 => self.cancelling(key, rank as u64, top),
            _ => self.with_exponent_field(own, below(key, top as u64) as i32 + 1 - below(spread, 4) as i32),
        }
    }

    /// Two ranks hold opposite large values, and the rest tiny ones. Narrow floats add up in float32, where
    /// little else shows the order.
    fn cancelling(&self, key: u64, rank: u64, top: i32) -> u64 {
        let ranks = u64::from(self.pattern.ranks);
        let positive = below(key, ranks);
        let negative = (positive + 1 + below(key << 16, ranks - 1)) % ranks;
        let large = self.with_exponent_field(key >> 4, top - 1) & !self.sign_bit;
        let own = draw(key, rank);
        match rank {
            _ if rank == positive => large,
            _ if rank == negative => large | self.sign_bit,
            _ => self.with_exponent_field(own, top - 20 - below(draw(own, 0), 10) as i32),
        }
    }

    fn near_one(&self, random: u64) -> u64 {
        self.with_exponent_field(random, self.format.bias - (random >> 62 & 1) as i32)
    }

    /// Takes the sign and the mantissa from `random`. A field of 0 or less gives a subnormal.
    fn with_exponent_field(&self, random: u64, field: i32) -> u64 {
        let magnitude =
            (field.max(0) as u64) << self.format.mantissa_bits | random & (self.format.smallest_normal() - 1);
        random & self.sign_bit | magnitude.min(self.format.largest)
    }

    fn special(&self, sign: u64, choice: u64) -> u64 {
        let Format { largest, .. } = self.format;
        // Past the largest value lie infinity, if the type has one, and then the NaNs.
        let nan = self.sign_bit - 1;
        let magnitudes =
            [0, 1, self.format.smallest_normal(), largest, largest + 1, nan.min(largest + 2), nan];
        sign & self.sign_bit | magnitudes[below(choice, magnitudes.len() as u64) as usize]
    }
}
