//! Writes a group's work in the form that the interpreter reads.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use unisono_numeric::{DType, Op};
use unisono_plan::{Call, Choice, Chosen, Direction, Place, Plan, Signature, Transfer};

use crate::{
    arena::Arena,
    layout::{
        BY_VIEWS, Direct, INBOUND, Item, Link, Message, OUTBOUND, Operand, Phase, Program, Step, WORK_WORDS,
    },
    proxy::{Crossings, parcels},
    rank_set,
};

/// The most sources that the data loop holds.
const LOOP_SOURCES: usize = 8;
/// A message takes another pipe for each of this many bytes.
const BYTES_WORTH_A_PIPE: u64 = 16 << 10;

/// What fills the place of a missing source in a sum: -0 for floats, since that keeps a -0. FNUZ has none.
pub fn identity(dtype: DType) -> u64 {
    let (bits, has_negative_zero) = (8 * dtype.size(), dtype.is_float() && dtype == dtype.with_fp8(false));
    (0..64 / bits).filter(|_| has_negative_zero).map(|element| 1 << (element * bits + bits - 1)).sum()
}

/// For a reduction that is a sum times a factor, exactly: that factor.
pub fn sum_scale(signature: &Signature, ranks: usize) -> Option<f32> {
    match signature.op {
        Op::Sum => Some(1.0),
        Op::Average if signature.dtype.is_float() && ranks.is_power_of_two() => Some(1.0 / ranks as f32),
        _ => None,
    }
}

/// The work of one launch. Its buffers are kept, so that a repeated call allocates nothing.
#[derive(Default)]
pub struct Encoder {
    pub words: Vec<u64>,
    pub items: Vec<Item>,
    pub links: Vec<Link>,
    /// The short cut, if the work is one call that has one.
    pub direct: Option<Direct>,
    /// The plans that `words` holds, and where.
    plans: Vec<(Arc<Plan>, u16)>,
    phases: Vec<Phase>,
    order: Vec<usize>,
    ranks: usize,
    waves: u32,
    /// The ranks on other machines.
    far: u64,
}

impl Encoder {
    pub fn new(far: u64) -> Self {
        Self { far, ..Self::default() }
    }

    /// Starts work for blocks of `waves`.
    pub fn begin(&mut self, arenas: &[u64], waves: u32) {
        self.words.clear();
        self.words.extend(arenas);
        self.items.clear();
        self.links.clear();
        self.plans.clear();
        self.direct = None;
        (self.ranks, self.waves) = (arenas.len(), waves);
    }

    /// Whether one more call of any kind, and the links, are sure to fit in shared memory.
    pub fn has_room(&self) -> bool {
        // The longest plan, a ring, takes 16 words a rank. A direct plan, views and links take 15.
        let reserve = 32 * self.ranks + 64;
        self.words.len() + (self.items.len() + 1) * size_of::<Item>() / 8 + reserve <= WORK_WORDS as usize
    }

    fn append<T: Pod>(words: &mut Vec<u64>, values: impl IntoIterator<Item = T>) -> usize {
        let start = words.len();
        for value in values {
            words.extend(bytemuck::bytes_of(&value).chunks_exact(8).map(bytemuck::pod_read_unaligned::<u64>));
        }
        start
    }

    /// `views` has each rank's addresses for the input and the output, if `reach` calls for them.
    pub fn add_call(&mut self, call: &Call, choice: &Choice, reach: u32, views: &[u64]) {
        let (signature, dtype) = (&call.signature, call.signature.dtype);
        let scale = sum_scale(signature, self.ranks);
        let item = Item {
            signature: signature.to_words(),
            input: call.input,
            output: call.output,
            output_bytes: call.output_bytes,
            scalar: call.scalar,
            identity: identity(dtype),
            staged: self.program(&choice.staged),
            direct: choice.direct.as_ref().map_or(Program::zeroed(), |direct| self.program(direct)),
            scale: scale.unwrap_or(1.0),
            views: Self::append(&mut self.words, views.iter().copied().filter(|_| reach == BY_VIEWS)) as u16,
            channels: choice.staged.geometry.channels as u8,
            reach: reach as u8,
            dtype: dtype as u8,
            op: signature.op as u8,
            element_bytes: dtype.size() as u8,
            planes: (dtype.accumulator_size() / dtype.size()) as u8,
            reduces: (self.ranks > 1 || signature.op == Op::PreMulSum).into(),
            is_plain_sum: scale.is_some().into(),
            scalar_is_address: call.scalar_is_address.into(),
            is_last: 0,
        };
        self.items.push(item);
    }

    fn program(&mut self, Chosen { plan, geometry }: &Chosen) -> Program {
        let known = self.plans.iter().find(|(known, _)| Arc::ptr_eq(known, plan)).map(|&(_, at)| at);
        Program {
            total: geometry.total,
            stride: geometry.stride,
            span: geometry.span,
            chunk: geometry.chunk,
            rounds: geometry.rounds() as u32,
            slot_bytes: geometry.slot as u32,
            plane_bytes: geometry.plane as u32,
            phases: known.unwrap_or_else(|| self.add_plan(plan)),
            phase_count: plan.phases.len() as u8,
            protocol: plan.variant.protocol as u8,
        }
    }

