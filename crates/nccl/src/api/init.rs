//! Makes ids, and communicators from them.

use std::ffi::c_int;

use unisono::internal::gpu_numbered;
use unisono::{Device, Result, UniqueId, raw};

use crate::abi::{self, Id, Out};
use crate::config::{Options, RawConfig};
use crate::creation::{creating, join, rank_count};
use crate::handle::Handle;
use crate::status::{Status, enter, invalid_argument};
use crate::{environment, group};

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclGetUniqueId(id: *mut Id) -> Status {
    enter("ncclGetUniqueId", || {
        environment::announce();
        // SAFETY: the module's contract.
        unsafe { Out::new(id, "uniqueId") }?.set(Id(environment::unique_id()?.to_bytes()));
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommInitRank(comm: *mut Handle, ranks: c_int, id: Id, rank: c_int) -> Status {
    let body = |out: &_| join(out, id.parse()?, rank, ranks, raw::current_device()?, None);
    // SAFETY: the module's contract.
    unsafe { creating("ncclCommInitRank", comm, body) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommInitRankConfig(
    comm: *mut Handle,
    ranks: c_int,
    id: Id,
    rank: c_int,
    config: *const RawConfig,
) -> Status {
    // SAFETY: the module's contract.
    unsafe {
        creating("ncclCommInitRankConfig", comm, |out| {
            join(out, id.parse()?, rank, ranks, raw::current_device()?, Options::read(config)?)
        })
    }
}

/// One id serves any number of ranks, so the others are only checked.
#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommInitRankScalable(
    comm: *mut Handle,
    ranks: c_int,
    rank: c_int,
    id_count: c_int,
    ids: *const Id,
    config: *const RawConfig,
) -> Status {
    // SAFETY: the module's contract.
    unsafe {
        creating("ncclCommInitRankScalable", comm, |out| {
            if !(1..=rank_count(ranks)? as c_int).contains(&id_count) {
                return Err(invalid_argument(format!(
                    "{id_count} ids were given, but there must be 1 to {ranks}"
                )));
            }
            let ids = abi::array(ids, id_count as usize, "commIds")?;
            let ids: Vec<_> = ids.iter().map(Id::parse).collect::<Result<_>>()?;
            join(out, ids[0], rank, ranks, raw::current_device()?, Options::read(config)?)
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommInitAll(comms: *mut Handle, ranks: c_int, ordinals: *const c_int) -> Status {
    enter("ncclCommInitAll", || {
        environment::announce();
        let ranks = rank_count(ranks)?;
        if comms.is_null() {
            return Err(abi::null("comm"));
        }
        // SAFETY: the module's contract, by which each array has an entry for every rank.
        let (comms, ordinals) = unsafe {
            comms.write_bytes(0, ranks);
            (std::slice::from_raw_parts_mut(comms, ranks), abi::array(ordinals, ranks, "devlist").ok())
        };
        let device = |rank: usize| numbered_device(ordinals.map_or(rank as c_int, |ordinals| ordinals[rank]));
        let devices: Vec<_> = (0..ranks).map(device).collect::<Result<_>>()?;
        let id = UniqueId::for_this_machine()?;
        group::start();
        let added = comms.iter_mut().zip(devices).enumerate().try_for_each(|(rank, (place, device))| {
            // SAFETY: the place is borrowed for longer than `join` uses it.
            join(&unsafe { Out::new(place, "comm") }?, id, rank as c_int, ranks as c_int, device, None)
                .map(drop)
        });
        group::refusing(added).and(group::end()).inspect_err(|_| {
            comms.iter_mut().for_each(|handle| std::mem::replace(handle, Handle::NULL).remove());
        })
    })
}

/// Where no GPU is visible, every number stands for the host.
fn numbered_device(ordinal: c_int) -> Result<Device> {
    if raw::current_device()? == Device::Host {
        return Ok(Device::Host);
    }
    let count =
        if matches!(gpu_numbered(0), Device::Hip(_)) { Device::hip_count() } else { Device::cuda_count() }?;
    (usize::try_from(ordinal).ok().filter(|&ordinal| ordinal < count).map(gpu_numbered))
        .ok_or_else(|| invalid_argument(format!("there is no GPU {ordinal}: {count} are visible")))
}
