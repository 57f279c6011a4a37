//! What identifies this machine and this process, and the state that a forked child must not inherit.

use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use rustix::io::retry_on_intr;
use rustix::rand::{GetRandomFlags, getrandom};

use crate::health::wait_for::Stall;
use crate::health::watcher::Watcher;
use crate::session::segment::Board;
use crate::tcp::{self, Listener, Reactor};
use crate::{Error, Result, first_bytes, log, standard};

static CURRENT: AtomicPtr<Process> = AtomicPtr::new(std::ptr::null_mut());
static FORKS: AtomicU64 = AtomicU64::new(0);

/// What the ranks of one process share. A forked child gets a fresh one, since its parent's has no thread
/// behind it and may have been locked at the time.
#[derive(Default)]
pub(crate) struct Process {
    pub identity: u128,
    pub watcher: Mutex<Weak<Watcher>>,
    pub boards: Mutex<Vec<Weak<Board>>>,
    pub stalls: Mutex<Vec<Stall>>,
    pub reactor: Mutex<Weak<Reactor>>,
    pub listener: Mutex<Weak<Listener>>,
    pub kept_listener: OnceLock<Arc<Listener>>,
}

pub(crate) fn current() -> &'static Process {
    if CURRENT.load(Ordering::Acquire).is_null() {
        // A daemon closes them after the library has been loaded.
        standard::occupy_closed();
        notice_forks();
        let process = Process { identity: identity(), ..Process::default() };
        let fresh = Box::into_raw(Box::new(process));
        if CURRENT.compare_exchange(std::ptr::null_mut(), fresh, Ordering::AcqRel, Ordering::Acquire).is_err()
        {
            // SAFETY: `fresh` came from a box and was never published.
            drop(unsafe { Box::from_raw(fresh) });
        }
    }
    // SAFETY: the pointer is set by now, and what it points to is never freed.
    unsafe { &*CURRENT.load(Ordering::Acquire) }
}

/// A number that is higher in a forked child than in its parent, once [`current`] has been called.
#[inline]
pub(crate) fn generation() -> u64 {
    FORKS.load(Ordering::Relaxed)
}

fn notice_forks() {
    extern "C" fn in_child() {
        CURRENT.store(std::ptr::null_mut(), Ordering::Relaxed);
        FORKS.fetch_add(1, Ordering::Relaxed);
        tcp::close_inherited();
    }
    // Racing threads may register twice, which is harmless; a `Once` could be inherited half run.
    static REGISTERED: AtomicBool = AtomicBool::new(false);
    if !REGISTERED.load(Ordering::Acquire) {
        // SAFETY: the handler only stores to atomics and closes descriptors, which is allowed after a fork.
        unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
        REGISTERED.store(true, Ordering::Release);
    }
}

/// Computed rather than drawn, so that two copies of the library in one address space agree.
fn identity() -> u128 {
    let mut hasher = blake3::Hasher::new();
    // SAFETY: `AT_RANDOM` is null, or points to 16 bytes that the kernel drew at `exec` and that stay mapped.
    if let Some(drawn) = unsafe { (libc::getauxval(libc::AT_RANDOM) as *const [u8; 16]).as_ref() } {
        hasher.update(drawn);
    }
    let namespace = rustix::fs::stat("/proc/self/ns/pid").map_or(0, |status| status.st_ino);
    let hash = hasher.update(&namespace.to_le_bytes()).update(&std::process::id().to_le_bytes()).finalize();
    u128::from_le_bytes(first_bytes(hash.as_bytes()))
}

/// Equal for processes under one running kernel, also in different containers.
pub(crate) fn machine() -> [u8; 16] {
    static MACHINE: OnceLock<[u8; 16]> = OnceLock::new();
    let digest = |bytes: Vec<u8>| first_bytes(blake3::hash(&bytes).as_bytes());
    // A failure is not kept, since it may have been for want of a descriptor.
    let read = || std::fs::read("/proc/sys/kernel/random/boot_id").ok().map(digest);
    let known = MACHINE.get().copied().or_else(|| read().map(|read| *MACHINE.get_or_init(|| read)));
    known.unwrap_or_else(|| digest(log::host_name().into_bytes()))
}

/// Bytes from the kernel's generator, fit for secrets.
pub fn random<const BYTES: usize>() -> Result<[u8; BYTES]> {
    // The kernel serves up to 256 bytes whole.
    const { assert!(BYTES <= 256) };
    let mut bytes = [0; BYTES];
    retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))
        .map_err(|cause| Error::system("drawing random bytes", cause))?;
    Ok(bytes)
}
