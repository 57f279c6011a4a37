//! Every plan in the registry passes the checker, and planted faults do not.

use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed},
};
use unisono_plan::{
    Collective, Operand, Place, Shape, Topology, Variant,
    checker::{FlawKind, Reuse, Trial, check},
};

const REUSE: Reuse = Reuse { depth: 2, lead: 2 };

fn trial(variant: Variant, shape: Shape, in_place: impl Fn(usize) -> bool) -> Option<Trial> {
    let topology = Topology::one_machine(shape.ranks);
    let plans: Vec<_> =
        (0..shape.ranks).map(|rank| variant.plan(shape, &topology, rank)).collect::<Option<_>>()?;
    let in_place = (0..shape.ranks).map(|rank| plans[0].allows_in_place && in_place(rank)).collect();
    Some(Trial { shape, topology, plans, in_place })
}

fn shape(collective: Collective, ranks: usize, root: usize) -> Shape {
    Shape { collective, ranks, root: if collective.has_root() { root % ranks } else { 0 } }
}

fn named(variant: &str, collective: Collective, ranks: usize) -> Trial {
    trial(variant.parse().unwrap(), shape(collective, ranks, 0), |_| false).unwrap()
}

fn flaw(trial: Trial) -> FlawKind {
    check(&[trial], REUSE).unwrap_err().kind
}

#[test]
fn every_plan_is_sound_in_place_and_out_of_place() {
    for ranks in (1..=9).chain([16, 33]) {
        for &collective in Collective::ALL {
            let mut served = 0;
            for variant in Variant::all() {
                let placements: [fn(usize) -> bool; 3] = [|_| false, |_| true, |rank| rank % 2 == 0];
                let trials = placements.iter().zip([0, ranks - 1, ranks / 2]);
                let trials =
                    trials.map(|(in_place, root)| trial(variant, shape(collective, ranks, root), in_place));
                let Some(trials) = trials.collect::<Option<Vec<_>>>() else { continue };
                assert_eq!(check(&trials, REUSE), Ok(()), "{variant}, {collective}, {ranks} ranks");
                assert!(variant.route.is_direct() || trials[0].plans[0].allows_in_place);
                served += 1;
            }
            assert!(served > 0, "nothing serves {collective}");
        }
    }
}

proptest! {
    #![proptest_config(Config { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn calls_of_different_kinds_may_follow_each_other(
        ranks in 2usize..7,
        calls in prop::collection::vec(any::<(prop::sample::Index, prop::sample::Index, u8, u8)>(), 40),
    ) {
        let variants: Vec<_> = Variant::all().collect();
        let trials: Vec<_> = calls
            .into_iter()
            .filter_map(|(variant, collective, root, in_place)| {
                let shape = shape(*collective.get(Collective::ALL), ranks, root.into());
                trial(*variant.get(&variants), shape, |rank| in_place >> rank & 1 == 1)
            })
            .collect();
        prop_assert_eq!(check(&trials, REUSE), Ok(()));
    }
}

#[test]
fn a_lost_contribution_is_found() {
    let mut trial = named("one-shot/ll/push", Collective::AllReduce, 4);
    trial.plans[2].phases[1].steps[0].sources.pop();
    assert_eq!(flaw(trial), FlawKind::LostContribution);

    let mut trial = named("two-shot/simple/push", Collective::AllReduce, 4);
    trial.plans[1].phases[2].steps.pop();
    assert_eq!(flaw(trial), FlawKind::LostContribution);
}

#[test]
fn a_double_contribution_is_found() {
    let mut trial = named("two-shot/simple/write", Collective::AllReduce, 3);
    trial.plans[1].phases[0].steps[0].sources.push(Operand::input(0, 1));
    assert_eq!(flaw(trial), FlawKind::DoubleContribution);
}

#[test]
fn a_wrong_order_is_found() {
    let mut trial = named("one-shot/simple/pull", Collective::ReduceScatter, 4);
    trial.plans[0].phases[1].steps[0].sources.swap(1, 2);
    assert_eq!(flaw(trial), FlawKind::WrongOrder);
}

#[test]
fn a_deadlock_is_found() {
    let mut trial = named("ring/simple/push", Collective::AllGather, 3);
    trial.plans[1].phases[0].signals.clear();
    assert_eq!(flaw(trial), FlawKind::Deadlock);

    let mut trial = named("one-shot/ll128/push", Collective::AllToAll, 3);
    trial.plans[1].phases[0].steps.remove(0);
    assert_eq!(flaw(trial), FlawKind::Deadlock);
}

#[test]
fn an_early_read_is_found() {
    let mut trial = named("one-shot/simple/push", Collective::AllGather, 3);
    trial.plans[2].phases[1].waits.pop();
    assert_eq!(flaw(trial), FlawKind::EarlyRead);

    let mut trial = named("one-shot/simple/write", Collective::AllGather, 3);
    trial.plans[0].phases[1].waits.clear();
    assert_eq!(flaw(trial), FlawKind::EarlyRead);
}

#[test]
fn returning_while_a_peer_still_reads_the_input_is_found() {
    let mut trial = named("one-shot/simple/read", Collective::Broadcast, 3);
    trial.plans[0].phases[1].waits.pop();
    assert_eq!(flaw(trial), FlawKind::EarlyOverwrite);
}

#[test]
fn a_network_link_only_delivers_into_slots() {
    let apart =
        |variant| Trial { topology: Topology::of_sizes([2, 1]), ..named(variant, Collective::AllGather, 3) };
    assert_eq!(check(&[apart("one-shot/simple/push")], REUSE), Ok(()));
    for variant in ["one-shot/simple/pull", "one-shot/simple/read", "one-shot/simple/write"] {
        assert_eq!(flaw(apart(variant)), FlawKind::OutOfReach, "{variant}");
    }
}

#[test]
fn a_direct_all_to_all_is_unsound_in_place() {
    let mut trial = named("one-shot/simple/write", Collective::AllToAll, 2);
    trial.in_place.fill(true);
    assert!(matches!(flaw(trial), FlawKind::EarlyRead | FlawKind::EarlyOverwrite));
}

#[test]
fn an_early_overwrite_by_a_later_call_is_found() {
    let calls = [Collective::Gather, Collective::Scatter].map(|kind| named("one-shot/simple/push", kind, 3));
    let [gather, scatter] = calls;
    let reduce = named("one-shot/simple/push", Collective::Reduce, 3);
    let calls = [gather, scatter, reduce];
    assert_eq!(check(&calls, REUSE), Ok(()));

    let unguarded = check(&[calls[0].clone(), calls[2].clone()], Reuse { depth: 1, lead: 2 }).unwrap_err();
    assert_eq!((unguarded.kind, unguarded.call), (FlawKind::EarlyOverwrite, 1));
}

#[test]
fn a_partial_sum_that_is_rounded_on_the_way_is_found() {
    let mut trial = named("ring/simple/push", Collective::ReduceScatter, 3);
    let steps = trial.plans.iter_mut().flat_map(|plan| &mut plan.phases).flat_map(|phase| &mut phase.steps);
    for operand in steps.flat_map(|step| step.sources.iter_mut().chain(&mut step.destinations)) {
        operand.partial &= operand.place != Place::Slot;
    }
    assert_eq!(flaw(trial), FlawKind::Malformed);
}
