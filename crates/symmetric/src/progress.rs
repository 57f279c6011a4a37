//! Carries a host heap's calls to PEs on other machines, and serves theirs.
//!
//! A thread that makes a call or waits drives the link itself, which saves each message two hand-offs. A thread of the
//! library's drives it whenever the program does not, so that requests are served while the program computes. That thread
//! sleeps on the link, so a request is served at once however long the PE has been idle.

use std::mem::ManuallyDrop;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize, fence};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use unisono_bootstrap::tcp::EventFd;
use unisono_bootstrap::{Error, ErrorKind, Result, Session, Stopwatch, lock};
use unisono_gpu::one_sided::layout::Atomic;
use unisono_net::remote::{Action, Change, Ranges, Remote, Request, Target};

use crate::memory::{Blocks, update};
use crate::requests::Requests;
use crate::route::Route;

/// A request that follows a send this closely waits for others to share its message.
const GATHERING: Duration = Duration::from_micros(20);
/// While the program uses the link, and for some naps more, the thread only polls it between naps.
const NAP: Duration = Duration::from_micros(100);
const POLLS: u32 = 10;
const LONGEST_SLEEP: Duration = Duration::from_millis(100);
/// A wait yields for this long, and then sleeps on the link.
const YIELDING: Duration = Duration::from_millis(1);
/// What a PE sent just before it left may arrive after the news of that.
pub(crate) const LAST_WORDS: Duration = Duration::from_millis(300);

pub struct Progress {
    /// Never dropped in a forked child, where it stands for the parent's link and thread.
    shared: ManuallyDrop<Arc<Shared>>,
    thread: Option<JoinHandle<()>>,
}

struct Shared {
    driver: Mutex<Driver>,
    session: Arc<Session>,
    is_wanted: AtomicBool,
    is_stopped: AtomicBool,
    /// How many threads wait for the driver.
    contenders: AtomicUsize,
    /// Ends the sleep of whoever holds the driver.
    doorbell: EventFd,
}

struct Driver {
    requests: Requests,
    last_send: Instant,
}

impl Progress {
    /// A control call.
    pub fn start(session: &Arc<Session>, ranges: Arc<Ranges>) -> Result<Self> {
        let remote = Remote::open(session, "one-sided calls", ranges)?;
        let driver = Driver { requests: Requests::new(remote, session.ranks()), last_send: Instant::now() };
        let shared = Arc::new(Shared {
            driver: Mutex::new(driver),
            session: session.clone(),
            is_wanted: false.into(),
            is_stopped: false.into(),
            contenders: 0.into(),
            doorbell: EventFd::new()?,
        });
        let served = shared.clone();
        let thread = thread::Builder::new().name("unisono-serving".into()).spawn(move || {
            unisono_bootstrap::leave_signals_to_the_program();
            let _ = served.serve();
        });
        let thread = thread.map_err(|cause| Error::system("starting the one-sided calls' thread", cause))?;
        Ok(Self { shared: ManuallyDrop::new(shared), thread: Some(thread) })
    }

    /// Moves blocks between `local` and `place`, and then makes the `signal` if there is one. When a blocking call
    /// returns, a put's source is free and a get's data is there.
    ///
    /// # Safety
    /// The local side is valid for the blocks, and unless the call is blocking, until its context is quiet.
    pub unsafe fn transfer(
        &self,
        route: Route,
        (is_put, local, place): (bool, usize, u64),
        blocks: Blocks,
        signal: Option<Request>,
    ) -> Result<()> {
        let Blocks { count, bytes, to_stride, from_stride } = blocks;
        let (action, local_stride, stride) = if is_put {
            (Action::Put, from_stride, to_stride)
        } else {
            (Action::Get, to_stride, from_stride)
        };
        let mut ticket = 0;
        for block in 0..if bytes > 0 { count as isize } else { 0 } {
            let local = local.wrapping_add_signed(block * local_stride);
            let place = place.wrapping_add_signed((block * stride) as i64);
            // SAFETY: the caller vouches for the local side.
            ticket = unsafe { self.request(route, Request { action, place, bytes }, local) }?;
        }
        if let Some(signal) = signal {
            // SAFETY: it has no local side.
            ticket = unsafe { self.request(route, signal, 0) }?;
        }
        match (route.is_blocking, is_put) {
            (false, _) => self.shared.drive(|driver| driver.send_soon().map(drop)),
            (true, true) => self.wait_until_copied(route.pe, ticket),
            (true, false) => self.wait_until_done(route.pe, ticket),
        }
    }

