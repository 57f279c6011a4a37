//! Describes a call whose arguments have not been checked.

use std::fmt;

use unisono_numeric::norm::Norm;
use unisono_plan::Direction;

use super::{PlanName, RmsNorm};
use crate::{Collective, DType, Op};

/// A collective, a send or a receive. It only describes one, so making it is safe.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Call {
    pub(super) kind: Kind,
    pub(super) input: u64,
    pub(super) output: u64,
    pub(super) count: usize,
    pub(super) dtype: DType,
    pub(super) op: Op,
    pub(super) scalar: Scalar,
    pub(super) root: usize,
    pub(super) plan: Option<PlanName>,
    pub(super) norm: Option<Norm>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Collective(Collective),
    Transfer(Direction, usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Scalar {
    Missing,
    Bits(u64),
    At(u64),
}

impl Call {
    /// A collective on parts of `count` elements, at first with [`Op::Sum`] and root 0.
    ///
    /// The input of a reduce-scatter, an all-to-all or a scatter has a part for each rank, as does the output of an
    /// all-gather, an all-to-all or a gather. Other buffers have one part, and one that this rank does not use may
    /// be null. The call is in place if the buffers coincide, or if the shorter is this rank's part of the longer.
    #[inline]
    pub fn collective(
        collective: Collective,
        input: *const u8,
        output: *mut u8,
        count: usize,
        dtype: DType,
    ) -> Self {
        Self::new(Kind::Collective(collective), input as u64, output as u64, count, dtype)
    }

    /// A send of `count` elements. One of count 0 is still matched with a receive, and may be null.
    #[inline]
    pub fn send(input: *const u8, count: usize, dtype: DType, peer: usize) -> Self {
        Self::new(Kind::Transfer(Direction::Send, peer), input as u64, 0, count, dtype)
    }

    /// A receive of exactly `count` elements.
    #[inline]
    pub fn receive(output: *mut u8, count: usize, dtype: DType, peer: usize) -> Self {
        Self::new(Kind::Transfer(Direction::Receive, peer), 0, output as u64, count, dtype)
    }

    #[inline]
    fn new(kind: Kind, input: u64, output: u64, count: usize, dtype: DType) -> Self {
        Self {
            kind,
            input,
            output,
            count,
            dtype,
            op: Op::Sum,
            scalar: Scalar::Missing,
            root: 0,
            plan: None,
            norm: None,
        }
    }

    /// Sets the operator, which only reductions use.
    #[inline]
    pub fn op(self, op: Op) -> Self {
        Self { op, ..self }
    }

    /// Sets this rank's scalar for [`Op::PreMulSum`]: an element's encoding, in the low bits.
    #[inline]
    pub fn scalar(self, bits: u64) -> Self {
        Self { scalar: Scalar::Bits(bits), ..self }
    }

    /// Sets where on the device this rank's scalar for [`Op::PreMulSum`] is read each time that the call runs.
    #[inline]
    pub fn scalar_at(self, address: *const u8) -> Self {
        Self { scalar: Scalar::At(address as u64), ..self }
    }

    /// Sets the root, which only reduce, broadcast, gather and scatter use.
    #[inline]
    pub fn root(self, root: usize) -> Self {
        Self { root, ..self }
    }

    /// Ends an all-reduce that sums with a residual and a norm. Their buffers count as the call's.
    #[inline]
    pub fn rms_norm(self, norm: RmsNorm) -> Self {
        Self { norm: Some(norm.0), ..self }
    }

    /// Runs the collective with this plan, in whatever order that reduces. Every rank must name the same one.
    ///
    /// A [direct](PlanName::is_direct) plan gives way to another if some rank's buffers are out of reach.
    #[inline]
    pub fn plan(self, plan: PlanName) -> Self {
        Self { plan: Some(plan), ..self }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Collective(collective) => collective.fmt(formatter),
            Self::Transfer(Direction::Send, _) => formatter.write_str("send"),
            Self::Transfer(Direction::Receive, _) => formatter.write_str("receive"),
        }
    }
}
