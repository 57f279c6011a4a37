//! Words in shared memory that the kernel marks when this process dies.
//!
//! They are robust futexes owned by the watcher thread. Unlike a socket they are not kept alive by a forked
//! child, unlike a process id they work across namespaces and for zombies, and they are marked before a large
//! process has spent seconds freeing its memory. Reading one costs no system call.

use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicU32, AtomicUsize};

use crate::lock;

/// The kernel gives up on a list after 2,048 entries.
pub(crate) const MOST_WORDS: usize = 2000;
const OWNER_DIED: u32 = 1 << 30;

/// An entry of the kernel's robust list.
#[repr(C)]
pub(crate) struct LivenessWord {
    /// An address in the owner's process.
    next: AtomicUsize,
    /// The owning thread's id, until the kernel replaces it with `OWNER_DIED`.
    owner: AtomicU32,
}

impl LivenessWord {
    pub fn is_dead(&self) -> bool {
        self.owner.load(Acquire) & OWNER_DIED != 0
    }
}

/// The kernel's `robust_list_head`.
#[repr(C)]
struct Head {
    first: AtomicUsize,
    futex_offset: usize,
    pending: usize,
}

/// The words of one thread, which any thread may insert and remove. Each change to the list is a single store,
/// so the kernel finds it whole whenever the process dies.
pub(crate) struct LivenessList {
    head: Box<Head>,
    /// The entries' addresses, in the list's order.
    listed: Mutex<Vec<usize>>,
}

impl LivenessList {
    pub fn new() -> Self {
        let futex_offset = std::mem::offset_of!(LivenessWord, owner);
        let head = Box::new(Head { first: AtomicUsize::new(0), futex_offset, pending: 0 });
        let list = Self { head, listed: Mutex::default() };
        list.head.first.store(list.head_address(), Release);
        list
    }

    /// Runs `body` with the calling thread as the owner, and tells it whether the kernel accepted the list.
    /// The thread loses the C library's list, so it must use no robust mutex.
    pub fn own_during(&self, body: impl FnOnce(std::io::Result<()>)) {
        let register = |head: usize| {
            // SAFETY: `head` is null or a valid list, which is unregistered below while still borrowed.
            let status = unsafe { libc::syscall(libc::SYS_set_robust_list, head, size_of::<Head>()) };
            if status == 0 { Ok(()) } else { Err(std::io::Error::last_os_error()) }
        };
        body(register(self.head_address()));
        let _ = register(0);
    }

    /// # Safety
    /// `word` must stay mapped until it is removed.
    pub unsafe fn insert(&self, word: &LivenessWord, owner: u32) {
        let mut listed = lock(&self.listed);
        let address = std::ptr::from_ref(word).expose_provenance();
        word.owner.store(owner, Release);
        word.next.store(listed.first().copied().unwrap_or(self.head_address()), Release);
        self.head.first.store(address, Release);
        listed.insert(0, address);
    }

    pub fn remove(&self, word: &LivenessWord) {
        let mut listed = lock(&self.listed);
        let address = std::ptr::from_ref(word).addr();
        let Some(index) = listed.iter().position(|&entry| entry == address) else { return };
        listed.remove(index);
        let link = match index.checked_sub(1) {
            // SAFETY: the entry is still listed, so its owner keeps it mapped.
            Some(before) => unsafe {
                &(*std::ptr::with_exposed_provenance::<LivenessWord>(listed[before])).next
            },
            None => &self.head.first,
        };
        link.store(listed.get(index).copied().unwrap_or(self.head_address()), Release);
    }

    fn head_address(&self) -> usize {
        std::ptr::from_ref(&*self.head).expose_provenance()
    }
}
