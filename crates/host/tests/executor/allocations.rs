//! A call that has been made before allocates nothing.

use unisono_plan::{Call, Collective, Direction, Shape};

use crate::rank::{Case, on_ranks};
use crate::transfers::transfer;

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
                    norm: None,
                };
                // SAFETY: the vectors are longer than any buffer.
                let mut run = || unsafe { rank.executor.run(&[call], &group) }.unwrap();
                run();
                assert_eq!(
                    allocation_counter::measure(|| (0..2).for_each(|_| run())).count_total,
                    0,
                    "{signature}"
                );
            }
        }
    });
}
