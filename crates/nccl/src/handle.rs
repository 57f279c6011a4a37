//! The table behind `ncclComm_t`, in which a stale or made-up handle finds nothing.
//!
//! A handle is a serial number above the index of its slot. Each slot has its own lock and cache line, so
//! calls on different communicators share nothing.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Once, PoisonError, RwLock};

use unisono::{Error, ErrorKind, Result};

use crate::comm::Comm;
use crate::status::{invalid_argument, invalid_usage};

const SLOTS: usize = 1 << 13;

#[repr(align(64))]
struct Slot {
    /// 0 while the slot is free.
    handle: AtomicUsize,
    /// Read-locked for the length of a call.
    comm: RwLock<Option<Arc<Comm>>>,
}

impl Slot {
    const fn new() -> Self {
        Self { handle: AtomicUsize::new(0), comm: RwLock::new(None) }
    }

    /// Gives the former communicator, once no call uses it. The slot is free if there is no new one.
    fn replace(&self, handle: Handle, comm: Option<Arc<Comm>>) -> Option<Arc<Comm>> {
        let mut held = self.comm.write().unwrap_or_else(PoisonError::into_inner);
        if !handle.is_current() {
            return None;
        }
        let kept = if comm.is_some() { handle } else { Handle::NULL };
        let former = std::mem::replace(&mut *held, comm);
        self.handle.store(kept.0, Ordering::Release);
        former
    }
}

static TABLE: [Slot; SLOTS] = [const { Slot::new() }; SLOTS];
static NEXT_SERIAL: AtomicUsize = AtomicUsize::new(1);
/// Handles below this one were made before a fork, and are the parent's.
static FIRST_OWN: AtomicUsize = AtomicUsize::new(SLOTS);

/// `ncclComm_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Handle(usize);

impl Handle {
    pub const NULL: Self = Self(0);

    pub fn insert(comm: Arc<Comm>) -> Result<Self> {
        notice_forks();
        let first = NEXT_SERIAL.fetch_add(1, Ordering::Relaxed) * SLOTS;
        let claim = |handle: &Self| {
            handle.slot().handle.compare_exchange(0, handle.0, Ordering::AcqRel, Ordering::Relaxed).is_ok()
        };
        let handle = (first..first + SLOTS).map(Self).find(claim).ok_or_else(|| {
            Error::new(ErrorKind::System, format!("this process has {SLOTS} communicators: destroy some"))
        })?;
        handle.slot().replace(handle, Some(comm));
        Ok(handle)
    }

    /// Lends the communicator. [`Self::remove`] waits until `body` has returned.
    #[inline]
    pub fn with<T>(self, body: impl FnOnce(&Arc<Comm>) -> Result<T>) -> Result<T> {
        // An inherited slot may be locked by a thread that the child does not have.
        if self.0 < FIRST_OWN.load(Ordering::Relaxed) {
            return Err(self.refusal());
        }
        match &*self.slot().comm.read().unwrap_or_else(PoisonError::into_inner) {
            Some(comm) if self.is_current() => body(comm),
            _ => Err(self.refusal()),
        }
    }

    pub fn get(self) -> Result<Arc<Comm>> {
        self.with(|comm| Ok(comm.clone()))
    }

    /// Makes the handle stale, if it is not already.
    pub fn remove(self) {
        if self.is_current() {
            self.slot().replace(self, None);
        }
    }

    /// Whether this is a forked child's copy of one of its parent's handles.
    pub fn is_inherited(self) -> bool {
        self != Self::NULL && self.0 < FIRST_OWN.load(Ordering::Relaxed) && self.is_current()
    }

    #[inline]
    fn slot(self) -> &'static Slot {
        &TABLE[self.0 % SLOTS]
    }

    #[inline]
    fn is_current(self) -> bool {
        self.slot().handle.load(Ordering::Acquire) == self.0
    }

    #[cold]
    fn refusal(self) -> Error {
        if self == Self::NULL {
            invalid_argument("the communicator is null")
        } else if self.is_inherited() {
            invalid_usage(
                "the communicator belongs to the parent of this forked process: make a new one here",
            )
        } else if (1..NEXT_SERIAL.load(Ordering::Relaxed)).contains(&(self.0 / SLOTS)) {
            invalid_argument("the communicator was destroyed or aborted")
        } else {
            invalid_argument(format!("{:#x} is not a communicator that this library made", self.0))
        }
    }
}

fn notice_forks() {
    extern "C" fn in_child() {
        FIRST_OWN.store(NEXT_SERIAL.load(Ordering::Relaxed) * SLOTS, Ordering::Relaxed);
    }
    static REGISTERED: Once = Once::new();
    // SAFETY: the handler touches only atomics, which is allowed after a fork.
    REGISTERED.call_once(|| unsafe { _ = libc::pthread_atfork(None, None, Some(in_child)) });
}
