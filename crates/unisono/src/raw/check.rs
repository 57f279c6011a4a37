//! Checks a call's arguments, and turns it into what executors take.

use std::fmt::Arguments;

use unisono_gpu::driver::Stream;
use unisono_plan::{self as plan, Direction, NormSignature, Shape, Signature, Transfer};

use super::call::{Call, Kind, Scalar};
use crate::communicator::Core;
use crate::engine::Engine;
use crate::{Collective, Communicator, DType, Error, ErrorKind, Op, Result, refuse};

/// More than any machine has, and little enough that sums of sizes cannot overflow.
const MOST_BYTES: u64 = 1 << 56;

/// A call whose arguments are sound.
pub(super) enum Checked {
    Collective(plan::Call),
    Transfer(Transfer),
    /// A collective of count 0.
    Nothing,
}

/// Finds what is wrong with the arguments of `call`, and has no effect.
pub fn check(communicator: &Communicator, call: &Call) -> Result<()> {
    let core = &communicator.core;
    core.check_process()?;
    match (Checker { core, call, streams: None }).check()? {
        Checked::Collective(call) if call.signature.variant.is_some() => core.engine()?.check_plan(&call),
        _ => Ok(()),
    }
}

#[derive(Clone, Copy)]
pub(super) struct Checker<'a> {
    pub core: &'a Core,
    pub call: &'a Call,
    /// Those that the call is about to run on.
    pub streams: Option<&'a [Stream]>,
}

impl Checker<'_> {
    #[inline(always)]
    pub fn check(self) -> Result<Checked> {
        match self.call.kind {
            Kind::Collective(collective) => self.collective(collective),
            Kind::Transfer(..) if self.call.norm.is_some() => {
                Err(self.error(format_args!("a norm can only follow an all-reduce that sums")))
            }
            Kind::Transfer(direction, peer) => {
                self.rank("peer", peer)?;
                let (role, address) = match direction {
                    Direction::Send => ("input", self.call.input),
                    Direction::Receive => ("output", self.call.output),
                };
                let bytes = self.part_bytes(1)?;
                self.buffer(role, address, bytes)?;
                Ok(Checked::Transfer(Transfer { direction, peer, address, bytes, dtype: self.call.dtype }))
            }
        }
    }

    #[inline(always)]
    fn collective(self, collective: Collective) -> Result<Checked> {
        let (call, rank, ranks) = (self.call, self.core.rank, self.core.ranks);
        let root = if collective.has_root() { self.rank("root", call.root)? } else { 0 };
        let op = if collective.reduces() { call.op } else { Op::Sum };
        if !op.supports(call.dtype) {
            return Err(
                self.error(format_args!("the operator {op} needs an integer type, not {}", call.dtype))
            );
        }
        if let Some(gpu) = self.core.gpu.as_ref().filter(|_| call.dtype.size() == 1 && collective.reduces()) {
            let architecture = gpu.reach.gpu().info().architecture;
            let (given, own) = (call.dtype, architecture.counterpart(call.dtype));
            if own != given {
                return Err(
                    self.error(format_args!("{architecture} cannot reduce {given}; its encoding is {own}"))
                );
            }
        }
        call.norm.as_ref().map_or(Ok(()), |norm| self.norm(collective, norm))?;
        let (count, dtype) = match collective {
            Collective::Barrier => (0, DType::U8),
            _ if call.count == 0 => return Ok(Checked::Nothing),
            _ => (call.count as u64, call.dtype),
        };
        let shape = Shape { collective, ranks, root };
        // Judged by the largest buffer of any rank, so that all ranks refuse together.
        let part = self.part_bytes(shape.most_parts())?;
        let input_bytes = part * shape.input_parts(rank) as u64;
        let output_bytes = part * shape.output_parts(rank) as u64;
        self.buffer("input", call.input, input_bytes)?;
        self.buffer("output", call.output, output_bytes)?;
        let in_place = overlap((call.input, input_bytes), (call.output, output_bytes));
        if in_place {
            let (input_at, output_at) = shape.in_place_parts(rank);
            let expected = (input_at as i64 - output_at as i64) * part as i64;
            let found = call.input.wrapping_sub(call.output) as i64;
            if found != expected {
                return Err(self.error(format_args!(
                    "the buffers overlap without being in place: the input is {found} bytes from the output, \
                     and in place it would be {expected}"
                )));
            }
        }
        let (scalar, scalar_is_address) =
            if op == Op::PreMulSum { self.scalar(output_bytes)? } else { (0, false) };
        let (variant, norm) = (call.plan.map(|plan| plan.0), call.norm.as_ref().and_then(NormSignature::of));
        Ok(Checked::Collective(plan::Call {
            signature: Signature {
                collective,
                count,
                dtype,
                op,
                root: root as u32,
                variant,
                share: None,
                norm,
            },
            input: call.input,
            input_bytes,
            output: call.output,
            output_bytes,
            in_place,
            scalar,
            scalar_is_address,
            norm: call.norm,
        }))
    }

    #[inline(always)]
    fn rank(self, role: &str, rank: usize) -> Result<usize> {
        if rank >= self.core.ranks {
            let last = self.core.ranks - 1;
            return Err(self.error(format_args!("{role} {rank} is out of range; the ranks are 0 to {last}")));
        }
        Ok(rank)
    }

    #[inline(always)]
    fn part_bytes(self, parts: usize) -> Result<u64> {
        let (count, dtype) = (self.call.count, self.call.dtype);
        if count as u128 * (dtype.size() * parts) as u128 > MOST_BYTES.into() {
            return Err(
                self.error(format_args!("a count of {count} {dtype} elements overflows the address space"))
            );
        }
        Ok((count as u64).wrapping_mul(dtype.size() as u64))
    }

    #[inline(always)]
    fn buffer(self, role: &str, address: u64, bytes: u64) -> Result<()> {
        self.buffer_of(self.call.dtype, role, address, bytes)
    }

    #[inline(always)]
    pub fn buffer_of(self, dtype: DType, role: &str, address: u64, bytes: u64) -> Result<()> {
        if bytes == 0 {
            Ok(())
        } else if address == 0 {
            Err(self.error(format_args!("the {role} is null")))
        } else if address & (dtype.size() as u64 - 1) != 0 {
            Err(self.error(format_args!("the {role} at {address:#x} is not aligned for {dtype}")))
        } else if address.checked_add(bytes).is_none() {
            Err(self.error(format_args!("the {role} at {address:#x} overflows the address space")))
        } else if let Some(gpu) = &self.core.gpu {
            (gpu.reach.check(address, bytes, self.streams))
                .map_err(|problem| self.error(format_args!("the {role} at {address:#x} {problem}")))
        } else {
            Ok(())
        }
    }

    /// The scalar's bits or its address, and which of the two it is.
    fn scalar(self, output_bytes: u64) -> Result<(u64, bool)> {
        let bytes = self.call.dtype.size() as u64;
        match self.call.scalar {
            Scalar::Missing => Err(self.error(format_args!("a pre-multiplied sum needs this rank's scalar"))),
            Scalar::Bits(bits) => Ok((bits & (u64::MAX >> (64 - 8 * bytes)), false)),
            Scalar::At(address) => {
                self.buffer("scalar", address, bytes)?;
                if overlap((address, bytes), (self.call.output, output_bytes)) {
                    return Err(self.error(format_args!("the scalar overlaps the output")));
                }
                Ok((address, true))
            }
        }
    }

    #[cold]
    #[inline(never)]
    pub fn error(self, problem: Arguments) -> Error {
        Error::new(
            ErrorKind::InvalidArgument,
            format!("{} on rank {}: {problem}", self.call.kind, self.core.rank),
        )
    }
}

