//! Cuts a range of elements into a ragged head, whole blocks and a ragged tail.

use std::ops::Range;

use super::Sink;

pub(super) const CACHE_LINE: usize = 64;

/// Under this many blocks, a ragged head costs more than stores that straddle cache lines.
const BLOCKS_WORTH_ALIGNING: usize = 8;

/// Covers `0..count` with calls to `ragged` and `whole`, and then fences any streaming stores.
///
/// `whole` gets a multiple of `block` elements, which is a power of two. The head brings one sink, a streaming
/// one if there is one, to the start of a cache line; `stride` gives a sink's bytes per element.
#[inline(always)]
pub(super) fn cover(
    count: usize,
    block: usize,
    sinks: &[Sink],
    stride: impl Fn(&Sink) -> usize,
    ragged: impl Fn(Range<usize>),
    whole: impl Fn(Range<usize>),
) {
    if count < block {
        return ragged(0..count);
    }
    let streaming = sinks.iter().find(|sink| sink.streaming);
    let aligned = streaming.or(sinks.first().filter(|_| count >= BLOCKS_WORTH_ALIGNING * block));
    let head = aligned.map_or(0, |sink| {
        count.min((sink.address.addr().wrapping_neg() % CACHE_LINE) >> stride(sink).trailing_zeros())
    });
    let tail = count - ((count - head) & (block - 1));
    if head > 0 {
        ragged(0..head);
    }
    whole(head..tail);
    if tail < count {
        ragged(tail..count);
    }
    #[cfg(target_arch = "x86_64")]
    if streaming.is_some() {
        super::x86::fence_streams();
    }
}
