//! Keeps ranks that are threads of one process on hardware queues of their own.
//!
//! CUDA gives a stream a queue along with its first work, and again if other streams took that one while it was idle.
//! Threads that ask at the same moment can get the same queue, however many are free. One rank's kernel then lies
//! behind another's, which waits for it. So threads take turns with work on a stream that may have no queue.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard};
use std::thread;
use std::time::{Duration, Instant};

use unisono_bootstrap::Result;

use super::table::{Handle, call};
use super::{Gpu, Stream, Vendor};

/// CUDA's most. No more streams than this can have one.
const MOST_QUEUES: usize = 32;
/// To take a stream's queue sooner after a launch, the program would have to keep more streams busy than there are queues.
const KEPT_FOR: Duration = Duration::from_millis(1);
/// A thread that is in the driver for so long has its queue, and may be waiting for the very work that is held back.
const LONGEST_TURN: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Queues {
    are_shared: AtomicBool,
    turn: Mutex<()>,
}

/// What is put on a stream.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Work {
    Kernel,
    /// Its branches take queues of their own.
    Graph(Handle),
    /// Such as a copy or a wait, which may or may not give the stream a queue for kernels.
    Other,
}

/// This thread's latest launches, newest first: the stream's id, which unlike its handle is never reused, what, and when.
type Launches = VecDeque<(u64, Work, Instant)>;

impl Gpu {
    /// Says that several ranks of this process use the GPU. HIP gives a stream its queue for good when it makes it.
    pub(crate) fn share_queues(&self) {
        self.queues().are_shared.store(self.vendor() == Vendor::Cuda, Relaxed);
    }

    /// To be held while the work is put on the stream, with the GPU entered.
    #[inline]
    pub(super) fn turn(&self, stream: Stream, work: Work) -> Result<Option<MutexGuard<'static, ()>>> {
        let needs_one = self.queues().are_shared.load(Relaxed) && self.may_take_queue(stream, work)?;
        Ok(needs_one.then(|| self.queues().await_turn()).flatten())
    }

    fn may_take_queue(&self, stream: Stream, work: Work) -> Result<bool> {
        thread_local!(static LAUNCHES: RefCell<Launches> = const { RefCell::new(Launches::new()) });
        if self.capture(stream)?.is_some() {
            return Ok(false);
        }
        let mut id = 0;
        // SAFETY: the stream is alive, and the output is a live integer.
        unsafe { call!(self.cuda()?, cuStreamGetId(stream.0, &mut id)) }?;
        // A thread that is ending has lost its list.
        match LAUNCHES.try_with(|launches| note(&mut launches.borrow_mut(), id, work)).ok().flatten() {
            Some(since) if since < KEPT_FOR => Ok(false),
            None if work != Work::Other => Ok(true),
            // A busy stream keeps its queue. It can also be full, and the call would then wait with the turn.
            _ => self.is_idle(stream),
        }
    }
}

/// How long ago the like was launched on the stream, or anything for [`Work::Other`].
fn note(launches: &mut Launches, stream: u64, work: Work) -> Option<Duration> {
    let now = Instant::now();
    let place =
        launches.iter().position(|&(id, done, _)| id == stream && (done == work || work == Work::Other));
    let since = place.map(|place| now - launches[place].2);
    if work != Work::Other {
        launches.remove(place.unwrap_or(MOST_QUEUES - 1));
        launches.push_front((stream, work, now));
    }
    since
}

impl Queues {
    /// A turn is far shorter than the time that a sleeping thread takes to wake.
    fn await_turn(&self) -> Option<MutexGuard<'_, ()>> {
        let began = Instant::now();
        while began.elapsed() < LONGEST_TURN {
            match self.turn.try_lock() {
                Ok(turn) => return Some(turn),
                Err(_) => thread::yield_now(),
            }
        }
        None
    }
}
