//! A bad argument names its cause, touches no buffer and leaves the communicator usable.

use std::ptr::{null, null_mut};

use unisono::ErrorKind::{InvalidArgument, InvalidUsage};
use unisono::raw::{self, Call};
use unisono::{
    Buffer, Collective, Collectives, Communicator, Config, DType, Device, ErrorKind, InPlace, Op, Operator,
    Stream, UniqueId,
};

use crate::{assert_fails, config, on_host};

/// Has rank 0 of two make mistakes on the buffer, of which rank 1 must notice nothing.
fn on_one_rank(mistakes: impl Fn(&Communicator, &mut [f32]) + Sync) {
    on_host(2, |communicator| {
        let mut buffer = [1.0; 16];
        if communicator.rank() == 0 {
            mistakes(&communicator, &mut buffer);
        }
        communicator.all_reduce(InPlace, &mut buffer, Op::Sum)?;
        assert_eq!(buffer, [2.0; 16]);
        Ok(())
    });
}

#[test]
fn typed_calls() {
    on_one_rank(|on, buffer| {
        let refused = |outcome, cause| assert_fails(outcome, InvalidArgument, cause);
        let (input, output) = buffer.split_at_mut(8);
        let input = &*input;
        refused(on.broadcast(input, &mut [], 2), "broadcast on rank 0: root 2 is out of range");
        refused(on.gather::<f32>(&[], &mut [], usize::MAX), "root");
        refused(on.send(input, 2), "peer 2 is out of range");
        refused(on.receive(&mut *output, 9), "peer 9");
        refused(on.all_reduce(input, &mut *output, Op::Xor), "xor needs an integer type, not float32");
        refused(on.all_reduce(input, &mut *output, Op::PreMulSum), "needs this rank's scalar");
        refused(
            on.all_reduce(input, &mut *output, Operator::PreMulSumAt(input.into())),
            "scalar is too long",
        );
        refused(on.all_reduce(input, &mut output[..7], Op::Sum), "output is too short: it has 7 elements");
        refused(on.all_gather(input, &mut *output), "the call needs 16");
        refused(on.reduce(&input[..2], &mut *output, Op::Sum, 0), "output is too long");
        refused(on.all_to_all(InPlace, &mut output[..7]), "7 elements do not divide among 2 ranks");
        refused(on.all_to_all_v(input, &[8], &mut *output, &[4, 4]), "1 counts for 2 ranks");
        refused(on.all_to_all_v(input, &[4, 4], &mut *output, &[usize::MAX, 9]), "output is too short");
    });
}

#[test]
fn transfers_to_oneself() {
    on_one_rank(|on, buffer| {
        let (input, output) = buffer.split_at_mut(8);
        input[0] = 5.0;
        assert_fails(on.send(&*input, 0), InvalidUsage, "sends to itself with no receive");
        assert_fails(on.receive(&mut *output, 0), InvalidUsage, "receives from itself with no send");
        let unequal = on.group(|group| group.send(&*input, 0).and(group.receive(&mut output[..4], 0)));
        assert_fails(unequal, InvalidUsage, "sends itself 32 bytes but receives 16");
        input[0] = 1.0;
    });
}

#[test]
fn one_bad_call_stops_its_whole_group() {
    on_one_rank(|on, buffer| {
        let outcome = on.group(|group| {
            group.all_reduce(InPlace, buffer, Op::Sum)?;
            group.send(&[0u8], 2)
        });
        assert_fails(outcome, InvalidArgument, "peer 2");
    });
}

