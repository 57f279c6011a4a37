//! Reduces the patterns in many orders, and with ranks left out, to show that they keep their promises.

use std::collections::HashSet;

use super::random::draw;
use super::values::bits_of;
use super::{Mismatch, Pattern, Values, Verdict};
use crate::{DType, Op, Reduction, Sink, Source, reference};

fn reductions() -> impl Iterator<Item = (DType, Op)> {
    let pairs = DType::ALL.iter().copied().flat_map(|dtype| Op::ALL.iter().map(move |&op| (dtype, op)));
    pairs.filter(|&(dtype, op)| op.supports(dtype))
}

fn bytes(values: Values, count: usize) -> Vec<u8> {
    let mut buffer = vec![0; count * values.dtype().size()];
    values.fill(&mut buffer);
    buffer
}

fn elements(values: Values, count: usize) -> Vec<u64> {
    bytes(values, count).chunks(values.dtype().size()).map(bits_of).collect()
}

/// For each of `count` elements from `first` on, every rank's accumulator.
fn contributions(pattern: Pattern, first: u64, count: usize) -> Vec<Vec<u64>> {
    let mut columns = vec![Vec::new(); count];
    for rank in 0..pattern.ranks as usize {
        let scalar = pattern.scalar(rank);
        for (column, element) in columns.iter_mut().zip(elements(pattern.input(rank).skip(first), count)) {
            column.push(reference::contribution(pattern.dtype, pattern.op, element, scalar));
        }
    }
    columns
}

#[test]
fn exact_results_hold_in_any_order_with_rounding_at_every_hop() {
    for (dtype, op) in reductions() {
        for ranks in (1..=17).chain([31, 32, 33, 63, 64, 65, 100, 128, 255, 256, 257, 512, 521]) {
            let pattern = Pattern::exact(dtype, op, ranks, ranks as u64);
            let (first, count) = (draw(1, ranks as u64) >> 24, 24 + 1000 / ranks);
            let round = |value| reference::widen(dtype, reference::narrow(dtype, value));
            let hop = |left, right| round(reference::combine(dtype, op, left, right));
            let chain = |column: &[u64]| column.iter().copied().map(round).reduce(hop).unwrap();
            let expected = elements(pattern.reduced().skip(first), count);
            for (mut column, expected) in contributions(pattern, first, count).into_iter().zip(expected) {
                let canonical = reference::canonical(dtype, op, 0, ranks, &|rank| column[rank]);
                let ring = chain(&column);
                column.sort_by_key(|&value| draw(value, 0));
                let shuffled = chain(&column);
                // Sorted by their bits, values of one sign come together and partial results grow most.
                column.sort_unstable();
                let ascending = chain(&column);
                column.sort_unstable_by_key(|&value| !value << (65 - 8 * dtype.accumulator_size()));
                let largest_first = chain(&column);
                let totals = [canonical, ring, shuffled, ascending, largest_first];
                let results = totals.map(|total| reference::finish(dtype, op, ranks as u32, total));
                assert_eq!(results, [expected; 5], "{pattern:?}");
            }
        }
    }
}

/// A run of elements, and how many of them the documentation says that a missing rank changes.
fn promise(dtype: DType, op: Op, ranks: usize) -> (usize, usize) {
    let in_turns = |active: usize| if ranks <= active { (32, 32) } else { (ranks.div_ceil(active), 1) };
    let active_in_sum = match dtype.with_fp8(false) {
        DType::F8E5M2 => 2,
        DType::F8E4M3 => 4,
        DType::BF16 => 64,
        DType::F16 => 512,
        _ => ranks,
    };
    let largest_integer = reference::mask(dtype) >> u32::from(dtype.is_signed());
    match op {
        Op::Min | Op::Max => (ranks, 1),
        Op::And | Op::Or => in_turns(4 * dtype.size()),
        Op::Product if dtype.is_float() => (128, 40),
        Op::Average if dtype.is_float() => (8 * ranks.div_ceil(active_in_sum), 4),
        _ if dtype.is_float() => in_turns(active_in_sum),
        Op::Average if ranks as u64 > largest_integer => (1, 0),
        Op::Average => (64, 24),
        _ => (64, 58),
    }
}

#[test]
fn leaving_out_any_rank_is_noticed() {
    for (dtype, op) in reductions() {
        for ranks in [2, 3, 5, 8, 16, 65, 521] {
            let pattern = Pattern::exact(dtype, op, ranks, 7);
            let (count, promised) = promise(dtype, op, ranks);
            let combine = |left: Option<u64>, right: Option<u64>| {
                left.into_iter().chain(right).reduce(|left, right| reference::combine(dtype, op, left, right))
            };
            let mut changed = vec![0; ranks];
            let expected = elements(pattern.reduced().skip(1001), count);
            for (column, expected) in contributions(pattern, 1001, count).into_iter().zip(expected) {
                let mut after = vec![None; ranks];
                for rank in (1..ranks).rev() {
                    after[rank - 1] = combine(Some(column[rank]), after[rank]);
                }
                let mut before = None;
                for rank in 0..ranks {
                    let others = combine(before, after[rank]).unwrap();
                    changed[rank] +=
                        usize::from(reference::finish(dtype, op, ranks as u32, others) != expected);
                    before = combine(before, Some(column[rank]));
                }
            }
            let least = *changed.iter().min().unwrap();
            assert!(least >= promised, "{pattern:?}: only {least} of {count} elements changed");
        }
    }
}

