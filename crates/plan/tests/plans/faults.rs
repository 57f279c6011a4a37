//! The checker finds faults that are planted in sound plans.

use unisono_plan::{
    Collective, Operand, Place, Plan, Shape, Step, Topology, Variant,
    checker::{Flaw, FlawKind, Reuse, Trial, check},
};

use crate::{blocks, shape};

const REUSE: Reuse = Reuse::DOUBLE_BUFFERED;

/// All ranks' plans, open to tampering.
#[derive(Clone)]
struct Draft {
    shape: Shape,
    topology: Topology,
    plans: Vec<Plan>,
    in_place: bool,
}

impl Draft {
    fn steps(&mut self) -> impl Iterator<Item = &mut Step> {
        self.plans.iter_mut().flat_map(|plan| &mut plan.phases).flat_map(|phase| &mut phase.steps)
    }

    fn operands(&mut self) -> impl Iterator<Item = &mut Operand> {
        self.steps().flat_map(|step| step.sources.iter_mut().chain(&mut step.destinations))
    }

    /// Passes the plans off as another algorithm's.
    fn rename(&mut self, variant: &str) {
        self.plans.iter_mut().for_each(|plan| plan.variant = variant.parse().unwrap());
    }
}

fn laid_out(variant: &str, collective: Collective, topology: Topology) -> Draft {
    let (variant, shape): (Variant, _) = (variant.parse().unwrap(), shape(collective, topology.ranks(), 0));
    let plans = (0..shape.ranks).map(|rank| variant.plan(shape, &topology, rank).unwrap()).collect();
    let draft = Draft { shape, topology, plans, in_place: false };
    assert_eq!(verdict(std::slice::from_ref(&draft), REUSE), Ok(()));
    draft
}

fn named(variant: &str, collective: Collective, ranks: usize) -> Draft {
    laid_out(variant, collective, Topology::one_machine(ranks))
}

fn verdict(drafts: &[Draft], reuse: Reuse) -> Result<(), Flaw> {
    let trial = |d: &Draft| Trial::new(d.shape, &d.topology, |rank| d.plans[rank].clone(), |_| d.in_place);
    check(&drafts.iter().map(trial).collect::<Vec<_>>(), reuse)
}

fn flaw(draft: Draft) -> FlawKind {
    verdict(&[draft], REUSE).unwrap_err().kind
}

#[test]
fn a_lost_contribution_is_found() {
    let mut draft = named("one-shot/ll/push", Collective::AllReduce, 4);
    draft.plans[2].phases[1].steps[0].sources.pop();
    assert_eq!(flaw(draft), FlawKind::LostContribution);

    let mut draft = named("two-shot/simple/push", Collective::AllReduce, 4);
    draft.plans[1].phases[2].steps.pop();
    assert_eq!(flaw(draft), FlawKind::LostContribution);
}

#[test]
fn a_double_contribution_is_found() {
    let mut draft = named("two-shot/simple/write", Collective::AllReduce, 3);
    draft.plans[1].phases[0].steps[0].sources.push(Operand::input(0, 1));
    assert_eq!(flaw(draft), FlawKind::DoubleContribution);
}

#[test]
fn a_wrong_order_is_found() {
    let mut draft = named("one-shot/simple/pull", Collective::ReduceScatter, 4);
    draft.plans[0].phases[1].steps[0].sources.swap(1, 2);
    assert_eq!(flaw(draft), FlawKind::WrongOrder);
}

#[test]
fn a_deadlock_is_found() {
    let mut draft = named("ring/simple/push", Collective::AllGather, 3);
    draft.plans[1].phases[0].signals.clear();
    assert_eq!(flaw(draft), FlawKind::Deadlock);

    let mut draft = named("one-shot/ll128/push", Collective::AllToAll, 3);
    draft.plans[1].phases[0].steps.remove(0);
    assert_eq!(flaw(draft), FlawKind::Deadlock);
}

