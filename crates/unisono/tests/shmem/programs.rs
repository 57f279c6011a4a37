//! Collectives that the host calls or queues on a GPU heap, which a team's communicator runs.

use unisono::ErrorKind::{InvalidUsage, Remote};
use unisono::shmem::raw::layout::{Call, Kind, Reduce};
use unisono::shmem::raw::{Meeting, Team as RawTeam};
use unisono::shmem::{Heap, Team};
use unisono::{DType, Device, Op, Result, Stream, UniqueId, raw};
use unisono_testkit::Double;

use crate::{BACKENDS, assert_fails, each_pe, options};

/// Enough for several blocks, and no multiple of a vector.
const LEN: usize = 50_001;

/// There are more teams than may have a communicator, so the last ones use the device header.
pub fn all(heap: &Heap) {
    let (world, pes) = (heap.world(), heap.pes());
    let reversed: Vec<_> = (0..5).map(|_| world.split(pes - 1, -1, pes).unwrap().unwrap()).collect();
    for team in [world, &reversed[0], &reversed[4]] {
        long_collectives(heap, team);
    }
}

#[test]
fn long_collectives_give_the_same_bits_in_every_team() {
    if Double::new().rerun() {
        BACKENDS.iter().for_each(|setup| setup.run(3, all));
    }
}

/// The sum of these depends on its order.
fn term(member: usize, index: usize) -> f32 {
    ((index * 7 + member * 13) % 101) as f32 * 0.37 * [1e4, -1e4, 1e-2][member % 3]
}

fn pairwise_sum(terms: &[f32]) -> f32 {
    if let [only] = terms {
        return *only;
    }
    let (left, right) = terms.split_at(terms.len().next_power_of_two() / 2);
    pairwise_sum(left) + pairwise_sum(right)
}

fn long_collectives(heap: &Heap, team: &Team) {
    let (own, members) = (team.pe(), 0..team.pes());
    let [from, to] = [(); 2].map(|()| heap.allocate::<f32>(LEN * team.pes() + 1).unwrap());
    let terms = |member, start, len| (start..start + len).map(move |index| term(member, index));
    let holds = |expected: Vec<f32>| to.to_vec().unwrap()[..expected.len()] == expected;
    from.write(0, &terms(own, 0, from.len()).collect::<Vec<_>>()).unwrap();

    team.broadcast(to.at(0), from.at(1), LEN, members.end - 1).unwrap();
    assert!(holds(terms(members.end - 1, 1, LEN).collect()), "broadcast");
    team.all_to_all(to.at(0), from.at(0), LEN).unwrap();
    assert!(holds(members.clone().flat_map(|member| terms(member, own * LEN, LEN)).collect()), "all-to-all");
    team.collect(to.at(0), from.at(0), LEN / (own + 1)).unwrap();
    let parts = members.clone().flat_map(|member| terms(member, 0, LEN / (member + 1)));
    assert!(holds(parts.collect()), "collect");

    let sum = |index| pairwise_sum(&members.clone().map(|member| term(member, index)).collect::<Vec<_>>());
    team.reduce(to.at(0), from.at(0), LEN, Op::Sum).unwrap();
    assert!(holds((0..LEN).map(sum).collect()), "sum");
    team.reduce(from.at(0), from.at(0), LEN, Op::Sum).unwrap();
    assert_eq!(from.to_vec().unwrap()[..LEN], to.to_vec().unwrap()[..LEN], "sum in place");
    heap.world().barrier().unwrap();
}

/// Has each of two PEs queue a reduction with its operator, or leave if it has none. It gives what those that stay find.
fn queue_reductions(operators: [Option<Reduce>; 2]) -> Vec<Result<()>> {
    let id = UniqueId::new().unwrap();
    let outcomes = each_pe(2, |number| {
        let device = Device::Cuda(number as _);
        let pe = Meeting::join((id, number, 2), &options()).unwrap().make_heap(device, &[]).unwrap();
        let ([world, ..], stream) = (RawTeam::predefined(&pe).unwrap(), Stream::new(device).unwrap());
        let address = pe.allocate(1024, 1, true).unwrap().unwrap() as u64;
        let (kind, op, dtype) = (Kind::Reduce as u32, operators[number]? as u32, DType::F32 as u32);
        let call =
            Call { kind, to: address, from: address, bytes: 1024, op, dtype, ..bytemuck::Zeroable::zeroed() };
        // SAFETY: the range is in the heap, and the stream outlives the wait.
        let outcome = unsafe { world.queue(&call, stream.raw()).and(raw::synchronize(device, stream.raw())) };
        Some(outcome.and(pe.status()))
    });
    outcomes.into_iter().flatten().collect()
}

#[test]
fn a_queued_collective_ends_in_an_error_if_a_member_disagrees_or_leaves() {
    if !Double::new().rerun() {
        return;
    }
    assert!(queue_reductions([Some(Reduce::Sum); 2]).iter().all(Result::is_ok));
    for outcome in queue_reductions([Some(Reduce::Sum), Some(Reduce::Max)]) {
        let error = outcome.unwrap_err();
        assert!(
            [InvalidUsage, Remote].contains(&error.kind()) && error.to_string().contains("disagree"),
            "{error}"
        );
    }
    assert_fails(queue_reductions([Some(Reduce::Sum), None]).remove(0), Remote, &["rank 1"]);
}
