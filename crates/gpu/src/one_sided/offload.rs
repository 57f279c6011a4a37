//! The RO back end's host thread, which carries out every PE's requests on this PE's heap.
//!
//! It uses only copies and stream writes, which need no room on the GPU. All atomic operations on a heap pass
//! through its one thread, the PE's own too, and so exclude each other.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use unisono_transport::{Error, ErrorKind, Result, Session, SharedMemory};

use super::layout::{Atomic, Kind, PAYLOAD_BYTES, Phase, RING_SLOTS, Request, Ring};
use super::word;
use crate::driver::{Gpu, MemoryOperation, OwnedStream, PinnedMemory, Pinning};

/// A kernel cannot wake the thread, so it polls: busily for this long, and then with ever longer naps.
const BUSY: Duration = Duration::from_millis(2);
const LONGEST_NAP: Duration = Duration::from_millis(1);

/// This PE's rings to all PEs, and the thread that serves theirs to it.
pub struct Offload {
    pinning: Pinning,
    _outgoing: SharedMemory,
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Offload {
    /// A control call. `mapped` says how much of the heap at `heap` requests may use.
    pub fn start(session: &Arc<Session>, gpu: &Gpu, heap: u64, mapped: Arc<AtomicUsize>) -> Result<Self> {
        let bytes = session.ranks() * size_of::<Ring>();
        let mut outgoing = SharedMemory::create(bytes)?;
        let mut incoming = Vec::new();
        session.share("rings", &(), outgoing.fd().as_ref().map(AsFd::as_fd), |_, (), descriptor| {
            let lost = || Error::new(ErrorKind::Internal, "a PE's rings came without their descriptor");
            let mut rings = SharedMemory::map(descriptor.ok_or_else(lost)?, bytes)?;
            rings.close_fd();
            incoming.push(rings);
            Ok(())
        })?;
        outgoing.close_fd();
        // SAFETY: the fields are dropped in order, so the pinning ends before the mapping.
        let pinning = unsafe { Pinning::new(gpu, outgoing.address(), bytes) }?;
        let (stream, staging) =
            (OwnedStream::new(gpu)?, PinnedMemory::allocate(gpu, RING_SLOTS * PAYLOAD_BYTES)?);
        let server =
            Server { session: session.clone(), gpu: gpu.clone(), stream, staging, incoming, heap, mapped };
        let stop = Arc::new(AtomicBool::new(false));
        let stopped = stop.clone();
        let thread = thread::Builder::new().name("unisono-offload".into()).spawn(move || {
            if let Err(error) = server.run(&stopped) {
                server.session.alarm().raise(error);
            }
        });
        let thread = thread.map_err(|cause| Error::system("starting the RO back end's thread", cause))?;
        Ok(Self { pinning, _outgoing: outgoing, stop, thread: Some(thread) })
    }

    /// Where kernels find the rings.
    pub fn rings(&self) -> u64 {
        self.pinning.address()
    }
}

impl Drop for Offload {
    fn drop(&mut self) {
        self.stop.store(true, Relaxed);
        self.thread.take().map(JoinHandle::join);
    }
}

struct Server {
    session: Arc<Session>,
    gpu: Gpu,
    stream: OwnedStream,
    /// A payload for each slot of the ring that is being served.
    staging: PinnedMemory,
    /// Each PE's rings, of which one leads here.
    incoming: Vec<SharedMemory>,
    heap: u64,
    mapped: Arc<AtomicUsize>,
}

impl Server {
    fn run(&self, stop: &AtomicBool) -> Result<()> {
        let _entered = self.gpu.enter()?;
        let mut last_work = Instant::now();
        while !stop.load(Relaxed) && !self.session.alarm().is_raised() {
            for origin in 0..self.incoming.len() {
                if self.serve(origin)? {
                    last_work = Instant::now();
                }
            }
            match last_work.elapsed() {
                idle if idle < BUSY => thread::yield_now(),
                idle => thread::sleep(LONGEST_NAP.min(idle / 64)),
            }
        }
        Ok(())
    }

