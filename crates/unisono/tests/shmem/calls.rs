//! Every call of the Rust interface gives the right data, wherever the heap is.

use unisono::shmem::{Compare, Heap, Signal, Strides, Team, Update};
use unisono::{Device, Op, UniqueId};
use unisono_testkit::Double;

use crate::{BACKENDS, Setup, each_pe, options};

pub fn all(heap: &Heap) {
    transfers(heap);
    strided_transfers(heap);
    atomics(heap);
    teams(heap);
    collectives(heap, heap.world());
}

#[test]
fn on_the_host() {
    for pes in [1, 2, 5] {
        Setup::Host.run(pes, all);
    }
}

#[test]
fn on_simulated_gpus() {
    if Double::new().rerun() {
        BACKENDS.iter().for_each(|setup| setup.run(3, all));
    }
}

#[test]
fn the_back_end_follows_the_links() {
    if !Double::new().rerun() {
        return;
    }
    for (cards, backend) in [([0, 1], "ipc"), ([1, 1], "ipc"), ([0, 2], "ro")] {
        let id = UniqueId::new().unwrap();
        let chosen =
            each_pe(2, |pe| Heap::join(&id, pe, 2, Device::Cuda(cards[pe]), &options()).unwrap().backend());
        assert_eq!(chosen, [backend.parse().ok(); 2]);
    }
}

pub fn neighbours(heap: &Heap) -> (usize, usize) {
    ((heap.pe() + heap.pes() - 1) % heap.pes(), (heap.pe() + 1) % heap.pes())
}

fn transfers(heap: &Heap) {
    // Longer than the piece in which host memory reaches a GPU.
    const LEN: usize = 300_000;
    let (context, (previous, next)) = (heap.context(), neighbours(heap));
    let of = |pe: usize| (0..LEN as u32).map(|index| index * 8 + pe as u32).collect::<Vec<_>>();
    let (inbox, flags) = (heap.allocate::<u32>(LEN + 2).unwrap(), heap.allocate::<u64>(2).unwrap());
    assert!(!heap.test(flags.at(1), Compare::Greater, 0).unwrap());
    heap.world().sync().unwrap();

    context.put_signal(inbox.at(1), &of(heap.pe()), flags.at(0), Signal::Set(7), next).unwrap();
    assert_eq!(heap.wait_until(flags.at(0), Compare::NotEqual, 0).unwrap(), 7);
    assert!(inbox.to_vec().unwrap() == [&[0][..], &of(previous), &[0]].concat());

    (0..heap.pes())
        .for_each(|pe| context.put_signal(inbox.at(0), &[], flags.at(1), Signal::Add(2), pe).unwrap());
    heap.wait_until(flags.at(1), Compare::Equal, 2 * heap.pes() as u64).unwrap();
    let mut echo = vec![0; LEN];
    context.get(&mut echo, inbox.at(1), next).unwrap();
    assert!(echo == of(heap.pe()));
    heap.world().barrier().unwrap();

    context.put(inbox.at(0), &[41], next).unwrap();
    context.fence().unwrap();
    context.set(inbox.at(LEN + 1), 1, next).unwrap();
    heap.wait_until(inbox.at(LEN + 1), Compare::AtLeast, 1).unwrap();
    assert_eq!(context.fetch(inbox.at(0), heap.pe()).unwrap(), 41);
}

fn strided_transfers(heap: &Heap) {
    let (context, (previous, next)) = (heap.context(), neighbours(heap));
    let [source, spread, packed] = [6, 9, 6].map(|len| heap.allocate::<i16>(len).unwrap());
    let of = |pe: usize| [1, 2, 3, 4, 5, 6].map(|value| value + 10 * pe as i16);
    source.write(0, &of(heap.pe())).unwrap();
    context
        .begin_put(spread.at(1), source.at(0), Strides { blocks: 3, len: 2, to: 3, from: 2 }, next)
        .unwrap();
    // The put must survive this.
    drop(source);
    heap.world().barrier().unwrap();
    let [a, b, c, d, e, f] = of(previous);
    assert_eq!(spread.to_vec().unwrap(), [0, a, b, 0, c, d, 0, e, f]);
    context
        .begin_get(packed.at(0), spread.at(1), Strides { blocks: 3, len: 2, to: 2, from: 3 }, next)
        .unwrap();
    context.quiet().unwrap();
    assert_eq!(packed.to_vec().unwrap(), of(heap.pe()));
}

