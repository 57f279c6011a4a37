//! The collectives.

use std::ffi::{c_int, c_void};

use unisono::raw::Call;
use unisono::{Collective, Result};

use super::configured::{self, CallConfig};
use crate::comm::Comm;
use crate::handle::Handle;
use crate::status::{Status, enter};
use crate::{abi, group};

/// Stands for the operator or the root of a collective that has none.
const UNUSED: c_int = 0;

/// The arguments of any collective.
struct Arguments {
    input: *const u8,
    output: *mut u8,
    count: usize,
    dtype: c_int,
    op: c_int,
    root: c_int,
    comm: Handle,
    stream: *mut c_void,
}

impl Arguments {
    /// # Safety
    ///
    /// The buffers and the stream are what the header asks for.
    #[inline]
    unsafe fn submit(self, collective: Collective) -> Result<()> {
        let build = |comm: &Comm| {
            let dtype = comm.dtype(self.dtype)?;
            let mut call = Call::collective(collective, self.input, self.output, self.count, dtype);
            if collective.has_root() {
                call = call.root(abi::natural(self.root, "root")?);
            }
            if collective.reduces() { comm.operators.apply(self.op, dtype, call) } else { Ok(call) }
        };
        // SAFETY: the caller vouches for the buffers and the stream.
        unsafe { group::submit(self.comm, self.stream.into(), build) }
    }
}

/// Defines a collective's entry point and, if named, its twin that takes an `ncclCollConfig_t`.
macro_rules! collectives {
    ($($collective:ident $extra:tt: $plain:ident $(, $configured:ident)?;)*) => {$(
        collectives!(@entry $plain, $collective, $extra);
        $(collectives!(@entry $configured, $collective, $extra, config);)?
    )*};
    (@entry $name:ident, $collective:ident, ($($extra:ident),*) $(, $config:ident)?) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(
            input: *const u8,
            output: *mut u8,
            count: usize,
            dtype: c_int,
            $($extra: c_int,)*
            comm: Handle,
            stream: *mut c_void,
            $($config: *const CallConfig,)?
        ) -> Status {
            let common = Arguments { input, output, count, dtype, op: UNUSED, root: UNUSED, comm, stream };
            // SAFETY: the module's contract.
            enter(stringify!($name), || unsafe {
                $(group::refusing(configured::check($config))?;)?
                Arguments { $($extra,)* ..common }.submit(Collective::$collective)
            })
        }
    };
}

collectives! {
    AllReduce(op): ncclAllReduce, ncclAllReduceConfig;
    Reduce(op, root): ncclReduce, ncclReduceConfig;
    ReduceScatter(op): ncclReduceScatter, ncclReduceScatterConfig;
    Broadcast(root): ncclBroadcast, ncclBroadcastConfig;
    AllGather(): ncclAllGather, ncclAllGatherConfig;
    AllToAll(): ncclAlltoAll, ncclAlltoAllConfig;
    AllToAll(): ncclAllToAll;
    Gather(root): ncclGather, ncclGatherConfig;
    Scatter(root): ncclScatter, ncclScatterConfig;
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclBcast(
    buffer: *mut u8,
    count: usize,
    dtype: c_int,
    root: c_int,
    comm: Handle,
    stream: *mut c_void,
) -> Status {
    let arguments = Arguments { input: buffer, output: buffer, count, dtype, op: UNUSED, root, comm, stream };
    // SAFETY: the module's contract.
    enter("ncclBcast", || unsafe { arguments.submit(Collective::Broadcast) })
}
