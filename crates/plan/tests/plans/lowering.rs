//! A program does what its plan says, and is no longer than it must be.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;

use unisono_plan::program::{self, Program, Space};
use unisono_plan::{Collective, Operand, Place, Plan, Protocol, Route, Shape, Topology, Variant};

use crate::{blocks, shape, uneven};

/// Calls `check` with each rank's plan and program, for every variant and collective on a few topologies.
fn each_program(check: impl Fn(&Plan, &Program, Shape, &Topology, usize)) {
    let one_machine = [1, 2, 3, 4, 7, 8, 12].map(Topology::one_machine);
    for topology in one_machine.iter().chain(&[blocks(5, 1), blocks(8, 2), blocks(12, 4), uneven(9, 1)]) {
        for (variant, &collective) in
            Variant::all().flat_map(|variant| Collective::ALL.iter().map(move |one| (variant, one)))
        {
            let shape = shape(collective, topology.ranks(), 2);
            for rank in 0..topology.ranks() {
                let Some(plan) = variant.plan(shape, topology, rank) else { break };
                let served = program::with_software_reducer(&plan, topology, rank);
                check(&served, &Program::lower(&plan, shape, topology, rank), shape, topology, rank);
            }
        }
    }
}

fn unrolled(program: &Program) -> impl Iterator<Item = program::Phase> {
    program.phases.iter().flat_map(|phase| (0..phase.repeats).map(|time| phase.at(time, program.parts)))
}

/// The plan's operand that a near one of the program stands for.
fn raised(
    program: &Program,
    operand: &program::Operand,
    multicasts: bool,
) -> Option<(Place, usize, usize, bool)> {
    let place = match operand.space {
        Space::Input => Place::Input,
        Space::Output => Place::Output,
        Space::Slot if multicasts => Place::Multicast,
        Space::Slot | Space::Inbox => Place::Slot,
        Space::Outbox => return None,
    };
    Some((place, program.ranks[operand.place], operand.index.first, operand.is_partial))
}

#[test]
fn an_unrolled_program_is_its_plan() {
    each_program(|plan, program, _, topology, rank| {
        let name = format!("{}, rank {rank} of {topology:?}", plan.variant);
        let is_near = |&peer: &usize| topology.share_machine(rank, peer);
        let bare = |operand: &Operand| (operand.place, operand.rank, operand.index, operand.partial);
        assert_eq!((program.length(), program.ranks[program.place]), (plan.phases.len(), rank), "{name}");
        for (phase, planned) in unrolled(program).zip(&plan.phases) {
            for (places, peers) in [(&phase.waits, &planned.waits), (&phase.signals, &planned.signals)] {
                let counted = peers.iter().copied().filter(is_near);
                let counted = counted.filter(|_| plan.variant.protocol == Protocol::Simple);
                assert!(places.iter().map(|&place| program.ranks[place]).eq(counted), "{name}");
            }
            assert_eq!(phase.feeds_network, !planned.signals.iter().all(is_near), "{name}");
            assert_eq!(phase.steps.len(), planned.steps.len(), "{name}");
            for (step, planned) in phase.steps.iter().zip(&planned.steps) {
                assert_eq!((step.part.first, step.reduces), (planned.part, planned.reduces), "{name}");
                let raise = |operand| raised(program, operand, step.multicasts);
                assert!(step.sources.iter().filter_map(raise).eq(planned.sources.iter().map(bare)), "{name}");
                let senders = step.sources.iter().map(|source| program.ranks[source.sender]);
                assert!(senders.eq(planned.sources.iter().map(|source| source.sender)), "{name}");

                let near = planned.destinations.iter().filter(|to| is_near(&to.rank));
                assert!(step.destinations.iter().filter_map(raise).eq(near.map(bare)), "{name}");
                let fills_outbox = step.destinations.iter().any(|to| to.space == Space::Outbox);
                assert_eq!(fills_outbox, planned.destinations.iter().any(|to| !is_near(&to.rank)), "{name}");
            }
        }
    });
}

