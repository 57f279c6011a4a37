//! Puts into a communicator's windows, and counted signals between its ranks, as NCCL's one-sided calls have them.
//!
//! A small heap holds each rank's count of the signals from each other. A wait takes away what it has waited for,
//! so the same call means the same each time, and graphs replay.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use unisono_bootstrap::{Result, Session};
use unisono_gpu::Hold;
use unisono_gpu::driver::Stream;
use unisono_gpu::one_sided::layout::{Atomic, Call, Compare, Kind};
use unisono_net::remote::Ranges;
use unisono_numeric::DType;

use crate::access::{SignalUpdate, transfer};
use crate::heap::regions::FIRST_WINDOW;
use crate::memory::Blocks;
use crate::pe::Pe;
use crate::refuse;
use crate::team::Team;

/// Where each rank's buffer of a window lies for this rank, and its size.
///
/// In a communicator that spans machines, all puts to other ranks travel as requests, and their buffers have places.
#[derive(Clone, Debug)]
pub struct Targets {
    buffers: Arc<[(usize, usize)]>,
    _opening: Option<Arc<Opening>>,
}

/// Keeps this rank's buffer open to requests.
#[derive(Debug)]
struct Opening(Arc<Ranges>, u64);

impl Drop for Opening {
    fn drop(&mut self) {
        self.0.close(self.1);
    }
}

impl Targets {
    /// Every rank of the communicator's `session` calls it, just after registering `bytes` at `address`. On one machine,
    /// `locate` says where this rank finds the buffer that another has at an address.
    ///
    /// # Safety
    /// The bytes stay valid until the last clone is dropped.
    pub unsafe fn new(
        (session, signals): (&Session, &Signals),
        (address, bytes): (usize, usize),
        locate: impl Fn(usize, u64) -> u64,
    ) -> Result<Self> {
        let ranges = &signals.world.pe().ranges;
        let opening = (session.machines() > 1).then(|| {
            let number = FIRST_WINDOW
                + signals.windows.fetch_add(1, Ordering::Relaxed) % (Ranges::COUNT - FIRST_WINDOW);
            // SAFETY: the caller's promise.
            unsafe { ranges.open(number, address, bytes) };
            Arc::new(Opening(ranges.clone(), number))
        });
        let find = |rank, address| match opening.as_deref() {
            None => locate(rank, address),
            Some(Opening(_, number)) if rank != session.rank() => Ranges::place(*number, 0),
            Some(_) => address,
        };
        let buffers = session.all_gather("window buffers", &(address as u64, bytes))?.into_iter().enumerate();
        let buffers = buffers.map(|(rank, (address, bytes))| (find(rank, address) as usize, bytes)).collect();
        Ok(Self { buffers, _opening: opening })
    }

    /// The address of a range of the buffer of `rank`.
    pub fn locate(&self, rank: usize, offset: usize, bytes: usize) -> Result<usize> {
        let Some(&(address, size)) = self.buffers.get(rank) else {
            refuse!(
                InvalidArgument,
                "peer {rank} is out of range; the ranks are 0 to {}",
                self.buffers.len() - 1
            )
        };
        if address == 0 {
            refuse!(
                InvalidUsage,
                "rank {rank}'s window is not mapped here, since ranks take turns on a GPU or stage through the host"
            );
        }
        if offset.checked_add(bytes).is_none_or(|end| end > size) {
            refuse!(
                InvalidArgument,
                "{bytes} bytes at offset {offset} overrun the {size} of rank {rank}'s window"
            );
        }
        Ok(address + offset)
    }
}

/// One rank's end of the signals. It fails with its communicator.
pub struct Signals {
    world: Team,
    counts: usize,
    windows: AtomicU64,
    has_queued: AtomicBool,
    /// On a GPU, a wait that fails holds its stream as any other call of the communicator does.
    hold: Option<Arc<Hold>>,
}

impl Signals {
    /// The size of the heap that so many ranks need.
    pub fn heap_bytes(ranks: usize) -> usize {
        8 * ranks
    }

    /// Every rank calls it, once, with a heap of its own that fails when the communicator does.
    pub fn new(pe: &Arc<Pe>, hold: Option<Arc<Hold>>) -> Result<Self> {
        let [world, ..] = Team::predefined_without_programs(pe)?;
        let counts = pe.allocate(Self::heap_bytes(pe.count()), 1, true)?.expect("the heap was made for them");
        Ok(Self { world, counts, windows: 0.into(), has_queued: false.into(), hold })
    }

