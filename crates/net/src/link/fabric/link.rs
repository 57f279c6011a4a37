//! The link as its user holds it.
//!
//! Most providers move data, and accept connections, only while their queue is read. So the watcher reads it on each
//! tick that finds the user elsewhere, and keeps the events for the user.

use std::os::fd::BorrowedFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::traffic::Traffic;
use crate::link::{Event, Link, Memory, Region, Write};
use unisono_bootstrap::{Result, Session, Stopwatch, lock};

/// The longest sleep that no descriptor would end in time.
const NAP: Duration = Duration::from_micros(100);
/// Some providers' descriptors stay silent while a connection is being made.
const LONGEST_SLEEP: Duration = Duration::from_millis(20);
/// How long a drop waits for its data to arrive, and then for its farewells to be answered, at a tick or two.
const DELIVERY_PATIENCE: Duration = Duration::from_secs(30);
const CLOSING_PATIENCE: Duration = Duration::from_secs(1);

pub struct FabricLink {
    session: Arc<Session>,
    /// `None` once the link is dropped.
    traffic: Arc<Mutex<Option<Traffic>>>,
    serves_gpus: bool,
    /// Whether it has passed its probe and has not failed since. Only then does its drop wait for anything.
    is_sound: Arc<AtomicBool>,
}

impl FabricLink {
    pub fn new(session: &Arc<Session>, traffic: Traffic, serves_gpus: bool) -> Self {
        let traffic = Arc::new(Mutex::new(Some(traffic)));
        let this = Self { session: session.clone(), traffic, serves_gpus, is_sound: Arc::default() };
        this.watch();
        this
    }

    /// From now on, a failure is the session's.
    pub fn trust(&self) {
        self.is_sound.store(true, Relaxed);
    }

    fn watch(&self) {
        let is_sound = self.is_sound.clone();
        let (session, traffic) = (Arc::downgrade(&self.session), Arc::downgrade(&self.traffic));
        self.session.on_tick(Box::new(move || {
            let (Some(session), Some(traffic)) = (session.upgrade(), traffic.upgrade()) else { return };
            let Ok(mut traffic) = traffic.try_lock() else { return };
            let Some(traffic) = traffic.as_mut().filter(|_| !session.abort_flag().is_raised()) else {
                return;
            };
            // A provider may need several looks for one step, and must not keep the watcher.
            if let Err(error) = (0..16).try_for_each(|_| traffic.advance(&session, false).map(drop))
                && is_sound.load(Relaxed)
            {
                session.abort_flag().raise(error);
            }
        }));
    }

    fn with<T>(&self, work: impl FnOnce(&mut Traffic) -> T) -> T {
        work(lock(&self.traffic).as_mut().expect("only the drop takes it"))
    }

    fn trying<T>(&mut self, work: impl FnOnce(&mut Traffic, &Session) -> Result<T>) -> Result<T> {
        self.with(|traffic| work(traffic, &self.session)).inspect_err(|_| self.is_sound.store(false, Relaxed))
    }

    pub fn is_delivered(&self) -> bool {
        self.with(|traffic| traffic.is_delivered(&self.session))
    }

    fn linger(&mut self, patience: Duration, is_done: impl Fn(&Self) -> bool) -> Result<()> {
        let began = Stopwatch::start();
        while !is_done(self) && !self.session.abort_flag().is_raised() && began.elapsed() < patience {
            if !self.poll(None, &mut |_| {})? {
                self.sleep(None, NAP)?;
            }
        }
        Ok(())
    }
}

impl Link for FabricLink {
    fn name(&self) -> String {
        self.with(|traffic| format!("libfabric ({})", traffic.endpoint.offer.name()))
    }

    fn serves(&self, memory: Memory) -> bool {
        memory == Memory::Host || self.serves_gpus
    }

    unsafe fn register(&mut self, address: *mut u8, bytes: usize, memory: Memory) -> Result<Region> {
        if bytes == 0 {
            return Ok(Region { key: super::abi::FI_KEY_NOTAVAIL, ..Region::default() });
        }
        // SAFETY: the caller's promise.
        self.with(|traffic| unsafe { traffic.endpoint.register(address, bytes, memory, true) })
    }

    fn deregister(&mut self, region: Region) {
        self.with(|traffic| traffic.endpoint.deregister(region.key));
    }

    unsafe fn write(&mut self, peer: usize, write: &Write<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        self.trying(|traffic, _| unsafe { traffic.write(peer, write) })
    }

    fn send(&mut self, peer: usize, message: &[u8]) -> Result<()> {
        self.trying(|traffic, _| traffic.send(peer, message))
    }

    fn is_flushed(&self) -> bool {
        self.with(|traffic| traffic.is_flushed(&self.session))
    }

    fn poll(&mut self, _: Option<usize>, each: &mut dyn FnMut(Event<'_>)) -> Result<bool> {
        self.trying(|traffic, session| Ok(traffic.advance(session, true)? | traffic.hand_over(each)))
    }

    fn sleep(&mut self, also: Option<BorrowedFd<'_>>, at_most: Duration) -> Result<()> {
        self.with(|traffic| {
            let (has_events, must_retry) = (traffic.has_events(), traffic.must_retry());
            let Some(doorbell) = traffic.endpoint.prepare_sleep().filter(|_| !has_events) else { return };
            let limit = at_most.min(if doorbell.is_none() || must_retry { NAP } else { LONGEST_SLEEP });
            let descriptors = [doorbell, also].into_iter().flatten();
            let mut descriptors: Vec<_> =
                descriptors.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
            // An interruption only ends the sleep early.
            let _ = poll(&mut descriptors, Timespec::try_from(limit).ok().as_ref());
        });
        Ok(())
    }
}

impl Drop for FabricLink {
    fn drop(&mut self) {
        if self.session.is_inherited() {
            // The endpoint is the parent's.
            return std::mem::forget(self.traffic.clone());
        }
        if self.is_sound.load(Relaxed) {
            let outcome = self.linger(DELIVERY_PATIENCE, Self::is_delivered).and_then(|()| {
                self.with(Traffic::begin_closing);
                self.linger(CLOSING_PATIENCE, |this| this.with(|traffic| traffic.has_parted(&this.session)))
            });
            outcome.unwrap_or_else(|error| self.session.abort_flag().raise(error));
        }
        let has_failed = !self.is_sound.load(Relaxed) || self.session.abort_flag().is_raised();
        let traffic = lock(&self.traffic).take().expect("only the drop takes it");
        let is_silent = !has_failed && traffic.has_parted(&self.session);
        traffic.close(is_silent);
    }
}
