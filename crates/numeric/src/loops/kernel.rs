//! The one reduction loop and the one copy loop, for any register, type and operator.
//!
//! Both work in blocks of a few registers. A block is read from every source before it is written to any
//! sink, so a sink may be a source, and memory is crossed once however many there are.

use std::mem::MaybeUninit;
use std::ops::Range;

use super::arithmetic::{Accumulator, Multiply, Operator};
use super::codec::Codec;
use super::schedule::CACHE_LINE;
use super::vector::Vector;
#[cfg(target_arch = "x86_64")]
use super::x86;
use super::{MAX_SOURCES, Reduction, Sink, Source};
use crate::{Op, prefetch};

/// The registers in a whole block. Anything shorter moves in ragged blocks of one register.
pub(super) const WHOLE: usize = 4;
pub(super) const RAGGED: usize = 1;

/// The processor's own prefetching stops at the end of each page, so long loops ask for lines this far ahead.
const BYTES_AHEAD: usize = 2048;

/// Reduces the elements in `range`, in blocks of `N` registers.
///
/// # Safety
///
/// As for [`super::reduce`], with 1 to [`MAX_SOURCES`] sources. If `N` is [`WHOLE`], the range must be a
/// number of whole blocks, and streaming stores must be fenced afterwards.
#[inline(always)]
pub(super) unsafe fn reduce<V: Vector, C: Codec, O: Operator, const N: usize>(
    reduction: Reduction,
    sources: &[Source],
    sinks: &[Sink],
    mut range: Range<usize>,
) {
    let full = V::BYTES / size_of::<C::Accumulator>();
    while range.start < range.end {
        let lanes = if N == WHOLE { full } else { full.min(range.len()) };
        if N == WHOLE && range.len() * size_of::<C>() > BYTES_AHEAD {
            for source in sources {
                let offset = range.start * stride::<C>(source.partial);
                lines_ahead(source.address, offset, N * full * size_of::<C>())
                    .for_each(prefetch::for_reading);
            }
        }
        // SAFETY: the block lies within the range, which the caller vouches for.
        unsafe { reduce_block::<V, C, O, N>(reduction, sources, sinks, range.start, lanes) };
        range.start += N * full;
    }
}

/// Copies the bytes in `range`, in blocks of `N` registers. If it `claims`, it also asks ahead for the lines that
/// it will store to through the cache.
///
/// # Safety
///
/// As for [`super::copy`], and for `N` as in [`reduce`].
#[inline(always)]
pub(super) unsafe fn copy<V: Vector, const N: usize>(
    source: *const u8,
    sinks: &[Sink],
    claims: bool,
    mut range: Range<usize>,
) {
    while range.start < range.end {
        let bytes = if N == WHOLE { V::BYTES } else { V::BYTES.min(range.len()) };
        if N == WHOLE && range.len() > BYTES_AHEAD {
            lines_ahead(source, range.start, N * bytes).for_each(prefetch::for_reading);
            for sink in sinks.iter().filter(|sink| claims && !sink.streaming) {
                lines_ahead(sink.address, range.start, N * bytes).for_each(prefetch::for_writing);
            }
        }
        // SAFETY: the block lies within the range, which the caller vouches for.
        let block = unsafe { read::<V, N>(source.add(range.start), bytes) };
        for sink in sinks.iter().filter(|sink| sink.address.cast_const() != source) {
            // SAFETY: as above.
            unsafe { write(block, sink, range.start, bytes) };
        }
        range.start += N * V::BYTES;
    }
}

#[inline(always)]
fn lines_ahead(base: *const u8, offset: usize, bytes: usize) -> impl Iterator<Item = *const u8> {
    (0..bytes.div_ceil(CACHE_LINE))
        .map(move |line| base.wrapping_add(offset + BYTES_AHEAD + line * CACHE_LINE))
}

/// The bytes from one element, or accumulator, to the next.
#[inline(always)]
fn stride<C: Codec>(partial: bool) -> usize {
    if partial { size_of::<C::Accumulator>() } else { size_of::<C>() }
}

/// Reduces `N` registers of `lanes` elements each, from element `first` on.
#[inline(always)]
unsafe fn reduce_block<V: Vector, C: Codec, O: Operator, const N: usize>(
    reduction: Reduction,
    sources: &[Source],
    sinks: &[Sink],
    first: usize,
    lanes: usize,
) {
    let scaled = O::SCALES && reduction.op == Op::PreMulSum;
    let averaged = O::SCALES && reduction.op == Op::Average;
    // SAFETY: the caller vouches for this block of every source and sink.
    unsafe {
        let total = fold::<V, C, O, N>(sources, scaled, first, lanes);
        let mut finished = total;
        if averaged {
            for vector in &mut finished {
                *vector = vector.map(|sum: C::Accumulator| sum.shared_among(reduction.ranks));
            }
        }
        for vector in &mut finished {
            *vector = C::narrow(*vector);
        }
        for sink in sinks {
            if sink.partial && (averaged || C::PACKING > 1) {
                write(total, sink, first * stride::<C>(true), lanes * stride::<C>(true));
            } else {
                write(finished, sink, first * stride::<C>(false), lanes * stride::<C>(false));
            }
        }
    }
}

