//! What the experts' kernels and their host share.
#![allow(missing_docs, reason = "the names of most fields and variants say all")]

use crate::declare::shared;
use crate::one_sided::layout::Pe;

shared! {
    type Constant = usize;
    const MOST_RANKS = 256;
    const MOST_EXPERTS = 4096;
    const MOST_CHOICES = 16;
    const MOST_BLOCKS = 128;
    /// Successive rounds take these parts of the staging in turn.
    const AREAS = 4;
    /// So many elements share an fp8 scale.
    const SCALED_ELEMENTS = 128;
    const THREADS = 512;
    const PREPARE_THREADS = 128;
    ---
    /// What all ranks must agree on.
    struct Signature {
        kind: u32,
        /// Whether each local expert has a bin of rows. If not, the rank has one.
        by_expert: u32,
        experts: u32,
        top_k: u32,
        hidden: u32,
        dtype: u32,
        /// The 4-byte words that travel beside a row: scales in a dispatch, and weights in a combine.
        side_words: u32,
        /// The call's, if it is by expert. A caller leaves it out.
        most_tokens: u32,
        /// A caller gives the most that it wants, or 0 for the default.
        blocks: u32,
        padding: u32,
    }

    /// A call on plain addresses. A field that its kind has no use for is 0.
    struct Call {
        signature: Signature,
        /// This rank's.
        tokens: u32,
        /// The tokens of each rank that `arrivals` has room for.
        most_tokens: u32,
        /// The rows of each bin.
        capacity: u32,
        scaling: u32,
        input: u64,
        output: u64,
        /// By row, except that a dispatch by expert writes them by bin, then by word, and then by row.
        side_input: u64,
        side_output: u64,
        /// An i64 and a float for each token and choice. A dispatch by rank also writes them for each row.
        choices: u64,
        choices_output: u64,
        weights: u64,
        weights_output: u64,
        /// A byte for each token and rank.
        mask: u64,
        /// A u32 for each expert.
        expert_counts: u64,
        /// A u32 for each bin, or in a layout for each rank.
        counts: u64,
        /// For each bin and source, 64 bits: its first row above its count.
        ranges: u64,
        /// A u32 for each row: its token's number on its source.
        sources: u64,
        /// 64-bit words: the tokens for each bin of each rank, and then the tokens' places.
        routes: u64,
        /// 64-bit words: the dispatch's number, each rank's tokens, and then those tokens' rows here.
        arrivals: u64,
        biases: [u64; 2],
    }

    struct Geometry {
        /// On each rank.
        bins: u32,
        /// The most rows that a token has on one rank, and on all.
        depth: u32,
        columns: u32,
        /// The tokens of each rank that a channel moves in a round.
        batch: u32,
        row_bytes: u32,
        slot_bytes: u32,
        /// Where the first area is, from the state.
        areas: u64,
        area_bytes: u64,
        channel_bytes: u64,
        /// One source's part of a channel, and where its lists lie. The counts come first.
        message_bytes: u64,
        places: u64,
        choices: u64,
        weights: u64,
        slots: u64,
    }

    /// The start of the symmetric memory. A header for each area, channel and source follows.
    struct State {
        sequence: u64,
        /// The blocks of the running launch. Those that left after a failure count in the upper half too.
        entered: u64,
        left: u64,
        padding: [u64; 13],
    }

    /// All but its signal are written only in a call's first round.
    struct Header {
        signature: Signature,
        /// The number of the dispatch whose routes the call follows, or 0.
        dispatch: u64,
        tokens: u64,
        sequence: u64,
    }

    struct Finding {
        fault: u64,
        /// A token, a bin or a rank. Where calls differ, the upper half counts the ranks that differ from this one.
        subject: u64,
        seen: u64,
        limit: u64,
        ours: Signature,
        theirs: Signature,
    }

    /// Host memory through which kernels report.
    struct Status {
        finding: Finding,
        /// While a kernel has long been waiting for a rank: the round's number above 8 bits of the call's kind.
        awaited: [u64; MOST_RANKS],
    }

    struct Launch {
        pe: Pe,
        call: Call,
        geometry: Geometry,
        state: u64,
        status: u64,
        hold: u64,
        sends: u32,
        receives: u32,
        /// If it only receives, how many rounds have been sent from its own on.
        rounds_ago: u64,
    }
    ---
    enum Kind {
        /// From `choices` to `mask`, `counts` and `expert_counts`.
        Layout,
        /// From `choices` or `mask` to `routes`.
        Route,
        /// From bfloat16 to fp8 and its scales.
        Quantize,
        /// Gives the host each rank's tokens, and its counts for all ranks and for this rank's experts.
        Count,
        Dispatch,
        /// A dispatch that follows the routes of an earlier one, and leaves `arrivals` as it is.
        Repeat,
        Combine,
    }

    /// How the scale of 128 elements follows from their largest magnitude, which counts as at least 10⁻⁴.
    enum Scaling {
        /// A float32: that magnitude over 448.
        Exact,
        /// The same, rounded up to a power of two.
        PowerOfTwo,
        /// The biased exponent of that power, in one byte (UE8M0).
        Exponent,
    }

    enum Fault { None, CallsDiffer, NoSuchExpert, TooManyRows, TooManyTokens, }
}

/// The text of `experts/layout.h`.
pub(super) fn header() -> String {
    format!(
        "#pragma once\n#include \"unisono/arch/shmem.h\"\nnamespace unisono::experts {{\nusing shmem::Pe;\n{}\n}}\n",
        declarations()
    )
}
