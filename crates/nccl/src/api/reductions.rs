//! Creates and destroys reduction operators.

use std::ffi::c_int;

use crate::abi::{self, Out};
use crate::handle::Handle;
use crate::operators::Scalar;
use crate::status::{Status, enter, invalid_argument};

const SCALAR_ON_DEVICE: c_int = 0;
const SCALAR_ON_HOST: c_int = 1;

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclRedOpCreatePreMulSum(
    op: *mut c_int,
    scalar: *const u8,
    dtype: c_int,
    residence: c_int,
    comm: Handle,
) -> Status {
    enter("ncclRedOpCreatePreMulSum", || {
        // SAFETY: the module's contract.
        let (comm, op) = (comm.get()?, unsafe { Out::new(op, "op") }?);
        let dtype = comm.dtype(dtype)?;
        let scalar = match residence {
            _ if scalar.is_null() => return Err(abi::null("scalar")),
            SCALAR_ON_DEVICE => Scalar::At(scalar as usize),
            SCALAR_ON_HOST => {
                let mut bytes = [0; 8];
                // SAFETY: the module's contract, by which the scalar is one element of the type.
                bytes[..dtype.size()].copy_from_slice(unsafe { abi::array(scalar, dtype.size(), "scalar") }?);
                Scalar::Bits(u64::from_le_bytes(bytes))
            }
            _ => {
                return Err(invalid_argument(format!(
                    "the scalar's residence is {residence}, but must be 0 or 1"
                )));
            }
        };
        op.set(comm.operators.create(dtype, scalar));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclRedOpDestroy(op: c_int, comm: Handle) -> Status {
    enter("ncclRedOpDestroy", || comm.with(|comm| comm.operators.destroy(op)))
}
