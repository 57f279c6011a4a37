//! The names that programs link against but that unisono does not serve. Each call fails and says so.
//!
//! None of them reads an argument, so most declare none: in C's calling convention the caller cleans up.

use unisono::Result;

use super::device::Team;
use crate::status::{Status, enter, invalid_usage};

const DEVICE_INTERFACE: &str =
    "the network, multimem and CFT parts of NCCL's device interface: use loads and stores";

fn refuse(name: &str, what: &str) -> Status {
    enter(name, || -> Result<()> { Err(invalid_usage(format!("unisono does not serve {what}"))) })
}

/// Defines entry points that set the last error, and turn its code into their kind of result.
macro_rules! unserved {
    ($what:expr, $result:ty, $convert:expr; $($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> $result {
            ($convert)(refuse(stringify!($name), $what))
        }
    )*};
}

unserved! { DEVICE_INTERFACE, Status, std::convert::identity;
    ncclGetMultimemDevicePointer ncclGetCftDeviceLeInfo ncclGetMultimemDeviceLeInfo ncclGetPeerDeviceLeInfo
    ncclGinBarrierCreateRequirement ncclGinInboxA2ACreateRequirement ncclGinOutboxCreateRequirement
}

unserved! { DEVICE_INTERFACE, Team, |_| Team::default();
    ncclTeamCft ncclTeamCftMultimem
}

// Under `unisono preload` these would otherwise reach the program's own RCCL, with a communicator of ours.
unserved! { "this extension of RCCL's: use the plain collectives", Status, std::convert::identity;
    mscclLoadAlgo mscclRunAlgo mscclUnloadAlgo ncclAllReduceWithBias
}
