//! Groups whose calls depend on each other: each reads what the one before wrote, and overwrites what an earlier
//! one read or wrote.
//!
//! No formula gives such a group's result, so each rank works out the whole group for all ranks, call by call.

use std::fmt;

use fastrand::Rng;
use unisono::internal::Shape;
use unisono::raw::Call;
use unisono::{Collective, DType};

use super::Scope;
use super::layout::{PerArena, Script};

/// What `--only` finds chains by.
pub const DESCRIPTION: &str = "dependent calls in a group";

/// The collectives take turns on so many buffers. One more receives the final transfer.
const BUFFERS: usize = 3;
const SLACK: usize = 8;
const ELEMENT: usize = size_of::<u32>();

/// One group on `uint32` elements, whose sums wrap. It is the same on every rank.
pub struct Chain {
    ranks: usize,
    /// The most elements that a call has in one buffer.
    length: usize,
    links: Vec<Link>,
    arena: usize,
    seed: u64,
}

/// One collective. Its places are in elements from the start of the arena.
struct Link {
    shape: Shape,
    count: usize,
    input: usize,
    /// The same as the input for a call in place.
    output: usize,
}

impl Chain {
    /// Those of a run, which go from one round of packets to many chunks.
    pub fn draw_all(scope: &Scope, ranks: usize, only_registered: bool) -> Vec<Self> {
        let lengths: &[usize] = match scope.quick {
            true => &[1, 300, 12_000],
            false => &[1, 1, 60, 60, 300, 300, 2000, 2000, 12_000, 12_000, 100_000, 500_000],
        };
        let mut random = Rng::with_seed(scope.seed);
        let draw = |length: &usize| {
            // Each rank holds all ranks' buffers, so the length falls with the square of their number.
            let length = (length * 16 / ranks.max(4).pow(2)).max(ranks);
            let arena = usize::from(only_registered || random.bool());
            Self::draw(ranks, length, arena, &mut random)
        };
        lengths.iter().filter(|_| scope.admits(DESCRIPTION)).map(draw).collect()
    }

    /// Every collective that moves data once, in a random order.
    fn draw(ranks: usize, length: usize, arena: usize, random: &mut Rng) -> Self {
        let mut collectives = Collective::ALL.to_vec();
        collectives.retain(|&collective| collective != Collective::Barrier);
        random.shuffle(&mut collectives);
        let (mut buffer, mut input) = (0, 0);
        let link = |collective: Collective| {
            let root = if collective.has_root() { random.usize(..ranks) } else { 0 };
            let shape = Shape { collective, ranks, root };
            let most = length / shape.most_parts();
            let count = random.usize(most.div_ceil(2)..=most);
            let turn = random.usize(..BUFFERS);
            buffer = (buffer + turn) % BUFFERS;
            let output = if turn == 0 { input } else { buffer * (length + SLACK) + random.usize(..SLACK) };
            Link { shape, count, input: std::mem::replace(&mut input, output), output }
        };
        let links = collectives.into_iter().map(link).collect();
        Self { ranks, length, links, arena, seed: random.u64(..) }
    }

    fn start(&self, rank: usize) -> Vec<u32> {
        let mut random = Rng::with_seed(self.seed ^ (rank as u64) << 32);
        (0..self.bytes() / ELEMENT).map(|_| random.u32(..)).collect()
    }

    fn end(&self, rank: usize) -> Vec<u32> {
        let mut memories: Vec<_> = (0..self.ranks).map(|rank| self.start(rank)).collect();
        self.links.iter().for_each(|link| link.run(&mut memories));
        let ((sent, received), mut own) = (self.transfer_starts(), memories[rank].clone());
        own[received..][..self.length].copy_from_slice(&memories[self.before(rank)][sent..][..self.length]);
        own
    }

    fn transfer_starts(&self) -> (usize, usize) {
        (self.links.last().map_or(0, |link| link.output), BUFFERS * (self.length + SLACK))
    }

