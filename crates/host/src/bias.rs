//! Lets the one thread that makes a rank's calls pass a lock with plain loads and stores.
//!
//! The atomic operations of two locks are a sixth of a small call. Here the cost falls on a second thread, once: it
//! has the kernel fence all running threads, after which it sees the owner inside or the owner sees the revocation.

use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize, compiler_fence};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rustix::thread::{MembarrierCommand, membarrier, membarrier_query};

/// The values of an owner, beside threads.
const UNCLAIMED: usize = 0;
const REVOKED: usize = 1;

/// Stands beside a lock, and admits one thread without it.
#[derive(Default)]
pub struct Bias {
    owner: AtomicUsize,
    /// Written by the owner alone.
    inside: AtomicBool,
}

/// The owner's passage, which ends when this is dropped.
pub struct Inside<'a>(&'a Bias);

impl Bias {
    /// One that nobody has claimed.
    pub const fn new() -> Self {
        Self { owner: AtomicUsize::new(UNCLAIMED), inside: AtomicBool::new(false) }
    }

    /// `None` if this thread must take the lock.
    #[inline]
    pub fn enter(&self) -> Option<Inside<'_>> {
        let thread = this_thread();
        if self.owner.load(Relaxed) != thread || self.inside.load(Relaxed) {
            return None;
        }
        self.inside.store(true, Relaxed);
        let inside = Inside(self);
        compiler_fence(SeqCst);
        (self.owner.load(Acquire) == thread).then_some(inside)
    }

    /// Makes this thread the owner, if there has been none. It holds the lock, so no revocation is under way.
    pub fn claim(&self) {
        static CAN_FENCE: LazyLock<bool> =
            LazyLock::new(|| membarrier_query().contains_command(MembarrierCommand::PrivateExpedited));
        if self.owner.load(Relaxed) == UNCLAIMED && *CAN_FENCE {
            let _ = self.owner.compare_exchange(UNCLAIMED, this_thread(), Relaxed, Relaxed);
        }
    }

    /// Waits until the owner is outside, and keeps it there. The caller holds the lock exclusively.
    pub fn revoke(&self) {
        match self.owner.load(Relaxed) {
            UNCLAIMED | REVOKED => return,
            owner if owner == this_thread() => self.owner.store(UNCLAIMED, Relaxed),
            _ => {
                // The owner may yet write `inside` once, so there can be no other.
                self.owner.store(REVOKED, SeqCst);
                membarrier(MembarrierCommand::RegisterPrivateExpedited)
                    .and_then(|()| membarrier(MembarrierCommand::PrivateExpedited))
                    .expect("the kernel has said that it can fence threads");
            }
        }
        while self.inside.load(Acquire) {
            std::thread::sleep(Duration::from_micros(100));
        }
    }
}

impl Drop for Inside<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.inside.store(false, Release);
    }
}

#[inline]
fn this_thread() -> usize {
    // SAFETY: it has no precondition.
    unsafe { libc::pthread_self() as usize }
}

/// A mutex that ignores poisoning, and may be biased to the first thread that locks it.
pub struct BiasedMutex<T> {
    bias: Bias,
    is_biased: bool,
    lock: Mutex<()>,
    value: UnsafeCell<T>,
}

// SAFETY: a guard is the only way to the value, and there is one at a time.
unsafe impl<T: Send> Sync for BiasedMutex<T> {}

/// Holds a [`BiasedMutex`].
pub struct BiasedGuard<'a, T> {
    value: &'a UnsafeCell<T>,
    _passage: Result<Inside<'a>, MutexGuard<'a, ()>>,
}

impl<T> BiasedMutex<T> {
    /// Unless it `is_biased`, it is an ordinary mutex.
    pub fn new(value: T, is_biased: bool) -> Self {
        Self { bias: Bias::new(), is_biased, lock: Mutex::default(), value: value.into() }
    }

    /// Waits for the value.
    #[inline]
    pub fn lock(&self) -> BiasedGuard<'_, T> {
        BiasedGuard { value: &self.value, _passage: self.bias.enter().map_or_else(|| self.lock_slowly(), Ok) }
    }

    fn lock_slowly(&self) -> Result<Inside<'_>, MutexGuard<'_, ()>> {
        let guard = self.lock.lock().unwrap_or_else(PoisonError::into_inner);
        self.bias.revoke();
        if self.is_biased {
            self.bias.claim();
        }
        self.bias.enter().ok_or(guard)
    }
}

impl<T> Deref for BiasedGuard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: no other guard exists.
        unsafe { &*self.value.get() }
    }
}

impl<T> DerefMut for BiasedGuard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: no other guard exists.
        unsafe { &mut *self.value.get() }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn a_second_thread_loses_none_of_the_owners_updates() {
        const UPDATES: u64 = 20_000;
        for _ in 0..50 {
            let (count, started) = (BiasedMutex::new(0u64, true), Barrier::new(2));
            let update = || {
                started.wait();
                for _ in 0..UPDATES {
                    let mut count = count.lock();
                    *count = std::hint::black_box(*count) + 1;
                }
            };
            drop(count.lock());
            std::thread::scope(|scope| {
                scope.spawn(update);
                update();
            });
            assert_eq!(*count.lock(), 2 * UPDATES);
        }
    }

    #[test]
    fn a_second_thread_waits_for_the_owner_to_leave() {
        let stage = BiasedMutex::new("before", true);
        drop(stage.lock());
        let mut held = stage.lock();
        std::thread::scope(|scope| {
            let seen = scope.spawn(|| *stage.lock());
            std::thread::sleep(Duration::from_millis(100));
            *held = "after";
            drop(held);
            assert_eq!(seen.join().unwrap(), "after");
        });
    }
}
