//! Reads what a program asks of a device communicator.

use std::ffi::{c_int, c_void};

use unisono::Result;

use crate::abi::{self, Header, MAGIC, Out};
use crate::status::{invalid_argument, invalid_usage};

/// A resource's handle counts its offset in these.
pub const RESOURCE_UNIT: usize = 128;

/// `ncclDevResourceRequirements_t`.
#[repr(C)]
pub struct Resource {
    next: *const Resource,
    bytes: usize,
    alignment: usize,
    handle: *mut u32,
    network_counts: [c_int; 2],
    network_starts: [*mut c_void; 2],
}

/// The start of `ncclTeamRequirements_t`.
#[repr(C)]
struct TeamRequirement {
    next: *const TeamRequirement,
    team: [c_int; 3],
    multimem: u8,
}

/// What `ncclDevCommRequirements_t` has in every release. From 2.29 on a [`Header`] comes first.
#[repr(C)]
struct Common {
    resources: *const Resource,
    teams: *const TeamRequirement,
    multimem: u8,
    barriers: c_int,
    lsa_barriers: c_int,
    /// A rail has one rank here, and the others belong to a session that the program sets up itself.
    unused: [c_int; 3],
    forces_network: u8,
    network_contexts: c_int,
    network_counts: [c_int; 2],
}

pub struct Requirements {
    /// The program's release.
    pub version: u32,
    pub barriers: usize,
    pub lsa_barriers: usize,
    /// The length and the alignment of each, and where its handle goes.
    pub resources: Vec<(usize, usize, Option<Out<u32>>)>,
}

impl Resource {
    pub fn new(bytes: usize, alignment: usize, handle: *mut u32) -> Self {
        let (next, network_starts) = (std::ptr::null(), [std::ptr::null_mut(); 2]);
        Self { next, bytes, alignment, handle, network_counts: [0; 2], network_starts }
    }
}

/// Each barrier has two epochs, a word for multicast, and one for each rank.
pub fn barrier_bytes(barriers: usize, ranks: usize) -> usize {
    barriers * (3 + ranks) * size_of::<u32>()
}

impl Requirements {
    /// # Safety
    /// `source` is null or points to an `ncclDevCommRequirements_t`, whose outputs last until the call is complete.
    pub unsafe fn read(source: *const Header) -> Result<Self> {
        // SAFETY: the caller's promise. Before 2.29 these bytes are two pointers, and the magic number is odd.
        let header = unsafe { source.as_ref() }.ok_or_else(|| abi::null("reqs"))?;
        let (version, is_tagged) =
            if header.magic == MAGIC { (header.version, true) } else { (22809, false) };
        if !(22800..23300).contains(&version) {
            let release = format!("{}.{}", version / 10000, version / 100 % 100);
            return Err(invalid_usage(format!(
                "the program has the device interface of NCCL {release}, and unisono serves 2.28 to 2.32"
            )));
        }
        // SAFETY: the caller's promise. `ginConnectionType` follows the common part from 2.29.5 on.
        let (asked, connection) = unsafe {
            let common = source.add(is_tagged.into()).cast::<Common>();
            (&*common, if version >= 22905 { common.add(1).cast::<c_int>().read() } else { 0 })
        };
        // SAFETY: the caller's promise covers the lists.
        let (resources, mut teams) = unsafe {
            (
                std::iter::successors(asked.resources.as_ref(), |resource| resource.next.as_ref()),
                std::iter::successors(asked.teams.as_ref(), |team| team.next.as_ref()),
            )
        };
        let mut counts =
            resources.clone().map(|resource| resource.network_counts).chain([asked.network_counts]);
        if asked.forces_network != 0 || connection != 0 || counts.any(|counts| counts != [0; 2]) {
            return Err(invalid_usage(
                "unisono does not serve GIN, the device interface's network half: ask for none of it",
            ));
        }
        if asked.multimem != 0 || teams.any(|team| team.multimem != 0) {
            return Err(invalid_usage(
                "unisono does not serve multimem in the device interface: ask for none",
            ));
        }
        let read = |resource: &Resource| {
            let (bytes, alignment) = (resource.bytes, resource.alignment.max(RESOURCE_UNIT));
            if bytes > u32::MAX as usize || alignment > 1 << 21 || !alignment.is_power_of_two() {
                return Err(invalid_argument(format!(
                    "a resource of {bytes} bytes, aligned to {alignment}, is out of range"
                )));
            }
            // SAFETY: the caller's promise.
            Ok((bytes, alignment, unsafe { Out::new(resource.handle, "outBufferHandle") }.ok()))
        };
        Ok(Self {
            version,
            barriers: abi::natural(asked.barriers, "barrierCount")?,
            lsa_barriers: abi::natural(asked.lsa_barriers, "lsaBarrierCount")?,
            resources: resources.map(read).collect::<Result<_>>()?,
        })
    }
}