#[test]
fn an_early_read_is_found() {
    let mut draft = named("one-shot/simple/push", Collective::AllGather, 3);
    draft.plans[2].phases[1].waits.pop();
    assert_eq!(flaw(draft), FlawKind::EarlyRead);

    let mut draft = named("one-shot/simple/write", Collective::AllGather, 3);
    draft.plans[0].phases[1].waits.clear();
    assert_eq!(flaw(draft), FlawKind::EarlyRead);
}

#[test]
fn returning_while_a_peer_still_reads_the_input_is_found() {
    let mut draft = named("one-shot/simple/read", Collective::Broadcast, 3);
    draft.plans[0].phases[1].waits.pop();
    assert_eq!(flaw(draft), FlawKind::EarlyOverwrite);
}

#[test]
fn a_network_link_only_delivers_into_slots() {
    let apart =
        |variant| Draft { topology: Topology::of_sizes([2, 1]), ..named(variant, Collective::AllGather, 3) };
    assert_eq!(verdict(&[apart("one-shot/simple/push")], REUSE), Ok(()));
    for variant in ["one-shot/simple/pull", "one-shot/simple/read", "one-shot/simple/write"] {
        assert_eq!(flaw(apart(variant)), FlawKind::OutOfReach, "{variant}");
    }
}

#[test]
fn a_direct_all_to_all_is_unsound_in_place() {
    let mut draft = named("one-shot/simple/write", Collective::AllToAll, 2);
    draft.in_place = true;
    assert!(matches!(flaw(draft), FlawKind::EarlyRead | FlawKind::EarlyOverwrite));
}

#[test]
fn an_early_overwrite_by_a_later_call_is_found() {
    let calls = [Collective::Gather, Collective::Scatter].map(|kind| named("one-shot/simple/push", kind, 3));
    let [gather, scatter] = calls;
    let reduce = named("one-shot/simple/push", Collective::Reduce, 3);
    let calls = [gather, scatter, reduce];
    assert_eq!(verdict(&calls, REUSE), Ok(()));

    let unguarded = verdict(&[calls[0].clone(), calls[2].clone()], Reuse { depth: 1, lead: 2 }).unwrap_err();
    assert_eq!((unguarded.kind, unguarded.call), (FlawKind::EarlyOverwrite, 1));
}

#[test]
fn a_partial_sum_that_is_rounded_on_the_way_is_found() {
    let mut draft = named("ring/simple/push", Collective::ReduceScatter, 3);
    for operand in draft.operands() {
        operand.partial &= operand.place != Place::Slot;
    }
    assert_eq!(flaw(draft), FlawKind::Malformed);
}

#[test]
fn a_delivery_without_a_signal_or_a_signal_without_a_wait_is_found() {
    let mut draft = laid_out("doubling/simple/push", Collective::AllReduce, blocks(4, 1));
    draft.plans[0].phases[0].signals.clear();
    assert_eq!(flaw(draft), FlawKind::OutOfReach);

    let mut draft = laid_out("doubling/simple/push", Collective::AllReduce, blocks(4, 1));
    draft.plans[0].phases[0].signals.push(3);
    assert_eq!(flaw(draft), FlawKind::Unheard);
}

#[test]
fn two_pieces_in_one_slot_are_found() {
    for (variant, collective) in
        [("halving/simple/push", Collective::AllReduce), ("pivot/simple/push", Collective::AllToAll)]
    {
        let mut draft = laid_out(variant, collective, blocks(7, 2));
        draft.operands().filter(|at| at.place == Place::Slot).for_each(|slot| slot.index /= 2);
        assert_eq!(flaw(draft), FlawKind::EarlyOverwrite, "{variant}");
    }
}

#[test]
fn a_delivery_to_a_slot_that_may_not_have_been_read_is_found() {
    let mut draft = laid_out("pairwise/simple/push", Collective::AllToAll, blocks(20, 2));
    for plan in &mut draft.plans {
        // What is left are the signals and the waits of the data.
        let senders: Vec<_> = plan.phases[2].steps.iter().map(|step| step.sources[0].sender).collect();
        plan.phases[1].signals.retain(|peer| senders.contains(peer));
        plan.phases[2].waits.retain(|peer| senders.contains(peer));
    }
    assert_eq!(flaw(draft), FlawKind::EarlyOverwrite);
}

