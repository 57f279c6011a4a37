//! Which machine each rank is on.

use std::{collections::HashMap, hash::Hash, sync::Arc};

/// The ranks of a communicator, by machine. Ranks on one machine share memory, and a network joins the others.
///
/// Machines are numbered in the order of their lowest ranks. A clone is cheap.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Topology(Arc<Layout>);

#[derive(Debug, PartialEq, Eq)]
struct Layout {
    /// By rank.
    machines: Vec<usize>,
    /// The ranks, machine by machine.
    order: Vec<usize>,
    /// Where each machine begins in `order`, and where the last one ends.
    starts: Vec<usize>,
}

impl Topology {
    /// Takes each rank's name for its machine. Machines may differ in size, and ranks may come in any order.
    pub fn new<Name: Eq + Hash>(names: impl IntoIterator<Item = Name>) -> Self {
        let mut numbers = HashMap::new();
        let number = |name| {
            let next = numbers.len();
            *numbers.entry(name).or_insert(next)
        };
        let machines: Vec<usize> = names.into_iter().map(number).collect();
        let mut order: Vec<usize> = (0..machines.len()).collect();
        order.sort_by_key(|&rank| machines[rank]);
        let start = |machine| order.partition_point(|&rank| machines[rank] < machine);
        let starts = (0..=numbers.len()).map(start).collect();
        Self(Arc::new(Layout { machines, order, starts }))
    }

    /// All ranks on one machine.
    pub fn one_machine(ranks: usize) -> Self {
        Self::of_sizes([ranks])
    }

    /// Machines with so many consecutive ranks each.
    pub fn of_sizes(sizes: impl IntoIterator<Item = usize>) -> Self {
        Self::new(
            sizes.into_iter().enumerate().flat_map(|(machine, size)| std::iter::repeat_n(machine, size)),
        )
    }

    /// How many ranks there are.
    pub fn ranks(&self) -> usize {
        self.0.machines.len()
    }

    /// How many machines there are.
    pub fn machines(&self) -> usize {
        self.0.starts.len() - 1
    }

    /// The machine that a rank is on.
    #[inline]
    pub fn machine_of(&self, rank: usize) -> usize {
        self.0.machines[rank]
    }

    /// Whether no network lies between two ranks.
    #[inline]
    pub fn share_machine(&self, one: usize, other: usize) -> bool {
        self.machine_of(one) == self.machine_of(other)
    }

    /// A machine's ranks, in rising order.
    pub fn members(&self, machine: usize) -> &[usize] {
        &self.0.order[self.0.starts[machine]..self.0.starts[machine + 1]]
    }

    /// All ranks, machine by machine. A ring in this order enters and leaves each machine once.
    pub fn order(&self) -> &[usize] {
        &self.0.order
    }

    /// How many ranks each machine has.
    pub fn sizes(&self) -> impl Iterator<Item = usize> + Clone {
        self.0.starts.windows(2).map(|ends| ends[1] - ends[0])
    }

    /// Whether reducing each machine's ranks pairwise, and then the machines pairwise, is the canonical order.
    /// It is where machines hold the same power of two of consecutive ranks, and the last one no more.
    pub fn is_aligned(&self) -> bool {
        fn splits_alike(starts: &[usize]) -> bool {
            let left_half = |count: usize| count.next_power_of_two() / 2;
            let (machines, first) = (starts.len() - 1, starts[0]);
            let middle = left_half(machines);
            machines <= 1
                || starts[middle] - first == left_half(starts[machines] - first)
                    && splits_alike(&starts[..=middle])
                    && splits_alike(&starts[middle..])
        }
        self.0.machines.is_sorted() && splits_alike(&self.0.starts)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn machines_are_numbered_by_their_lowest_ranks() {
        let topology = Topology::new(["z", "a", "z", "m", "a", "z"]);
        assert_eq!((topology.ranks(), topology.machines()), (6, 3));
        assert_eq!([0, 1, 2].map(|machine| topology.members(machine)), [&[0, 2, 5][..], &[1, 4], &[3]]);
        assert!(topology.share_machine(1, 4) && !topology.share_machine(0, 1));
    }

    #[test]
    fn only_some_layouts_are_aligned() {
        let is_aligned = |sizes: &[usize]| Topology::of_sizes(sizes.iter().copied()).is_aligned();
        for sizes in [&[5][..], &[1, 1, 1], &[8, 8, 8], &[4, 4, 3], &[2, 2, 4]] {
            assert!(is_aligned(sizes), "{sizes:?}");
        }
        for sizes in [&[3, 3][..], &[1, 2], &[4, 2, 2], &[6, 6, 6, 6]] {
            assert!(!is_aligned(sizes), "{sizes:?}");
        }
        assert!(!Topology::new([0, 1, 0, 1]).is_aligned());
    }
}
