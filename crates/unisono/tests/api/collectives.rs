//! Every call gives the right data.

use unisono::verify::Pattern;
use unisono::{
    Buffer, Collective, Collectives, Communicator, DType, Device, Element, F8E4M3, InPlace, Op, Operator,
    Result, Stream, bf16, raw,
};

use crate::on_host;

/// Elements `range` of a rank's input.
fn elements(rank: usize, range: std::ops::Range<usize>) -> Vec<i32> {
    range.map(|index| (rank * 1_000_003 + index) as i32).collect()
}

/// Runs each collective in place and out of place, on buffers that start one element into their allocations.
pub fn check_every_collective(communicator: &Communicator, count: usize) -> Result<()> {
    let (rank, ranks, device) = (communicator.rank(), communicator.ranks(), communicator.device());
    let (root, stream) = (ranks - 1, Stream::new(device)?);
    let on = communicator.on(&stream);
    let (one, all, own) = (0..count, 0..ranks * count, rank * count..(rank + 1) * count);
    let joined =
        |range: &std::ops::Range<usize>| (0..ranks).flat_map(|rank| elements(rank, range.clone())).collect();
    let summed = |range: &std::ops::Range<usize>| {
        let add = |sums: Vec<i32>, rank| {
            sums.iter().zip(elements(rank, range.clone())).map(|(a, b)| a.wrapping_add(b)).collect()
        };
        (0..ranks).fold(vec![0; range.len()], add)
    };
    let at_root = |elements: Vec<i32>| if rank == root { elements } else { vec![] };
    let cases: [(_, _, Vec<i32>); 8] = [
        (Collective::AllReduce, elements(rank, one.clone()), summed(&one)),
        (Collective::Reduce, elements(rank, one.clone()), at_root(summed(&one))),
        (Collective::Broadcast, at_root(elements(rank, one.clone())), elements(root, one.clone())),
        (Collective::AllGather, elements(rank, one.clone()), joined(&one)),
        (Collective::ReduceScatter, elements(rank, all.clone()), summed(&own)),
        (Collective::AllToAll, elements(rank, all.clone()), joined(&own)),
        (Collective::Gather, elements(rank, one.clone()), at_root(joined(&one))),
        (Collective::Scatter, at_root(elements(rank, all.clone())), elements(root, own.clone())),
    ];
    macro_rules! call {
        ($collective:expr, $input:expr, $output:expr) => {
            match $collective {
                Collective::AllReduce => on.all_reduce($input, $output, Op::Sum),
                Collective::Reduce => on.reduce($input, $output, Op::Sum, root),
                Collective::Broadcast => on.broadcast($input, $output, root),
                Collective::AllGather => on.all_gather($input, $output),
                Collective::ReduceScatter => on.reduce_scatter($input, $output, Op::Sum),
                Collective::AllToAll => on.all_to_all($input, $output),
                Collective::Gather => on.gather($input, $output, root),
                _ => on.scatter($input, $output, root),
            }
        };
    }
    let guarded = |elements: &[i32]| [&[-1], elements, &[-1]].concat();
    for (collective, input, expected) in cases {
        let from = Buffer::from_slice(device, &guarded(&input))?;
        let mut to = Buffer::from_slice(device, &guarded(&vec![0; expected.len()]))?;
        call!(collective, from.slice(1..=input.len())?, to.slice_mut(1..=expected.len())?)?;

        let len = input.len().max(expected.len());
        let start = |side: &[i32]| 1 + if side.len() < len && !side.is_empty() { own.start } else { 0 };
        let mut both = Buffer::zeroed(device, 1 + len)?;
        both.write(start(&input), &input)?;
        call!(collective, InPlace, both.slice_mut(1..)?)?;

        stream.synchronize()?;
        assert!(from.to_vec()? == guarded(&input), "{collective} changed its input");
        assert!(to.to_vec()? == guarded(&expected), "{collective} of {count} on rank {rank} of {ranks}");
        assert!(both.to_vec()?[start(&expected)..][..expected.len()] == expected, "{collective} in place");
    }
    on.barrier()?;
    stream.synchronize()
}

/// Rank `r` sends `r + 2 * peer` elements to each peer, in a group with a pre-multiplied sum of each kind.
pub fn check_groups(communicator: &Communicator) -> Result<()> {
    let (rank, ranks, device) = (communicator.rank(), communicator.ranks(), communicator.device());
    let stream = Stream::new(device)?;
    let sent: Vec<_> = (0..ranks).map(|peer| rank + 2 * peer).collect();
    let received: Vec<_> = (0..ranks).map(|peer| peer + 2 * rank).collect();
    let message = |from: usize, to: usize| vec![(from * 100 + to) as u16; from + 2 * to];
    let input = Buffer::from_slice(device, &(0..ranks).flat_map(|to| message(rank, to)).collect::<Vec<_>>())?;
    let mut output = Buffer::zeroed(device, received.iter().sum())?;
    let scalar = Buffer::from_slice(device, &[rank as f32])?;
    let mut sums = Buffer::from_slice(device, &[1.0f32, 2.0])?;
    communicator.on(&stream).group(|group| {
        let (first, second) = sums.slice_mut(..)?.split_at(1)?;
        group.all_reduce(InPlace, first, Operator::PreMulSum(-(rank as f32)))?;
        group.all_to_all_v(&input, &sent, &mut output, &received)?;
        group.all_reduce(InPlace, second, Operator::PreMulSumAt(scalar.slice(..)?))
    })?;
    stream.synchronize()?;
    let total = (0..ranks).sum::<usize>() as f32;
    assert_eq!(sums.to_vec()?, [-total, 2.0 * total]);
    assert_eq!(output.to_vec()?, (0..ranks).flat_map(|from| message(from, rank)).collect::<Vec<_>>());
    Ok(())
}

