//! Where a call's rounds lie in the staging.
//!
//! The staging has four *areas*, which successive rounds take in turn, and each channel has a part of each. A rank
//! sends round n + 2 only when it has received round n. Every round has a signal from every rank, so whoever has
//! received round n + 2 knows that all ranks are done with round n, and may send round n + 4 to the same area.

use bytemuck::Zeroable;
use unisono_numeric::DType;

use super::layout::{
    AREAS, Call, Geometry, Header, Kind, MOST_BLOCKS, MOST_CHOICES, MOST_EXPERTS, Signature, State,
};

/// By rank, the channels together move this many tokens in a round, if there is room.
const ROUND_TOKENS: usize = 512;
const LINE: usize = 128;

impl Signature {
    /// Its kind.
    pub fn kind(&self) -> Kind {
        Kind::numbered(self.kind).expect("a call has a kind")
    }

    /// Its rows' element type.
    pub fn dtype(&self) -> DType {
        DType::ALL[self.dtype as usize]
    }

    /// The choices and weights that a dispatch delivers with each row.
    pub fn carried(&self) -> usize {
        if self.by_expert != 0 { 0 } else { self.top_k as usize }
    }
}

impl Call {
    /// One whose other fields are 0.
    pub fn new(kind: Kind) -> Self {
        Self { signature: Signature { kind: kind as u32, ..Signature::zeroed() }, ..Self::zeroed() }
    }

    /// The lengths of `routes` and of `arrivals`, in words.
    pub fn handle_words(&self, ranks: usize) -> [usize; 2] {
        let Geometry { bins, depth, columns, .. } = Geometry::of_rows(&self.signature, ranks);
        [
            ranks * bins as usize + self.tokens as usize * columns as usize,
            1 + ranks + ranks * self.most_tokens as usize * depth as usize,
        ]
    }
}

impl Geometry {
    /// The bytes of the state and the headers, which precede the staging.
    pub fn reserved(ranks: usize) -> usize {
        size_of::<State>() + AREAS * MOST_BLOCKS * ranks * size_of::<Header>()
    }

    /// Staging in which any call moves `tokens` rows from each rank in one round, on any number of channels.
    ///
    /// `top_k` is that of calls by expert, or 0 if there are none.
    pub fn staging_for(
        ranks: usize,
        (experts, top_k): (usize, usize),
        tokens: usize,
        row_bytes: usize,
    ) -> usize {
        let tokens = if top_k == 0 { tokens.min(ROUND_TOKENS) } else { tokens };
        // Scales take at most a 32nd of a row, and the lists 28 bytes for each choice.
        let slot = (row_bytes + row_bytes / 32 + 4 * MOST_CHOICES).next_multiple_of(LINE) + 28 * MOST_CHOICES;
        let channels = tokens.clamp(1, MOST_BLOCKS);
        let channel = 8 * experts.max(ranks) + 2 * LINE * ranks;
        let rows = (tokens + channels).saturating_mul(ranks.max(top_k) * slot);
        rows.saturating_add(channels * channel).saturating_mul(AREAS)
    }

    /// The least staging: that in which the ranks can count their tokens.
    pub fn least_staging(ranks: usize) -> usize {
        AREAS * (8 * ranks * ranks + 4 * MOST_EXPERTS + 2 * LINE * ranks)
    }

    /// The part that does not depend on the staging.
    pub fn of_rows(signature: &Signature, ranks: usize) -> Self {
        let (bins, depth, columns) = match signature.by_expert {
            0 => (1, 1, ranks as u32),
            _ => (signature.experts / ranks as u32, signature.top_k, signature.top_k),
        };
        let row_bytes = signature.hidden * signature.dtype().size() as u32;
        let slot_bytes = (row_bytes + 4 * signature.side_words).next_multiple_of(LINE as u32);
        Self { bins, depth, columns, row_bytes, slot_bytes, ..Self::zeroed() }
    }

    /// Lowers the signature's blocks to as many as have work and room. The error is the staging that one would need.
    pub fn new(signature: &mut Signature, ranks: usize, staging: usize) -> Result<Self, usize> {
        let (area_bytes, rows) = (staging / AREAS / LINE * LINE, Self::of_rows(signature, ranks));
        let wanted =
            if signature.by_expert != 0 { signature.most_tokens.max(1) as usize } else { ROUND_TOKENS };
        let bytes = |batch| rows.with_batch(signature, ranks, batch).channel_bytes.max(1) as usize;
        let blocks = (signature.blocks as usize).min(wanted).min(area_bytes / bytes(1));
        if blocks == 0 {
            return Err(AREAS * bytes(1));
        }
        let (mut fits, mut beyond) = (1, wanted.div_ceil(blocks) + 1);
        while fits + 1 < beyond {
            let middle = fits.midpoint(beyond);
            *if bytes(middle) <= area_bytes / blocks { &mut fits } else { &mut beyond } = middle;
        }
        signature.blocks = blocks as u32;
        let (areas, area_bytes) = (Self::reserved(ranks) as u64, area_bytes as u64);
        Ok(Self { areas, area_bytes, ..rows.with_batch(signature, ranks, fits) })
    }

    fn with_batch(self, signature: &Signature, ranks: usize, batch: usize) -> Self {
        let (ranks, tokens, carried) = (ranks as u64, batch as u64, signature.carried() as u64);
        let places = 8 * u64::from(self.bins);
        let choices = places + 8 * tokens * u64::from(self.depth);
        let weights = choices + 8 * tokens * carried;
        let slots = (weights + 4 * tokens * carried).next_multiple_of(LINE as u64);
        let rows = tokens * u64::from(self.slot_bytes);
        let message_bytes = match signature.kind() {
            Kind::Count => {
                (8 * ranks + 4 * u64::from(signature.experts) / ranks).next_multiple_of(LINE as u64)
            }
            _ => slots + rows,
        };
        let channel_bytes = match signature.kind() {
            Kind::Combine => rows * u64::from(self.columns),
            _ => ranks * message_bytes,
        };
        Self { batch: batch as u32, channel_bytes, message_bytes, places, choices, weights, slots, ..self }
    }
}