#[test]
fn raw_calls() {
    on_one_rank(|communicator, buffer| {
        let at = buffer.as_mut_ptr().cast::<u8>();
        let (next, far) = (at.wrapping_add(4), at.wrapping_add(32));
        let call =
            |collective, input, output, count| Call::collective(collective, input, output, count, DType::F32);
        let sum = |input, output, count| call(Collective::AllReduce, input, output, count);
        let unserved = (unisono::internal::Variant::all().map(|variant| variant.to_string()))
            .find(|name| !communicator.plans(Collective::AllReduce).contains(name))
            .unwrap();
        for (call, cause) in [
            (sum(null(), at, 1), "input is null"),
            (sum(at, null_mut(), 1), "output is null"),
            (Call::send(null(), 1, DType::U8, 1), "input is null"),
            (sum(at.wrapping_add(2), far, 1), "not aligned for float32"),
            (sum(at, at, usize::MAX), "overflows"),
            (call(Collective::Gather, at, at, 1 << 54).root(1), "overflows"),
            (sum(at, (usize::MAX - 3) as *mut u8, 2), "overflows"),
            (sum(at, next, 2), "overlap without being in place"),
            (call(Collective::AllGather, next, at, 1), "overlap without being in place"),
            (sum(at, far, 1).op(Op::PreMulSum).scalar_at(null()), "scalar is null"),
            (sum(at, far, 1).op(Op::PreMulSum).scalar_at(far), "scalar overlaps"),
            (sum(at, far, 1).plan(unserved.parse().unwrap()), "cannot run all-reduce here; choose from"),
        ] {
            assert_fails(raw::check(communicator, &call), InvalidArgument, cause);
            for group in [&[call][..], &[sum(at, at, 16), call]] {
                // SAFETY: the calls are refused.
                assert_fails(unsafe { raw::submit(communicator, group, &[]) }, InvalidArgument, cause);
            }
        }
        let shifted = [Call::send(at, 2, DType::F32, 0), Call::receive(next, 2, DType::F32, 0)];
        // SAFETY: the calls are refused.
        assert_fails(unsafe { raw::submit(communicator, &shifted, &[]) }, InvalidArgument, "overlap");
        // SAFETY: there are no calls.
        assert_fails(
            unsafe { raw::submit_all(&[(communicator, &[][..], &[][..]); 2]) },
            InvalidUsage,
            "twice",
        );
    });
}

#[test]
fn buffers_and_streams() {
    let mut buffer = Buffer::<u64>::zeroed(Device::Host, 4).unwrap();
    assert_fails(buffer.write(3, &[1, 2]), InvalidArgument, "too short");
    assert_fails(buffer.read(usize::MAX, &mut [0]), InvalidArgument, "too short");
    assert_fails(buffer.slice(..=usize::MAX), InvalidArgument, "too short");
    assert_fails(buffer.slice_mut(..).unwrap().split_at(5), InvalidArgument, "too short");
    assert_eq!(buffer.as_slice(), Some(&[0; 4][..]));
    assert_fails(Buffer::<u64>::zeroed(Device::Host, usize::MAX / 4), InvalidArgument, "overflows");
    assert_fails(Buffer::<u8>::zeroed(Device::Host, 1 << 60), ErrorKind::System, "memory");
    assert_fails(Stream::new(Device::Host).unwrap().capture(|| Ok(())), InvalidUsage, "captured");
}

#[test]
fn joining() {
    let id = || UniqueId::new().unwrap();
    assert_fails(Communicator::join(&id(), 0, 16_385, Device::Host), InvalidArgument, "from 1 to 16384");
    assert_fails(Communicator::join(&id(), 1, 1, Device::Host), InvalidArgument, "out of range");
    assert_fails(Communicator::all(&[]), InvalidArgument, "from 1 to 16384");
    assert_fails(Communicator::all(&[Device::Host; 16_385]), InvalidArgument, "from 1 to 16384");
    let crossed = Config::new().min_blocks(4).max_blocks(2);
    assert_fails(Communicator::join_with(&id(), 0, 2, Device::Host, &crossed), InvalidArgument, "min_blocks");

    let id = id();
    std::thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| {
                assert_fails(
                    Communicator::join_with(&id, 1, 2, Device::Host, &config()),
                    InvalidUsage,
                    "twice",
                )
            });
        }
    });
}
