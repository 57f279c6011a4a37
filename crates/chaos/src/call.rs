//! A random call, the data that goes into it, and the result that must come out.

use std::fmt;

use fastrand::Rng;
use unisono::Collective::{AllGather, AllReduce, AllToAll, Barrier, Gather, ReduceScatter, Scatter};
use unisono::{Collective, DType, Op, raw};

use crate::fault::Fault;

const TYPES: [DType; 6] = [DType::U8, DType::I32, DType::U32, DType::I64, DType::F32, DType::F64];
const OPERATORS: [Op; 3] = [Op::Sum, Op::Min, Op::Max];

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Collective(Collective),
    /// Every rank sends to the rank this far above it, and receives from the one as far below.
    Shift(usize),
}

#[derive(Clone, Copy, PartialEq)]
pub struct Call {
    pub kind: Kind,
    pub count: usize,
    /// What a shift sends, which is `count` unless a fault has changed it.
    pub sent: usize,
    pub dtype: DType,
    pub op: Op,
    pub root: usize,
    /// Makes the data differ from other calls'.
    salt: usize,
}

/// A rank's number in a communicator, and that communicator's size.
#[derive(Clone, Copy)]
pub struct Place {
    pub rank: usize,
    pub ranks: usize,
}

fn pick<T: Copy>(random: &mut Rng, from: &[T], suits: impl Fn(T) -> bool) -> T {
    let suitable: Vec<_> = from.iter().copied().filter(|&item| suits(item)).collect();
    suitable[random.usize(..suitable.len())]
}

impl Call {
    pub fn of(collective: Collective, count: usize) -> Self {
        Self {
            kind: Kind::Collective(collective),
            count,
            sent: count,
            dtype: DType::U32,
            op: Op::Sum,
            root: 0,
            salt: 0,
        }
    }

    /// One with parts of up to `largest` bytes, that `fault` can alter.
    pub fn random(random: &mut Rng, ranks: usize, largest: usize, fault: Fault) -> Self {
        let suits = |collective: Collective| match fault {
            Fault::Count | Fault::Type => collective != Barrier,
            Fault::Operator => collective.reduces(),
            Fault::Root => collective.has_root(),
            _ => true,
        };
        let kind = match matches!(fault, Fault::Size | Fault::Leave)
            || !fault.is_mismatch() && random.u8(..5) == 0
        {
            true => Kind::Shift(random.usize(1..ranks.max(2))),
            false => Kind::Collective(pick(random, Collective::ALL, suits)),
        };
        let (dtype, op) = (pick(random, &TYPES, |_| true), pick(random, &OPERATORS, |_| true));
        let count = ((largest as f64).powf(random.f64()) as usize).div_ceil(dtype.size());
        Self { kind, count, sent: count, dtype, op, root: random.usize(..ranks), salt: random.u16(..).into() }
    }

    /// The call as the victim of a mismatch makes it.
    pub fn altered(mut self, random: &mut Rng, ranks: usize, fault: Fault) -> Self {
        let other_count = pick(random, &[1, self.count + 1, self.count * 3], |count| count != self.count);
        match fault {
            Fault::Collective => {
                self.kind =
                    Kind::Collective(pick(random, Collective::ALL, |new| Kind::Collective(new) != self.kind))
            }
            Fault::Count => self.count = other_count,
            Fault::Type => self.dtype = pick(random, &TYPES, |dtype| dtype != self.dtype),
            Fault::Operator => self.op = pick(random, &OPERATORS, |op| op != self.op),
            Fault::Root => self.root = (self.root + random.usize(1..ranks)) % ranks,
            _ => self.sent = other_count,
        }
        self
    }

    /// The words by which an error must show this side of a mismatch.
    pub fn words(&self, fault: Fault) -> String {
        match (fault, self.kind) {
            (Fault::Count, _) => format!("count {},", self.count),
            (Fault::Type, _) => format!(", {}", self.dtype),
            (Fault::Operator, _) => format!(", {}", self.op),
            (Fault::Root, _) => format!("root {}", self.root),
            (_, Kind::Collective(collective)) => format!("called {collective}"),
            (_, Kind::Shift(_)) => format!(" {} bytes", self.sent * self.dtype.size()),
        }
    }