#[inline(always)]
pub(super) fn overlap((first, first_bytes): (u64, u64), (second, second_bytes): (u64, u64)) -> bool {
    first_bytes != 0 && second_bytes != 0 && first < second + second_bytes && second < first + first_bytes
}

impl Engine {
    /// Refuses a named plan that cannot run here.
    #[inline]
    pub(super) fn check_plan(&mut self, call: &plan::Call) -> Result<()> {
        let Signature { variant: Some(variant), collective, .. } = call.signature else { return Ok(()) };
        let selector = self.executor.selector();
        if selector.choose(&call.signature).is_none() {
            let plans: Vec<_> = selector.variants(collective).iter().map(ToString::to_string).collect();
            refuse!(
                InvalidArgument,
                "the plan {variant} cannot run {collective} here; choose from {}",
                plans.join(", ")
            );
        }
        Ok(())
    }
}

/// Pairs a rank's sends to itself with its receives from itself, in order, and empties pairs that move nothing.
pub(super) fn pair_own_transfers(transfers: &mut [Transfer], rank: usize) -> Result<()> {
    let next = |transfers: &[Transfer], from: usize, direction| {
        (from..transfers.len()).find(|&at| transfers[at].peer == rank && transfers[at].direction == direction)
    };
    let mut from = (0, 0);
    loop {
        let pair = (next(transfers, from.0, Direction::Send), next(transfers, from.1, Direction::Receive));
        let (send_at, receive_at) = match pair {
            (Some(send_at), Some(receive_at)) => (send_at, receive_at),
            (Some(_), None) => {
                refuse!(InvalidUsage, "rank {rank} sends to itself with no receive in the same group")
            }
            (None, Some(_)) => {
                refuse!(InvalidUsage, "rank {rank} receives from itself with no send in the same group")
            }
            (None, None) => return Ok(()),
        };
        let (send, receive) = (transfers[send_at], transfers[receive_at]);
        if send.bytes != receive.bytes {
            refuse!(
                InvalidUsage,
                "rank {rank} sends itself {} bytes but receives {}",
                send.bytes,
                receive.bytes
            );
        }
        if send.address == receive.address {
            (transfers[send_at].bytes, transfers[receive_at].bytes) = (0, 0);
        } else if overlap((send.address, send.bytes), (receive.address, receive.bytes)) {
            refuse!(
                InvalidArgument,
                "rank {rank} sends to itself between buffers that overlap without being in place"
            );
        }
        from = (send_at + 1, receive_at + 1);
    }
}