    /// Carries out up to a lap of the requests from `origin`, and says whether there were any.
    fn serve(&self, origin: usize) -> Result<bool> {
        let ring = self.incoming[origin].address().cast::<Ring>().wrapping_add(self.session.rank());
        let first = word!(ring, served).load(Relaxed);
        let mut ticket = first;
        while ticket < first + RING_SLOTS as u64 {
            let slot = ticket as usize % RING_SLOTS;
            // SAFETY: the slot lies in the ring, which lies in the mapping.
            let request = unsafe { &raw mut (*ring).slots[slot] };
            if word!(request, state).load(Acquire) != Phase::Posted.state(ticket, RING_SLOTS) {
                break;
            }
            let wants_answer = word!(request, wants_answer).load(Relaxed) != 0;
            self.carry_out(origin, request, slot, wants_answer)?;
            let state = match wants_answer {
                true => Phase::Answered.state(ticket, RING_SLOTS),
                false => Phase::Free.state(ticket + RING_SLOTS as u64, RING_SLOTS),
            };
            word!(request, state).store(state, Release);
            ticket += 1;
        }
        if ticket > first {
            self.gpu.synchronize(self.stream.handle())?;
            word!(ring, served).store(ticket, Release);
        }
        Ok(ticket > first)
    }

    fn carry_out(&self, origin: usize, request: *mut Request, slot: usize, wants_answer: bool) -> Result<()> {
        let (offset, bytes) =
            (word!(request, offset).load(Relaxed), word!(request, bytes).load(Relaxed) as usize);
        let refused = || {
            let own = self.session.rank();
            let message = format!(
                "a kernel on PE {origin} asked for {bytes} bytes at offset {offset:#x} of the heap of PE {own}, \
                 which is not a symmetric address"
            );
            Error::new(ErrorKind::InvalidUsage, message).blaming(origin)
        };
        if bytes > PAYLOAD_BYTES || offset.saturating_add(bytes as u64) > self.mapped.load(Acquire) as u64 {
            return Err(refused());
        }
        let (address, stream, at) = (self.heap + offset, self.stream.handle(), slot * PAYLOAD_BYTES);
        let (staged, staged_for_gpu) =
            (self.staging.host().wrapping_add(at), self.staging.address() + at as u64);
        let fetch = || {
            self.gpu.copy(stream, staged_for_gpu, address, bytes)?;
            self.gpu.synchronize(stream)
        };
        // SAFETY: the request lies in the mapping.
        let payload = unsafe { (&raw mut (*request).payload).cast::<u8>() };
        let kind = Kind::numbered(word!(request, kind).load(Relaxed) as u32);
        match (kind, Atomic::numbered(word!(request, atomic).load(Relaxed) as u32)) {
            (Some(Kind::Put), _) => {
                // SAFETY: both hold a payload. The slot is ours while it is posted, and its staging until the
                // copy is queued.
                unsafe { staged.copy_from_nonoverlapping(payload, bytes) };
                self.gpu.copy(stream, address, staged_for_gpu, bytes)
            }
            (Some(Kind::Get), _) => {
                // SAFETY: as above, and the copy into the staging is over.
                fetch().map(|()| unsafe { payload.copy_from_nonoverlapping(staged, bytes) })
            }
            (Some(Kind::Atomic), Some(atomic))
                if matches!(bytes, 1 | 2 | 4 | 8) && offset % bytes as u64 == 0 =>
            {
                let staged = staged.cast::<u64>();
                // SAFETY: the staging is aligned, and is ours while no copy is queued.
                let stage = |value: u64| unsafe { staged.write(value) };
                stage(0);
                if atomic != Atomic::Set || wants_answer {
                    fetch()?;
                }
                // SAFETY: as for `stage`.
                let old = unsafe { staged.read() };
                let value = word!(request, value).swap(old, Relaxed);
                let Some(value) = atomic.apply(old, value, word!(request, expected).load(Relaxed)) else {
                    return Ok(());
                };
                // Unlike a copy, a stream's write is promised to arrive whole, and after earlier writes.
                let write = match bytes {
                    8 => MemoryOperation::WriteWide { address, value },
                    4 => MemoryOperation::Write { address, value: value as u32 },
                    _ => {
                        stage(value);
                        return self.gpu.copy(stream, address, staged_for_gpu, bytes);
                    }
                };
                self.gpu.memory_operations(stream, &[write])
            }
            _ => Err(refused()),
        }
    }
}