#[test]
fn both_ends_list_the_same_messages_in_the_same_order() {
    let ends = RefCell::new(BTreeMap::<_, [Vec<_>; 2]>::new());
    each_program(|plan, program, shape, topology, rank| {
        for (number, phase) in unrolled(program).enumerate() {
            let sent =
                phase.sends.iter().map(|sent| (sent, 0, (rank, program.ranks[sent.place], number + 1)));
            let received =
                phase.receives.iter().map(|from| (from, 1, (program.ranks[from.place], rank, number)));
            for (message, end, way) in sent.chain(received) {
                let slot = phase.slot_of(message);
                assert!(slot.is_none_or(|(_, slot)| slot.space == [Space::Outbox, Space::Inbox][end]));
                // Only the shares of a split message differ in length.
                let length = slot.map(|(step, slot)| (plan.splits().then_some(step.part), slot.is_partial));
                let case = (format!("{}, {shape:?}, {topology:?}", plan.variant), way);
                ends.borrow_mut().entry(case).or_default()[end].push(length);
            }
        }
    });
    assert!(!ends.borrow().is_empty());
    ends.take().iter().for_each(|(case, [sent, received])| assert_eq!(sent, received, "{case:?}"));
}

/// One machine may run the one while another runs the other, and a proxy follows the staged program for both.
#[test]
fn a_direct_program_uses_the_network_as_its_staged_one_does_and_no_peers_slots() {
    let network = |program: &Program| {
        let of_phase = |phase: program::Phase| {
            let message = |message: &program::Message| {
                let slot =
                    phase.slot_of(message).map(|(step, slot)| (step.part, slot.index, slot.is_partial));
                (message.place, slot)
            };
            (
                phase.awaits_network,
                [&phase.receives, &phase.sends].map(|all| Vec::from_iter(all.iter().map(message))),
            )
        };
        (program.ranks.clone(), program.slots, program.parts, Vec::from_iter(unrolled(program).map(of_phase)))
    };
    let compared = Cell::new(0);
    each_program(|plan, direct, shape, topology, rank| {
        if topology.machines() == 1 || plan.variant.route != Route::Write {
            return;
        }
        let (mut pushes, name) =
            (plan.variant, format!("{}, {shape:?}, rank {rank} of {topology:?}", plan.variant));
        pushes.route = Route::Push;
        let staged = Program::lower(&pushes.plan(shape, topology, rank).unwrap(), shape, topology, rank);
        assert_eq!(network(direct), network(&staged), "{name}");
        let mut operands =
            direct.phases.iter().flat_map(|phase| &phase.steps).flat_map(program::Step::operands);
        assert!(
            operands.all(|operand| operand.space != Space::Slot || operand.place == direct.place),
            "{name}"
        );
        compared.set(compared.get() + 1);
    });
    assert!(compared.get() > 100);
}

/// The data loop looks only at the first destination to learn whether to finish a result.
#[test]
fn no_step_mixes_partial_and_finished_destinations() {
    each_program(|plan, program, _, topology, rank| {
        for step in program.phases.iter().flat_map(|phase| &phase.steps) {
            let is_like_the_first = |to: &program::Operand| to.is_partial == step.destinations[0].is_partial;
            assert!(
                step.destinations.iter().all(is_like_the_first),
                "{}, rank {rank} of {topology:?}",
                plan.variant
            );
        }
    });
}

#[test]
fn a_rings_program_does_not_grow_with_the_ranks() {
    let variant: Variant = "ring/simple/push".parse().unwrap();
    for collective in [Collective::AllReduce, Collective::AllGather, Collective::ReduceScatter] {
        let most_operands = |ranks| {
            let (shape, topology) = (shape(collective, ranks, 0), Topology::one_machine(ranks));
            let operands = |rank| {
                let plan = variant.plan(shape, &topology, rank).unwrap();
                let phases = Program::lower(&plan, shape, &topology, rank).phases;
                phases.iter().flat_map(|phase| &phase.steps).flat_map(program::Step::operands).count()
            };
            (0..ranks).map(operands).max()
        };
        assert_eq!(most_operands(64), most_operands(8), "{collective}");
    }
}
