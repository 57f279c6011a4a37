//! The watcher: the background thread of a process, which owns its lifelines and runs periodic checks.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crate::health::liveness::{Lifeline, Lifelines};
use crate::{Error, ErrorKind, Result, Stopwatch, lock, process, warn};

pub(crate) const TICK: Duration = Duration::from_millis(100);

thread_local! {
    /// How long the watcher sleeps after this tick.
    static PAUSE: Cell<Duration> = const { Cell::new(TICK) };
}

/// Runs at each tick until it returns false.
type Task = Box<dyn FnMut() -> bool + Send>;

/// The thread lives as long as someone holds this.
pub(crate) struct Watcher {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
    thread_id: u32,
}

struct Shared {
    lifelines: Lifelines,
    new_tasks: Mutex<Vec<Task>>,
    stop: AtomicBool,
}

impl Watcher {
    /// This process's watcher, started if there is none.
    pub fn get() -> Result<Arc<Self>> {
        let mut current = lock(&process::current().watcher);
        if let Some(watcher) = current.upgrade() {
            return Ok(watcher);
        }
        let watcher = Arc::new(Self::start()?);
        *current = Arc::downgrade(&watcher);
        Ok(watcher)
    }

    pub fn add(&self, task: impl FnMut() -> bool + Send + 'static) {
        lock(&self.shared.new_tasks).push(Box::new(task));
    }

    pub fn is_this_thread(&self) -> bool {
        this_thread() == self.thread_id
    }

    /// # Safety
    /// `lifeline` must stay mapped until it is untied.
    pub unsafe fn tie(&self, lifeline: &Lifeline) {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.shared.lifelines.tie(lifeline, self.thread_id) }
    }

    pub fn untie(&self, lifeline: &Lifeline) {
        self.shared.lifelines.untie(lifeline);
    }

    fn start() -> Result<Self> {
        let shared =
            Arc::new(Shared { lifelines: Lifelines::new(), new_tasks: Mutex::default(), stop: false.into() });
        let (announce, announced) = mpsc::sync_channel(1);
        let own = shared.clone();
        let body = move || {
            leave_signals_to_the_program();
            own.lifelines.own_during(|accepted| {
                if let Err(cause) = accepted {
                    warn!("no robust futexes ({cause}): if this process dies, only a timeout will tell its peers");
                }
                let _ = announce.send(this_thread());
                own.run();
            });
        };
        let thread = thread::Builder::new().name("unisono-watcher".into()).spawn(body);
        let thread = thread.map_err(|cause| Error::system("starting the watcher thread", cause))?;
        let thread_id = announced
            .recv()
            .map_err(|_| Error::new(ErrorKind::Internal, "the watcher thread ended early"))?;
        Ok(Self { shared, thread: Some(thread), thread_id })
    }
}

impl Shared {
    fn run(&self) {
        let mut tasks = Vec::new();
        while !self.stop.load(Ordering::Acquire) {
            thread::park_timeout(PAUSE.replace(TICK));
            // Keeps the clock going for waits that seldom read it.
            Stopwatch::start();
            tasks.append(&mut lock(&self.new_tasks));
            tasks.retain_mut(|task| task());
        }
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        self.shared.stop.store(true, Ordering::Release);
        // Waiting is brief, since no task is left, and lets the program unload the library afterwards.
        if let Some(thread) = self.thread.take().filter(|_| !self.is_this_thread()) {
            thread.thread().unpark();
            let _ = thread.join();
        }
    }
}

/// For a task that wants its next turn sooner than usual.
pub(crate) fn tick_within(pause: Duration) {
    PAUSE.set(PAUSE.get().min(pause));
}

/// The kernel's id of the calling thread.
pub(crate) fn this_thread() -> u32 {
    rustix::thread::gettid().as_raw_nonzero().get() as u32
}

/// Blocks all signals on this thread, which is one of the library's.
pub fn leave_signals_to_the_program() {
    let mut all = std::mem::MaybeUninit::uninit();
    // SAFETY: `sigfillset` initialises the set before it is read, and the mask affects only this thread.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_BLOCK, all.as_ptr(), std::ptr::null_mut());
    }
}
