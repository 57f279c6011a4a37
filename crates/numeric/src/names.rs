//! Reads the name of a type or an operator, however it is spelled.

use std::fmt::Display;

/// The text given is not the name of any [`DType`](crate::DType) or [`Op`](crate::Op).
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("unknown {kind} {given:?}; use one of {valid}")]
pub struct UnknownName {
    kind: &'static str,
    given: String,
    valid: String,
}

/// Finds the choice that has `text` among its `spellings`, ignoring letter case and surrounding spaces.
pub(crate) fn parse<T: Copy + Display>(
    text: &str,
    kind: &'static str,
    choices: &[T],
    spellings: fn(T) -> &'static [&'static str],
) -> Result<T, UnknownName> {
    let given = text.trim();
    let matches = |choice: &T| spellings(*choice).iter().any(|name| name.eq_ignore_ascii_case(given));
    choices.iter().copied().find(matches).ok_or_else(|| UnknownName {
        kind,
        given: given.to_owned(),
        valid: choices.iter().map(T::to_string).collect::<Vec<_>>().join(", "),
    })
}

#[cfg(test)]
mod tests {
    use crate::{DType, Op};

    #[test]
    fn printed_names_read_back_in_any_case() {
        for &dtype in DType::ALL {
            assert_eq!(format!(" {dtype}\t").to_uppercase().parse(), Ok(dtype));
        }
        for &op in Op::ALL {
            assert_eq!(format!(" {op}\t").to_uppercase().parse(), Ok(op));
        }
    }

    #[test]
    fn the_spellings_of_nccl_tests_are_understood() {
        assert_eq!("half".parse(), Ok(DType::F16));
        assert_eq!("float".parse(), Ok(DType::F32));
        assert_eq!("double".parse(), Ok(DType::F64));
        assert_eq!("f8e4m3".parse(), Ok(DType::F8E4M3));
        assert_eq!("mulsum".parse(), Ok(Op::PreMulSum));
    }

    #[test]
    fn an_unknown_name_lists_the_valid_ones() {
        assert_eq!(
            "median".parse::<Op>().unwrap_err().to_string(),
            "unknown operator \"median\"; use one of sum, prod, min, max, avg, premulsum, and, or, xor"
        );
    }
}
