//! Device communicators: the memory of their barriers and resources, and `ncclDevComm` in each release's layout.

use std::mem::ManuallyDrop;
use std::sync::Arc;

use unisono::{Communicator, Result, internal};
use unisono_bootstrap::AbortFlag;
use unisono_gpu::driver::{DeviceMemory, PinnedMemory};

use super::put;
use super::requirements::{RESOURCE_UNIT, Requirements, barrier_bytes};
use super::window::{DeviceWindow, Directory};
use crate::abi::MAGIC;
use crate::status::invalid_usage;

/// Where the fields of `ncclDevComm` are that differ between releases.
struct Layout {
    /// The first release that has it.
    since: u32,
    bytes: usize,
    /// Of the ranks' numbers, after which come the table and the resources' window. A tag is before them.
    start: usize,
    /// Of the inlined window's base, and of its stride.
    inlined: [usize; 2],
    lsa_barrier: usize,
    abort_flag: Option<usize>,
    /// Without one, the barriers that span the world use the same words as the others.
    world_barrier: Option<usize>,
}

#[rustfmt::skip]
const LAYOUTS: [Layout; 4] = [
    Layout { since: 23100, bytes: 248, start: 8, inlined: [48, 56], lsa_barrier: 80, abort_flag: Some(168), world_barrier: Some(176) },
    Layout { since: 23000, bytes: 240, start: 8, inlined: [56, 72], lsa_barrier: 128, abort_flag: Some(208), world_barrier: Some(216) },
    Layout { since: 22905, bytes: 224, start: 0, inlined: [48, 64], lsa_barrier: 120, abort_flag: Some(216), world_barrier: None },
    Layout { since: 0, bytes: 200, start: 0, inlined: [48, 64], lsa_barrier: 120, abort_flag: None, world_barrier: None },
];

/// The size of `ncclDevComm` in the release that this library reports.
pub const NEWEST_BYTES: usize = LAYOUTS[0].bytes;

pub struct DeviceCommunicator {
    /// Kept after a failure, when the program's kernels may still be waiting in it.
    held: ManuallyDrop<(DeviceWindow, DeviceMemory, Arc<PinnedMemory>)>,
    failure: AbortFlag,
}

impl DeviceCommunicator {
    /// Every rank calls it. It also gives the bytes of the `ncclDevComm`.
    pub fn new(
        communicator: &Communicator,
        directory: &Arc<Directory>,
        asked: &Requirements,
    ) -> Result<(Self, Vec<u8>)> {
        let (rank, ranks, session) =
            (communicator.rank(), communicator.ranks(), internal::session(communicator));
        let layout = LAYOUTS.iter().find(|layout| layout.since <= asked.version).expect("the last takes any");
        let mut end = 0usize;
        let mut place = |bytes, alignment| {
            let start = end.next_multiple_of(alignment);
            end = start + bytes;
            (start / RESOURCE_UNIT) as u32
        };
        let mut barriers =
            |count| [place(barrier_bytes(count, ranks), RESOURCE_UNIT), count as u32].map(u32::to_ne_bytes);
        let lsa_barrier =
            barriers(asked.lsa_barriers.max(if layout.world_barrier.is_none() { asked.barriers } else { 0 }));
        let world_barrier = layout.world_barrier.map(|offset| (offset, barriers(asked.barriers)));
        for (bytes, alignment, handle) in &asked.resources {
            let start = place(*bytes, *alignment);
            handle.iter().for_each(|handle| handle.set(start));
        }
        let sizes = session.all_gather("device communicator", &end)?;
        if let Some(odd) = sizes.iter().position(|&size| size != sizes[0]) {
            let problem =
                format!("ranks 0 and {odd} ask for different resources; give all the same requirements");
            return Err(invalid_usage(problem).blaming(odd));
        }

        let allocate = || {
            let memory = DeviceMemory::allocate(&directory.gpu, end.max(1))?;
            directory.zero(&memory)?;
            Ok((memory, Arc::new(PinnedMemory::allocate(&directory.gpu, size_of::<u32>())?)))
        };
        let (memory, abort_flag) = allocate().map_err(|error| session.fail(error))?;
        let window = DeviceWindow::new(
            communicator,
            directory,
            memory.address()..memory.address() + memory.len() as u64,
        )?
        .ok_or_else(|| {
            invalid_usage("the device interface needs peer access between all GPUs, and room for a window")
        })?;
        let weak = Arc::downgrade(&abort_flag);
        session.abort_flag().on_raise(Box::new(move || {
            // SAFETY: the word is allocated, and only kernels read it.
            weak.upgrade().inspect(|flag| unsafe { flag.host().cast::<u32>().write_volatile(1) });
        }));

        let mut structure = vec![0; layout.bytes];
        put(&mut structure, 0, &[MAGIC, asked.version].map(u32::to_ne_bytes).as_flattened()[..layout.start]);
        // Both the world and the ranks that it reaches: its number, their count, and 2^32 over that.
        let team = [rank as u32, ranks as u32, ((1u64 << 32) / ranks as u64) as u32].map(u32::to_ne_bytes);
        put(&mut structure, layout.start, [team; 2].as_flattened().as_flattened());
        let windows = [directory.table(), window.handle() as u64].map(u64::to_ne_bytes);
        put(&mut structure, layout.start + 24, windows.as_flattened());
        put(&mut structure, layout.inlined[0], &window.mapping.base.to_ne_bytes());
        put(&mut structure, layout.inlined[1], &window.stride_in_4_gib().to_ne_bytes());
        put(&mut structure, layout.lsa_barrier, lsa_barrier.as_flattened());
        world_barrier.inspect(|(offset, barrier)| put(&mut structure, *offset, barrier.as_flattened()));
        layout.abort_flag.inspect(|&offset| put(&mut structure, offset, &abort_flag.address().to_ne_bytes()));
        let held = ManuallyDrop::new((window, memory, abort_flag));
        Ok((Self { held, failure: session.abort_flag().clone() }, structure))
    }

    /// Whether `structure` is its `ncclDevComm`.
    ///
    /// # Safety
    /// It points to one, of any release.
    pub unsafe fn is(&self, structure: *const u8) -> bool {
        // SAFETY: every release has these bytes.
        let window = unsafe {
            let start = if structure.cast::<u32>().read() == MAGIC { 8 } else { 0 };
            structure.add(start + 32).cast::<usize>().read()
        };
        window == self.held.0.handle()
    }
}

impl Drop for DeviceCommunicator {
    fn drop(&mut self) {
        if !self.failure.is_raised() {
            // SAFETY: the field is not used again.
            unsafe { ManuallyDrop::drop(&mut self.held) };
        }
    }
}
