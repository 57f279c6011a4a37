//! A repeated call allocates nothing.

use unisono::{Buffer, Collectives, Communicator, InPlace, Op, Result, Stream};

use crate::on_host;

pub fn check_repeated_calls(communicator: &Communicator) -> Result<()> {
    let (ranks, device) = (communicator.ranks(), communicator.device());
    let (stream, counts) = (Stream::new(device)?, vec![8; ranks]);
    let (input, mut output) = (Buffer::<f32>::zeroed(device, 8 * ranks)?, Buffer::zeroed(device, 8 * ranks)?);
    let mut sums = Buffer::<u8>::zeroed(device, 100)?;
    let on = communicator.on(&stream);
    let mut round = || {
        on.all_reduce(&input, &mut output, Op::Sum)?;
        on.group(|group| {
            group.all_reduce(InPlace, &mut sums, Op::Max)?;
            group.all_to_all_v(&input, &counts, &mut output, &counts)
        })?;
        stream.synchronize()
    };
    let mut allocations_in =
        |rounds| allocation_counter::measure(|| (0..rounds).for_each(|_| round().unwrap())).count_total;
    assert!(allocations_in(3) > 0, "the first calls fill the caches");
    assert_eq!(allocations_in(20), 0);
    Ok(())
}

#[test]
fn on_the_host() {
    on_host(2, |communicator| check_repeated_calls(&communicator));
}
