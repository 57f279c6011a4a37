//! The reactor: the thread that serves a process's listening port, its handshakes and its control connections.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, Weak};
use std::thread::{self, JoinHandle};

use rustix::event::{EventfdFlags, eventfd};
use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;

use crate::os::process::{self, PerProcess};
use crate::{Error, Result, lock};

static CURRENT: PerProcess<Mutex<Weak<Reactor>>> = PerProcess::new();

/// The thread lives as long as someone holds this, so its tasks must not.
pub(crate) struct Reactor {
    pub handle: Handle,
    /// Dropping the sender stops the thread.
    thread: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
    generation: u64,
}

impl Reactor {
    /// This process's reactor, started if there is none.
    pub fn get() -> Result<Arc<Self>> {
        let mut current = lock(CURRENT.get());
        if let Some(reactor) = current.upgrade() {
            return Ok(reactor);
        }
        let failed = |cause| Error::system("starting the network thread", cause);
        let runtime = Builder::new_current_thread().enable_io().enable_time().build().map_err(failed)?;
        let (handle, (stop, stopped)) = (runtime.handle().clone(), oneshot::channel());
        let run = move || {
            process::leave_signals_to_the_program();
            let _ = runtime.block_on(stopped);
        };
        let thread = thread::Builder::new().name("unisono-network".into()).stack_size(512 << 10).spawn(run);
        let thread = Some((stop, thread.map_err(failed)?));
        let reactor = Arc::new(Self { handle, thread, generation: process::generation() });
        *current = Arc::downgrade(&reactor);
        Ok(reactor)
    }
}

impl Drop for Reactor {
    fn drop(&mut self) {
        let (stop, thread) = self.thread.take().expect("it is dropped once");
        if self.generation != process::generation() {
            return std::mem::forget((stop, thread));
        }
        drop(stop);
        if thread.thread().id() != thread::current().id() {
            let _ = thread.join();
        }
    }
}

/// A descriptor that is readable from a ring until it is silenced.
pub struct EventFd(OwnedFd);

impl EventFd {
    pub fn new() -> Result<Self> {
        let fd = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        fd.map(Self).map_err(|cause| Error::system("creating an event descriptor", cause))
    }

    pub fn ring(&self) {
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    pub fn silence(&self) {
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

impl AsFd for EventFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
