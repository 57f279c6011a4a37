//! The all-reduce that ends in a norm, as `include/unisono/norm.h` declares it.

use std::ffi::{c_int, c_void};

use unisono::raw::{Call, RmsNorm};
use unisono::{Collective, DType};

use crate::comm::Comm;
use crate::group;
use crate::handle::Handle;
use crate::status::{Status, enter, invalid_argument};

/// `unisonoRmsNorm_t`.
#[repr(C)]
struct Options {
    size: usize,
    epsilon: f32,
    weight_bias: f32,
    quantized: *mut u8,
    scales: *mut f32,
    scales_rows: c_int,
}

#[unsafe(no_mangle)]
unsafe extern "C" fn unisonoAllReduceRmsNorm(
    input: *const u8,
    residual: *mut u8,
    weight: *const u8,
    output: *mut u8,
    rows: usize,
    row_len: usize,
    dtype: c_int,
    options: *const Options,
    comm: Handle,
    stream: *mut c_void,
) -> Status {
    let build = |comm: &Comm| {
        // SAFETY: the module's contract. The size comes first in every release's struct.
        let options = unsafe {
            options.cast::<usize>().as_ref().filter(|&&size| size == size_of::<Options>()).map(|_| &*options)
        }
        .ok_or_else(|| {
            invalid_argument("the norm is null, or was not set to UNISONO_RMS_NORM_INITIALIZER")
        })?;
        let mut norm =
            RmsNorm::new(residual, weight, row_len, options.epsilon).weight_bias(options.weight_bias);
        if !options.quantized.is_null() {
            let fp8 = unisono::internal::native_dtype(comm.active()?.device(), DType::F8E4M3)?;
            norm = match options.scales_rows {
                0 => norm.quantized(options.quantized, fp8, options.scales),
                _ => norm.quantized_by_row(options.quantized, fp8, options.scales),
            };
        }
        let count = (rows.checked_mul(row_len)).ok_or_else(|| {
            invalid_argument(format!("{rows} rows of {row_len} overflow the address space"))
        })?;
        Ok(Call::collective(Collective::AllReduce, input, output, count, comm.dtype(dtype)?).rms_norm(norm))
    };
    // SAFETY: the module's contract.
    enter("unisonoAllReduceRmsNorm", || unsafe { group::submit(comm, stream.into(), build) })
}
