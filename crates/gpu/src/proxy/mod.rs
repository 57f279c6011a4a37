//! The thread that carries a rank's chunks to and from other machines, while its kernels run.
//!
//! Kernels leave what they send in an outbox, and find what they receive in an inbox. They also post each round's
//! signature, from which the proxy picks the same plan. So it needs no word from the host, and graphs replay.

mod buffers;
mod channels;
pub mod offload;
mod pipes;
mod wire;

use std::os::fd::{AsFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, eventfd};
use unisono_bootstrap::{Error, ErrorKind, Result, Session};
use unisono_net::link::Link;
use unisono_plan::Selector;

use crate::failure::Signals;
pub use buffers::ProxyBuffers;
use channels::Channels;
use pipes::Pipes;
use wire::{Arrival, Wire};

/// How long the proxy looks for work before it begins to nap.
const SPINNING: Duration = Duration::from_micros(500);
/// Nothing can wake it for a kernel, so it naps for this share of the time that it has been idle.
const NAP_SHARE: u32 = 200;
const SHORTEST_NAP: Duration = Duration::from_micros(20);
const LONGEST_NAP: Duration = Duration::from_millis(10);

/// Dropping it delivers what kernels have sent, and ends the thread.
pub struct Proxy {
    bell: Arc<Bell>,
    thread: Option<JoinHandle<()>>,
}

struct Bell {
    descriptor: OwnedFd,
    is_napping: AtomicBool,
    must_stop: AtomicBool,
}

impl Proxy {
    /// A control call. `selector` must choose as the rank's own does.
    pub fn start(
        session: &Arc<Session>,
        link: Box<dyn Link>,
        buffers: &Arc<ProxyBuffers>,
        signals: &Arc<Signals>,
        selector: Selector,
    ) -> Result<Self> {
        let descriptor = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map_err(|cause| Error::system("making the proxy's bell", cause))?;
        let bell = Arc::new(Bell { descriptor, is_napping: false.into(), must_stop: false.into() });
        let mut worker = Worker {
            wire: Wire::new(session, link, buffers)?,
            channels: Channels::new(session, buffers, selector),
            pipes: Pipes::new(buffers),
            session: session.clone(),
            signals: signals.clone(),
            bell: bell.clone(),
        };
        let run = move || {
            unisono_bootstrap::leave_signals_to_the_program();
            let panicked =
                |_| Err(Error::new(ErrorKind::Internal, "the proxy panicked; please report this bug"));
            if let Err(cause) = catch_unwind(AssertUnwindSafe(|| worker.run())).unwrap_or_else(panicked) {
                worker.session.fail(cause);
            }
        };
        let thread = thread::Builder::new().name("unisono-proxy".into()).spawn(run);
        Ok(Self { bell, thread: Some(thread.map_err(|cause| Error::system("starting the proxy", cause))?) })
    }

    /// Says that a kernel is about to need it.
    pub fn wake(&self) {
        if self.bell.is_napping.swap(false, Ordering::SeqCst) {
            // It fails only if the bell has been rung too often to count.
            let _ = rustix::io::write(&self.bell.descriptor, &1u64.to_ne_bytes());
        }
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.bell.must_stop.store(true, Ordering::SeqCst);
        self.wake();
        // It has turned any panic into the communicator's failure.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

struct Worker {
    wire: Wire,
    channels: Channels,
    pipes: Pipes,
    session: Arc<Session>,
    signals: Arc<Signals>,
    bell: Arc<Bell>,
}

impl Worker {
    fn run(&mut self) -> Result<()> {
        let (mut last_work, mut reported) = (Instant::now(), Vec::new());
        loop {
            self.session.abort_flag().check()?;
            let is_last_look = self.bell.must_stop.load(Ordering::SeqCst);
            if self.work()? {
                last_work = Instant::now();
                reported.drain(..).for_each(|peer| self.signals.report_progress(peer));
            } else if is_last_look {
                return Ok(());
            } else if last_work.elapsed() < SPINNING {
                thread::yield_now();
            } else {
                if reported.is_empty() {
                    self.channels.each_wait(|peer, call| {
                        self.signals.report_wait(peer, call);
                        reported.push(peer);
                    });
                }
                if self.nap(last_work.elapsed() / NAP_SHARE)? {
                    last_work = Instant::now();
                }
            }
        }
    }

    /// Says whether anything moved.
    fn work(&mut self) -> Result<bool> {
        let Self { wire, channels, pipes, .. } = self;
        let sent = channels.advance(wire)? | pipes.advance(wire)?;
        let arrived = wire.poll(|peer, arrival| match arrival {
            Arrival::Header { channel, header } => channels.note_header(channel, peer, header),
            Arrival::Signal { channel } => channels.note_signal(channel, peer),
            Arrival::Sent { channel } => channels.note_sent(channel),
            Arrival::Filled { pipe, posted } => pipes.note_filled(pipe, peer, posted),
            Arrival::Emptied { pipe, count } => pipes.note_emptied(pipe, peer, count),
        })?;
        Ok(sent | arrived)
    }

    /// Says whether the bell was rung.
    fn nap(&mut self, length: Duration) -> Result<bool> {
        let Bell { descriptor, is_napping, must_stop } = &*self.bell;
        is_napping.store(true, Ordering::SeqCst);
        if !must_stop.load(Ordering::SeqCst) {
            self.wire.sleep(descriptor.as_fd(), length.clamp(SHORTEST_NAP, LONGEST_NAP))?;
        }
        is_napping.store(false, Ordering::Relaxed);
        Ok(rustix::io::read(descriptor, &mut [0; 8]).is_ok())
    }
}
