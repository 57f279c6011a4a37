//! Every plan in the registry passes the checker.

use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed},
};
use unisono_plan::{
    ALGORITHMS, Collective, Protocol, Route, Scope, Shape, Topology, Variant,
    checker::{Reuse, Trial, check},
};

use crate::{blocks, shape, uneven};

const REUSE: Reuse = Reuse::DOUBLE_BUFFERED;

fn trial(
    variant: Variant,
    shape: Shape,
    topology: &Topology,
    in_place: impl Fn(usize) -> bool,
) -> Option<Trial> {
    let first = variant.plan(shape, topology, 0)?;
    assert!(variant.route.is_direct() || first.allows_in_place);
    // Selection works out the geometry with rank 0 as the root.
    let usual = variant.plan(Shape { root: 0, ..shape }, topology, 0).unwrap();
    assert_eq!((first.slots, first.shares), (usual.slots, usual.shares), "{variant}, {shape:?}");
    let plan_of = |rank| variant.plan(shape, topology, rank).unwrap();
    Some(Trial::new(shape, topology, plan_of, |rank| first.allows_in_place && in_place(rank)))
}

/// Three calls in a row of each variant: out of place, in place and mixed, with different roots.
fn check_all(topology: &Topology, is_wanted: impl Fn(Variant) -> bool) {
    let ranks = topology.ranks();
    for &collective in Collective::ALL {
        let mut served = 0;
        for variant in Variant::all().filter(|&variant| is_wanted(variant)) {
            let placements: [fn(usize) -> bool; 3] = [|_| false, |_| true, |rank| rank % 2 == 0];
            let trials = (placements.iter().zip([0, ranks - 1, ranks / 2]))
                .map(|(in_place, root)| trial(variant, shape(collective, ranks, root), topology, in_place));
            let Some(trials) = trials.collect::<Option<Vec<_>>>() else { continue };
            assert_eq!(check(&trials, REUSE), Ok(()), "{variant}, {collective}, {topology:?}");
            served += 1;
        }
        assert!(served > 0, "nothing serves {collective}");
    }
}

/// The other protocols and routes change no algorithm's peers.
fn is_plain(variant: Variant) -> bool {
    (variant.protocol, variant.route) == (Protocol::Simple, Route::Push)
}

#[test]
fn every_plan_is_sound_on_one_machine() {
    for ranks in 1..=33 {
        check_all(&Topology::one_machine(ranks), |variant| {
            is_plain(variant) || ranks <= 9 || ranks % 17 == 16
        });
    }
}

#[test]
fn every_plan_is_sound_across_machines() {
    for ranks in 2..=33 {
        let regular = blocks(ranks, [1, 2, 4, 3][ranks % 4]);
        for topology in [regular, uneven(ranks, 1 + ranks % 2)] {
            check_all(&topology, |variant| is_plain(variant) || ranks <= 9);
        }
    }
}

#[test]
fn two_level_plans_are_sound_for_any_number_of_machines() {
    for machines in 2..=17 {
        for topology in [blocks(2 * machines, 2), blocks(4 * machines - 1, 4)] {
            let ranks = topology.ranks();
            assert!(topology.is_aligned());
            for variant in Variant::all().filter(|variant| variant.algorithm().name.starts_with("two-level"))
            {
                for &collective in Collective::ALL {
                    let trial =
                        trial(variant, shape(collective, ranks, machines), &topology, |rank| rank % 3 == 0);
                    assert_eq!(
                        check(trial.as_slice(), REUSE),
                        Ok(()),
                        "{variant}, {collective}, {topology:?}"
                    );
                }
            }
        }
    }
}

