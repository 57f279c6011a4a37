//! A layer's shape, and what a dispatch leaves for the experts and for its combine.

use bytemuck::Zeroable;

use super::raw::{Call, Kind, Signature};
use crate::{Buffer, DType, Device, Result};

/// How a rank's rows are grouped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Grouping {
    /// Each of a rank's experts has a bin with a row for every token that chose it. A combine weights the rows and
    /// sums them in the order of the choices, so its bits do not depend on the number of ranks.
    ByExpert,
    /// A rank has one bin, with a row for every token that chose any of its experts. The program weights and sums
    /// its experts' results, and a combine sums the ranks' in order.
    ByRank,
}

/// What all ranks agree on. Rank r has the r-th equal run of the experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    /// On all ranks together: a multiple of the ranks, up to 4,096.
    pub experts: usize,
    /// The choices of each token, up to 16.
    pub top_k: usize,
    /// The elements of a row: a multiple of 128.
    pub hidden: usize,
    /// The most tokens that one rank dispatches at once.
    pub most_tokens: usize,
    /// How a rank's rows are grouped.
    pub grouping: Grouping,
}

impl Shape {
    pub(super) fn bins(&self, ranks: usize) -> usize {
        if self.grouping == Grouping::ByExpert { self.experts / ranks } else { 1 }
    }

    /// A call with no arrays. Numbers that are too large stay so.
    pub(super) fn call(&self, kind: Kind, dtype: DType, tokens: usize, ranks: usize) -> Call {
        let capacity = self.most_tokens.saturating_mul(ranks);
        let [experts, top_k, hidden, most_tokens, tokens, capacity] =
            [self.experts, self.top_k, self.hidden, self.most_tokens, tokens, capacity]
                .map(|number| number.try_into().unwrap_or(u32::MAX));
        let (kind, by_expert, dtype) =
            (kind as u32, (self.grouping == Grouping::ByExpert).into(), dtype as u32);
        let signature = Signature { kind, by_expert, experts, top_k, hidden, dtype, ..Signature::zeroed() };
        Call { signature, tokens, most_tokens, capacity, ..Call::zeroed() }
    }
}

/// What a dispatch has found out. It stays on the device, and each dispatch into it replaces it.
#[derive(Debug)]
pub struct Routing {
    pub(super) made_for: (Shape, usize),
    /// This rank's, once it has been dispatched into.
    pub(super) tokens: Option<usize>,
    counts: Buffer<u32>,
    sources: Buffer<u32>,
    choices: Buffer<i64>,
    weights: Buffer<f32>,
    /// The routes, the arrivals, a layout's three arrays, and quantised tokens with their scales.
    scratch: Buffer<u8>,
    parts: [u64; 7],
}

impl Routing {
    pub(super) fn new(shape: Shape, ranks: usize, device: Device) -> Result<Self> {
        let call = shape.call(Kind::Route, DType::BF16, shape.most_tokens, ranks);
        let ([routes, arrivals], elements) = (call.handle_words(ranks), shape.most_tokens * shape.hidden);
        let sizes = [
            8 * routes,
            8 * arrivals,
            shape.most_tokens * ranks,
            4 * ranks,
            4 * shape.experts,
            elements,
            elements / 32,
        ];
        let mut end = 0;
        let starts = sizes.map(|bytes| {
            let start = end;
            end += bytes.next_multiple_of(128);
            start as u64
        });
        let (scratch, rows) = (Buffer::zeroed(device, end)?, shape.bins(ranks) * call.capacity as usize);
        Ok(Self {
            made_for: (shape, ranks),
            tokens: None,
            counts: Buffer::zeroed(device, shape.bins(ranks))?,
            sources: Buffer::zeroed(device, rows)?,
            choices: Buffer::zeroed(device, rows * call.signature.carried())?,
            weights: Buffer::zeroed(device, rows * call.signature.carried())?,
            parts: starts.map(|start| scratch.address() + start),
            scratch,
        })
    }

    /// How many rows of each bin are in use.
    pub fn counts(&self) -> &Buffer<u32> {
        &self.counts
    }

    /// For each row in use, its token's number on the rank that sent it.
    pub fn sources(&self) -> &Buffer<u32> {
        &self.sources
    }

    /// By rank, each row's choices as numbers among this rank's experts, and -1 for all others. Otherwise empty.
    pub fn choices(&self) -> &Buffer<i64> {
        &self.choices
    }

    /// The weights of those [choices](Self::choices), and 0 for the others.
    pub fn weights(&self) -> &Buffer<f32> {
        &self.weights
    }

    pub(super) fn memories(&self) -> [&std::sync::Arc<crate::buffer::Memory>; 5] {
        [
            &self.counts.memory,
            &self.sources.memory,
            &self.choices.memory,
            &self.weights.memory,
            &self.scratch.memory,
        ]
    }

    /// A call with the arrays that are this routing's.
    pub(super) fn call(&self, kind: Kind, dtype: DType, tokens: usize) -> Call {
        let ((shape, ranks), [routes, arrivals, mask, rank_counts, expert_counts, ..]) =
            (self.made_for, self.parts);
        Call {
            routes,
            arrivals,
            mask,
            expert_counts,
            counts: if kind == Kind::Layout { rank_counts } else { self.counts.address() },
            sources: self.sources.address(),
            choices_output: self.choices.address(),
            weights_output: self.weights.address(),
            ..shape.call(kind, dtype, tokens, ranks)
        }
    }

    /// Where quantised tokens and their scales wait to be sent.
    pub(super) fn quantized(&self) -> (u64, u64) {
        (self.parts[5], self.parts[6])
    }
}
