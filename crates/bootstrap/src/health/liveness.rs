//! Words in shared memory that the kernel marks when this process dies.
//!
//! They are robust futexes owned by the watcher thread. Unlike a socket they are not kept alive by a forked
//! child, unlike a process id they work across namespaces and for zombies, and they are marked before a large
//! process has spent seconds freeing its memory. Reading one costs no system call.

use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicU32, AtomicUsize};

use crate::lock;

const OWNER_DIED: u32 = 1 << 30;

/// An entry of the kernel's robust list.
#[repr(C)]
pub(crate) struct Lifeline {
    /// An address in the owner's process.
    next: AtomicUsize,
    /// The owning thread's id, until the kernel replaces it with `OWNER_DIED`.
    owner: AtomicU32,
}

impl Lifeline {
    pub fn is_cut(&self) -> bool {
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

/// The lifelines of one thread, which any thread may tie and untie. Each change to the list is a single store,
/// so the kernel finds it whole whenever the process dies.
pub(crate) struct Lifelines {
    head: Box<Head>,
    /// The entries' addresses, in the list's order.
    tied: Mutex<Vec<usize>>,
}

impl Lifelines {
    pub fn new() -> Self {
        let futex_offset = std::mem::offset_of!(Lifeline, owner);
        let head = Box::new(Head { first: AtomicUsize::new(0), futex_offset, pending: 0 });
        let lifelines = Self { head, tied: Mutex::default() };
        lifelines.head.first.store(lifelines.head_address(), Release);
        lifelines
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
    /// `lifeline` must stay mapped until it is untied.
    pub unsafe fn tie(&self, lifeline: &Lifeline, owner: u32) {
        let mut tied = lock(&self.tied);
        let address = std::ptr::from_ref(lifeline).expose_provenance();
        lifeline.owner.store(owner, Release);
        lifeline.next.store(tied.first().copied().unwrap_or(self.head_address()), Release);
        self.head.first.store(address, Release);
        tied.insert(0, address);
    }

    pub fn untie(&self, lifeline: &Lifeline) {
        let mut tied = lock(&self.tied);
        let address = std::ptr::from_ref(lifeline).addr();
        let Some(index) = tied.iter().position(|&entry| entry == address) else { return };
        tied.remove(index);
        let link = match index.checked_sub(1) {
            // SAFETY: the entry is still tied, so its owner keeps it mapped.
            Some(before) => unsafe { &(*std::ptr::with_exposed_provenance::<Lifeline>(tied[before])).next },
            None => &self.head.first,
        };
        link.store(tied.get(index).copied().unwrap_or(self.head_address()), Release);
    }

    fn head_address(&self) -> usize {
        std::ptr::from_ref(&*self.head).expose_provenance()
    }
}