    /// The ranks that this one must hear from before it can return.
    pub fn sources(&self, Place { rank, ranks }: Place) -> Vec<usize> {
        match self.kind {
            Kind::Shift(distance) => vec![(rank + ranks - distance % ranks) % ranks],
            Kind::Collective(Collective::Broadcast | Scatter) => vec![self.root],
            Kind::Collective(Collective::Reduce | Gather) if rank != self.root => vec![],
            Kind::Collective(_) => (0..ranks).collect(),
        }
    }

    pub fn input(&self, Place { rank, ranks }: Place) -> Vec<u8> {
        let elements = match self.kind {
            Kind::Shift(_) => self.sent,
            Kind::Collective(Barrier) => 0,
            Kind::Collective(ReduceScatter | AllToAll | Scatter) => ranks * self.count,
            Kind::Collective(_) => self.count,
        };
        self.encode((0..elements).map(|index| self.value(rank, index)))
    }

    pub fn output(&self, place: Place) -> Vec<u8> {
        let (sources, is_divided) =
            (self.sources(place), [ReduceScatter, AllToAll, Scatter].map(Kind::Collective));
        let start = if is_divided.contains(&self.kind) { place.rank * self.count } else { 0 };
        let part = start..start + self.count;
        match self.kind {
            Kind::Collective(Barrier) => vec![],
            Kind::Collective(collective) if collective.reduces() => self.encode(part.filter_map(|index| {
                let values = sources.iter().map(|&source| self.value(source, index));
                match self.op {
                    Op::Min => values.min(),
                    Op::Max => values.max(),
                    _ => values.reduce(|sum, value| sum + value),
                }
            })),
            _ => self.encode(
                sources.iter().flat_map(|&source| part.clone().map(move |index| self.value(source, index))),
            ),
        }
    }

    /// No rank's input and output are longer than this together.
    pub fn most_bytes(&self, ranks: usize) -> usize {
        let is_single =
            !matches!(self.kind, Kind::Collective(AllGather | AllToAll | Gather | ReduceScatter | Scatter));
        2 * self.count.max(self.sent) * self.dtype.size() * if is_single { 1 } else { ranks }
    }

    /// Whether its output can take the place of its input.
    pub fn is_in_place(&self) -> bool {
        self.kind == Kind::Collective(AllReduce) && self.salt % 2 == 1
    }

    /// `ranks` are those that make the call, by their places.
    pub fn to_raw(self, place: Place, ranks: &[usize], input: *mut u8, output: *mut u8) -> Vec<raw::Call> {
        let Self { count, sent, dtype, op, root, .. } = self;
        match self.kind {
            Kind::Collective(collective) => {
                vec![raw::Call::collective(collective, input, output, count, dtype).op(op).root(root)]
            }
            Kind::Shift(distance) => vec![
                raw::Call::send(input, sent, dtype, ranks[(place.rank + distance) % place.ranks]),
                raw::Call::receive(output, count, dtype, ranks[self.sources(place)[0]]),
            ],
        }
    }

    /// Small enough for every sum to be exact in every type.
    fn value(&self, rank: usize, index: usize) -> u8 {
        (((index + self.salt + (rank << 24)).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 60) + rank) as u8
    }

    fn encode(&self, values: impl Iterator<Item = u8>) -> Vec<u8> {
        let mut bytes = Vec::new();
        values.for_each(|value| match self.dtype {
            DType::F32 => bytes.extend_from_slice(&f32::from(value).to_le_bytes()),
            DType::F64 => bytes.extend_from_slice(&f64::from(value).to_le_bytes()),
            _ => bytes.extend_from_slice(&u64::from(value).to_le_bytes()[..self.dtype.size()]),
        });
        bytes
    }
}

impl fmt::Display for Call {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Self { count, sent, dtype, op, root, .. } = self;
        match self.kind {
            Kind::Collective(Barrier) => write!(formatter, "barrier"),
            Kind::Collective(collective) => {
                write!(formatter, "{collective}({count} {dtype}, {op}, root {root})")
            }
            Kind::Shift(distance) => {
                write!(formatter, "shift by {distance} ({sent} {dtype} out, {count} in)")
            }
        }
    }
}
