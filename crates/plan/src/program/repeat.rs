//! Folds a run of phases that differ only by a constant step in their indices into one that repeats.

use super::{Index, Phase};

/// Each index of a phase, with whether it is a part.
fn indices(phase: &mut Phase) -> impl Iterator<Item = (&mut Index, bool)> {
    phase.steps.iter_mut().flat_map(|step| {
        let operands = step.sources.iter_mut().chain(&mut step.destinations);
        operands
            .map(|operand| (&mut operand.index, operand.space.is_buffer()))
            .chain([(&mut step.part, true)])
    })
}

impl Phase {
    /// The phase as it runs at one of its times, in a program of so many `parts`.
    pub fn at(&self, time: usize, parts: usize) -> Self {
        let mut once = Self { repeats: 1, ..self.clone() };
        for (index, is_part) in indices(&mut once) {
            *index =
                Index { first: if is_part { index.part(time, parts) } else { index.slot(time) }, advance: 0 };
        }
        once
    }
}

pub fn fold(phases: Vec<Phase>, parts: usize) -> Vec<Phase> {
    let mut folded = Vec::<Phase>::new();
    for mut next in phases {
        let longer = folded.last().map(|run| {
            let mut run = run.clone();
            if run.repeats == 1 {
                for ((index, is_part), (later, _)) in indices(&mut run).zip(indices(&mut next)) {
                    index.advance = match is_part {
                        true => (later.first + parts - index.first) % parts,
                        false => later.first.saturating_sub(index.first),
                    };
                }
            }
            run
        });
        match longer.filter(|run| run.at(run.repeats, parts) == next) {
            Some(run) => {
                *folded.last_mut().expect("it has a run") = Phase { repeats: run.repeats + 1, ..run }
            }
            None => folded.push(next),
        }
    }
    folded
}