    /// Refuses a source that a put could not read.
    pub fn check_source(&self, from: usize) -> Result<()> {
        if from == 0 || self.world.pe().gpu().is_some_and(|gpu| !gpu.can_reach(from as u64)) {
            refuse!(
                InvalidArgument,
                "the source at {from:#x} is null, or is not memory that the GPU can reach"
            );
        }
        Ok(())
    }

    /// Copies `bytes`, which may be 0, and then signals `peer`: at once on the host, and queued on a GPU.
    ///
    /// # Safety
    /// `to` comes from [`Targets`]. Both ranges and the stream stay valid until the call has run.
    pub unsafe fn put(
        &self,
        to: usize,
        from: usize,
        bytes: usize,
        peer: usize,
        stream: impl Into<Stream>,
    ) -> Result<()> {
        let (pe, stream) = (self.world.pe(), stream.into());
        let signal = SignalUpdate { address: self.counts + 8 * pe.number(), op: Atomic::Add, value: 1 };
        let is_mapped = pe.session().machines() == 1 || peer == pe.number();
        pe.status()?;
        // SAFETY: the caller's promise. A put to this PE copies between any two addresses.
        unsafe {
            let Some(gpu) = pe.gpu() else {
                if !is_mapped {
                    return pe.transfer_far(
                        (true, from, to as u64),
                        Blocks::one(bytes),
                        Some(signal),
                        peer.into(),
                    );
                }
                if bytes > 0 {
                    (to as *mut u8).copy_from(from as *const u8, bytes);
                }
                return pe.put(0, std::ptr::null(), 0, Some(signal), peer);
            };
            if bytes > 0 {
                // A kernel's request names its address less the heap's, which makes that the place again.
                let (to, target) = if is_mapped { (to, pe.number()) } else { (pe.heap.start + to, peer) };
                gpu.queue(&transfer(Kind::Put, to, from, bytes, target), stream)?;
            }
            let (signal, op, value) = (signal.address as u64, signal.op as u32, signal.value);
            self.queue(Call { signal, op, value, ..transfer(Kind::Put, 0, 0, 0, peer) }, stream)
        }
    }

    /// Waits for `count` more signals from `peer`, and so for the data before them.
    ///
    /// # Safety
    /// The stream is alive.
    pub unsafe fn wait(&self, peer: usize, count: u64, stream: impl Into<Stream>) -> Result<()> {
        let (pe, word) = (self.world.pe(), self.counts + 8 * self.world.member(peer)?);
        let Some(hold) = &self.hold else {
            pe.wait_for_signals(word, count, peer)?;
            return pe.atomic(Atomic::Add, word, 8, count.wrapping_neg(), 0, pe.number()).map(drop);
        };
        let stream = stream.into();
        let on_word = |kind| Call { dtype: DType::U64 as u32, ..transfer(kind, word, 0, 8, pe.number()) };
        // SAFETY: the word is symmetric, and the caller vouches for the stream.
        unsafe {
            let (op, value) = (Compare::AtLeast as u32, peer as u64 + 1);
            self.queue(
                Call { op, value, expected: count, from: hold.address(), ..on_word(Kind::Wait) },
                stream,
            )?;
            self.queue(
                Call { op: Atomic::Add as u32, value: count.wrapping_neg(), ..on_word(Kind::Atomic) },
                stream,
            )?;
            // Under RO a host thread does the subtraction, which the next wait must not overtake.
            if self.world.pe().is_offloaded() { self.queue(on_word(Kind::Quiet), stream) } else { Ok(()) }
        }
    }

    unsafe fn queue(&self, call: Call, stream: Stream) -> Result<()> {
        self.has_queued.store(true, Ordering::Relaxed);
        // SAFETY: the caller's promise.
        unsafe { self.world.queue(&call, stream) }
    }
}

impl Drop for Signals {
    fn drop(&mut self) {
        let pe = self.world.pe();
        if let Some(gpu) = pe.gpu().filter(|_| *self.has_queued.get_mut() && !pe.session().is_inherited()) {
            let _waiter = self.hold.as_ref().map(Hold::waiter);
            let _ = gpu.wait_for_kernels();
        }
    }
}