fn atomics(heap: &Heap) {
    let (context, own, pes) = (heap.context(), heap.pe(), heap.pes());
    let (words, real) = (heap.allocate::<i32>(4).unwrap(), heap.allocate::<f64>(1).unwrap());
    let olds: Vec<_> = (0..20).map(|_| context.update(words.at(0), Update::Add(-1), 0).unwrap()).collect();
    assert!(olds.is_sorted_by(|earlier, later| earlier > later), "{olds:?}");
    context.update(words.at(1), Update::Or(7 << (3 * own)), 0).unwrap();
    context.update(words.at(1), Update::And(!(1 << (3 * own))), 0).unwrap();
    context.update(words.at(1), Update::Xor(2 << (3 * own)), 0).unwrap();
    if context.compare_swap(words.at(2), 0, -5, 0).unwrap() == 0 {
        context.update(words.at(3), Update::Add(1), 0).unwrap();
    }
    assert_eq!(context.swap(real.at(0), -2.5, neighbours(heap).1).unwrap(), 0.0);
    assert_eq!(heap.wait_until(real.at(0), Compare::Less, -1.0).unwrap(), -2.5);
    heap.world().barrier().unwrap();
    let found = [0, 1, 2, 3].map(|index| context.fetch(words.at(index), 0).unwrap());
    assert_eq!(found, [-20 * pes as i32, (0..pes).map(|pe| 4 << (3 * pe)).sum(), -5, 1]);
}

fn teams(heap: &Heap) {
    let (world, own, pes) = (heap.world(), heap.pe(), heap.pes());
    let reversed = world.split(pes - 1, -1, pes).unwrap().unwrap();
    assert_eq!((reversed.pe(), reversed.translate(0, world)), (pes - 1 - own, Some(pes - 1)));
    collectives(heap, &reversed);

    let evens = reversed.split(0, 2, pes.div_ceil(2)).unwrap();
    assert_eq!(evens.as_ref().map(Team::pe), (reversed.pe() % 2 == 0).then_some(reversed.pe() / 2));
    let [row, column] = world.split_grid(2).unwrap();
    assert_eq!((row.pe(), column.pe(), column.pes()), (own % 2, own / 2, (pes - own % 2).div_ceil(2)));

    let names = heap.allocate::<u32>(2).unwrap();
    names.write(0, &[own as u32 + 100, own as u32]).unwrap();
    world.barrier().unwrap();
    assert_eq!(row.context().fetch(names.at(0), 0).unwrap() as usize, own / 2 * 2 + 100);
    column.reduce(names.at(1), names.at(1), 1, Op::Sum).unwrap();
    assert_eq!(names.to_vec().unwrap()[1] as usize, (own % 2..pes).step_by(2).sum::<usize>());
    world.barrier().unwrap();
}

fn collectives(heap: &Heap, team: &Team) {
    let (own, pes) = (team.pe() as i64, team.pes());
    let [from, to] = [pes, pes * pes].map(|len| heap.allocate::<i64>(len).unwrap());
    let result = |len| to.to_vec().unwrap()[..len].to_vec();
    let members = || 0..pes as i64;
    from.write(0, &members().map(|part| 10 * own + part).collect::<Vec<_>>()).unwrap();

    team.broadcast(to.at(0), from.at(0), 1, pes - 1).unwrap();
    assert_eq!(result(1), [10 * (pes as i64 - 1)]);
    team.all_to_all(to.at(0), from.at(0), 1).unwrap();
    assert_eq!(result(pes), members().map(|member| 10 * member + own).collect::<Vec<_>>());
    let collected = team.collect(to.at(0), from.at(0), own as usize).unwrap();
    let expected = members().flat_map(|member| (0..member).map(move |part| 10 * member + part));
    assert_eq!(result(collected), expected.collect::<Vec<_>>());
    team.reduce(to.at(0), from.at(0), pes, Op::Max).unwrap();
    assert_eq!(result(pes), members().map(|part| 10 * (pes as i64 - 1) + part).collect::<Vec<_>>());
}
