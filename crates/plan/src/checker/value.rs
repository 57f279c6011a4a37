//! Symbolic data: whose inputs a cell holds, and in which order they were combined.

use std::rc::Rc;

use super::{Finding, FlawKind};
use crate::{Operand, Step};

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Value {
    Input {
        rank: usize,
        part: usize,
    },
    /// One input, pre-multiplied and in the accumulator's type.
    Widened(Rc<Value>),
    Combined(Rc<(Value, Value)>),
    /// Divided and rounded.
    Finished(Rc<Value>),
}

impl Value {
    /// What a step makes of its sources' values, before finishing.
    pub fn of_step(step: &Step, mut values: Vec<Self>) -> Result<Self, Finding> {
        match (step.reduces, values.len()) {
            (false, 1) => Ok(values.remove(0)),
            (true, 1..) => Ok(Self::pairwise(values)),
            _ => Err((FlawKind::Malformed, format!("{step:?} has the wrong number of sources"))),
        }
    }

    fn pairwise(values: Vec<Self>) -> Self {
        let widen =
            |value| if matches!(value, Self::Input { .. }) { Self::Widened(Rc::new(value)) } else { value };
        let mut level: Vec<_> = values.into_iter().map(widen).collect();
        while level.len() > 1 {
            let combine = |pair: &[Self]| match pair {
                [left, right] => Self::Combined(Rc::new((left.clone(), right.clone()))),
                _ => pair[0].clone(),
            };
            level = level.chunks(2).map(combine).collect();
        }
        level.remove(0)
    }

    pub fn finished(&self) -> Self {
        Self::Finished(Rc::new(self.clone()))
    }

    /// Checks that the step takes this value for what it is.
    pub fn check_use(&self, source: Operand, step: &Step, splits: bool) -> Result<(), Finding> {
        let fits = match self {
            Self::Input { rank, .. } => !source.partial && (!step.reduces || *rank == source.sender),
            Self::Widened(_) | Self::Combined(_) => source.partial && step.reduces,
            Self::Finished(_) => !source.partial && !step.reduces,
        };
        // Only the parts of a split message differ in length.
        match fits && (!splits || self.any_part() == step.part) {
            true => Ok(()),
            false => Err((FlawKind::Malformed, format!("{source:?} does not describe {self:?}"))),
        }
    }

    /// Checks that this is the reduction of `expected`, or the copy of its only entry.
    pub fn check_result(&self, expected: Vec<Self>, reduces: bool, canonical: bool) -> Result<(), Finding> {
        let mut found = Vec::new();
        self.collect_inputs(&mut found);
        for input in &expected {
            let Some(position) = found.iter().position(|&held| held == input) else {
                return Err((FlawKind::LostContribution, format!("an output lacks {input:?}")));
            };
            found.swap_remove(position);
        }
        if let Some(extra) = found.first() {
            return Err((FlawKind::DoubleContribution, format!("an output holds one {extra:?} too many")));
        }
        if reduces != matches!(self, Self::Finished(_)) {
            return Err((FlawKind::Malformed, format!("an output holds {self:?}")));
        }
        if reduces && canonical && *self != Self::pairwise(expected).finished() {
            return Err((FlawKind::WrongOrder, format!("an output holds {self:?}")));
        }
        Ok(())
    }

    fn any_part(&self) -> usize {
        match self {
            Self::Input { part, .. } => *part,
            Self::Widened(inner) | Self::Finished(inner) => inner.any_part(),
            Self::Combined(pair) => pair.1.any_part(),
        }
    }

    fn collect_inputs<'a>(&'a self, inputs: &mut Vec<&'a Self>) {
        match self {
            Self::Input { .. } => inputs.push(self),
            Self::Widened(inner) | Self::Finished(inner) => inner.collect_inputs(inputs),
            Self::Combined(pair) => {
                [&pair.0, &pair.1].into_iter().for_each(|half| half.collect_inputs(inputs))
            }
        }
    }
}
