//! Finds a collective's count from the lengths of its buffers, and checks them against each other.

use std::ptr::{null, null_mut};

use unisono_plan::Shape;

use super::Call;
use crate::{Collective, Communicator, DType, Result, refuse};

/// How a call lies in its buffers, in elements.
#[derive(Clone, Copy, Debug)]
pub struct Fit {
    /// The length of a part.
    pub count: usize,
    /// Where the input starts in its buffer, if this rank has one.
    pub input: Option<usize>,
    /// The same for the output.
    pub output: Option<usize>,
}

/// With no `input_len` the call is in place, in the output's buffer.
#[inline(always)]
pub fn fit(
    communicator: &Communicator,
    collective: Collective,
    root: usize,
    input_len: Option<usize>,
    output_len: usize,
) -> Result<Fit> {
    let (rank, ranks) = (communicator.rank(), communicator.ranks());
    // Which buffers count depends on the root, so a bad one must not be reported as a bad length.
    if root >= ranks {
        super::check(
            communicator,
            &Call::collective(collective, null(), null_mut(), 0, DType::U8).root(root),
        )?;
    }
    let shape = Shape { collective, ranks, root };
    let (input_parts, output_parts) = (shape.input_parts(rank), shape.output_parts(rank));
    let operand = |role, len, parts| Operand { rank, collective, role, len, parts };

    let (count, (input_at, output_at)) = if let Some(input_len) = input_len {
        let from = operand("input", input_len, input_parts);
        let to = operand("output", output_len, output_parts);
        let count = if input_parts > 0 { from.part_len()? } else { to.part_len()? };
        from.check(count)?;
        to.check(count)?;
        (count, (0, 0))
    } else {
        let count = operand("buffer", output_len, input_parts.max(output_parts)).part_len()?;
        // A rank that only sends or only receives has just its own part.
        (count, if input_parts.min(output_parts) > 0 { shape.in_place_parts(rank) } else { (0, 0) })
    };
    Ok(Fit {
        count,
        input: (input_parts > 0).then_some(input_at * count),
        output: (output_parts > 0).then_some(output_at * count),
    })
}

/// Checks that a buffer has the length that `call` needs.
#[inline(always)]
pub fn check_len(rank: usize, call: Collective, role: &str, len: usize, needed: usize) -> Result<()> {
    if len != needed {
        let problem = if len < needed { "short" } else { "long" };
        refuse!(
            InvalidArgument,
            "{call} on rank {rank}: the {role} is too {problem}: it has {len} elements and the call needs {needed}"
        );
    }
    Ok(())
}

/// Checks that `counts` cut the whole of a buffer into a piece for each rank.
pub fn check_counts(
    communicator: &Communicator,
    call: Collective,
    role: &str,
    counts: &[usize],
    len: usize,
) -> Result<()> {
    let (rank, ranks) = (communicator.rank(), communicator.ranks());
    let total: u128 = counts.iter().map(|&count| count as u128).sum();
    if counts.len() != ranks {
        refuse!(
            InvalidArgument,
            "{call} on rank {rank}: the {role} has {} counts for {ranks} ranks",
            counts.len()
        );
    } else if total != len as u128 {
        let problem = if total > len as u128 { "short" } else { "long" };
        refuse!(
            InvalidArgument,
            "{call} on rank {rank}: the {role} is too {problem}: it has {len} elements and its counts add up to {total}"
        );
    }
    Ok(())
}

/// A buffer in its role in a collective.
struct Operand {
    rank: usize,
    collective: Collective,
    role: &'static str,
    len: usize,
    /// 0 if this rank does not use it.
    parts: usize,
}

impl Operand {
    #[inline(always)]
    fn part_len(&self) -> Result<usize> {
        let Self { rank, collective, role, len, parts } = *self;
        if parts == 1 {
            return Ok(len);
        } else if len % parts != 0 {
            refuse!(
                InvalidArgument,
                "{collective} on rank {rank}: the {role}'s {len} elements do not divide among {parts} ranks"
            );
        }
        Ok(len / parts)
    }

    #[inline(always)]
    fn check(&self, count: usize) -> Result<()> {
        let Self { rank, collective, role, len, parts } = *self;
        if parts == 0 { Ok(()) } else { check_len(rank, collective, role, len, count.saturating_mul(parts)) }
    }
}
