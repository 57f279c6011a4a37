//! A repeated call allocates nothing.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use unisono::{Buffer, Collectives, Communicator, InPlace, Op, Result, Stream};

use crate::on_host;

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: every request goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise is passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, address: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise is passed on.
        unsafe { System.dealloc(address, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

pub fn check_repeated_calls(communicator: &Communicator) -> Result<()> {
    let (ranks, device) = (communicator.ranks(), communicator.device());
    let (stream, counts) = (Stream::new(device)?, vec![8; ranks]);
    let (input, mut output) = (Buffer::<f32>::zeroed(device, 8 * ranks)?, Buffer::zeroed(device, 8 * ranks)?);
    let mut sums = Buffer::<u8>::zeroed(device, 100)?;
    let on = communicator.on(&stream);
    let mut allocations_in = |rounds: usize| -> Result<usize> {
        let before = ALLOCATIONS.get();
        for _ in 0..rounds {
            on.all_reduce(&input, &mut output, Op::Sum)?;
            on.group(|group| {
                group.all_reduce(InPlace, &mut sums, Op::Max)?;
                group.all_to_all_v(&input, &counts, &mut output, &counts)
            })?;
            stream.synchronize()?;
        }
        Ok(ALLOCATIONS.get() - before)
    };
    assert!(allocations_in(3)? > 0, "the first calls fill the caches");
    assert_eq!(allocations_in(20)?, 0);
    Ok(())
}

#[test]
fn on_the_host() {
    on_host(2, |communicator| check_repeated_calls(&communicator));
}
