//! Symbolic data: whose inputs a cell holds, and in which order they were combined.

use super::{Finding, FlawKind, script::Spot};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Value {
    Input {
        rank: u16,
        part: u32,
    },
    /// A sum of pre-multiplied inputs, in the accumulator's type.
    Partial(u32),
    /// The same, divided and rounded.
    Finished(u32),
}

/// One input, or two sums combined.
#[derive(Clone, Copy)]
struct Sum {
    halves: Option<[u32; 2]>,
    /// The rank and the part of its leftmost input.
    first: u32,
    part: u32,
    inputs: u32,
    /// Whether it is a subtree of the canonical order, over one part.
    is_canonical: bool,
    /// Whether it has been found to hold that part of every rank once.
    is_complete: bool,
}

/// Every sum that a round has made. Values point into it, so that copying one costs nothing.
#[derive(Default)]
pub(super) struct Sums {
    sums: Vec<Sum>,
    level: Vec<u32>,
}

impl Sums {
    /// The pairwise reduction of inputs and partial results.
    pub fn reduce(&mut self, values: &[Value]) -> u32 {
        let mut level = std::mem::take(&mut self.level);
        level.clear();
        level.extend(values.iter().map(|&value| self.widen(value)));
        while level.len() > 1 {
            for pair in 0..level.len().div_ceil(2) {
                let left = level[2 * pair];
                level[pair] = level.get(2 * pair + 1).map_or(left, |&right| self.combine(left, right));
            }
            level.truncate(level.len().div_ceil(2));
        }
        self.level = level;
        self.level[0]
    }

    fn widen(&mut self, value: Value) -> u32 {
        match value {
            Value::Input { rank, part } => {
                let first = rank.into();
                self.add(Sum { halves: None, first, part, inputs: 1, is_canonical: true, is_complete: false })
            }
            Value::Partial(sum) | Value::Finished(sum) => sum,
        }
    }

    fn combine(&mut self, left: u32, right: u32) -> u32 {
        let (l, r) = (self.sums[left as usize], self.sums[right as usize]);
        let is_canonical = l.is_canonical
            && r.is_canonical
            && l.part == r.part
            && l.inputs.is_power_of_two()
            && l.inputs >= r.inputs
            && l.first % (2 * l.inputs) == 0
            && l.first + l.inputs == r.first;
        let inputs = l.inputs.saturating_add(r.inputs);
        self.add(Sum { halves: Some([left, right]), inputs, is_canonical, is_complete: false, ..l })
    }

    fn add(&mut self, sum: Sum) -> u32 {
        self.sums.push(sum);
        self.sums.len() as u32 - 1
    }

    /// Checks that a step takes the value for what it is. Only the parts of a split message differ in length, so
    /// only there does the step's `share` matter.
    pub fn check_use(
        &self,
        value: Value,
        source: Spot,
        reduces: bool,
        share: Option<u32>,
    ) -> Result<(), Finding> {
        let (fits, part) = match value {
            Value::Input { rank, part } => (!source.partial && (!reduces || rank == source.sender), part),
            Value::Partial(sum) => (source.partial && reduces, self.sums[sum as usize].part),
            Value::Finished(sum) => (!source.partial && !reduces, self.sums[sum as usize].part),
        };
        match fits && share.is_none_or(|share| share == part) {
            true => Ok(()),
            false => Err((FlawKind::Malformed, format!("{source:?} does not describe {}", self.show(value)))),
        }
    }

    /// Checks that the value is the reduction of that part of every rank.
    pub fn check_reduction(
        &mut self,
        value: Value,
        ranks: usize,
        part: u32,
        canonical: bool,
    ) -> Result<(), Finding> {
        let index = self.widen(value) as usize;
        let sum = self.sums[index];
        let flaw = |kind, what: &str| Err((kind, format!("an output {what}: it holds {}", self.show(value))));
        if sum.inputs as usize > ranks {
            return flaw(FlawKind::DoubleContribution, "has too many inputs");
        }
        let is_known =
            sum.part == part && (sum.is_complete || sum.is_canonical && sum.inputs as usize == ranks);
        if !is_known && let Some(rank) = self.first_missing(index, ranks, part) {
            return flaw(FlawKind::LostContribution, &format!("lacks part {part} of rank {rank}"));
        }
        if !matches!(value, Value::Finished(_)) {
            return flaw(FlawKind::Malformed, "is not finished");
        }
        if canonical && !sum.is_canonical {
            return flaw(FlawKind::WrongOrder, "is not in the canonical order");
        }
        self.sums[index].is_complete = true;
        Ok(())
    }

    fn first_missing(&self, sum: usize, ranks: usize, part: u32) -> Option<usize> {
        let (mut found, mut pending) = (vec![false; ranks], vec![sum as u32]);
        while let Some(next) = pending.pop() {
            let sum = self.sums[next as usize];
            match sum.halves {
                Some(halves) => pending.extend(halves),
                None => found[sum.first as usize] |= sum.part == part,
            }
        }
        found.iter().position(|&found| !found)
    }

    /// The value as a formula, cut short where it is deep.
    pub fn show(&self, value: Value) -> String {
        match value {
            Value::Input { rank, part } => format!("part {part} of rank {rank}"),
            Value::Partial(sum) => format!("the partial result {}", self.formula(sum, 5)),
            Value::Finished(sum) => format!("the result {}", self.formula(sum, 5)),
        }
    }

    fn formula(&self, sum: u32, depth: usize) -> String {
        let sum = self.sums[sum as usize];
        match sum.halves {
            None => format!("x{}[{}]", sum.first, sum.part),
            Some(_) if depth == 0 => format!("({} inputs)", sum.inputs),
            Some(halves) => format!("({})", halves.map(|half| self.formula(half, depth - 1)).join(" + ")),
        }
    }
}
