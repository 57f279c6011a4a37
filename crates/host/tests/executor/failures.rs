//! Ranks that disagree, abort, leave or are late give an error, never a hang or wrong data.

use std::sync::Barrier;
use std::thread::{scope, sleep};
use std::time::Duration;

use unisono_bootstrap::ErrorKind::*;
use unisono_bootstrap::{Error, UniqueId};
use unisono_numeric::{DType, Op};
use unisono_plan::Collective::{self, *};

use crate::rank::{Case, Rank, assert_error, on_machines, on_ranks};

/// Rank 1 makes the odd call as its third. All go on with calls that agree until they learn of it.
fn disagree(mut rank: Rank, usual: Case, odd: Case) {
    (0..2).for_each(|_| rank.run(Case::new(AllReduce, 1)).unwrap());
    let outcome = rank.run(if rank.rank == 1 { odd } else { usual });
    let error = outcome.and_then(|()| rank.run(Case::new(Barrier, 0))).unwrap_err();
    let [usual, odd] = [usual, odd].map(|case| format!("called {}", case.signature));
    assert_error(&error, InvalidUsage, &["call 3", "rank 1 (", &usual, &odd]);
    assert_eq!(rank.run(Case::new(Barrier, 0)).unwrap_err().to_string(), error.to_string());
}

fn assert_disagreement(usual: Case, odd: Case) {
    on_ranks(3, |rank| disagree(rank, usual, odd));
}

#[test]
fn a_disagreement_is_found_in_slots_that_two_ranks_have_traded() {
    let usual = Case::new(AllToAll, 3000);
    for odd in [Case::new(AllGather, 3000), Case::new(Broadcast, 3000), Case::new(AllToAll, 30_000)] {
        for lap in [0, 16] {
            on_ranks(2, |mut rank| {
                (0..lap).for_each(|_| rank.run(usual).unwrap());
                let error = rank.run(if rank.rank == 1 { odd } else { usual }).unwrap_err();
                assert_error(&error, InvalidUsage, &[&format!("called {}", odd.signature)]);
            });
        }
    }
}

#[test]
fn a_disagreement_is_found_across_machines_whatever_the_plans() {
    let [small, large] = [3, 300_000].map(|count| Case::new(AllReduce, count));
    let rooted = [Broadcast, Reduce].map(|collective| Case::new(collective, 3));
    let others =
        [(small, large), (large, Case::new(Barrier, 0)), (small, small.with(|call| call.dtype = DType::I32))];
    for (usual, odd) in
        rooted.map(|usual| (usual, usual.with(|call| call.root = 1))).into_iter().chain(others)
    {
        ["aab", "abcde"]
            .into_iter()
            .for_each(|layout| on_machines(layout, |rank| disagree(rank, usual, odd)));
    }
}

#[test]
fn each_kind_of_disagreement_names_both_calls() {
    for count in [3, 3000, 300_000] {
        let usual = Case::new(AllReduce, count);
        assert_disagreement(usual, Case::new(AllGather, count));
        assert_disagreement(usual, Case::new(Barrier, 0));
        assert_disagreement(usual, Case::new(AllReduce, count + 1));
        assert_disagreement(usual, Case::new(AllReduce, 100));
        assert_disagreement(usual, usual.with(|call| call.dtype = DType::I32));
        assert_disagreement(usual, usual.with(|call| call.op = Op::Max));
        for rooted in [Broadcast, Reduce, Gather, Scatter].map(|collective| Case::new(collective, count)) {
            assert_disagreement(rooted, rooted.with(|call| call.root = 1));
        }
    }
}

#[test]
fn every_plan_notices_a_disagreement() {
    for variant in unisono_plan::Variant::all() {
        for collective in [AllReduce, Broadcast] {
            let shape = unisono_plan::Shape { collective, ranks: 3, root: 0 };
            if variant
                .plan(shape, &unisono_plan::Topology::one_machine(3), 0)
                .is_some_and(|plan| !plan.multicasts())
            {
                let usual = Case::new(collective, 500).with(|call| call.variant = Some(variant));
                let odd = usual.with(|call| match collective.has_root() {
                    true => call.root = 1,
                    false => call.dtype = DType::U32,
                });
                assert_disagreement(usual, odd);
            }
        }
    }
}

