//! Decides how long a failed call holds its stream, so that nothing computes on an output that was never written.
//!
//! The kernel that fails waits for a word from here. The program *takes* the failure to let it go on, with NaN in its
//! float outputs. If the program does not even ask, the kernel is told to end in a device error.

use std::{
    mem::offset_of,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::SeqCst},
    },
};

use unisono_bootstrap::{AbortFlag, ErrorKind, Result, Session, warn};

use crate::{
    driver::{Gpu, PinnedMemory},
    layout::{self, VERDICT_GO_ON, VERDICT_TRAP},
};

/// The watcher's ticks in 10 s. Counting them leaves out any time for which the process was stopped.
const TICKS_BEFORE_TRAP: u32 = 100;

/// One communicator's say over its failed kernels.
pub struct Hold {
    words: PinnedMemory,
    abort_flag: AbortFlag,
    /// The calls that are waiting for the GPU, and will return any failure.
    waiters: AtomicU32,
    was_asked: AtomicBool,
    ticks_held: AtomicU32,
}

/// While it lives, a failure counts as taken at once.
pub struct Waiter(Arc<Hold>);

impl Hold {
    pub(crate) fn start(session: &Session, gpu: &Gpu) -> Result<Arc<Self>> {
        let hold = Arc::new(Self {
            words: PinnedMemory::allocate(gpu, size_of::<layout::Hold>())?,
            abort_flag: session.abort_flag().clone(),
            waiters: 0.into(),
            was_asked: false.into(),
            ticks_held: 0.into(),
        });
        let weak = Arc::downgrade(&hold);
        session.abort_flag().on_cause(move |cause| {
            let is_taken =
                |hold: &Arc<Self>| cause.kind() == ErrorKind::Aborted || hold.waiters.load(SeqCst) > 0;
            weak.upgrade().filter(is_taken).inspect(|hold| hold.take());
        });
        let (weak, rank) = (Arc::downgrade(&hold), session.rank());
        session.on_tick(Box::new(move || _ = weak.upgrade().inspect(|hold| hold.tick(rank))));
        Ok(hold)
    }

    /// Where kernels find their words.
    pub fn address(&self) -> u64 {
        self.words.address()
    }

    /// Lets failed calls end, now and from now on.
    pub fn take(&self) {
        self.decide(VERDICT_GO_ON);
    }

    /// Notes that the program has been told of the failure, and so will deal with it in its own time.
    pub fn note_asked(&self) {
        self.was_asked.store(true, SeqCst);
    }

    /// For a call that is about to wait for the GPU, and will then return any failure.
    pub fn waiter(self: &Arc<Self>) -> Waiter {
        self.waiters.fetch_add(1, SeqCst);
        if self.abort_flag.is_raised() {
            self.take();
        }
        Waiter(self.clone())
    }

    fn word(&self, field: usize) -> &AtomicU64 {
        // SAFETY: callers name a word of the layout, and kernels access those atomically.
        unsafe { &*self.words.host().add(field).cast() }
    }

    /// The first verdict stands.
    fn decide(&self, verdict: u32) -> bool {
        self.word(offset_of!(layout::Hold, verdict))
            .compare_exchange(0, verdict.into(), SeqCst, SeqCst)
            .is_ok()
    }

    fn tick(&self, rank: usize) {
        let Err(cause) = self.abort_flag.check() else { return };
        if self.waiters.load(SeqCst) > 0 {
            self.take();
        }
        if self.word(offset_of!(layout::Hold, is_held)).load(SeqCst) == 0 {
            return;
        }
        let ticks = self.ticks_held.load(SeqCst);
        self.ticks_held.store(ticks.saturating_add(1), SeqCst);
        // A program that waits for the GPU, or only replays graphs, makes no call that could return the error.
        if ticks == 0 && cause.kind() != ErrorKind::Aborted {
            warn!("the GPU calls of rank {rank} have failed: {cause}");
        }
        if ticks >= TICKS_BEFORE_TRAP && !self.was_asked.load(SeqCst) && self.decide(VERDICT_TRAP) {
            warn!(
                "rank {rank} has not asked for its communicator's status in the 10 s since its GPU calls failed, so \
                 their stream ends in a device error; to recover instead, poll the status, and then abort or shrink"
            );
        }
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        self.0.waiters.fetch_sub(1, SeqCst);
    }
}