/// Checks each wanted algorithm on the first `collectives` that it serves, and gives the names of those that serve none.
fn check_large(
    topology: &Topology,
    collectives: usize,
    is_wanted: impl Fn(&str) -> bool,
) -> Vec<&'static str> {
    let serves_none = |&variant: &Variant| {
        let trials = Collective::ALL.iter().filter_map(|&collective| {
            Some((
                collective,
                trial(variant, shape(collective, topology.ranks(), 777), topology, |rank| rank % 2 == 0)?,
            ))
        });
        let checked = trials.take(collectives).map(|(collective, trial)| {
            assert_eq!(check(&[trial], REUSE), Ok(()), "{variant}, {collective}");
        });
        checked.count() == 0
    };
    Variant::all()
        .filter(|&variant| is_plain(variant) && is_wanted(variant.algorithm().name))
        .filter(serves_none)
        .map(|v| v.algorithm().name)
        .collect()
}

#[test]
fn every_algorithm_is_sound_for_1024_ranks_on_one_machine() {
    // These take longest, and on uneven machines they differ only in how the ranks are numbered.
    let unserved = check_large(&Topology::one_machine(1024), 1, |name| !["ring", "pivot"].contains(&name));
    assert!(
        unserved.iter().all(|name| name.starts_with("two-level") || name.starts_with("collnet")),
        "{unserved:?}"
    );
}

#[test]
fn every_algorithm_is_sound_for_1024_ranks_on_uneven_machines() {
    assert_eq!(check_large(&uneven(1024, 5), 1, |_| true), ["nvls", "relay"]);
}

/// `cargo xtask plans` runs it for 1,024 ranks, which takes a minute in a release build.
#[test]
fn every_algorithm_is_sound_for_every_collective_of_many_ranks() {
    let ranks = std::env::var("TEST_RANKS").map_or(64, |ranks| ranks.parse().unwrap());
    for topology in [Topology::one_machine(ranks), blocks(ranks, 8), uneven(ranks, 5)] {
        assert!(check_large(&topology, Collective::ALL.len(), |_| true).len() < ALGORITHMS.len() / 2);
    }
}

#[test]
fn the_slots_and_peers_of_logarithmic_plans_grow_with_the_levels() {
    let is_logarithmic =
        |name: &str| ["tree", "doubling", "halving", "binomial"].iter().any(|end| name.ends_with(end));
    for variant in Variant::all().filter(|variant| is_logarithmic(variant.algorithm().name)) {
        assert_eq!(variant.algorithm().scope, Scope::Network);
        for collective in
            [Collective::AllReduce, Collective::Reduce, Collective::Broadcast, Collective::Barrier]
        {
            // One machine past a power of two is the worst case: nearly every rank plays a ghost.
            let size = |machines: usize| {
                let (topology, ranks) = (blocks(2 * machines + 2, 2), 2 * machines + 2);
                let plans = [0, 2, machines, ranks - 2]
                    .map(|rank| variant.plan(shape(collective, ranks, 0), &topology, rank));
                let peers =
                    plans.iter().flatten().flat_map(|plan| &plan.phases).map(|phase| phase.signals.len());
                Some((plans[0].as_ref()?.slots, peers.max()?))
            };
            let Some(((few, _), (many, peers))) = size(64).zip(size(4096)) else { continue };
            assert!(many <= few + 2 * 6 && peers <= 2, "{variant}, {collective}: {few}, {many}, {peers}");
        }
    }
}

proptest! {
    #![proptest_config(Config { cases: 96, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn calls_of_different_kinds_may_follow_each_other(
        machines in (1u8..6).prop_flat_map(|count| prop::collection::vec(0..count, 2..9)),
        calls in prop::collection::vec(any::<(prop::sample::Index, prop::sample::Index, u8, u8)>(), 80),
    ) {
        let (variants, topology): (Vec<_>, _) = (Variant::all().collect(), Topology::new(machines));
        let trials: Vec<_> = calls
            .into_iter()
            .filter_map(|(variant, collective, root, in_place)| {
                let shape = shape(*collective.get(Collective::ALL), topology.ranks(), root.into());
                trial(*variant.get(&variants), shape, &topology, |rank| in_place >> rank & 1 == 1)
            })
            .collect();
        prop_assert_eq!(check(&trials, REUSE), Ok(()));
    }
}
