//! Makes the executable's global and static variables symmetric, by moving them into shared memory.
//!
//! Their pages are copied into a memfd, which is mapped over them. A write by another thread between the two
//! steps would be lost, so this comes first in start-up. A forked child gets a private copy, as it expects.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::fs::{MemfdFlags, SeekFrom, ftruncate, memfd_create, seek};
use rustix::mm::{MapFlags, MremapFlags, ProtFlags, mmap, mmap_anonymous, mremap_fixed, munmap};
use unisono::shmem::raw::Globals;
use unisono::{Error, Result};
use unisono_bootstrap::{check_file_size, standard};

const ACCESS: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

static MOVED: OnceLock<Result<Moved>> = OnceLock::new();
/// Set in a forked child, whose variables are private again.
static IS_PRIVATE: AtomicBool = AtomicBool::new(false);

struct Moved {
    pages: Range<usize>,
    memory: OwnedFd,
}

/// The executable's segments.
#[derive(Default)]
struct Image {
    /// From its first byte to its last.
    whole: Range<usize>,
    /// The pages that stay writable once it is loaded.
    variables: Range<usize>,
}

fn image() -> &'static Image {
    unsafe extern "C" fn visit(info: *mut libc::dl_phdr_info, _: usize, image: *mut c_void) -> c_int {
        // SAFETY: the loader passes a description with its headers, and `image` is the one below.
        let (info, image) = unsafe { (&*info, &mut *image.cast::<Image>()) };
        // SAFETY: as above.
        let headers = unsafe { std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()) };
        let span = |kind, flags| {
            let chosen =
                headers.iter().filter(|header| header.p_type == kind && header.p_flags & flags == flags);
            let ranges = chosen.map(|header| {
                let start = (info.dlpi_addr + header.p_vaddr) as usize;
                start..start + header.p_memsz as usize
            });
            ranges.collect::<Vec<_>>()
        };
        let (page, loaded) = (rustix::param::page_size(), span(libc::PT_LOAD, 0));
        let sealed = span(libc::PT_GNU_RELRO, 0).last().map_or(0, |range| range.end);
        // Some linkers give the part that is sealed after relocation a segment of its own.
        let writable: Vec<_> =
            span(libc::PT_LOAD, libc::PF_W).into_iter().filter(|range| range.end > sealed).collect();
        if let (Some(first), Some(last)) = (writable.first(), writable.last()) {
            image.variables = first.start.max(sealed) / page * page..last.end.next_multiple_of(page);
        }
        image.whole =
            loaded.first().map_or(0, |range| range.start)..loaded.last().map_or(0, |range| range.end);
        // The executable is the first object, and the only one of interest.
        1
    }
    static IMAGE: OnceLock<Image> = OnceLock::new();
    IMAGE.get_or_init(|| {
        let mut image = Image::default();
        // SAFETY: the callback takes its last argument for an `Image`.
        unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut image).cast()) };
        image
    })
}

/// Whether a range lies among the executable's constants, which are the same on every PE.
pub fn is_constant(address: usize, bytes: usize) -> bool {
    let Image { whole, variables } = image();
    whole.start <= address && address.saturating_add(bytes) <= variables.start.min(whole.end)
}

/// Moves the variables, the first time. They stay shared after the job has ended.
pub fn share() -> Result<Option<Globals<'static>>> {
    if image().variables.is_empty() || IS_PRIVATE.load(Ordering::Relaxed) {
        return Ok(None);
    }
    let moved = MOVED.get_or_init(|| {
        let moved = move_to_memfd(image().variables.clone());
        moved.map_err(|cause| Error::system("moving the global variables into shared memory", cause))
    });
    let Moved { pages, memory } = moved.as_ref().map_err(Error::clone)?;
    Ok(Some(Globals { address: pages.start, bytes: pages.len(), memory: memory.as_fd() }))
}

fn move_to_memfd(pages: Range<usize>) -> rustix::io::Result<Moved> {
    standard::occupy_closed();
    check_file_size(pages.len() as u64)?;
    let (memory, page) = (memfd_create("unisono-globals", MemfdFlags::CLOEXEC)?, rustix::param::page_size());
    ftruncate(&memory, pages.len() as u64)?;
    // SAFETY: the pages are the program's, and are replaced by a copy. The handlers only map and copy.
    unsafe {
        let copy = mmap(std::ptr::null_mut(), pages.len(), ACCESS, MapFlags::SHARED, &memory, 0)?;
        for offset in (0..pages.len()).step_by(page) {
            // A large array that has not been used yet takes no memory here either.
            let words = std::slice::from_raw_parts((pages.start + offset) as *const u64, page / 8);
            if words.iter().fold(0, |bits, word| bits | word) != 0 {
                copy.byte_add(offset).cast::<u64>().copy_from_nonoverlapping(words.as_ptr(), words.len());
            }
        }
        mremap_fixed(copy, pages.len(), pages.len(), MremapFlags::MAYMOVE, pages.start as *mut c_void)?;
        libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child));
    }
    Ok(Moved { pages, memory })
}

thread_local! {
    /// Taken before the fork, since the parent goes on writing after it.
    static SNAPSHOT: std::cell::Cell<Option<(*mut c_void, Range<usize>)>> = const { std::cell::Cell::new(None) };
}

extern "C" fn before_fork() {
    let Some(Ok(Moved { pages, memory })) = MOVED.get().filter(|_| !IS_PRIVATE.load(Ordering::Relaxed))
    else {
        return;
    };
    // SAFETY: the kernel picks the address.
    let Ok(copy) = (unsafe { mmap_anonymous(std::ptr::null_mut(), pages.len(), ACCESS, MapFlags::PRIVATE) })
    else {
        return;
    };
    let mut end = 0;
    // Reading the holes would fill them.
    while let Ok(start) = seek(memory, SeekFrom::Data(end)) {
        end = seek(memory, SeekFrom::Hole(start)).unwrap_or(pages.len() as u64);
        let (start, bytes) = (start as usize, (end - start) as usize);
        // SAFETY: the range lies in both mappings.
        unsafe {
            copy.byte_add(start).copy_from_nonoverlapping((pages.start + start) as *const c_void, bytes)
        };
    }
    SNAPSHOT.set(Some((copy, pages.clone())));
}

extern "C" fn in_parent() {
    if let Some((copy, pages)) = SNAPSHOT.take() {
        // SAFETY: the snapshot is this thread's.
        let _ = unsafe { munmap(copy, pages.len()) };
    }
}

extern "C" fn in_child() {
    let was_private = IS_PRIVATE.swap(true, Ordering::Relaxed);
    // SAFETY: the child has one thread, and the pages are replaced by a copy.
    let replace = |(copy, pages): (_, Range<usize>)| unsafe {
        mremap_fixed(copy, pages.len(), pages.len(), MremapFlags::MAYMOVE, pages.start as *mut c_void).ok()
    };
    if SNAPSHOT.take().and_then(replace).is_none() && !was_private {
        let message = b"unisono: memory ran out for a forked child's copy of the global variables\n";
        // SAFETY: the message is as long as the call is told. Going on would change the parent's variables.
        unsafe {
            libc::write(libc::STDERR_FILENO, message.as_ptr().cast(), message.len());
            libc::_exit(1);
        }
    }
}
