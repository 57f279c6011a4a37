//! One operation with its test data: what each rank puts in, which calls it makes and what it must get.

use std::fmt;
use std::str::FromStr;

use unisono::internal::Shape;
use unisono::raw::{Call, PlanName};
use unisono::verify::{Pattern, Values};
use unisono::{Collective, DType, Op};

use crate::stretch::Stretch;

/// What the ranks do together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Collective(Collective),
    /// Each rank sends to the next and receives from the one before.
    SendReceive,
    /// Each pair of ranks exchanges its own number of elements, from none to the whole count.
    AllToAllCounts,
}

impl Operation {
    pub const BARRIER: Self = Self::Collective(Collective::Barrier);

    pub fn all() -> impl Iterator<Item = Self> {
        Collective::ALL.iter().copied().map(Self::Collective).chain([Self::SendReceive, Self::AllToAllCounts])
    }

    pub fn collective(self) -> Option<Collective> {
        match self {
            Self::Collective(collective) => Some(collective),
            Self::SendReceive | Self::AllToAllCounts => None,
        }
    }

    pub fn reduces(self) -> bool {
        self.collective().is_some_and(Collective::reduces)
    }

    pub fn has_root(self) -> bool {
        self.collective().is_some_and(Collective::has_root)
    }

    pub fn works_in_place(self) -> bool {
        self.collective().is_some() && self != Self::BARRIER
    }

    /// The length of the longest input and of the longest output of any rank, in parts.
    pub fn parts(self, ranks: usize) -> (usize, usize) {
        match self {
            Self::Collective(collective) => {
                let shape = Shape { collective, ranks, root: 0 };
                (shape.input_parts(0), shape.output_parts(0))
            }
            Self::SendReceive => (1, 1),
            Self::AllToAllCounts => (ranks, ranks),
        }
    }

    /// The length of the longest buffer of any rank, in parts.
    pub fn most_parts(self, ranks: usize) -> usize {
        let (input, output) = self.parts(ranks);
        input.max(output)
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Collective(collective) => collective.fmt(f),
            Self::SendReceive => f.pad("sendrecv"),
            Self::AllToAllCounts => f.pad("all-to-all-v"),
        }
    }
}

impl FromStr for Operation {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let plain = |name: &str| name.to_lowercase().replace(|c: char| !c.is_alphanumeric(), "");
        Self::all().find(|known| plain(&known.to_string()) == plain(text)).ok_or_else(|| {
            let known: Vec<_> = Self::all().map(|known| known.to_string()).collect();
            format!("{text:?} is no collective; choose from {}", known.join(", "))
        })
    }
}

/// One rank's buffers.
#[derive(Clone, Copy, Debug)]
pub struct Buffers {
    pub input: *mut u8,
    pub output: *mut u8,
}

/// An operation and its data. It is the same on every rank.
#[derive(Clone, Copy, Debug)]
pub struct Exercise {
    pub operation: Operation,
    pub ranks: usize,
    pub dtype: DType,
    pub op: Op,
    /// The elements in one part.
    pub count: usize,
    pub root: usize,
    pub plan: Option<PlanName>,
    /// Whether floats are ones that round, so that only the canonical order gives the expected bits.
    pub arbitrary: bool,
    /// Whether the data repeats with a long period, which costs the host far less to make and to check.
    pub repeats: bool,
    pub seed: u64,
}

impl Exercise {
    /// The bytes in one part.
    pub fn part_bytes(&self) -> usize {
        self.count * self.dtype.size()
    }

    /// The bytes in the longest buffer.
    pub fn bytes(&self) -> usize {
        self.part_bytes() * self.operation.most_parts(self.ranks)
    }

    /// The bits of the rank's pre-multiplier.
    pub fn scalar(&self, rank: usize) -> u64 {
        self.pattern().scalar(rank)
    }

    /// Where the rank's input and output begin, in bytes, when they share a buffer.
    pub fn in_place_starts(&self, rank: usize) -> (usize, usize) {
        let (input, output) = self.shape().map_or((0, 0), |shape| shape.in_place_parts(rank));
        (input * self.part_bytes(), output * self.part_bytes())
    }

    /// The rank's input, if it has one.
    pub fn input(&self, rank: usize) -> Option<Stretch> {
        let parts = self.shape().map_or(self.operation.parts(self.ranks).0, |shape| shape.input_parts(rank));
        (parts > 0).then(|| self.stretch(0, parts * self.count, self.pattern().input(rank), 0))
    }

