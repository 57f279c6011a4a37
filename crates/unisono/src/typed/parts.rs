//! Turns typed operands into raw calls: finds a part's length, and checks the buffers against it.

use std::fmt::Display;
use std::ptr::{null, null_mut};

use unisono_plan::Shape;

use super::operands::{Operator, Slice, SliceMut};
use super::targets::Target;
use crate::raw::{self, Call};
use crate::{Collective, Communicator, Element, Op, Result, refuse};

/// Submits any collective that moves data. An `input` of `None` is in place.
#[inline(always)]
pub(super) fn collective<'a, T: Element>(
    target: &(impl Target<'a> + ?Sized),
    collective: Collective,
    input: Option<Slice<'a, T>>,
    SliceMut(output): SliceMut<'a, T>,
    operator: Operator<'a, T>,
    root: usize,
) -> Result<()> {
    let communicator = target.communicator();
    let (rank, ranks) = (communicator.rank(), communicator.ranks());
    // Which buffers count depends on the root, so a bad one must not be reported as a bad length.
    if root >= ranks {
        return raw::check(
            communicator,
            &Call::collective(collective, null(), null_mut(), 0, T::DTYPE).root(root),
        );
    }
    let shape = Shape { collective, ranks, root };
    let (input_parts, output_parts) = (shape.input_parts(rank), shape.output_parts(rank));
    let operand = |role, slice, parts| Operand { communicator, call: &collective, role, slice, parts };

    let (from, to, count) = if let Some(input) = input {
        let (from, to) = (operand("input", input, input_parts), operand("output", output, output_parts));
        let count = if input_parts > 0 { from.part_len()? } else { to.part_len()? };
        from.check(count)?;
        to.check(count)?;
        (input.at(0), output.at(0), count)
    } else {
        let both = operand("buffer", output, input_parts.max(output_parts));
        let count = both.part_len()?;
        both.check(count)?;
        // A rank that only sends or only receives has just its own part.
        let (input_at, output_at) =
            if input_parts.min(output_parts) > 0 { shape.in_place_parts(rank) } else { (0, 0) };
        (output.at(input_at * count), output.at(output_at * count), count)
    };

    let call = Call::collective(collective, from, to, count, T::DTYPE).root(root);
    let (call, scalar_memory) = match operator {
        Operator::Plain(op) => (call.op(op), None),
        Operator::PreMulSum(scalar) => (call.op(Op::PreMulSum).scalar(bits(scalar)), None),
        Operator::PreMulSumAt(scalar) => {
            operand("scalar", scalar, 1).check(1)?;
            (call.op(Op::PreMulSum).scalar_at(scalar.at(0)), scalar.memory)
        }
    };
    let used = [input.and_then(|input| input.memory), output.memory, scalar_memory];
    // SAFETY: the call stays within slices that are borrowed for 'a, the output exclusively, and on this device.
    unsafe { target.submit(&[call], used.into_iter().flatten()) }
}

/// An empty slice is on every device.
#[inline]
pub(super) fn check_device<T: Element>(
    communicator: &Communicator,
    call: &dyn Display,
    role: &str,
    slice: Slice<'_, T>,
) -> Result<()> {
    let (rank, theirs, ours) = (communicator.rank(), slice.device(), communicator.device());
    if theirs != ours && !slice.is_empty() {
        refuse!(
            InvalidArgument,
            "{call} on rank {rank}: the {role} is on {theirs} but the communicator is on {ours}"
        );
    }
    Ok(())
}

/// Checks that `counts` cut the whole of a buffer into a piece for each rank.
pub(super) fn check_counts(
    communicator: &Communicator,
    role: &str,
    counts: &[usize],
    len: usize,
) -> Result<()> {
    let (rank, ranks) = (communicator.rank(), communicator.ranks());
    let total: u128 = counts.iter().map(|&count| count as u128).sum();
    if counts.len() != ranks {
        refuse!(
            InvalidArgument,
            "all-to-all on rank {rank}: the {role} has {} counts for {ranks} ranks",
            counts.len()
        );
    } else if total != len as u128 {
        let problem = if total > len as u128 { "short" } else { "long" };
        refuse!(
            InvalidArgument,
            "all-to-all on rank {rank}: the {role} is too {problem}: it has {len} elements and its counts add up to {total}"
        );
    }
    Ok(())
}

/// A buffer in its role in a collective.
struct Operand<'a, T> {
    communicator: &'a Communicator,
    call: &'a Collective,
    role: &'a str,
    slice: Slice<'a, T>,
    /// 0 if this rank does not use it.
    parts: usize,
}

impl<T: Element> Operand<'_, T> {
    #[inline(always)]
    fn part_len(&self) -> Result<usize> {
        let Self { communicator, call, role, slice, parts } = *self;
        let len = slice.len();
        if parts == 1 {
            return Ok(len);
        } else if len % parts != 0 {
            let rank = communicator.rank();
            refuse!(
                InvalidArgument,
                "{call} on rank {rank}: the {role}'s {len} elements do not divide among {parts} ranks"
            );
        }
        Ok(len / parts)
    }

    #[inline(always)]
    fn check(&self, count: usize) -> Result<()> {
        let Self { communicator, call, role, slice, parts } = *self;
        if parts == 0 {
            return Ok(());
        }
        let (len, needed) = (slice.len(), count.saturating_mul(parts));
        if len != needed {
            let (rank, problem) = (communicator.rank(), if len < needed { "short" } else { "long" });
            refuse!(
                InvalidArgument,
                "{call} on rank {rank}: the {role} is too {problem}: it has {len} elements and the call needs {needed}"
            );
        }
        check_device(communicator, call, role, slice)
    }
}

fn bits<T: Element>(scalar: T) -> u64 {
    let mut bytes = [0; 8];
    bytes[..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&scalar));
    u64::from_le_bytes(bytes)
}
