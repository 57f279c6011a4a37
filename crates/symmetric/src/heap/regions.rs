//! The ranges of symmetric addresses, and where each PE's copy of one lies in this process.

use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicUsize, Ordering};

use rustix::mm::{Advice, madvise};
use unisono_bootstrap::{Error, ErrorKind, Result, Session, SharedMemory};

/// The numbers of the ranges that a PE opens to others. The windows follow.
pub(crate) const HEAP: u64 = 0;
pub(crate) const GLOBALS: u64 = 1;
pub(crate) const FIRST_WINDOW: u64 = 2;

const MOST_ALIGNMENT: usize = 1 << 30;
/// A GPU's pages.
const LEAST_ALIGNMENT: usize = 2 << 20;

/// The program's global variables, once they have been moved into shared memory.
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
        let alignment = bytes.clamp(LEAST_ALIGNMENT, MOST_ALIGNMENT).next_power_of_two();
        let own = SharedMemory::create(bytes.saturating_add(alignment))?;
        let lead = own.address().align_offset(alignment);
        let memory = own.fd().expect("it has just been created");
        let mut region = Self::share(session, "heap", own.address() as usize, lead, own.len(), memory)?;
        region._mappings.push(own);
        for mapping in &mut region._mappings {
            mapping.close_fd();
            // A core dump would back every page of every PE's heap.
            // SAFETY: the range is mapped, and the advice does not change its contents.
            let _ = unsafe { madvise(mapping.address().cast(), mapping.len(), Advice::LinuxDontDump) };
        }
        Ok(Self { alignment, ..region })
    }

    /// A control call. PEs that run different programs have no symmetric variables.
    pub fn globals(session: &Session, globals: Option<Globals>) -> Result<Self> {
        let sizes = session.all_gather("globals", &globals.map(|globals| globals.bytes))?;
        let Some(Globals { address, bytes, memory }) =
            globals.filter(|_| sizes.iter().all(|size| *size == sizes[0]))
        else {
            return Ok(Self::default());
        };
        Ok(Self { bytes: bytes.into(), ..Self::share(session, "globals", address, 0, bytes, memory)? })
    }

    fn share(
        session: &Session,
        label: &str,
        address: usize,
        lead: usize,
        bytes: usize,
        memory: BorrowedFd,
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
            let mut mapping = SharedMemory::map(descriptor.ok_or_else(lost)?, bytes)?;
            mapping.close_fd();
            views.push(mapping.address() as usize + lead);
            mappings.push(mapping);
            Ok(())
        })?;
        Ok(Self { _mappings: mappings, ..Self::with_views(session.rank(), views) })
    }

    /// How far in a range starts, if all of it lies here.
    #[inline]
    pub fn offset(&self, address: usize, bytes: usize) -> Option<usize> {
        let (offset, extent) = (address.wrapping_sub(self.start), self.bytes.load(Ordering::Relaxed));
        (offset < extent && bytes <= extent - offset).then_some(offset)
    }
}