/// Combines one block of every source in the canonical order.
///
/// Finished subtrees wait on a stack, like the carries of a binary counter of pairs.
#[inline(always)]
unsafe fn fold<V: Vector, C: Codec, O: Operator, const N: usize>(
    sources: &[Source],
    scaled: bool,
    first: usize,
    lanes: usize,
) -> [V; N] {
    let mut waiting = [const { MaybeUninit::<[V; N]>::uninit() }; MAX_SOURCES.ilog2() as usize];
    let (mut depth, mut taken) = (0, 0);
    // SAFETY: the caller vouches for the block. There is a source at `taken` whenever the loop begins.
    // The stack holds one written entry for each set bit in the number of pairs taken, which is under `MAX_SOURCES`.
    unsafe {
        loop {
            let mut total = contribution::<V, C, N>(sources.get_unchecked(taken), scaled, first, lanes);
            if let Some(neighbour) = sources.get(taken + 1) {
                total =
                    combine::<V, C, O, N>(total, contribution::<V, C, N>(neighbour, scaled, first, lanes));
            }
            if sources.len() <= 2 {
                return total;
            }
            taken += 2;
            let last = taken >= sources.len();
            let keep = if last { 0 } else { depth - (taken / 2).trailing_zeros() as usize };
            while depth > keep {
                depth -= 1;
                total = combine::<V, C, O, N>(waiting.get_unchecked(depth).assume_init(), total);
            }
            if last {
                return total;
            }
            waiting.get_unchecked_mut(depth).write(total);
            depth += 1;
        }
    }
}

#[inline(always)]
fn combine<V: Vector, C: Codec, O: Operator, const N: usize>(mut left: [V; N], right: [V; N]) -> [V; N] {
    for index in 0..N {
        left[index] = O::apply::<V, C::Accumulator>(left[index], right[index]);
    }
    left
}

/// One block of a source, as accumulators.
#[inline(always)]
unsafe fn contribution<V: Vector, C: Codec, const N: usize>(
    source: &Source,
    scaled: bool,
    first: usize,
    lanes: usize,
) -> [V; N] {
    if C::PACKING > 1 && source.partial {
        // SAFETY: the caller vouches for this block of accumulators.
        return unsafe { read(source.address.add(first * stride::<C>(true)), lanes * stride::<C>(true)) };
    }
    // SAFETY: the caller vouches for this block of elements.
    let mut block: [V; N] =
        unsafe { read(source.address.add(first * size_of::<C>()), lanes * size_of::<C>()) };
    for vector in &mut block {
        *vector = C::widen(*vector);
    }
    if scaled && !source.partial {
        let scalar: C = bytemuck::pod_read_unaligned(&source.scalar.to_le_bytes()[..size_of::<C>()]);
        block = combine::<V, C, Multiply, N>(block, [C::widen(V::zeroed().map(|_: C| scalar)); N]);
    }
    block
}

/// Reads `bytes` bytes into each of `N` registers.
#[inline(always)]
unsafe fn read<V: Vector, const N: usize>(address: *const u8, bytes: usize) -> [V; N] {
    let mut block = [V::zeroed(); N];
    for (index, vector) in block.iter_mut().enumerate() {
        // SAFETY: the caller vouches for `N * bytes` bytes.
        *vector = unsafe {
            if N == WHOLE {
                V::load(address.add(index * bytes), bytes)
            } else {
                V::load_ragged(address, bytes)
            }
        };
    }
    block
}

/// Writes `bytes` bytes from each of `N` registers.
#[inline(always)]
unsafe fn write<V: Vector, const N: usize>(block: [V; N], sink: &Sink, offset: usize, bytes: usize) {
    // SAFETY: the caller vouches for `N * bytes` bytes. A whole block is a multiple of the streaming unit,
    // and the caller fences afterwards.
    unsafe {
        let address = sink.address.add(offset);
        if N != WHOLE {
            return block[0].store_ragged(address, bytes);
        }
        if sink.streaming && bytes == V::BYTES && address.addr().is_multiple_of(V::BYTES) {
            for (index, vector) in block.iter().enumerate() {
                vector.stream(address.add(index * bytes));
            }
            return;
        }
        #[cfg(target_arch = "x86_64")]
        if sink.streaming && address.addr().is_multiple_of(x86::STREAM_UNIT) {
            let mut packed = MaybeUninit::<[V; N]>::uninit();
            store_all(block, packed.as_mut_ptr().cast(), bytes);
            // Seeing through this, the compiler would split the whole loop's registers into units.
            let packed = std::hint::black_box(&packed);
            return x86::stream(packed.as_ptr().cast(), address, N * bytes);
        }
        store_all(block, address, bytes);
    }
}

#[inline(always)]
unsafe fn store_all<V: Vector, const N: usize>(block: [V; N], address: *mut u8, bytes: usize) {
    for (index, vector) in block.iter().enumerate() {
        // SAFETY: the caller vouches for `N * bytes` bytes.
        unsafe { vector.store(address.add(index * bytes), bytes) };
    }
}
