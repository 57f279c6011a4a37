//! Draws groups that real jobs make, whose calls get the plans that selection gives.

use unisono::{Collective, DType, Op};

use super::case::{Case, Grouped};
use super::programme::{Deck, KIB, MIB, Programme, Size};
use crate::exercise::Operation;

impl Programme<'_> {
    /// Groups that each hold every collective, and transfers from empty to long, in a random order.
    pub(super) fn varied_groups(&mut self) -> Vec<Case> {
        let (groups, long) =
            if self.scope.quick { (1, self.scaled(96 * KIB)) } else { (8, self.scaled(2 * MIB)) };
        let mut sizes =
            Deck::new([Size::Count(1), Size::Small, Size::UpTo(2 * KIB), Size::UpTo(16 * KIB), long]);
        let mut cases = Vec::new();
        for _ in 0..groups {
            let mut group = Vec::new();
            for &collective in Collective::ALL {
                let (size, arbitrary) = (sizes.deal(&mut self.random), self.random.bool());
                group.push(self.case(Operation::Collective(collective), None, size, arbitrary));
            }
            // Two, so that neither can take the other's scalar.
            for collective in [Collective::AllReduce, Collective::ReduceScatter] {
                let dtype = [DType::F32, DType::BF16, DType::F64, DType::I32][self.random.usize(..4)];
                let operation = Operation::Collective(collective);
                group.push(self.typed_case(operation, None, Size::Small, (dtype, Op::PreMulSum), false));
            }
            // All of these go to one peer.
            for size in [Size::Count(0), Size::Count(1), Size::Small, Size::UpTo(16 * KIB), long] {
                group.push(self.case(Operation::SendReceive, None, size, false));
            }
            // These are uneven, and each rank sends to itself too.
            for size in [Size::Small, long] {
                group.push(self.case(Operation::AllToAllCounts, None, size, false));
            }
            self.random.shuffle(&mut group);
            cases.extend(joined(group, Grouped::Yes));
        }
        cases
    }

    /// Groups whose collectives are long enough together to share the channels out.
    pub(super) fn sharing_groups(&mut self) -> Vec<Case> {
        let sizes = [Size::Small, self.scaled(128 * KIB), self.scaled(MIB), self.scaled(MIB)];
        let lengths: &[usize] = if self.scope.quick { &[12] } else { &[8, 16, 17, 40] };
        lengths.iter().flat_map(|&calls| joined(self.in_turn(calls, &sizes), Grouped::Yes)).collect()
    }

    /// More collectives than one launch's arguments hold, with transfers among them.
    pub(super) fn long_group(&mut self) -> Vec<Case> {
        let calls = if self.scope.quick { 90 } else { 400 };
        let cases = self.in_turn(calls, &[Size::Count(1), Size::Count(3), Size::UpTo(KIB)]);
        joined(cases, Grouped::Yes).collect()
    }

    /// Calls that each rank cuts into groups at places of its own. They are short, since ranks must agree on
    /// groups that share channels out.
    pub(super) fn groups_by_rank(&mut self) -> Vec<Case> {
        let (calls, long) = if self.scope.quick { (22, 32 * KIB) } else { (220, 64 * KIB) };
        let sizes = [Size::Count(1), Size::Small, Size::Small, Size::UpTo(4 * KIB), self.scaled(long)];
        let mut cases = self.in_turn(calls, &sizes);
        // Every rank ends a group between a transfer and a collective, so make those places few.
        for run in cases.chunks_mut(22) {
            run.sort_by_key(|case| case.exercise.operation.collective().is_none());
        }
        joined(cases, Grouped::ByRank).collect()
    }

    /// Cases that take the operations and these sizes in turn.
    fn in_turn(&mut self, calls: usize, sizes: &[Size]) -> Vec<Case> {
        let (mut operations, mut sizes) = (Deck::new(Operation::all()), Deck::new(sizes.iter().copied()));
        let draw = |_| {
            let (operation, size) = (operations.deal(&mut self.random), sizes.deal(&mut self.random));
            let arbitrary = self.random.bool();
            self.case(operation, None, size, arbitrary)
        };
        (0..calls).map(draw).collect()
    }
}

/// Makes the first case begin a group, which the others join.
fn joined(cases: Vec<Case>, grouped: Grouped) -> impl Iterator<Item = Case> {
    cases
        .into_iter()
        .enumerate()
        .map(move |(index, case)| if index == 0 { case } else { Case { grouped, ..case } })
}
