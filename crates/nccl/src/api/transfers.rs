//! Sends, receives, and the groups that let them advance together.

use std::ffi::{c_int, c_uint, c_void};

use unisono::raw::Call;
use unisono::{DType, Result};

use crate::abi::{self, Header, Versioned};
use crate::comm::Comm;
use crate::group;
use crate::handle::Handle;
use crate::status::{Status, enter, invalid_argument};

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclSend(
    buffer: *const u8,
    count: usize,
    dtype: c_int,
    peer: c_int,
    comm: Handle,
    stream: *mut c_void,
) -> Status {
    let build = |_: &Comm| Ok(Call::send(buffer, count, abi::dtype(dtype)?, abi::natural(peer, "peer")?));
    // SAFETY: the module's contract.
    enter("ncclSend", || unsafe { group::submit(comm, stream.into(), build) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclRecv(
    buffer: *mut u8,
    count: usize,
    dtype: c_int,
    peer: c_int,
    comm: Handle,
    stream: *mut c_void,
) -> Status {
    let build = |_: &Comm| Ok(Call::receive(buffer, count, abi::dtype(dtype)?, abi::natural(peer, "peer")?));
    // SAFETY: the module's contract.
    enter("ncclRecv", || unsafe { group::submit(comm, stream.into(), build) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclAllToAllv(
    input: *const u8,
    send_counts: *const usize,
    send_offsets: *const usize,
    output: *mut u8,
    receive_counts: *const usize,
    receive_offsets: *const usize,
    dtype: c_int,
    comm: Handle,
    stream: *mut c_void,
) -> Status {
    // SAFETY: the module's contract, by which each array has an entry for every rank.
    let add_transfers = || unsafe {
        let (ranks, dtype) = (comm.with(|comm| Ok(comm.active()?.ranks()))?, abi::dtype(dtype)?);
        let send_counts = abi::array(send_counts, ranks, "sendcounts")?;
        let send_offsets = abi::array(send_offsets, ranks, "sdispls")?;
        let receive_counts = abi::array(receive_counts, ranks, "recvcounts")?;
        let receive_offsets = abi::array(receive_offsets, ranks, "rdispls")?;
        for peer in 0..ranks {
            let from = displace(input, send_offsets[peer], dtype)?;
            let to = displace(output, receive_offsets[peer], dtype)?.cast_mut();
            group::submit(comm, stream.into(), |_| Ok(Call::send(from, send_counts[peer], dtype, peer)))?;
            group::submit(comm, stream.into(), |_| Ok(Call::receive(to, receive_counts[peer], dtype, peer)))?;
        }
        Ok(())
    };
    enter("ncclAllToAllv", || {
        group::start();
        let added = group::refusing(add_transfers());
        added.and(group::end())
    })
}

/// A null buffer stays null, for the check of the transfer to find.
fn displace(buffer: *const u8, elements: usize, dtype: DType) -> Result<*const u8> {
    let address = elements.checked_mul(dtype.size()).and_then(|bytes| buffer.addr().checked_add(bytes));
    let address =
        address.ok_or_else(|| invalid_argument(format!("the offset {elements} is beyond any buffer")))?;
    Ok(if buffer.is_null() { buffer } else { buffer.with_addr(address) })
}

#[unsafe(no_mangle)]
extern "C" fn ncclGroupStart() -> Status {
    enter("ncclGroupStart", || {
        group::start();
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclGroupEnd() -> Status {
    enter("ncclGroupEnd", group::end)
}

/// `ncclSimInfo_t`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Simulation {
    header: Header,
    microseconds: f32,
}

// SAFETY: it is `repr(C)`, and holds a header followed by a float.
unsafe impl Versioned for Simulation {
    const INITIALIZER: &str = "NCCL_SIM_INFO_INITIALIZER";
    const MAGIC: c_uint = 0x7468_5283;
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclGroupSimulateEnd(simulation: *mut Simulation) -> Status {
    enter("ncclGroupSimulateEnd", || {
        let microseconds = group::end_with_estimate()? as f32;
        if simulation.is_null() {
            return Err(abi::null("simInfo"));
        }
        let blank = Simulation { header: Header { size: 0, magic: 0, version: 0 }, microseconds };
        // SAFETY: the module's contract, and `overlay` has checked that the struct is whole before it is written.
        unsafe { simulation.write(Simulation { microseconds, ..blank.overlay(simulation)? }) };
        Ok(())
    })
}