#[test]
fn exact_results_and_inputs_vary() {
    for (dtype, op) in reductions() {
        let pattern = Pattern::exact(dtype, op, 4, 3);
        let results: HashSet<u64> = elements(pattern.reduced(), 1000).into_iter().collect();
        assert!(results.len() >= 20, "{pattern:?} has {} results", results.len());
        let inputs: HashSet<_> = (0..4).map(|rank| bytes(pattern.input(rank), 100)).collect();
        assert_eq!(inputs.len(), 4, "{pattern:?}");
        assert_ne!(bytes(pattern.reduced(), 100), bytes(Pattern::exact(dtype, op, 4, 4).reduced(), 100));
    }
}

#[test]
fn arbitrary_results_equal_the_vector_loops() {
    for (dtype, op) in reductions() {
        for ranks in [2, 3, 5, 8, 13, 100] {
            let (pattern, count) = (Pattern::arbitrary(dtype, op, ranks, 5), 500);
            let inputs: Vec<_> = (0..ranks).map(|rank| bytes(pattern.input(rank), count)).collect();
            let source = |rank: usize| Source {
                address: inputs[rank].as_ptr(),
                partial: false,
                scalar: pattern.scalar(rank),
            };
            let sources: Vec<_> = (0..ranks).map(source).collect();
            let mut output = vec![0; count * dtype.size()];
            let sink = Sink { address: output.as_mut_ptr(), partial: false, streaming: false };
            // SAFETY: every buffer holds `count` elements, and none overlap.
            unsafe { crate::reduce(Reduction { dtype, op, ranks: ranks as u32 }, &sources, &[sink], count) };
            assert_eq!(pattern.reduced().check(&output), Verdict::default(), "{pattern:?}");
        }
    }
}

#[test]
fn arbitrary_sums_show_a_wrong_order() {
    // A few e4m3 values always add up exactly in float32.
    for dtype in [DType::F16, DType::BF16, DType::F32, DType::F64, DType::F8E5M2] {
        for ranks in [3, 4, 8] {
            let pattern = Pattern::arbitrary(dtype, Op::Sum, ranks, 9);
            let mut output = Vec::new();
            for column in contributions(pattern, 0, 1000) {
                let backwards =
                    column.into_iter().rev().reduce(|a, b| reference::combine(dtype, Op::Sum, a, b));
                output.extend(&reference::narrow(dtype, backwards.unwrap()).to_le_bytes()[..dtype.size()]);
            }
            let wrong = pattern.reduced().check(&output).wrong;
            assert!(wrong >= 30, "{pattern:?}: {wrong} wrong");
        }
    }
}

#[test]
fn arbitrary_inputs_have_every_kind_of_float() {
    let inputs = elements(Pattern::arbitrary(DType::F32, Op::Sum, 2, 1).input(1), 2000);
    let kind = |bits: u64| (bits >> 31, format!("{:?}", f32::from_bits(bits as u32).classify()));
    assert_eq!(inputs.into_iter().map(kind).collect::<HashSet<_>>().len(), 2 * 5);
}

#[test]
fn one_rank_keeps_its_bits_and_only_a_reduction_excuses_another_nan() {
    let flip_nans = |values| -> Vec<u8> {
        let flip = |bits| if reference::is_nan(DType::F8E5M2, bits) { bits ^ 0x80 } else { bits };
        elements(values, 1000).into_iter().map(|bits| flip(bits) as u8).collect()
    };
    let alone = Pattern::arbitrary(DType::F8E5M2, Op::Sum, 1, 1);
    assert_eq!(alone.reduced().check(&bytes(alone.input(0), 1000)).wrong, 0);
    assert_ne!(alone.reduced().check(&flip_nans(alone.reduced())).wrong, 0);
    let pair = Pattern::arbitrary(DType::F8E5M2, Op::Sum, 2, 1).reduced();
    assert_eq!(pair.check(&flip_nans(pair)).wrong, 0);
}

#[test]
fn a_check_counts_wrong_elements_and_names_the_first() {
    let pattern = Pattern::bits(DType::U16, 1);
    let whole = elements(pattern.input(700), 1010);
    let values = pattern.input(700).skip(3).skip(7);
    let mut buffer = bytes(values, 1000);
    assert_eq!(values.check(&buffer), Verdict::default());
    assert!(pattern.input(701).skip(10).check(&buffer).wrong > 990);
    buffer[2 * 300 + 1] ^= 1;
    buffer[2 * 999] ^= 1;
    let first = Some(Mismatch { index: 300, expected: whole[310], found: whole[310] ^ 0x100 });
    assert_eq!(values.check(&buffer), Verdict { wrong: 2, first });
}

#[test]
#[should_panic = "3 bytes are not a whole number of float16 elements"]
fn a_buffer_that_ends_within_an_element_is_refused() {
    Pattern::bits(DType::F16, 1).input(0).fill(&mut [0; 3]);
}
