//! Makes the executable's global and static variables symmetric, by moving them into shared memory.
//!
//! Each run of their pages is copied into a memfd, which is mapped over it. A write by another thread between the two
//! steps would be lost, so this comes first in start-up. A forked child gets a private copy, as it expects.
//!
//! The kernel makes the copies: a sanitizer intercepts `memcpy`, and would object to the red zones between variables.

use std::cell::Cell;
use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::fs::{MemfdFlags, SeekFrom, ftruncate, memfd_create, seek};
use rustix::io::{self, Errno, pwrite, retry_on_intr};
use rustix::mm::{MapFlags, ProtFlags, mmap};
use unisono::shmem::raw::Globals;
use unisono::{Error, Result};
use unisono_bootstrap::{check_file_size, standard};

use crate::image::Image;

static MOVED: OnceLock<Result<Vec<Replica>>> = OnceLock::new();
/// Set in a forked child, whose variables are private again.
static IS_PRIVATE: AtomicBool = AtomicBool::new(false);

/// Memory that is to stand in for a run of the program's pages.
struct Replica {
    pages: Range<usize>,
    memory: OwnedFd,
}

impl Replica {
    fn zeroed(pages: &Range<usize>) -> io::Result<Self> {
        check_file_size(pages.len() as u64)?;
        let memory = memfd_create("unisono-globals", MemfdFlags::CLOEXEC)?;
        ftruncate(&memory, pages.len() as u64)?;
        Ok(Self { pages: pages.clone(), memory })
    }

    /// Copies the pages at these offsets. A large array that has not been used yet takes no memory here either.
    fn fill(&self, offsets: Range<usize>) -> io::Result<()> {
        let page = rustix::param::page_size();
        for offset in offsets.step_by(page) {
            // SAFETY: the page is one of the program's, and is only read.
            let (words, bytes) = unsafe {
                let start = (self.pages.start + offset) as *const u8;
                let words = std::slice::from_raw_parts(start.cast::<u64>(), page / 8);
                (words, std::slice::from_raw_parts(start, page))
            };
            if words.iter().fold(0, |bits, word| bits | word) != 0
                && retry_on_intr(|| pwrite(&self.memory, bytes, offset as u64))? < page
            {
                return Err(Errno::NOMEM);
            }
        }
        Ok(())
    }

    /// Of one that is installed. It skips the holes, since reading would fill them.
    fn snapshot(&self) -> io::Result<Self> {
        let (snapshot, mut end) = (Self::zeroed(&self.pages)?, 0);
        loop {
            let start = match seek(&self.memory, SeekFrom::Data(end)) {
                Err(Errno::NXIO) => return Ok(snapshot),
                start => start?,
            };
            end = seek(&self.memory, SeekFrom::Hole(start))?;
            snapshot.fill(start as usize..self.pages.len().min(end as usize))?;
        }
    }

    /// # Safety
    /// It has been filled, and no other thread has written the pages since.
    unsafe fn install(&self, sharing: MapFlags) -> io::Result<()> {
        let (address, access) = (self.pages.start as *mut c_void, ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the pages are replaced by a copy.
        unsafe { mmap(address, self.pages.len(), access, sharing | MapFlags::FIXED, &self.memory, 0) }
            .map(drop)
    }
}

/// Moves the variables, the first time. They stay shared after the job has ended.
pub fn share() -> Result<Vec<Globals<'static>>> {
    if IS_PRIVATE.load(Ordering::Relaxed) {
        return Ok(Vec::new());
    }
    let move_run = |pages: &Range<usize>| {
        let replica = Replica::zeroed(pages)?;
        replica.fill(0..pages.len())?;
        // SAFETY: the program may not write its variables during start-up.
        unsafe { replica.install(MapFlags::SHARED) }.map(|()| replica)
    };
    let moved = MOVED.get_or_init(|| {
        standard::occupy_closed();
        let moved: io::Result<_> = Image::get().variables.iter().map(move_run).collect();
        moved.map_err(|cause| Error::system("moving the global variables into shared memory", cause))
    });
    let moved = moved.as_ref().map_err(Error::clone)?.iter();
    Ok(moved
        .map(|run| Globals { address: run.pages.start, bytes: run.pages.len(), memory: run.memory.as_fd() })
        .collect())
}

/// Handlers that are set before the program's own prepare after them, and run before them in the child.
#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = {
    extern "C" fn set_fork_handlers() {
        // SAFETY: the library is never unloaded.
        unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
    }
    set_fork_handlers
};

thread_local! {
    /// Taken before the fork, since the parent goes on writing after it. Without a destructor it serves exit handlers too.
    static SNAPSHOTS: Cell<ManuallyDrop<Vec<Replica>>> = const { Cell::new(ManuallyDrop::new(Vec::new())) };
}

fn shared_runs() -> &'static [Replica] {
    match MOVED.get() {
        Some(Ok(runs)) if !IS_PRIVATE.load(Ordering::Relaxed) => runs,
        _ => &[],
    }
}

extern "C" fn before_fork() {
    SNAPSHOTS.with(|kept| {
        // The allocator's state may be among the variables, so nothing is allocated after the first is copied.
        let mut snapshots = Vec::with_capacity(shared_runs().len());
        snapshots.extend(shared_runs().iter().map_while(|run| run.snapshot().ok()));
        kept.set(ManuallyDrop::new(snapshots));
    });
}

extern "C" fn in_parent() {
    drop(ManuallyDrop::into_inner(SNAPSHOTS.take()));
}

extern "C" fn in_child() {
    let runs @ 1.. = shared_runs().len() else { return };
    IS_PRIVATE.store(true, Ordering::Relaxed);
    // SAFETY: the child has one thread.
    let install = |snapshot: &Replica| unsafe { snapshot.install(MapFlags::PRIVATE) }.is_ok();
    if ManuallyDrop::into_inner(SNAPSHOTS.take()).into_iter().filter(install).count() < runs {
        let message =
            b"unisono: memory or file descriptors ran out for a forked child's copy of the global variables\n";
        // SAFETY: the message is as long as the call is told. Going on would change the parent's variables.
        unsafe {
            libc::write(libc::STDERR_FILENO, message.as_ptr().cast(), message.len());
            libc::_exit(1);
        }
    }
}
