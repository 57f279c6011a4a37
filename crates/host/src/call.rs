//! What both executors make of a call before they run it.

use unisono_bootstrap::{Error, ErrorKind, Result, Session};
use unisono_numeric::{Op, Reduction};
use unisono_plan::{Call, Signature};

/// Fails if the session has, or is not this process's own.
#[inline]
pub(crate) fn check_usable(session: &Session) -> Result<()> {
    session.abort_flag().check()?;
    if session.is_inherited() {
        let message = "a forked child used its parent's communicator; a child must make one of its own";
        return Err(Error::new(ErrorKind::InvalidUsage, message));
    }
    Ok(())
}

/// `None` where there is nothing to combine.
#[inline]
pub(crate) fn reduction(signature: &Signature, ranks: usize) -> Option<Reduction> {
    let combines = signature.collective.reduces() && (ranks > 1 || signature.op == Op::PreMulSum);
    combines.then_some(Reduction { dtype: signature.dtype, op: signature.op, ranks: ranks as u32 })
}

/// Whether stores to the output should bypass the cache. A reduction in place has just loaded the lines that it
/// stores, and such stores would first have to evict them.
#[inline]
pub(crate) fn streams(call: &Call, streaming_bytes: u64) -> bool {
    call.output_bytes >= streaming_bytes && !(call.in_place && call.signature.collective.reduces())
}

/// # Safety
/// A scalar that is given by its address must be readable.
#[inline]
pub(crate) unsafe fn scalar(call: &Call) -> u64 {
    if !call.scalar_is_address || call.signature.op != Op::PreMulSum {
        return call.scalar;
    }
    let mut bits = [0; 8];
    // SAFETY: the caller vouches for one element, and none is larger than `bits`.
    unsafe { bits.as_mut_ptr().copy_from(call.scalar as *const u8, call.signature.dtype.size()) };
    u64::from_le_bytes(bits)
}

#[cold]
pub(crate) fn unserved(signature: &Signature) -> Error {
    Error::new(
        ErrorKind::InvalidArgument,
        format!("the host cannot run {signature}; name another plan, or none"),
    )
}
