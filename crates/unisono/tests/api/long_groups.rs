//! Groups far longer than any launch's arguments or any queue.

use unisono::{Buffer, Collectives, Communicator, Device, ErrorKind, InPlace, Op, Result, Stream};
use unisono_testkit::Double;

use crate::{assert_fails, on_devices, on_host};

/// Makes one group of `calls` calls: a sum, a broadcast, a send and a receive, again and again.
///
/// Each call has its own element of the input, and each of the first outputs is a buffer of its own.
fn check_long_group(communicator: &Communicator, calls: usize) -> Result<()> {
    const OWN_BUFFERS: usize = 40;
    let (rank, ranks, device) = (communicator.rank(), communicator.ranks(), communicator.device());
    let (next, before) = ((rank + 1) % ranks, (rank + ranks - 1) % ranks);
    let value = |rank: usize, index: usize| (index * ranks + rank + 1) as u64;
    let results = calls / 4 * 3;

    let input = Buffer::from_slice(device, &Vec::from_iter((0..results).map(|index| value(rank, index))))?;
    let lengths = [1; OWN_BUFFERS].into_iter().chain([results - OWN_BUFFERS]);
    let mut outputs =
        lengths.map(|length| Buffer::<u64>::zeroed(device, length)).collect::<Result<Vec<_>>>()?;
    let stream = Stream::new(device)?;
    let mut slices = Vec::new();
    for output in &mut outputs {
        let mut rest = output.slice_mut(..)?;
        while !rest.is_empty() {
            let first;
            (first, rest) = rest.split_at(1)?;
            slices.push(first);
        }
    }
    communicator.on(&stream).group(|group| {
        slices.into_iter().enumerate().try_for_each(|(index, output)| {
            let input = input.slice(index..=index)?;
            match index % 3 {
                0 => group.all_reduce(input, output, Op::Sum),
                1 => group.broadcast(input, output, index / 3 % ranks),
                _ => group.send(input, next).and_then(|()| group.receive(output, before)),
            }
        })
    })?;
    stream.synchronize()?;

    let found = outputs.iter().map(Buffer::to_vec).collect::<Result<Vec<_>>>()?.concat();
    assert_eq!(found.len(), results);
    for (index, found) in found.into_iter().enumerate() {
        let expected = match index % 3 {
            0 => (0..ranks).map(|rank| value(rank, index)).sum(),
            1 => value(index / 3 % ranks, index),
            _ => value(before, index),
        };
        assert_eq!(found, expected, "result {index} on rank {rank} of {ranks}");
    }
    Ok(())
}

#[test]
fn on_the_host() {
    for ranks in [1, 2] {
        on_host(ranks, |communicator| check_long_group(&communicator, 100_000));
    }
}

#[test]
fn on_gpus() {
    if Double::new().rerun() {
        on_devices(&[Device::Cuda(0), Device::Cuda(1)], |communicator| {
            check_long_group(&communicator, 100_000)
        });
    }
}

#[test]
fn gpu_ranks_that_group_long_calls_differently_get_an_error() {
    if Double::new().rerun() {
        on_devices(&[Device::Cuda(0), Device::Cuda(1)], |communicator| {
            let stream = Stream::new(communicator.device())?;
            let buffer = || Buffer::<f32>::zeroed(communicator.device(), 1 << 18);
            let (mut first, mut second) = (buffer()?, buffer()?);
            let queued = communicator.on(&stream).group(|group| {
                group.all_reduce(InPlace, &mut first, Op::Sum)?;
                if communicator.rank() == 0 {
                    group.all_reduce(InPlace, &mut second, Op::Sum)
                } else {
                    Ok(())
                }
            });
            let outcome = queued.and_then(|()| stream.synchronize());
            assert_fails(outcome, ErrorKind::InvalidUsage, "50.0% of its group");
            Ok(())
        });
    }
}
