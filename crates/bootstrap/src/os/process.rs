//! What identifies this machine and this process, and the state that a forked child must not inherit.

use std::marker::PhantomData;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, Ordering};

use rustix::io::retry_on_intr;
use rustix::rand::{GetRandomFlags, getrandom};

use super::standard;
use crate::{Error, Result, first_bytes};

static FORKS: AtomicU64 = AtomicU64::new(0);

/// A static that the ranks of one process share. A forked child gets a fresh one, since its parent's has no thread
/// behind it and may have been locked at the time.
pub(crate) struct PerProcess<T>(AtomicPtr<(u64, T)>, PhantomData<T>);

impl<T: Default> PerProcess<T> {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()), PhantomData)
    }

    pub fn get(&'static self) -> &'static T {
        loop {
            let known = self.0.load(Ordering::Acquire);
            // SAFETY: what has been published is never freed.
            if let Some((_, value)) = unsafe { known.as_ref() }.filter(|(made, _)| *made == generation()) {
                return value;
            }
            // A daemon closes them after the library has been loaded.
            standard::occupy_closed();
            count_forks();
            let fresh = Box::into_raw(Box::new((generation(), T::default())));
            if self.0.compare_exchange(known, fresh, Ordering::AcqRel, Ordering::Acquire).is_err() {
                // SAFETY: `fresh` came from a box and was never published.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }
}

/// A number that is higher in a forked child than in its parent, once forks are [counted](count_forks).
#[inline]
pub(crate) fn generation() -> u64 {
    FORKS.load(Ordering::Relaxed)
}

pub(crate) fn count_forks() {
    extern "C" fn count() {
        FORKS.fetch_add(1, Ordering::Relaxed);
    }
    static IS_REGISTERED: AtomicBool = AtomicBool::new(false);
    in_forked_children(&IS_REGISTERED, count);
}

/// Has `handler` run after each fork. Racing threads may register it twice; a `Once` could be inherited half run.
pub(crate) fn in_forked_children(is_registered: &AtomicBool, handler: extern "C" fn()) {
    if !is_registered.load(Ordering::Acquire) {
        // SAFETY: the handler is a safe function, and the C library forgets it if this library is unloaded.
        unsafe { libc::pthread_atfork(None, None, Some(handler)) };
        is_registered.store(true, Ordering::Release);
    }
}

/// Computed rather than drawn, so that two copies of the library in one address space agree.
pub(crate) fn identity() -> u128 {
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
    known.unwrap_or_else(|| digest(host_name().into_bytes()))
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

/// This machine's name, with control characters escaped.
pub fn host_name() -> String {
    escape(&rustix::system::uname().nodename().to_string_lossy())
}

pub(crate) fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() {
            escaped.extend(character.escape_default());
        } else {
            escaped.push(character);
        }
    }
    escaped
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
