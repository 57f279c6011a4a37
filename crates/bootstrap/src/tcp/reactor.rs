//! The reactor: the thread that serves a process's listening port, its handshakes and its lines.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use rustix::event::{EventfdFlags, PollFd, eventfd, poll};

use crate::{Error, Result, lock, process, watcher};

/// Something that the reactor serves. None of its calls may block.
pub(crate) trait Task: Send {
    /// Adds what it waits for, and says when it must run even if nothing happens.
    fn interests<'a>(&'a self, into: &mut Vec<PollFd<'a>>) -> Option<Instant>;

    /// Says whether it goes on. `ready` has an entry for each of its interests.
    fn advance(&mut self, ready: &[bool], reactor: &Handle) -> bool;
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

/// The thread lives as long as someone holds this.
pub(crate) struct Reactor {
    pub handle: Handle,
    thread: Option<JoinHandle<()>>,
    generation: u64,
}

/// A way to the reactor that does not keep it running.
#[derive(Clone)]
pub(crate) struct Handle(Arc<Shared>);

struct Shared {
    bell: EventFd,
    new_tasks: Mutex<Vec<Box<dyn Task>>>,
    stop: AtomicBool,
}

impl Reactor {
    /// This process's reactor, started if there is none.
    pub fn get() -> Result<Arc<Self>> {
        let mut current = lock(&process::current().reactor);
        if let Some(reactor) = current.upgrade() {
            return Ok(reactor);
        }
        let handle = Handle(Arc::new(Shared {
            bell: EventFd::new()?,
            new_tasks: Mutex::default(),
            stop: false.into(),
        }));
        let own = handle.clone();
        let thread = thread::Builder::new().name("unisono-network".into()).stack_size(256 << 10);
        let thread = thread
            .spawn(move || own.run())
            .map_err(|cause| Error::system("starting the network thread", cause))?;
        let reactor = Arc::new(Self { handle, thread: Some(thread), generation: process::generation() });
        *current = Arc::downgrade(&reactor);
        Ok(reactor)
    }
}

impl Handle {
    pub fn add(&self, task: impl Task + 'static) {
        let mut new_tasks = lock(&self.0.new_tasks);
        if !self.0.stop.load(Ordering::Acquire) {
            new_tasks.push(Box::new(task));
            self.wake();
        }
    }

    /// Has it ask its tasks for their interests again.
    pub fn wake(&self) {
        self.0.bell.ring();
    }

    fn run(&self) {
        watcher::leave_signals_to_the_program();
        let mut tasks: Vec<Box<dyn Task>> = Vec::new();
        while !self.0.stop.load(Ordering::Acquire) {
            tasks.append(&mut lock(&self.0.new_tasks));
            let mut polled = vec![PollFd::new(&self.0.bell, rustix::event::PollFlags::IN)];
            let mut wishes = Vec::with_capacity(tasks.len());
            for task in &tasks {
                let start = polled.len();
                let deadline = task.interests(&mut polled);
                wishes.push((start..polled.len(), deadline));
            }
            let earliest = wishes.iter().filter_map(|(_, deadline)| *deadline).min();
            let patience =
                earliest.and_then(|at| at.saturating_duration_since(Instant::now()).try_into().ok());
            if poll(&mut polled, patience.as_ref()).is_err() {
                thread::sleep(crate::health::timeout::GLANCE);
            }
            let ready: Vec<_> = polled.iter().map(|fd| !fd.revents().is_empty()).collect();
            if ready[0] {
                self.0.bell.silence();
            }
            let (now, mut wishes) = (Instant::now(), wishes.into_iter());
            tasks.retain_mut(|task| {
                let (range, deadline) = wishes.next().expect("each task was asked");
                let is_due = ready[range.clone()].contains(&true) || deadline.is_some_and(|at| at <= now);
                !is_due || task.advance(&ready[range], self)
            });
        }
        // Tasks hold handles, so the list would otherwise keep itself alive.
        let unstarted = std::mem::take(&mut *lock(&self.0.new_tasks));
        drop(unstarted);
    }
}

impl Drop for Reactor {
    fn drop(&mut self) {
        let thread = self.thread.take().expect("it is dropped once");
        if self.generation != process::generation() {
            return std::mem::forget(thread);
        }
        self.handle.0.stop.store(true, Ordering::Release);
        self.handle.wake();
        if thread.thread().id() != thread::current().id() {
            let _ = thread.join();
        }
    }
}
