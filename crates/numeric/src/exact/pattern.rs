//! A choice of test data for one job: every rank's input, and what they reduce to.

use super::recipe::Recipe;
use super::{Values, arbitrary};
use crate::{DType, Op};

/// Every rank's input to one reduction or copy, and the result. Ranks that build it from the same
/// arguments get the same pattern.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pattern {
    pub(super) kind: Kind,
    pub(super) dtype: DType,
    pub(super) op: Op,
    pub(super) ranks: u32,
    pub(super) seed: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Exact,
    Arbitrary,
    Bits,
}

impl Pattern {
    /// Inputs whose reduction is the same in any order, even if each partial result is rounded to the
    /// element type. An average is such a sum, divided once. An element costs the same for any rank count.
    ///
    /// A rank that is left out changes these elements of the result:
    ///
    /// | reduction | elements that change |
    /// | --- | --- |
    /// | integer sum, pre-multiplied sum, product, xor | nearly all: over 99% for 8 bits |
    /// | integer average | most, until `ranks` nears the type's largest value; past it every average is 0 |
    /// | float sum, pre-multiplied sum | all, up to *w* ranks; else at least one in any ⌈`ranks` / *w*⌉ in a row |
    /// | float average | as for the sum, but for a few that round alike |
    /// | float product | at least half, on average |
    /// | and, or | as for a float sum, where *w* is half the type's bits |
    /// | min, max | one in any `ranks` in a row |
    ///
    /// For float sums *w* is 2 in fp8 e5m2, 4 in e4m3, 64 in bfloat16, 512 in float16 and millions beyond.
    ///
    /// # Panics
    ///
    /// If `op` does not support `dtype`, or `ranks` is not from 1 to `i32::MAX`.
    pub fn exact(dtype: DType, op: Op, ranks: usize, seed: u64) -> Self {
        assert!(op.supports(dtype), "the operator {op} is not defined on {dtype}");
        assert!((1..=i32::MAX as usize).contains(&ranks), "a pattern cannot have {ranks} ranks");
        Self { kind: Kind::Exact, dtype, op, ranks: ranks as u32, seed }
    }

    /// Floats that round, with subnormals, infinities, NaN and signed zeros among them, and their reduction
    /// in the canonical order. In that result any NaN matches any NaN, and an element costs time in
    /// proportion to `ranks`. No order can change an integer result, so integers get [`Pattern::exact`].
    ///
    /// # Panics
    ///
    /// As [`Pattern::exact`] does.
    pub fn arbitrary(dtype: DType, op: Op, ranks: usize, seed: u64) -> Self {
        let kind = if dtype.is_float() { Kind::Arbitrary } else { Kind::Exact };
        Self { kind, ..Self::exact(dtype, op, ranks, seed) }
    }

    /// Random bits of the full width, different for every rank: the best and cheapest data for copies.
    ///
    /// It serves any number of ranks. Nothing is combined, so [`Pattern::reduced`] is rank 0's input.
    pub fn bits(dtype: DType, seed: u64) -> Self {
        Self { kind: Kind::Bits, ..Self::exact(dtype, Op::Sum, 1, seed) }
    }

    /// The bits, in the element type, of the scalar that `rank` gives to a pre-multiplied sum.
    pub fn scalar(self, rank: usize) -> u64 {
        match self.kind {
            Kind::Arbitrary => arbitrary::scalar(self, rank),
            Kind::Exact | Kind::Bits => Recipe::scalar(self, rank as u32),
        }
    }

    /// The elements that `rank` contributes.
    ///
    /// # Panics
    ///
    /// If the pattern has no such rank.
    pub fn input(self, rank: usize) -> Values {
        let ranks = if self.kind == Kind::Bits { u32::MAX } else { self.ranks };
        assert!(rank < ranks as usize, "a pattern of {ranks} ranks has no rank {rank}");
        Values::new(self, Some(rank as u32))
    }

    /// The reduction of all ranks' inputs. With one rank and no pre-multiplier it is the input, bit for bit.
    pub fn reduced(self) -> Values {
        if self.ranks == 1 && self.op != Op::PreMulSum { self.input(0) } else { Values::new(self, None) }
    }
}