#[test]
fn every_collective_at_awkward_sizes() {
    for ranks in [1, 2, 3, 5] {
        on_host(ranks, |communicator| {
            [0, 1, 7, 1009, 70_001]
                .into_iter()
                .try_for_each(|count| check_every_collective(&communicator, count))?;
            check_groups(&communicator)
        });
    }
}

#[test]
fn types_and_operators_keep_the_canonical_order() {
    fn check<T: Element>(communicator: &Communicator) -> Result<()> {
        for op in Op::ALL.iter().copied().filter(|op| op.supports(T::DTYPE)) {
            let pattern = Pattern::arbitrary(T::DTYPE, op, communicator.ranks(), 7);
            let mut values = vec![T::zeroed(); 333];
            pattern.input(communicator.rank()).fill(bytemuck::cast_slice_mut(&mut values));
            let scalar = pattern.scalar(communicator.rank()).to_le_bytes();
            let operator = match op {
                Op::PreMulSum => Operator::PreMulSum(bytemuck::pod_read_unaligned(&scalar[..size_of::<T>()])),
                _ => op.into(),
            };
            communicator.all_reduce(InPlace, &mut values, operator)?;
            assert_eq!(
                pattern.reduced().check(bytemuck::cast_slice(&values)).first,
                None,
                "{op} of {}",
                T::DTYPE
            );
        }
        Ok(())
    }
    on_host(5, |communicator| {
        [check::<i8>, check::<u64>, check::<bf16>, check::<f32>, check::<f64>, check::<F8E4M3>]
            .into_iter()
            .try_for_each(|check| check(&communicator))
    });
}

#[test]
fn sends_arrive_in_order_and_may_be_empty() {
    on_host(2, |communicator| {
        for len in [3, 0, 300_000] {
            let (message, mut received) = (elements(len, 0..len), vec![0; len]);
            if communicator.rank() == 0 {
                communicator.send(&message, 1)?;
            } else {
                communicator.receive(&mut received, 0)?;
                assert!(received == message);
            }
        }
        Ok(())
    });
}

#[test]
fn an_empty_collective_needs_no_peer() {
    on_host(2, |communicator| {
        if communicator.rank() == 0 {
            communicator.all_reduce::<f32>(InPlace, &mut [], Op::Sum)?;
        }
        let mut ones = [1];
        communicator.all_reduce(InPlace, &mut ones, Op::Sum)?;
        assert_eq!(ones, [2]);
        Ok(())
    });
}

#[test]
fn one_thread_drives_several_ranks() {
    let communicators = Communicator::all(&[Device::Host; 3]).unwrap();
    let mut values = [1u32, 2, 4];
    let calls = values.each_mut().map(|value| {
        let value = std::ptr::from_mut(value).cast();
        [raw::Call::collective(Collective::AllReduce, value, value, 1, DType::U32)]
    });
    let groups: Vec<_> =
        communicators.iter().zip(&calls).map(|(rank, calls)| (rank, &calls[..], &[][..])).collect();
    // SAFETY: each rank has an element of its own, and host calls are complete on return.
    unsafe { raw::submit_all(&groups) }.unwrap();
    assert_eq!(values, [7; 3]);
}

#[test]
fn a_message_of_more_than_2_gib() {
    const BYTES: usize = (1 << 31) + 4099;
    const MARKS: [usize; 4] = [0, (1 << 31) - 1, 1 << 31, BYTES - 1];
    on_host(2, |communicator| {
        let mut bytes = vec![0u8; BYTES];
        MARKS.iter().for_each(|&mark| bytes[mark] = 1 + communicator.rank() as u8);
        communicator.all_reduce(InPlace, &mut bytes, Op::Sum)?;
        assert_eq!(MARKS.map(|mark| std::mem::take(&mut bytes[mark])), [3; 4]);
        assert!(bytes.chunks(4096).all(|page| page == &[0; 4096][..page.len()]));
        Ok(())
    });
}

#[test]
fn many_ranks() {
    let sums = on_host(257, |communicator| {
        let mut sum = [communicator.rank() as u32];
        communicator.all_reduce(InPlace, &mut sum, Op::Sum)?;
        Ok(sum[0])
    });
    assert_eq!(sums, [256 * 257 / 2; 257]);
}