    /// Makes an atomic operation, and gives the old value if it fetches.
    pub fn change(&self, route: Route, request: Request) -> Result<u64> {
        let mut old = [0; 8];
        // SAFETY: an answer is awaited before the word goes.
        let ticket = unsafe { self.request(route, request, old.as_mut_ptr() as usize) }?;
        match request.answer_bytes() {
            Some(_) => self.wait_until_done(route.pe, ticket)?,
            None => self.wait_until_copied(route.pe, ticket)?,
        }
        Ok(u64::from_le_bytes(old))
    }

    /// Completes the requests so far of one context, or of all.
    pub fn quiet(&self, context: Option<usize>) -> Result<()> {
        let open = self.shared.drive(|driver| Ok(driver.requests.incomplete(context)))?;
        open.into_iter().try_for_each(|(pe, ticket)| self.wait_until_done(pe, ticket))
    }

    /// Sends and serves on a thread that is waiting anyway.
    pub fn help(&self) -> Result<()> {
        self.shared.drive(|driver| driver.requests.turn(&mut HostMemory).map(drop))
    }

    /// # Safety
    /// As for [`Remote::request`].
    unsafe fn request(
        &self,
        Route { pe, context, .. }: Route,
        request: Request,
        local: usize,
    ) -> Result<u64> {
        // SAFETY: the caller's promise.
        self.wait(pe, |driver| unsafe { driver.requests.add(context, pe, request, local) })
    }

    fn wait_until_copied(&self, pe: usize, ticket: u64) -> Result<()> {
        self.wait(pe, |driver| Ok(driver.send_soon()?.has_copied(pe, ticket).then_some(())))
    }

    fn wait_until_done(&self, pe: usize, ticket: u64) -> Result<()> {
        self.wait(pe, |driver| Ok((driver.requests.remote.done(pe) >= ticket).then_some(())))
    }

    /// Drives the link until `look` finds something. If it fails, the link will never touch the caller's memory again.
    fn wait<T>(&self, pe: usize, mut look: impl FnMut(&mut Driver) -> Result<Option<T>>) -> Result<T> {
        if let Some(found) = self.shared.drive(&mut look)? {
            return Ok(found);
        }
        let (session, began, mut warned, mut left_at) =
            (&self.shared.session, Stopwatch::start(), false, None);
        loop {
            let found = self.shared.drive(|driver| {
                let has_moved = driver.requests.turn(&mut HostMemory)?;
                let (found, waited) = (look(driver)?, began.elapsed());
                if found.is_some() || has_moved || waited < YIELDING {
                    return Ok(found);
                }
                if session.has_left(pe) && left_at.get_or_insert_with(Stopwatch::start).elapsed() > LAST_WORDS
                {
                    let (gone, own) = (session.describe(pe), session.rank());
                    let message =
                        format!("{gone} left while PE {own} needed its memory; meet at a barrier first");
                    return Err(Error::new(ErrorKind::Remote, message).blaming(pe));
                }
                session.late(pe, &"a one-sided call", waited, &mut warned)?;
                self.shared.sleep(driver, LONGEST_SLEEP.min(waited / 8)).map(|()| None)
            })?;
            match found {
                Some(found) => return Ok(found),
                None => thread::yield_now(),
            }
        }
    }
}

impl Driver {
    fn send_soon(&mut self) -> Result<&Requests> {
        if self.last_send.elapsed() > GATHERING {
            self.requests.remote.flush()?;
            self.last_send = Instant::now();
        }
        Ok(&self.requests)
    }
}

