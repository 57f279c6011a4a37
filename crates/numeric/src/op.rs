//! The reduction operators, as values.

use std::fmt;
use std::str::FromStr;

use crate::DType;
use crate::names::{self, UnknownName};

/// How a reduction combines the ranks' elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u8)]
#[non_exhaustive]
pub enum Op {
    /// The sum. Integers wrap.
    Sum,
    /// The product. Integers wrap.
    Product,
    /// The least element. NaN is ignored unless every element is NaN, and -0 is below +0.
    Min,
    /// The greatest element. NaN is ignored unless every element is NaN, and +0 is above -0.
    Max,
    /// The sum divided by the rank count, toward zero for integers.
    Average,
    /// The sum, after each rank's elements are multiplied by that rank's scalar.
    PreMulSum,
    /// Bitwise and, on integers.
    And,
    /// Bitwise or, on integers.
    Or,
    /// Bitwise exclusive or, on integers.
    Xor,
}

impl Op {
    /// Every operator, in the order of their numbers.
    pub const ALL: &[Self] = {
        use Op::*;
        &[Sum, Product, Min, Max, Average, PreMulSum, And, Or, Xor]
    };

    /// Whether the operator is defined on `dtype`: the bitwise ones need integers.
    #[inline]
    pub const fn supports(self, dtype: DType) -> bool {
        !(dtype.is_float() && matches!(self, Self::And | Self::Or | Self::Xor))
    }

    /// The printed name, then its aliases.
    fn spellings(self) -> &'static [&'static str] {
        match self {
            Self::Sum => &["sum", "add"],
            Self::Product => &["prod", "product", "mul"],
            Self::Min => &["min", "minimum"],
            Self::Max => &["max", "maximum"],
            Self::Average => &["avg", "average", "mean"],
            Self::PreMulSum => &["premulsum", "mulsum", "premul_sum"],
            Self::And => &["and", "band"],
            Self::Or => &["or", "bor"],
            Self::Xor => &["xor", "bxor"],
        }
    }
}

impl fmt::Display for Op {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.spellings()[0])
    }
}

impl FromStr for Op {
    type Err = UnknownName;

    fn from_str(text: &str) -> Result<Self, UnknownName> {
        names::parse(text, "operator", Self::ALL, Self::spellings)
    }
}
