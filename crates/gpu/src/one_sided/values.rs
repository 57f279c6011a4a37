//! What the shared operations mean on the host, for words that are held as their bits.

use std::cmp::Ordering;
use std::fmt;
use std::str::FromStr;

use unisono_numeric::DType;

use super::layout::{Atomic, Backend, Compare};

/// A number of any type that a wait can watch.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Number {
    /// Any integer.
    Integer(i128),
    /// A float of 32 or 64 bits.
    Real(f64),
}

impl Number {
    /// Reads the low bits of `bits` as a `dtype`.
    #[inline]
    pub fn new(dtype: DType, bits: u64) -> Self {
        let unused = 64 - 8 * dtype.size();
        match dtype {
            DType::F32 => Self::Real(f32::from_bits(bits as u32).into()),
            DType::F64 => Self::Real(f64::from_bits(bits)),
            _ if dtype.is_signed() => Self::Integer((((bits << unused) as i64) >> unused).into()),
            _ => Self::Integer((bits << unused >> unused).into()),
        }
    }
}

impl fmt::Display for Number {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Integer(value) => value.fmt(formatter),
            Self::Real(value) => value.fmt(formatter),
        }
    }
}

impl Compare {
    /// Whether `seen` stands in this relation to `expected`.
    #[inline]
    pub fn holds<T: PartialOrd>(self, seen: T, expected: T) -> bool {
        let order = seen.partial_cmp(&expected);
        match self {
            Self::Equal => order == Some(Ordering::Equal),
            Self::NotEqual => order != Some(Ordering::Equal),
            Self::Greater => order.is_some_and(Ordering::is_gt),
            Self::AtLeast => order.is_some_and(Ordering::is_ge),
            Self::Less => order.is_some_and(Ordering::is_lt),
            Self::AtMost => order.is_some_and(Ordering::is_le),
        }
    }
}

impl fmt::Display for Compare {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(["==", "!=", ">", ">=", "<", "<="][*self as usize])
    }
}

impl Atomic {
    /// What a word that holds `old` becomes, or `None` if it is not written.
    pub(crate) fn apply(self, old: u64, value: u64, expected: u64) -> Option<u64> {
        match self {
            Self::Fetch => None,
            Self::Set | Self::Swap => Some(value),
            Self::CompareSwap => (old == expected).then_some(value),
            Self::Add => Some(old.wrapping_add(value)),
            Self::And => Some(old & value),
            Self::Or => Some(old | value),
            Self::Xor => Some(old ^ value),
        }
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(["ipc", "ro", "gda"][*self as usize])
    }
}

impl FromStr for Backend {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_named = |backend: &Self| backend.to_string().eq_ignore_ascii_case(text.trim());
        let found = [Self::Ipc, Self::Ro, Self::Gda].into_iter().find(is_named);
        found.ok_or_else(|| format!("{text:?} is no back end; choose ipc or ro"))
    }
}
