//! Turns typed operands into raw calls.

use std::fmt::Display;

use super::operands::{Operator, Slice, SliceMut};
use super::targets::Target;
use crate::raw::Call;
use crate::raw::fit::{Fit, check_len, fit};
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
    let Fit { count, input: input_at, output: output_at } =
        fit(communicator, collective, root, input.map(|input| input.len()), output.len())?;
    let locate = |role, slice: Slice<'a, T>, at: Option<usize>| match at {
        Some(at) => check_device(communicator, &collective, role, slice).map(|()| slice.at(at)),
        None => Ok(slice.at(0)),
    };
    let (from, to) = match input {
        Some(input) => (locate("input", input, input_at)?, locate("output", output, output_at)?),
        None => (locate("buffer", output, input_at)?, locate("buffer", output, output_at)?),
    };

    let call = Call::collective(collective, from, to, count, T::DTYPE).root(root);
    let (call, scalar_memory) = match operator {
        Operator::Plain(op) => (call.op(op), None),
        Operator::PreMulSum(scalar) => (call.op(Op::PreMulSum).scalar(bits(scalar)), None),
        Operator::PreMulSumAt(scalar) => {
            check_len(communicator.rank(), collective, "scalar", scalar.len(), 1)?;
            (call.op(Op::PreMulSum).scalar_at(locate("scalar", scalar, Some(0))?), scalar.memory)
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

fn bits<T: Element>(scalar: T) -> u64 {
    let mut bytes = [0; 8];
    bytes[..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&scalar));
    u64::from_le_bytes(bytes)
}