#[test]
fn ranks_that_only_send_are_told_by_the_watcher_or_when_the_ring_is_full() {
    fn only_send(mut rank: Rank, calls: usize) {
        // Across machines, the first call between two ranks needs both.
        rank.run(Case::new(Barrier, 0)).unwrap();
        let root = rank.rank as u32;
        let outcome =
            (0..calls).try_for_each(|_| rank.run(Case::new(Broadcast, 4).with(|call| call.root = root)));
        assert!(outcome.is_err() || calls == 1);
        assert_error(&rank.await_abort_flag(), InvalidUsage, &["call 2:", "root 0", "root 1"]);
    }
    on_ranks(2, |rank| only_send(rank, 1));
    on_ranks(2, |rank| only_send(rank, 1000));
    on_machines("ab", |rank| only_send(rank, 1));
}

#[test]
fn an_abort_ends_a_wait_on_every_rank() {
    for case in [Case::new(AllReduce, 1), Case::new(AllReduce, 100_000), Case::new(Collective::Barrier, 0)] {
        on_ranks(3, |mut rank| {
            let abort_flag = rank.session.abort_flag().clone();
            rank.meet();
            match rank.rank {
                0 => scope(|scope| {
                    scope.spawn(|| {
                        sleep(Duration::from_millis(20));
                        abort_flag.raise(Error::new(Aborted, "stop"));
                    });
                    assert_error(&rank.run(case).unwrap_err(), Aborted, &["stop"]);
                }),
                1 => assert_error(&rank.run(case).unwrap_err(), Remote, &["rank 0 (", "stop"]),
                _ => _ = rank.await_abort_flag(),
            }
        });
    }
}

#[test]
fn no_peer_writes_to_a_buffer_after_its_owner_has_failed() {
    const BYTES: usize = 24 << 20;
    let case = Case::new(Broadcast, BYTES as u64 / 4).plan("one-shot/simple/write");
    let returned = Barrier::new(2);
    on_ranks(2, |mut rank| {
        let mut buffer = vec![1 - rank.rank as u8; BYTES];
        let address = buffer.as_mut_ptr() as u64;
        let call = unisono_plan::Call {
            signature: case.signature,
            input: address,
            input_bytes: if rank.rank == 0 { BYTES as u64 } else { 0 },
            output: address,
            output_bytes: BYTES as u64,
            in_place: true,
            scalar: 0,
            scalar_is_address: false,
            norm: None,
        };
        let abort_flag = rank.session.abort_flag().clone();
        scope(|scope| {
            if rank.rank == 1 {
                scope.spawn(|| {
                    // SAFETY: the byte is in the buffer, which outlives this thread.
                    while unsafe { (address as *const u8).read_volatile() } == 0 {
                        std::thread::yield_now();
                    }
                    abort_flag.raise(Error::new(Aborted, "stop"));
                });
            }
            // SAFETY: the buffer is as long as the call says.
            while unsafe { rank.executor.run(&[call], &[]) }.is_ok() {}
        });
        // From the end, where a late visitor would arrive last.
        buffer.rchunks_mut(1 << 16).for_each(|piece| piece.fill(7));
        returned.wait();
        assert!(buffer.iter().all(|&byte| byte == 7));
    });
}

#[test]
fn a_rank_that_leaves_is_named() {
    for case in [Case::new(AllReduce, 1), Case::new(AllReduce, 100_000), Case::new(Broadcast, 1)] {
        on_ranks(3, |mut rank| {
            if rank.rank != 2 {
                let error = std::iter::repeat_with(|| rank.run(case)).find_map(Result::err).unwrap();
                assert_error(&error, Remote, &["rank 2 (", "destroyed its communicator"]);
            }
        });
    }
}

#[test]
fn what_a_rank_sent_before_it_left_still_arrives() {
    on_ranks(2, |mut rank| {
        while rank.rank == 1 && !rank.session.has_left(0) {
            sleep(Duration::from_millis(1));
        }
        rank.run(Case::new(Broadcast, 10)).unwrap();
    });
}

#[test]
fn communicators_used_in_opposite_orders_end_at_the_timeout() {
    let ids = [UniqueId::new().unwrap(), UniqueId::new().unwrap()];
    let failed = Barrier::new(2);
    scope(|scope| {
        for rank in 0..2 {
            let failed = &failed;
            scope.spawn(move || {
                let mut communicators = ids.map(|id| Rank::join(id, rank, 2, Duration::from_secs(2)));
                let error = communicators[rank].run(Case::new(AllReduce, 5)).unwrap_err();
                failed.wait();
                let peer = format!("rank {} (", 1 - rank);
                assert_error(
                    &error,
                    Timeout,
                    &[&peer, "call 1, all-reduce(count 5", "the waits form a cycle"],
                );
            });
        }
    });
}
