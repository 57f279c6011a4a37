//! The names that programs link against but that unisono does not serve. Each call fails and says so.
//!
//! None of them reads an argument, so most declare none: in C's calling convention the caller cleans up.

use std::ffi::c_int;

use unisono::Result;

use crate::status::{Status, enter, invalid_usage};

const DEVICE_INTERFACE: &str =
    "NCCL's device interface: use the collectives, sends and receives of the host interface";

fn refuse(name: &str, what: &str) -> Status {
    enter(name, || -> Result<()> { Err(invalid_usage(format!("unisono does not serve {what}"))) })
}

/// `ncclTeam_t`, with no ranks.
#[derive(Default)]
#[repr(C)]
struct Team([c_int; 3]);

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
    ncclDevCommCreate ncclDevCommDestroy
    ncclGetLsaDevicePointer ncclGetLsaMultimemDevicePointer ncclGetMultimemDevicePointer ncclGetPeerDevicePointer
    ncclGetCftDeviceLeInfo ncclGetMultimemDeviceLeInfo ncclGetPeerDeviceLeInfo
    ncclGinBarrierCreateRequirement ncclGinInboxA2ACreateRequirement ncclGinOutboxCreateRequirement
    ncclLLA2ACreateRequirement ncclLsaBarrierCreateRequirement
}

unserved! { DEVICE_INTERFACE, Team, |_| Team::default();
    ncclTeamCft ncclTeamCftMultimem ncclTeamLsa ncclTeamRail ncclTeamWorld
}

unserved! { DEVICE_INTERFACE, c_int, |_| -1;
    ncclLLA2ACalcSlots ncclTeamRankToLsa ncclTeamRankToWorld
}

// Under `unisono preload` these would otherwise reach the program's own RCCL, with a communicator of ours.
unserved! { "this extension of RCCL's: use the plain collectives", Status, std::convert::identity;
    mscclLoadAlgo mscclRunAlgo mscclUnloadAlgo ncclAllReduceWithBias
}
