//! The ranges of symmetric addresses, and where each PE's copy of one lies in this process.

use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicUsize, Ordering};

use rustix::mm::{Advice, MprotectFlags, madvise, mprotect};
use unisono_bootstrap::{Error, ErrorKind, Result, Session, SharedMemory};

/// The numbers of the ranges that a PE opens to others. An executable has fewer than 2^16 segments.
pub(crate) const HEAP: u64 = 0;
pub(crate) const FIRST_GLOBALS: u64 = 1;
pub(crate) const FIRST_WINDOW: u64 = 1 << 16;

const MOST_ALIGNMENT: usize = 1 << 30;
/// A GPU's pages.
const LEAST_ALIGNMENT: usize = 2 << 20;
/// Smaller blocks keep their pages, since programs allocate them again and again. glibc's `malloc` draws a similar line.
const LEAST_DISCARDED: usize = 16 << 20;

fn alignment(heap_bytes: usize) -> usize {
    heap_bytes.clamp(LEAST_ALIGNMENT, MOST_ALIGNMENT).next_power_of_two()
}

/// The size of the shared memory that holds a host heap.
pub(crate) fn footprint(heap_bytes: usize) -> usize {
    heap_bytes.saturating_add(alignment(heap_bytes))
}

/// A run of the program's global variables, once they have been moved into shared memory.
#[derive(Clone, Copy, Debug)]
pub struct Globals<'a> {
    /// Where the program has them.
    pub address: usize,
    /// Their size.
    pub bytes: usize,
    /// The memory that is mapped there.
    pub memory: BorrowedFd<'a>,
}

#[derive(Default)]
pub struct Region {
    pub start: usize,
    /// It rises with the heap's allocations, before any PE may use them.
    pub bytes: AtomicUsize,
    /// By PE; 0 where it cannot be reached by loads and stores.
    pub views: Vec<usize>,
    /// Every PE's heap starts at a multiple of this, so an offset that is aligned on one is aligned on all.
    pub alignment: usize,
    _mappings: Vec<SharedMemory>,
}

impl Region {
    pub fn with_views(own: usize, views: Vec<usize>) -> Self {
        Self { start: views[own], views, alignment: LEAST_ALIGNMENT, ..Self::default() }
    }

    /// A control call that makes a heap in host memory. Pages are backed when they are first touched.
    pub fn host_heap(session: &Session, bytes: usize) -> Result<Self> {
        let explain = |cause: Error| match cause.kind() {
            ErrorKind::System => {
                let advice = "OpenSHMEM programs choose the size with SHMEM_SYMMETRIC_SIZE";
                let message = format!("cannot give each PE a heap of {bytes} bytes ({advice}): {cause}");
                Error::new(ErrorKind::System, message)
            }
            _ => cause,
        };
        let (alignment, own) = (alignment(bytes), SharedMemory::create(footprint(bytes)).map_err(explain)?);
        let lead = own.address().align_offset(alignment);
        let memory = own.fd().expect("it has just been created");
        let mut region =
            Self::share(session, "heap", (own.address() as usize, lead, own.len()), memory, explain)?;
        region._mappings.push(own);
        for mapping in &mut region._mappings {
            mapping.close_fd();
            // A core dump would back every page of every PE's heap.
            // SAFETY: the range is mapped, and the advice does not change its contents.
            let _ = unsafe { madvise(mapping.address().cast(), mapping.len(), Advice::LinuxDontDump) };
            // So would a leak checker, which reads all that it may.
            // SAFETY: nothing is used before it has been unlocked.
            let _ = unsafe { mprotect(mapping.address().cast(), mapping.len(), MprotectFlags::empty()) };
        }
        Ok(Self { alignment, ..region })
    }

    /// A control call. PEs that run different programs have no symmetric variables.
    pub fn globals(session: &Session, runs: &[Globals]) -> Result<Vec<Self>> {
        let sizes = session.all_gather("globals", &Vec::from_iter(runs.iter().map(|run| run.bytes)))?;
        if sizes.iter().any(|size| *size != sizes[0]) {
            return Ok(Vec::new());
        }
        let share = |&Globals { address, bytes, memory }: &Globals| {
            let region = Self::share(session, "globals", (address, 0, bytes), memory, |cause| cause)?;
            Ok(Self { bytes: bytes.into(), ..region })
        };
        runs.iter().map(share).collect()
    }

    fn share(
        session: &Session,
        label: &str,
        (address, lead, bytes): (usize, usize, usize),
        memory: BorrowedFd,
        explain: impl Fn(Error) -> Error,
    ) -> Result<Self> {
        let (mut views, mut mappings) = (Vec::new(), Vec::new());
        session.share(label, &lead, Some(memory), |pe, lead, descriptor| {
            if pe == session.rank() {
                views.push(address + lead);
                return Ok(());
            }
            if !session.is_near(pe) {
                views.push(0);
                return Ok(());
            }
            let lost =
                || Error::new(ErrorKind::Internal, format!("the {label} of PE {pe} came without memory"));
            let mut mapping = SharedMemory::map(descriptor.ok_or_else(lost)?, bytes).map_err(&explain)?;
            mapping.close_fd();
            views.push(mapping.address() as usize + lead);
            mappings.push(mapping);
            Ok(())
        })?;
        Ok(Self { _mappings: mappings, ..Self::with_views(session.rank(), views) })
    }

    /// Lets loads and stores reach every near PE's host heap up to the offset `end`.
    pub fn unlock(&self, end: usize) -> Result<()> {
        let page = rustix::param::page_size();
        let [from, to] =
            [self.bytes.load(Ordering::Relaxed), end].map(|offset| offset.next_multiple_of(page));
        for view in self.views.iter().filter(|&&view| view != 0 && from < to) {
            // SAFETY: the pages lie in the heap's mapping, and only gain access.
            unsafe {
                mprotect((view + from) as *mut _, to - from, MprotectFlags::READ | MprotectFlags::WRITE)
            }
            .map_err(|cause| Error::system("extending the symmetric heap", cause))?;
        }
        Ok(())
    }

    /// Gives back the pages that lie wholly within these offsets of a host heap, which nobody uses.
    pub fn discard(&self, offsets: Range<usize>) {
        let page = rustix::param::page_size();
        let pages = offsets.start.next_multiple_of(page)..offsets.end / page * page;
        if pages.len() >= LEAST_DISCARDED {
            // SAFETY: the pages are mapped, and their contents are not needed.
            let _ =
                unsafe { madvise((self.start + pages.start) as *mut _, pages.len(), Advice::LinuxRemove) };
        }
    }

    /// How far in a range starts, if all of it lies here.
    #[inline]
    pub fn offset(&self, address: usize, bytes: usize) -> Option<usize> {
        let (offset, extent) = (address.wrapping_sub(self.start), self.bytes.load(Ordering::Relaxed));
        (offset < extent && bytes <= extent - offset).then_some(offset)
    }
}