    fn add_plan(&mut self, plan: &Arc<Plan>) -> u16 {
        self.phases.clear();
        for (phase, crossings) in plan.phases.iter().zip(Crossings::of(plan, self.far)) {
            let mut operand_count = 0;
            let steps = phase.steps.iter().map(|step| {
                let first_operand = operand_count;
                operand_count += (step.sources.len() + step.destinations.len()) as u16;
                let has_partials =
                    step.sources.iter().chain(&step.destinations).any(|operand| operand.partial);
                Step {
                    first_operand,
                    sources: step.sources.len() as u8,
                    destinations: step.destinations.len() as u8,
                    part: step.part as u8,
                    reduces: step.reduces.into(),
                    is_plain: (!has_partials && (2..=LOOP_SOURCES).contains(&step.sources.len())).into(),
                    multicasts: step.multicasts().into(),
                }
            });
            let steps = Self::append(&mut self.words, steps) as u16;
            let operands = phase.steps.iter().flat_map(|step| {
                step.sources
                    .iter()
                    .map(|from| (from, from.sender))
                    .chain(step.destinations.iter().map(|to| (to, to.rank)))
            });
            let mut parcels = parcels(phase, self.far);
            let operands = operands.map(|(operand, other_end)| {
                let (crosses, index) = match self.far >> other_end & 1 {
                    0 => (0, operand.index),
                    _ if other_end != operand.rank => (INBOUND, operand.index),
                    _ => (OUTBOUND, parcels.next().expect("each far destination has a parcel").outbox),
                };
                Operand {
                    place: if operand.place == Place::Multicast { Place::Slot } else { operand.place } as u8,
                    rank: operand.rank as u8,
                    index: index as u8,
                    partial: operand.partial.into(),
                    sender: operand.sender as u8,
                    crosses: crosses as u8,
                    padding: [0; 2],
                }
            });
            let teams = (phase.steps.len() as u32).clamp(1, self.waves);
            self.phases.push(Phase {
                waits: rank_set::of(phase.waits.iter().copied()),
                signals: rank_set::of(phase.signals.iter().copied()),
                team_reciprocal: (1u32 << 16).div_ceil(self.waves / teams),
                steps,
                operands: Self::append(&mut self.words, operands) as u16,
                operand_count,
                step_count: phase.steps.len() as u16,
                teams: teams as u8,
                team_waves: (self.waves / teams) as u8,
                publishes: plan.publishes(phase).into(),
                is_gated: crossings.is_gated.into(),
            });
        }
        let at = Self::append(&mut self.words, self.phases.iter().copied()) as u16;
        self.plans.push((plan.clone(), at));
        at
    }

    /// Ends the collectives, and gives where their items begin.
    pub fn close_items(&mut self) -> u32 {
        if let Some(last) = self.items.last_mut() {
            last.is_last = 1;
        }
        Self::append(&mut self.words, self.items.iter().copied()) as u32
    }

    /// Gives where the links begin, and how many slots the links' first pipes will carry together.
    pub fn add_transfers(&mut self, transfers: &[Transfer], arena: &Arena) -> (u32, u64) {
        let link_of = |&index: &usize| (transfers[index].direction, transfers[index].peer);
        let message = |&index: &usize| {
            let Transfer { address, bytes, .. } = transfers[index];
            let span = bytes.div_ceil(arena.pipes.into()).next_multiple_of(128).max(BYTES_WORTH_A_PIPE);
            Message { address, bytes, span }
        };
        self.order.clear();
        self.order.extend(0..transfers.len());
        self.order.sort_unstable_by_key(|index| (link_of(index), *index));
        let by_link = || self.order.chunk_by(|a, b| link_of(a) == link_of(b));

        let mut messages = self.words.len() + by_link().count() * size_of::<Link>() / 8;
        for indices in by_link() {
            let (direction, peer) = link_of(&indices[0]);
            let pipes = indices.iter().map(message).map(|message| message.bytes.div_ceil(message.span));
            self.links.push(Link {
                messages: messages as u32,
                message_count: indices.len() as u32,
                peer: peer as u32,
                pipes: pipes.fold(1, u64::max) as u16,
                sends: (direction == Direction::Send).into(),
            });
            messages += indices.len() * size_of::<Message>() / 8;
        }
        let links = Self::append(&mut self.words, self.links.iter().copied());
        Self::append(&mut self.words, self.order.iter().map(message));
        let slots =
            |message: Message| message.bytes.min(message.span).div_ceil(arena.pipe_slot_bytes.into()).max(1);
        (links as u32, self.order.iter().map(message).map(slots).sum())
    }
}

#[cfg(test)]
mod tests;