impl Shared {
    /// Gives the link to one of the program's threads.
    fn drive<T>(&self, work: impl FnOnce(&mut Driver) -> Result<T>) -> Result<T> {
        if self.session.is_inherited() {
            return Err(Error::new(
                ErrorKind::InvalidUsage,
                "a forked child cannot reach PEs on other machines",
            ));
        }
        self.is_wanted.store(true, Relaxed);
        let driver = self.driver.try_lock().unwrap_or_else(|_| {
            self.contenders.fetch_add(1, SeqCst);
            self.doorbell.ring();
            let driver = lock(&self.driver);
            self.contenders.fetch_sub(1, SeqCst);
            driver
        });
        self.guard(driver, work)
    }

    /// The abort flag is read and raised under the lock, so nobody uses the link after anybody has seen a failure.
    fn guard<T>(
        &self,
        mut driver: MutexGuard<Driver>,
        work: impl FnOnce(&mut Driver) -> Result<T>,
    ) -> Result<T> {
        let abort_flag = self.session.abort_flag();
        abort_flag.check()?;
        work(&mut driver).map_err(|error| {
            abort_flag.raise(error.clone());
            abort_flag.check().err().unwrap_or(error)
        })
    }

    fn sleep(&self, driver: &mut Driver, at_most: Duration) -> Result<()> {
        if self.contenders.load(SeqCst) == 0 {
            driver.requests.remote.sleep(Some(self.doorbell.as_fd()), at_most)?;
        }
        self.doorbell.silence();
        Ok(())
    }

    fn serve(&self) -> Result<()> {
        let (mut polls, mut has_moved) = (0, false);
        while !self.is_stopped.load(Acquire) {
            polls = if self.is_wanted.swap(false, Relaxed) { POLLS } else { polls.saturating_sub(1) };
            if polls > 0 && !has_moved {
                thread::sleep(NAP);
            }
            let Ok(driver) = self.driver.try_lock() else {
                self.is_wanted.store(true, Relaxed);
                has_moved = false;
                continue;
            };
            self.guard(driver, |driver| {
                has_moved = driver.requests.turn(&mut HostMemory)?;
                if !has_moved && polls == 0 && !self.is_wanted.load(Relaxed) {
                    self.sleep(driver, LONGEST_SLEEP)
                } else {
                    Ok(())
                }
            })?;
        }
        Ok(())
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.shared.session.is_inherited() {
            return std::mem::forget(self.thread.take());
        }
        self.shared.is_stopped.store(true, Release);
        self.shared.is_wanted.store(true, Relaxed);
        self.shared.doorbell.ring();
        self.thread.take().map(JoinHandle::join);
        // The data of blocking puts has been handed to the link by now, and this hands over what is queued behind it.
        let _ = self.shared.drive(|driver| driver.requests.remote.flush());
        // SAFETY: the field is not used again.
        unsafe { ManuallyDrop::drop(&mut self.shared) };
    }
}

/// The processor's own atomic operations exclude those of this machine's PEs, which use the memory directly.
struct HostMemory;

impl Target for HostMemory {
    unsafe fn put(&mut self, address: usize, from: &[u8]) -> Result<()> {
        // Keeps a put behind an earlier one, as its maker's fence may have asked.
        fence(Release);
        // SAFETY: the trait's promise.
        unsafe { (address as *mut u8).copy_from(from.as_ptr(), from.len()) };
        Ok(())
    }

    unsafe fn get(&mut self, into: &mut [u8], address: usize) -> Result<()> {
        // SAFETY: the trait's promise.
        unsafe { into.as_mut_ptr().copy_from(address as *const u8, into.len()) };
        Ok(())
    }

    unsafe fn change(&mut self, address: usize, bytes: usize, change: Change) -> Result<Option<u64>> {
        // SAFETY: the trait's promise.
        let apply = |op| unsafe { update(op, address, bytes, change.value, change.expected) };
        Ok(Atomic::numbered(change.op.into()).map(apply))
    }

    fn complete(&mut self) -> Result<()> {
        fence(SeqCst);
        Ok(())
    }
}
