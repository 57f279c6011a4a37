//! The watcher: the background thread of a process, which owns its liveness words and runs periodic checks.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::liveness::{LivenessList, LivenessWord, MOST_WORDS};
use crate::os::process::{PerProcess, leave_signals_to_the_program, this_thread};
use crate::{Error, ErrorKind, Result, Stopwatch, lock, warn};

const TICK: Duration = Duration::from_millis(100);
/// The time between the turns of a task that is in a hurry.
pub(crate) const HURRIED_POLL: Duration = Duration::from_millis(2);

/// With more tasks than this they take turns, so that idle communicators cost little, but each gets one in every
/// `MOST_TICKS`.
const TASKS_PER_TICK: usize = 250;
const MOST_TICKS: usize = 4;

static WATCHERS: PerProcess<Mutex<Vec<Weak<Watcher>>>> = PerProcess::new();

/// When a task wants its next turn.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Next {
    Never,
    Tick,
    /// Also between the ticks.
    Soon,
}

/// It is told whether this turn is a tick.
type Task = Box<dyn FnMut(bool) -> Next + Send>;

/// The thread lives as long as someone holds this.
pub(crate) struct Watcher {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
    thread_id: u32,
}

struct Shared {
    liveness: LivenessList,
    new_tasks: Mutex<Vec<Task>>,
    stop: AtomicBool,
}

impl Watcher {
    /// This process's watcher, started if there is none with room. Each holder may insert one word.
    pub fn get() -> Result<Arc<Self>> {
        let mut all = lock(WATCHERS.get());
        all.retain(|watcher| watcher.strong_count() > 0);
        if let Some(watcher) =
            all.iter().filter(|known| known.strong_count() < MOST_WORDS).find_map(Weak::upgrade)
        {
            return Ok(watcher);
        }
        let watcher = Arc::new(Self::start()?);
        all.push(Arc::downgrade(&watcher));
        Ok(watcher)
    }

    pub fn add(&self, task: impl FnMut(bool) -> Next + Send + 'static) {
        lock(&self.shared.new_tasks).push(Box::new(task));
    }

    pub fn is_this_thread(&self) -> bool {
        this_thread() == self.thread_id
    }

    /// # Safety
    /// `word` must stay mapped until it is removed.
    pub unsafe fn insert(&self, word: &LivenessWord) {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.shared.liveness.insert(word, self.thread_id) }
    }

    pub fn remove(&self, word: &LivenessWord) {
        self.shared.liveness.remove(word);
    }

    fn start() -> Result<Self> {
        let shared = Arc::new(Shared {
            liveness: LivenessList::new(),
            new_tasks: Mutex::default(),
            stop: false.into(),
        });
        let (announce, announced) = mpsc::sync_channel(1);
        let own = shared.clone();
        let body = move || {
            leave_signals_to_the_program();
            own.liveness.own_during(|accepted| {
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
        // Each with the ticks since its last.
        let mut tasks: Vec<(Task, Next, usize)> = Vec::new();
        let mut ticked = Instant::now();
        while !self.stop.load(Ordering::Acquire) {
            let is_hurried = tasks.iter().any(|&(_, next, _)| next == Next::Soon);
            thread::park_timeout(if is_hurried {
                HURRIED_POLL
            } else {
                TICK.saturating_sub(ticked.elapsed())
            });
            // Keeps the clock going for waits that seldom read it.
            Stopwatch::start();
            let is_tick = ticked.elapsed() >= TICK;
            if is_tick {
                ticked = Instant::now();
            }
            tasks.extend(lock(&self.new_tasks).drain(..).map(|task| (task, Next::Tick, MOST_TICKS)));
            let period = tasks.len().div_ceil(TASKS_PER_TICK).min(MOST_TICKS);
            tasks.retain_mut(|(task, next, waited)| {
                *waited += usize::from(is_tick);
                let is_due = is_tick && *waited >= period;
                if is_due || *next == Next::Soon {
                    (*next, *waited) = (task(is_due), if is_due { 0 } else { *waited });
                }
                *next != Next::Never
            });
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
