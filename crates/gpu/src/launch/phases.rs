//! Writes a program's phases as the kernel reads them.

use unisono_plan::program;

use super::words::append;
use crate::layout::{
    Ending, HAS_PARTIALS, MOST_NEAR, MOST_SENDERS, MULTICASTS, NEAR_PEERS, Operand, PHASE_WORDS, PROXY,
    Phase, REDUCES, SET_WORDS, Space, Step,
};

const HEAD_WORDS: usize = size_of::<Phase>() / 8;
// Selection admits a step with so many sources, and as many destinations.
const _: () = assert!(HEAD_WORDS + 1 + 2 * MOST_NEAR as usize <= PHASE_WORDS as usize);

/// Where among the launch's arenas a slot is, given its sender's place and its owner's.
type Entry<'a> = &'a dyn Fn(usize, usize) -> usize;

/// Gives the word at which they start.
pub fn append_phases(words: &mut Vec<u64>, program: &program::Program, entry: Entry) -> usize {
    let start = words.len();
    for (number, phase) in program.phases.iter().enumerate() {
        let ending = if number + 1 == program.phases.len() { Ending::Round } else { Ending::Phase };
        if phase.repeats == 1 || first_piece(&phase.steps) == phase.steps.len() {
            append_pieces(words, phase, ending, entry);
            continue;
        }
        // Pieces cannot repeat.
        for time in 0..phase.repeats {
            let ending = if time + 1 == phase.repeats { ending } else { Ending::Phase };
            append_pieces(words, &phase.at(time, program.parts), ending, entry);
        }
    }
    start
}

/// How many of the steps fit in one piece.
fn first_piece(steps: &[program::Step]) -> usize {
    let ends = steps.iter().scan(HEAD_WORDS, |end, step| {
        *end += 1 + step.operands().count();
        Some(*end)
    });
    ends.take_while(|&end| end <= PHASE_WORDS as usize).count()
}

/// The first piece waits, and the last one signals.
fn append_pieces(words: &mut Vec<u64>, phase: &program::Phase, ending: Ending, entry: Entry) {
    let mut left = &phase.steps[..];
    loop {
        let (is_first, (steps, rest)) = (left.len() == phase.steps.len(), left.split_at(first_piece(left)));
        assert!(left.is_empty() || !steps.is_empty(), "selection passes over steps that are too long");
        let (is_last, operands) = (rest.is_empty(), || steps.iter().flat_map(program::Step::operands));
        let awaited =
            u32::from(!phase.waits.is_empty()) * NEAR_PEERS + u32::from(phase.awaits_network) * PROXY;
        let head = Phase {
            waits: set(if is_first { &phase.waits } else { &[] }),
            signals: set(if is_last { &phase.signals } else { &[] }),
            repeats: phase.repeats as u16,
            steps: steps.len() as u8,
            operands: operands().count() as u8,
            publishes: phase.publishes.into(),
            awaits: if is_first { awaited as u8 } else { 0 },
            rings_proxy: (is_last && phase.feeds_network).into(),
            ending: if is_last { ending } else { Ending::Piece } as u8,
        };
        append(words, [head]);
        append(words, steps.iter().scan(0, |next, own| Some(step(own, next))));
        append(words, operands().map(|own| operand(own, entry)));
        if is_last {
            return;
        }
        left = rest;
    }
}

fn set(places: &[usize]) -> [u32; SET_WORDS as usize] {
    let mut set = [0; _];
    places.iter().for_each(|place| set[place / 32] |= 1 << (place % 32));
    set
}

fn step(step: &program::Step, next_operand: &mut u8) -> Step {
    let has_partials = step.operands().any(|operand| operand.is_partial);
    let kinds = [(step.reduces, REDUCES), (has_partials, HAS_PARTIALS), (step.multicasts, MULTICASTS)];
    Step {
        first_operand: std::mem::replace(next_operand, *next_operand + step.operands().count() as u8),
        sources: step.sources.len() as u8,
        destinations: step.destinations.len() as u8,
        kind: kinds.iter().map(|&(holds, bit)| u8::from(holds) * bit as u8).sum(),
        part: step.part.first as u16,
        advance: step.part.advance as u16,
    }
}

fn operand(operand: &program::Operand, entry: Entry) -> Operand {
    let space = match operand.space {
        program::Space::Input => Space::Input,
        program::Space::Output => Space::Output,
        program::Space::Slot => Space::Slot,
        program::Space::Inbox => Space::Inbox,
        program::Space::Outbox => Space::Outbox,
    };
    let is_slot = operand.space == program::Space::Slot;
    Operand {
        space: space as u8,
        place: if is_slot { entry(operand.sender, operand.place) } else { operand.place } as u8,
        index: operand.index.first as u16,
        advance: operand.index.advance as u16,
        is_partial: operand.is_partial.into(),
        // Programs with more places only copy, and so need no scalars.
        sender: operand.sender.min(MOST_SENDERS as usize - 1) as u8,
    }
}

#[cfg(test)]
mod tests {
    use unisono_plan::{Collective, LinkKind, Selector, Shape, Topology};

    use super::*;
    use crate::layout::{OUTBOX_AREAS, WORK_WORDS};
    use crate::topology::costs::model;

    #[test]
    fn every_program_that_may_run_fits_the_kernels_fields_and_the_outbox() {
        let on_one = [2, 3, 5, 9, 17, 33, 63, MOST_NEAR as usize].map(Topology::one_machine);
        let on_several = [&[1, 1][..], &[1; 7], &[3, 1, 5], &[8; 8], &[2; 31], &[72, 71], &[1; 70], &[8; 40]]
            .map(|sizes| Topology::of_sizes(sizes.iter().copied()));
        for topology in on_one.into_iter().chain(on_several) {
            let ranks = topology.ranks();
            let mut selector =
                Selector::new(model(topology.clone(), LinkKind::Fast, "tcp"), Default::default(), 0);
            for &collective in Collective::ALL {
                let (shape, variants) = (Shape { collective, ranks, root: 0 }, selector.variants(collective));
                assert!(!variants.is_empty(), "{shape:?}, {topology:?}");
                let some_ranks = (0..ranks).step_by(ranks.div_ceil(9)).chain([ranks - 1]);
                for (rank, &variant) in some_ranks.flat_map(|rank| variants.iter().map(move |v| (rank, v))) {
                    let plan = variant.plan(shape, &topology, rank).unwrap();
                    let program = program::Program::lower(&plan, shape, &topology, rank);
                    let case = format!("{variant}, {shape:?}, {topology:?}");
                    for step in program.phases.iter().flat_map(|phase| &phase.steps) {
                        let mut outbox = step.operands().filter(|to| to.space == program::Space::Outbox);
                        let slots = OUTBOX_AREAS as usize * program.slots;
                        assert!(outbox.all(|slot| slot.index.first < slots), "{case}");
                        assert!(step.sources.len() <= MOST_NEAR as usize, "{case}");
                        assert!(!step.reduces || program.ranks.len() <= MOST_SENDERS as usize, "{case}");
                    }
                    let mut words = Vec::new();
                    append_phases(&mut words, &program, &|_, owner| owner);
                    // The rest is for the arenas, the views, the item and a direct program.
                    let fits = words.len() + 8 * ranks + 64 <= WORK_WORDS as usize;
                    assert!(fits || topology.machines() > 1, "{case}");
                }
            }
        }
    }
}
