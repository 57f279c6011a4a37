//! The progress thread: one for each process, which moves data for those who cannot, such as kernels.
//!
//! A kernel cannot wake it, so it polls. Each task has its own pace: every turn while it has work, and then ever more
//! seldom. An idle task therefore costs a busy one next to nothing.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, Weak, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use unisono_bootstrap::{Error, ErrorKind, Result, Session, lock};

/// How long a task gets every turn after its last work.
const SPINNING: Duration = Duration::from_micros(500);
/// Then its turns are apart by this share of the time that it has been idle.
const NAP_SHARE: u32 = 200;
const SHORTEST_NAP: Duration = Duration::from_micros(20);
const LONGEST_NAP: Duration = Duration::from_millis(10);

/// The thread, with the process that started it. A forked child starts its own.
static CURRENT: Mutex<(u32, Weak<Thread>)> = Mutex::new((0, Weak::new()));

/// Work for the progress thread.
pub trait Task: Send + 'static {
    /// An error of the task fails this session, and a task whose session has failed gets no more turns.
    fn session(&self) -> &Session;

    /// Does what it can without waiting, and says whether that was anything. If it `is_idle`, it has long done nothing.
    fn advance(&mut self, is_idle: bool) -> Result<bool>;
}

/// A task that the thread serves until this is dropped. The thread ends with its last task.
pub struct Served<T> {
    shared: Arc<Shared<T>>,
    thread: Arc<Thread>,
}

struct Shared<T> {
    task: Mutex<Option<T>>,
    is_woken: AtomicBool,
    is_withdrawn: AtomicBool,
}

trait Turns: Send + Sync {
    fn take_wake(&self) -> bool;
    /// `None` once the task is over.
    fn turn(&self, is_idle: bool) -> Option<bool>;
}

struct Thread {
    new_tasks: Option<mpsc::Sender<Arc<dyn Turns>>>,
    handle: Option<JoinHandle<()>>,
}

impl<T: Task> Served<T> {
    /// Hands the task to this process's thread, which is started if there is none.
    pub fn new(task: T) -> Result<Self> {
        let thread = Thread::get()?;
        let shared =
            Arc::new(Shared { task: Some(task).into(), is_woken: true.into(), is_withdrawn: false.into() });
        thread.new_tasks.iter().for_each(|tasks| _ = tasks.send(shared.clone()));
        thread.unpark();
        Ok(Self { shared, thread })
    }
}

impl<T> Served<T> {
    /// Says that the task is about to have work.
    pub fn wake(&self) {
        self.shared.is_woken.store(true, Release);
        self.thread.unpark();
    }
}

impl<T> Drop for Served<T> {
    fn drop(&mut self) {
        // The thread then leaves the lock alone, which it would otherwise win each time.
        self.shared.is_withdrawn.store(true, Relaxed);
        let task = lock(&self.shared.task).take();
        drop(task);
    }
}

impl<T: Task> Turns for Shared<T> {
    fn take_wake(&self) -> bool {
        self.is_woken.load(Relaxed) && self.is_woken.swap(false, Acquire)
    }

    fn turn(&self, is_idle: bool) -> Option<bool> {
        let mut task = (!self.is_withdrawn.load(Relaxed)).then(|| lock(&self.task))?;
        let task = task.as_mut().filter(|task| !task.session().abort_flag().is_raised())?;
        let panicked =
            |_| Err(Error::new(ErrorKind::Internal, "the progress thread panicked; please report this bug"));
        let outcome = catch_unwind(AssertUnwindSafe(|| task.advance(is_idle))).unwrap_or_else(panicked);
        outcome.map_err(|cause| task.session().fail(cause)).ok()
    }
}

impl Thread {
    fn get() -> Result<Arc<Self>> {
        let (mut current, process) = (lock(&CURRENT), std::process::id());
        if let Some(thread) = (current.0 == process).then(|| current.1.upgrade()).flatten() {
            return Ok(thread);
        }
        let (new_tasks, tasks) = mpsc::channel();
        let handle = thread::Builder::new().name("unisono-progress".into()).spawn(move || run(&tasks));
        let handle = handle.map_err(|cause| Error::system("starting the progress thread", cause))?;
        let thread = Arc::new(Self { new_tasks: Some(new_tasks), handle: Some(handle) });
        *current = (process, Arc::downgrade(&thread));
        Ok(thread)
    }

    fn unpark(&self) {
        self.handle.iter().for_each(|handle| handle.thread().unpark());
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        self.new_tasks = None;
        self.unpark();
        // It has turned any panic into a communicator's failure.
        let _ = self.handle.take().map(JoinHandle::join);
    }
}

/// A task, with the times of its last work and its last turn.
struct Paced {
    task: Arc<dyn Turns>,
    worked: Instant,
    turned: Instant,
}

impl Paced {
    fn nap(&self) -> Duration {
        match self.turned.saturating_duration_since(self.worked) {
            idle if idle < SPINNING => Duration::ZERO,
            idle => (idle / NAP_SHARE).clamp(SHORTEST_NAP, LONGEST_NAP),
        }
    }
}

fn run(new_tasks: &mpsc::Receiver<Arc<dyn Turns>>) {
    unisono_bootstrap::leave_signals_to_the_program();
    let mut tasks = Vec::new();
    loop {
        let now = Instant::now();
        match new_tasks.try_recv() {
            Ok(task) => {
                tasks.push(Paced { task, worked: now, turned: now });
                continue;
            }
            Err(mpsc::TryRecvError::Disconnected) => return,
            Err(mpsc::TryRecvError::Empty) => {}
        }
        let (mut any_worked, mut next) = (false, now + LONGEST_NAP);
        tasks.retain_mut(|paced| {
            if paced.task.take_wake() {
                paced.worked = now;
            }
            // Turns may come early, so that idle tasks fall into step and share one waking.
            if paced.turned + paced.nap() / 2 <= now {
                let Some(has_worked) = paced.task.turn(!paced.nap().is_zero()) else { return false };
                paced.turned = now;
                if has_worked {
                    (paced.worked, any_worked) = (Instant::now(), true);
                }
            }
            next = next.min(paced.turned + paced.nap());
            true
        });
        if next > now {
            thread::park_timeout(next - now);
        } else if !any_worked {
            thread::yield_now();
        }
    }
}