#[test]
fn a_part_that_pivots_to_the_wrong_place_is_found() {
    let mut draft = laid_out("pivot/simple/push", Collective::AllToAll, blocks(9, 3));
    for input in draft.operands().filter(|at| at.place == Place::Input && at.rank == 4) {
        input.index = 8 - input.index;
    }
    assert_eq!(flaw(draft), FlawKind::LostContribution);
}

#[test]
fn two_levels_are_canonical_only_where_the_machines_are_aligned() {
    for (topology, is_aligned) in
        [(blocks(11, 4), true), (blocks(12, 3), false), (Topology::new([0, 1, 0, 1]), false)]
    {
        assert_eq!(topology.is_aligned(), is_aligned);
        let mut draft = laid_out("two-level-halving/simple/push", Collective::AllReduce, topology);
        draft.rename("halving/simple/push");
        let expected = if is_aligned { Ok(()) } else { Err(FlawKind::WrongOrder) };
        assert_eq!(verdict(&[draft], REUSE).map_err(|flaw| flaw.kind), expected);
    }
}

#[test]
fn a_barrier_that_lets_a_rank_through_early_is_found() {
    let mut draft = laid_out("doubling/simple/push", Collective::Barrier, blocks(8, 1));
    draft.plans[0].phases[0].signals.clear();
    draft.plans[1].phases[1].waits.clear();
    assert_eq!(flaw(draft), FlawKind::LostContribution);
}

#[test]
fn across_machines_an_area_is_guarded_only_by_its_owner() {
    let calls = [(); 2].map(|()| laid_out("binomial/simple/push", Collective::Broadcast, blocks(4, 1)));
    assert_eq!(verdict(&calls, Reuse { depth: 1, lead: 1 }), Ok(()));
    let unguarded = verdict(&calls, Reuse { depth: 1, lead: 2 }).unwrap_err();
    assert_eq!((unguarded.kind, unguarded.call), (FlawKind::EarlyOverwrite, 1));
}

#[test]
fn faults_in_a_network_reduction_are_found() {
    let sound = laid_out("collnet-direct/simple/push", Collective::AllReduce, blocks(6, 2));

    let mut draft = sound.clone();
    draft.plans[2].phases[1].network_reductions.clear();
    assert_eq!(flaw(draft), FlawKind::Deadlock);

    let mut draft = sound.clone();
    draft.plans.iter_mut().for_each(|plan| plan.phases[1].network_reductions.clear());
    assert_eq!(flaw(draft), FlawKind::LostContribution);

    let mut draft = sound.clone();
    draft.plans[1].phases[1].network_reductions[0].part = 0;
    assert_eq!(flaw(draft), FlawKind::Malformed);

    let mut draft = sound.clone();
    draft.plans[1].phases[1].network_reductions.extend_from_within(..);
    assert_eq!(flaw(draft), FlawKind::DoubleContribution);

    let mut draft = sound;
    draft.rename("halving/simple/push");
    assert_eq!(flaw(draft), FlawKind::WrongOrder);
}

#[test]
fn faults_in_a_multicast_are_found() {
    let sound = named("nvls/simple/push", Collective::AllReduce, 4);

    let mut draft = sound.clone();
    draft.plans[1].phases[1].waits.pop();
    assert_eq!(flaw(draft), FlawKind::EarlyRead);

    let mut draft = sound.clone();
    draft.plans[1].phases[1].steps[0].destinations.pop();
    assert_eq!(flaw(draft), FlawKind::Malformed);

    let mut draft = sound.clone();
    draft.rename("two-shot/simple/push");
    assert_eq!(flaw(draft), FlawKind::WrongOrder);

    assert_eq!(flaw(Draft { topology: blocks(4, 2), ..sound }), FlawKind::OutOfReach);
}
