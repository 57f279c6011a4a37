//! Every collective gives the right bits, by every plan.

use std::time::Duration;

use unisono_numeric::{DType, Op};
use unisono_plan::{Collective, Policy, Protocol, Selector, Topology, Variant};

use crate::rank::{Case, Rank, on_machines, on_ranks};

/// Varies what the caller did not name with `turn`, alike on all ranks.
fn varied(collective: Collective, variant: Option<Variant>, bytes: usize, ranks: usize, turn: usize) -> Case {
    let dtype = DType::ALL[turn % DType::ALL.len()];
    let op = Some(Op::ALL[turn / 3 % Op::ALL.len()]).filter(|op| collective.reduces() && op.supports(dtype));
    let case = Case::new(collective, bytes.div_ceil(dtype.size()) as u64).with(|signature| {
        (signature.dtype, signature.op, signature.variant) = (dtype, op.unwrap_or(Op::Sum), variant);
        signature.root = if collective.has_root() { (turn / 2 % ranks) as u32 } else { 0 };
    });
    let arbitrary = bytes < 10_000 && variant.is_none_or(|variant| variant.algorithm().is_canonical());
    Case { in_place: turn % 3 == 1, offset: turn, arbitrary, ..case }
}

pub fn every_plan(rank: &mut Rank, sizes: &[usize], mut run: impl FnMut(&mut Rank, Case)) {
    let mut turn = 0;
    for &collective in Collective::ALL {
        let variants = rank.executor.selector().variants(collective);
        assert!(!variants.is_empty());
        for variant in variants.into_iter().map(Some).chain([None]) {
            for &bytes in sizes {
                turn += 1;
                run(rank, varied(collective, variant, bytes, rank.ranks, turn));
            }
        }
    }
}

#[test]
fn every_plan_is_right_at_awkward_sizes() {
    for ranks in [1, 2, 3, 5, 8] {
        let sizes = [1, 7, 57, 131, 1793, 9001, 300_007 / ranks];
        on_ranks(ranks, |mut rank| every_plan(&mut rank, &sizes, |rank, case| rank.run(case).unwrap()));
    }
}

#[test]
fn every_plan_is_right_across_machines() {
    for layout in ["ab", "abc", "aabb", "babcb", "aaabcdd"] {
        let sizes = [1, 131, 9001, 600_007 / layout.len()];
        on_machines(layout, |mut rank| every_plan(&mut rank, &sizes, |rank, case| rank.run(case).unwrap()));
    }
    on_machines("aba", |mut rank| every_plan(&mut rank, &[2_500_009], |rank, case| rank.run(case).unwrap()));
}

#[test]
fn an_all_to_all_passes_through_the_same_slots_for_all_its_peers() {
    on_machines("aaaaabbbbbbccccccddddddee", |mut rank| {
        for (count, in_place) in [(3, false), (37_001, true)] {
            let case = Case::new(Collective::AllToAll, count).plan("pairwise/simple/push");
            rank.run(Case { in_place, ..case }).unwrap();
        }
    });
}

#[test]
fn a_job_of_many_machines_keeps_flags_inside_each_and_the_staging_of_a_small_one() {
    let machine = unisono_host::model(Topology::of_sizes([8; 128]), "rdma");
    let mut selector = Selector::new(machine, Policy::default(), 0);
    let mut choose =
        |collective, count| selector.choose(&Case::new(collective, count).signature).unwrap().staged.clone();
    assert_eq!(choose(Collective::Broadcast, 2).program.variant.protocol, Protocol::LL128);
    let exchange = choose(Collective::AllToAll, 1 << 18);
    assert!(exchange.program.slots <= 16 && exchange.geometry.chunk >= 32 << 10, "{:?}", exchange.geometry);
}

fn every_type_and_operator(mut rank: Rank) {
    for variant in rank.executor.selector().variants(Collective::AllReduce) {
        for (dtype, op) in
            DType::ALL.iter().copied().flat_map(|dtype| Op::ALL.iter().map(move |&op| (dtype, op)))
        {
            let case = Case::new(Collective::AllReduce, 601)
                .with(|call| (call.dtype, call.op, call.variant) = (dtype, op, Some(variant)));
            if op.supports(dtype) {
                rank.run(Case { arbitrary: variant.algorithm().is_canonical(), ..case }).unwrap();
            }
        }
    }
}

