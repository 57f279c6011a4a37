//! Mistakes on the host give errors that name their cause, and those that can leave the job usable do.

use std::time::Duration;

use unisono::ErrorKind::{InvalidArgument, InvalidUsage, Remote, System, Timeout};
use unisono::shmem::{Backend, Compare, Heap, Strides};
use unisono::{Config, Device, Op, UniqueId};
use unisono_testkit::Double;

use crate::{BACKENDS, Setup, assert_fails, each_pe, options};

fn exhaustion(setup: Setup) {
    const MIB: usize = 1 << 20;
    setup.run_with(2, &options().bytes(20 * MIB), |heap| {
        let first = heap.allocate::<u8>(15 * MIB).unwrap();
        first.write(15 * MIB - 1, &[9]).unwrap();
        for len in [6 * MIB, usize::MAX] {
            assert_fails(heap.allocate::<u8>(len), System, &["no room"]);
        }
        // The space stays taken until the last PE has dropped the array.
        let kept = (heap.pe() == 1).then_some(first);
        assert_fails(heap.allocate::<u8>(6 * MIB), System, &["no room"]);
        drop(kept);
        let (second, mut last) = (heap.allocate::<u8>(20 * MIB).unwrap(), [1]);
        heap.context().get(&mut last, second.at(15 * MIB - 1), 1 - heap.pe()).unwrap();
        assert_eq!(last, [0]);
        heap.world().barrier().unwrap();
    });
}

fn refusals(heap: &Heap) {
    let (context, world, array) = (heap.context(), heap.world(), heap.allocate::<f32>(4).unwrap());
    let other = Heap::join(&UniqueId::new().unwrap(), 0, 1, Device::Host, &options()).unwrap();
    let foreign = other.allocate::<f32>(4).unwrap();
    assert_fails(context.put(array.at(0), &[1.0], 2), InvalidArgument, &["PE 2 is out of range"]);
    assert_fails(context.put(array.at(3), &[1.0; 2], 0), InvalidArgument, &["too short"]);
    assert_fails(context.fetch(array.at(usize::MAX), 0), InvalidArgument, &["too short"]);
    assert_fails(context.fetch(foreign.at(0), 0), InvalidArgument, &["not symmetric"]);
    let wild = Strides { blocks: 3, len: 1, to: usize::MAX / 2 + 1, from: 1 };
    assert_fails(context.begin_put(array.at(0), array.at(0), wild, 0), InvalidArgument, &["too short"]);
    assert_fails(world.split(1, 1, 2), InvalidArgument, &["does not fit"]);
    assert_fails(world.split(0, 0, 2), InvalidArgument, &["does not fit"]);
    assert_fails(world.broadcast(array.at(0), array.at(1), 2, 0), InvalidArgument, &["overlap"]);
    assert_fails(world.collect(array.at(2), array.at(0), 2), InvalidArgument, &["does not fit"]);
    assert_fails(world.reduce(array.at(0), array.at(0), 4, Op::Xor), InvalidArgument, &["float32"]);
    assert_eq!(array.to_vec().unwrap(), [0.0; 4]);
}

fn disagreements(setup: Setup) {
    setup.run_with(2, &options(), |heap| {
        let words = ["PE 1 allocates 16 bytes but PE 0 allocates 8 bytes"];
        assert_fails(heap.allocate::<u64>(heap.pe() + 1), InvalidUsage, &words);
        assert_fails(heap.world().barrier(), InvalidUsage, &words);
    });
    setup.run_with(2, &options(), |heap| {
        let array = heap.allocate::<u64>(2).unwrap();
        assert_fails(
            heap.world().reduce(array.at(0), array.at(0), heap.pe() + 1, Op::Sum),
            InvalidUsage,
            &[],
        );
    });
}

#[test]
fn on_the_host() {
    exhaustion(Setup::Host);
    Setup::Host.run(2, refusals);
    disagreements(Setup::Host);
}

#[test]
fn on_simulated_gpus() {
    if !Double::new().rerun() {
        return;
    }
    BACKENDS.into_iter().for_each(exhaustion);
    BACKENDS[0].run(2, refusals);
    disagreements(BACKENDS[0]);
    for (backend, words) in [(Backend::Gda, "GDA back end is not built"), (Backend::Ipc, "no peer access")] {
        let (id, options) = (UniqueId::new().unwrap(), options().backend(backend));
        each_pe(2, |pe| {
            assert_fails(Heap::join(&id, pe, 2, Device::Cuda(2 * pe), &options), InvalidUsage, &[words])
        });
    }
}

#[test]
fn teams_run_out_and_come_back() {
    Setup::Host.run(2, |heap| {
        let split = || heap.world().split(0, 1, 2);
        let teams: Vec<_> = std::iter::from_fn(|| split().ok()).collect();
        assert!(teams.len() > 200);
        assert_fails(split(), System, &["teams ran out"]);
        drop(teams);
        split().unwrap().unwrap().barrier().unwrap();
    });
}

#[test]
fn a_wait_ends_at_the_deadline_or_when_nobody_is_left() {
    let wait = |heap: &Heap| heap.wait_until(heap.allocate::<i32>(1).unwrap().at(0), Compare::Less, -3);
    let hasty = options().config(Config::new().timeout(Duration::from_millis(200)));
    Setup::Host
        .run_with(1, &hasty, |heap| assert_fails(wait(&heap), Timeout, &["PE 0", "expected < -3 and saw 0"]));
    Setup::Host.run_with(2, &options(), |heap| match heap.pe() {
        0 => drop(heap.allocate::<i32>(1)),
        _ => assert_fails(wait(&heap), Remote, &["PE 1", "every other PE had left"]),
    });
}