    /// What the rank's output must hold afterwards, in order. The rest of it must not change.
    pub fn expected(&self, rank: usize) -> Vec<Stretch> {
        let pattern = self.pattern();

        match self.shape() {
            Some(shape) if !shape.receives(rank) => Vec::new(),
            Some(shape) if shape.collective.reduces() => {
                vec![self.stretch(0, self.count, pattern.reduced(), shape.part_for(rank))]
            }
            Some(shape) => (0..self.ranks)
                .filter(|&peer| shape.sends(peer))
                .map(|peer| {
                    self.stretch(shape.part_from(peer), self.count, pattern.input(peer), shape.part_for(rank))
                })
                .collect(),
            None if self.operation == Operation::SendReceive => {
                vec![self.stretch(0, self.count, pattern.input(self.neighbours(rank).0), 0)]
            }
            None => (0..self.ranks)
                .map(|peer| self.stretch(peer, self.pair_count(peer, rank), pattern.input(peer), rank))
                .collect(),
        }
    }

    /// The rank's calls, which form one group. A pre-multiplier is read from `scalar_at` if that is given.
    pub fn calls(&self, rank: usize, buffers: Buffers, scalar_at: Option<*const u8>) -> Vec<Call> {
        let (Buffers { input, output }, dtype) = (buffers, self.dtype);
        let Some(collective) = self.operation.collective() else {
            let call = |transfer: Transfer| match transfer.sends {
                true => Call::send(transfer.address, transfer.count, dtype, transfer.peer),
                false => Call::receive(transfer.address, transfer.count, dtype, transfer.peer),
            };
            return self.transfers(rank, buffers).into_iter().map(call).collect();
        };
        let mut call = Call::collective(collective, input, output, self.count, dtype);
        if collective.reduces() {
            call = call.op(self.op);
        }
        if collective.reduces() && self.op == Op::PreMulSum {
            call = scalar_at.map_or_else(|| call.scalar(self.scalar(rank)), |at| call.scalar_at(at));
        }
        if collective.has_root() {
            call = call.root(self.root);
        }
        vec![self.plan.map_or(call, |plan| call.plan(plan))]
    }

    /// The sends and receives of an operation that is no collective.
    pub fn transfers(&self, rank: usize, buffers: Buffers) -> Vec<Transfer> {
        let transfer = |sends, peer, part: usize, count| {
            let buffer = if sends { buffers.input } else { buffers.output };
            Transfer { sends, peer, address: buffer.wrapping_add(part * self.part_bytes()), count }
        };
        if self.operation == Operation::SendReceive {
            let (before, next) = self.neighbours(rank);
            return vec![transfer(true, next, 0, self.count), transfer(false, before, 0, self.count)];
        }
        let exchange = |peer| {
            let (sent, received) = (self.pair_count(rank, peer), self.pair_count(peer, rank));
            [transfer(false, peer, peer, received), transfer(true, peer, peer, sent)]
        };
        (0..self.ranks).flat_map(exchange).collect()
    }

    fn stretch(&self, to_part: usize, count: usize, values: Values, from_part: usize) -> Stretch {
        Stretch {
            start: to_part * self.count,
            count,
            values,
            first: from_part * self.count,
            repeats: self.repeats,
        }
    }

    fn shape(&self) -> Option<Shape> {
        let root = if self.operation.has_root() { self.root } else { 0 };
        self.operation.collective().map(|collective| Shape { collective, ranks: self.ranks, root })
    }

    fn pattern(&self) -> Pattern {
        match (self.operation.reduces(), self.arbitrary) {
            (false, _) => Pattern::bits(self.dtype, self.seed),
            (true, false) => Pattern::exact(self.dtype, self.op, self.ranks, self.seed),
            (true, true) => Pattern::arbitrary(self.dtype, self.op, self.ranks, self.seed),
        }
    }

    fn neighbours(&self, rank: usize) -> (usize, usize) {
        ((rank + self.ranks - 1) % self.ranks, (rank + 1) % self.ranks)
    }

    fn pair_count(&self, sender: usize, receiver: usize) -> usize {
        let quarters = (sender * 3 + receiver * 4 + (self.seed % 5) as usize) % 5;
        self.count * quarters / 4
    }
}

/// A send or a receive.
#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    pub sends: bool,
    pub peer: usize,
    pub address: *mut u8,
    pub count: usize,
}

impl fmt::Display for Exercise {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}", self.operation)?;
        if let Some(plan) = self.plan {
            write!(f, " {plan}")?;
        }
        if self.operation == Operation::BARRIER {
            return Ok(());
        }
        write!(f, " {}", self.dtype)?;
        if self.operation.reduces() {
            write!(f, " {}", self.op)?;
        }
        write!(f, " count {}", self.count)?;
        if self.operation.has_root() {
            write!(f, " root {}", self.root)?;
        }
        if self.arbitrary {
            f.write_str(" arbitrary")?;
        }
        Ok(())
    }
}