#[test]
fn every_type_and_operator_is_right_by_every_plan() {
    on_ranks(3, every_type_and_operator);
    on_machines("aab", every_type_and_operator);
}

#[test]
fn messages_past_the_cache_are_right() {
    on_ranks(2, |mut rank| {
        for plan in ["two-shot/simple/pull", "two-shot/simple/write"] {
            rank.run(Case::new(Collective::AllReduce, 5_000_011).plan(plan)).unwrap();
        }
        rank.run(Case::new(Collective::AllGather, 2_500_009).plan("one-shot/simple/pull")).unwrap();
    });
}

#[test]
fn many_ranks_work() {
    on_ranks(257, |mut rank| {
        rank.run(Case::new(Collective::AllReduce, 1000)).unwrap();
        rank.run(Case::new(Collective::AllToAll, 3)).unwrap();
    });
}

#[test]
fn ranks_out_of_step_stay_right() {
    fn drift(mut rank: Rank) {
        // Long runs of rooted calls let some ranks get as far ahead as they may.
        for turn in 0..2000 {
            let collective = Collective::ALL[turn / 70 % Collective::ALL.len()];
            let variants = rank.executor.selector().variants(collective);
            let variant = (turn / 630 == 1).then(|| variants[turn * 7 % variants.len()]);
            if turn % 97 == rank.rank * 20 {
                std::thread::sleep(Duration::from_millis(4));
            }
            let case = varied(collective, variant, 1 + turn * turn % 3000, rank.ranks, turn);
            let root = if collective.has_root() { turn / 140 % rank.ranks } else { 0 };
            rank.run(case.with(|signature| signature.root = root as u32)).unwrap();
        }
    }
    on_ranks(4, drift);
    on_machines("abca", drift);
}

#[test]
fn two_ranks_stay_right_as_they_change_rings_and_trade_slots() {
    on_ranks(2, |mut rank| {
        let mut sizes = [3000, 16_384, 16_388, 32_768, 32_772, 200_000].into_iter().cycle();
        for turn in 0..3000 {
            let collective = Collective::ALL[turn / 37 % Collective::ALL.len()];
            if turn % 101 == rank.rank * 50 {
                std::thread::sleep(Duration::from_millis(2));
            }
            let bytes = sizes.nth(turn % 5).unwrap();
            rank.run(varied(collective, None, bytes, 2, turn)).unwrap();
        }
    });
}

#[test]
fn a_root_runs_ahead_of_its_receivers() {
    on_ranks(2, |mut rank| {
        if rank.rank == 1 {
            rank.meet();
        }
        for offset in 0..16 {
            rank.run(Case { offset, ..Case::new(Collective::Broadcast, 4) }).unwrap();
        }
        if rank.rank == 0 {
            rank.meet();
        }
    });
}

#[test]
fn one_rank_in_place_takes_all_off_a_plan_that_forbids_it() {
    on_ranks(3, |mut rank| {
        let case = Case::new(Collective::AllToAll, 50_001).plan("one-shot/simple/read");
        rank.run(Case { in_place: rank.rank == 1, ..case }).unwrap();
    });
}

#[cfg(target_arch = "x86_64")]
#[test]
fn a_caller_that_flushes_to_zero_keeps_its_mode_and_gets_subnormals() {
    const FLUSHING: u32 = 0x9fc0;
    on_ranks(2, |mut rank| {
        let (input, mut output, mut after) = ([1u32; 100], [0u32; 100], 0u32);
        let call = unisono_plan::Call {
            signature: Case::new(Collective::AllReduce, 100).signature,
            input: input.as_ptr() as u64,
            input_bytes: 400,
            output: output.as_mut_ptr() as u64,
            output_bytes: 400,
            in_place: false,
            scalar: 0,
            scalar_is_address: false,
            norm: None,
        };
        // SAFETY: the buffers are as long as the call says, and the mode is this thread's alone.
        unsafe {
            std::arch::asm!("ldmxcsr [{}]", in(reg) &FLUSHING);
            rank.executor.run(&[call], &[]).unwrap();
            std::arch::asm!("stmxcsr [{}]", in(reg) &mut after);
        }
        assert_eq!((output, after & !0x3f), ([2; 100], FLUSHING));
    });
}