    fn before(&self, rank: usize) -> usize {
        (rank + self.ranks - 1) % self.ranks
    }
}

impl Script for Chain {
    fn description(&self) -> String {
        self.to_string()
    }

    fn bytes(&self) -> usize {
        (BUFFERS + 1) * (self.length + SLACK) * ELEMENT
    }

    fn fill(&self, rank: usize, pictures: &mut PerArena<Vec<u8>>) {
        pictures.iter_mut().for_each(Vec::clear);
        pictures[self.arena].extend(self.start(rank).into_iter().flat_map(u32::to_ne_bytes));
    }

    /// The group: the collectives, and then the last one's output passed to the next rank.
    fn calls(&self, rank: usize, arenas: PerArena<*mut u8>) -> Vec<Call> {
        let at = |element: usize| arenas[self.arena].wrapping_add(element * ELEMENT);
        let collective = |link: &Link| {
            let (Shape { collective, root, .. }, (input, output)) = (link.shape, link.starts(rank));
            Call::collective(collective, at(input), at(output), link.count, DType::U32).root(root)
        };
        let (sent, received) = self.transfer_starts();
        let transfers = [
            Call::send(at(sent), self.length, DType::U32, (rank + 1) % self.ranks),
            Call::receive(at(received), self.length, DType::U32, self.before(rank)),
        ];
        self.links.iter().map(collective).chain(transfers).collect()
    }

    fn check(&self, rank: usize, _: &PerArena<Vec<u8>>, pictures: &PerArena<Vec<u8>>) -> Option<String> {
        let found = pictures[self.arena].as_chunks().0.iter().map(|&bytes| u32::from_ne_bytes(bytes));
        let (index, (expected, found)) = self
            .end(rank)
            .into_iter()
            .zip(found)
            .enumerate()
            .find(|(_, (expected, found))| expected != found)?;
        let ranks = self.ranks;
        Some(format!(
            "{self}\n      rank {rank} of {ranks}: first wrong element {index}: expected {expected:#x}, found {found:#x}"
        ))
    }
}

impl Link {
    /// Where the rank's input and output begin.
    fn starts(&self, rank: usize) -> (usize, usize) {
        let (input, output) =
            if self.input == self.output { self.shape.in_place_parts(rank) } else { (0, 0) };
        (self.input + input * self.count, self.output + output * self.count)
    }

    /// Does to all ranks' memories what the call should.
    fn run(&self, memories: &mut [Vec<u32>]) {
        let Self { shape, count, .. } = *self;
        let input = |rank: usize| {
            (rank, memories[rank][self.starts(rank).0..][..shape.input_parts(rank) * count].to_vec())
        };
        let mut inputs: Vec<_> = (0..shape.ranks).filter(|&rank| shape.sends(rank)).map(input).collect();
        if shape.collective.reduces() {
            for (_, addend) in inputs.split_off(1) {
                inputs[0].1.iter_mut().zip(addend).for_each(|(sum, addend)| *sum = sum.wrapping_add(addend));
            }
        }
        for (rank, memory) in memories.iter_mut().enumerate().filter(|(rank, _)| shape.receives(*rank)) {
            for (sender, input) in &inputs {
                let output = &mut memory[self.starts(rank).1 + shape.part_from(*sender) * count..][..count];
                output.copy_from_slice(&input[shape.part_for(rank) * count..][..count]);
            }
        }
    }
}

impl fmt::Display for Chain {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{DESCRIPTION}, on {} uint32:", ["plain", "registered"][self.arena])?;
        for Link { shape: Shape { collective, root, .. }, count, input, output } in &self.links {
            let root = if collective.has_root() { format!(" root {root}") } else { String::new() };
            write!(f, " {collective} count {count}{root} from element {input} to {output},")?;
        }
        let (sent, received) = self.transfer_starts();
        write!(f, " sendrecv count {} from element {sent} to {received}", self.length)
    }
}
