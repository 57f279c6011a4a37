//! A call that has been made before allocates nothing.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use unisono_plan::{Call, Collective, Direction, Shape};

use crate::rank::{Case, on_ranks};
use crate::transfers::transfer;

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

struct Counting;

// SAFETY: the system's allocator does all the work.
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

#[test]
fn a_repeated_call_allocates_nothing() {
    on_ranks(3, |mut rank| {
        let [mut input, mut output] = [(); 2].map(|()| vec![0u8; 1 << 20]);
        let group = [
            transfer(Direction::Send, (rank.rank + 1) % 3, &mut input[..1000]),
            transfer(Direction::Receive, (rank.rank + 2) % 3, &mut output[..1000]),
        ];
        for &collective in Collective::ALL {
            let shape = Shape { collective, ranks: 3, root: 0 };
            for variant in rank.executor.selector().variants(collective) {
                let signature =
                    Case::new(collective, 5000).with(|call| call.variant = Some(variant)).signature;
                let call = Call {
                    signature,
                    input: input.as_ptr() as u64,
                    input_bytes: shape.input_parts(rank.rank) as u64 * signature.bytes(),
                    output: output.as_mut_ptr() as u64,
                    output_bytes: shape.output_parts(rank.rank) as u64 * signature.bytes(),
                    in_place: false,
                    scalar: 0,
                    scalar_is_address: false,
                };
                let counts = [(); 3].map(|()| {
                    // SAFETY: the vectors are longer than any buffer.
                    unsafe { rank.executor.run(&[call], &group) }.unwrap();
                    ALLOCATIONS.get()
                });
                assert_eq!(counts, [counts[0]; 3], "{signature}");
            }
        }
    });
}
