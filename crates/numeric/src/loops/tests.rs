//! Compares the loops of every instruction set present with the scalar reference.

use super::instruction_set::InstructionSet;
use super::{Reduction, Sink, Source};
use crate::{DType, Op, reference};

const GUARD: u8 = 0xa5;

struct Random(u64);

impl Random {
    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 ^ self.0 >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(32)
    }

    fn below(&mut self, limit: usize) -> usize {
        self.next() as usize % limit
    }

    fn coin(&mut self) -> bool {
        self.below(2) == 0
    }

    /// Floats are mostly near 1, where the order of a sum shows, with zeros and wild values among them.
    fn element(&mut self, dtype: DType) -> u64 {
        let mask = reference::mask(dtype);
        let bits = self.next() & mask;
        let sign = bits & !(mask >> 1);
        match self.below(16) {
            0 => sign,
            1 => sign | mask >> 1,
            2..=4 => bits,
            _ if dtype.is_float() => sign | ((mask >> 2) - (bits & mask >> 4 >> (dtype.size() / 4 * 3))),
            _ => bits | 1,
        }
    }
}

/// Values of one size, between guard bytes.
struct Buffer {
    bytes: Vec<u8>,
    start: usize,
    size: usize,
    count: usize,
}

impl Buffer {
    fn new(values: &[u64], size: usize, random: &mut Random) -> Self {
        let start = 1 + random.below(64);
        let start = if random.coin() { start } else { start.next_multiple_of(16) };
        let mut bytes = vec![GUARD; start];
        values.iter().for_each(|value| bytes.extend(&value.to_le_bytes()[..size]));
        bytes.extend([GUARD; 256]);
        Self { bytes, start, size, count: values.len() }
    }

    fn address(&mut self) -> *mut u8 {
        self.bytes.as_mut_ptr().wrapping_add(self.start)
    }

    fn values(&self) -> Vec<u64> {
        let (before, rest) = self.bytes.split_at(self.start);
        let (data, after) = rest.split_at(self.count * self.size);
        assert!(before.iter().chain(after).all(|&byte| byte == GUARD), "a guard byte was overwritten");
        let read = |bytes: &[u8]| bytes.iter().rfold(0, |value, &byte| value << 8 | u64::from(byte));
        data.chunks(self.size).map(read).collect()
    }
}

fn compare(
    set: InstructionSet,
    reduction: Reduction,
    source_count: usize,
    count: usize,
    random: &mut Random,
) {
    let Reduction { dtype, op, ranks } = reduction;
    let wide = if dtype.accumulator_size() > dtype.size() { DType::F32 } else { dtype };
    let stored_as = |partial| if partial { wide } else { dtype };

    let (mut buffers, mut sources, mut leaves) = (Vec::new(), Vec::new(), Vec::<Vec<u64>>::new());
    for _ in 0..source_count {
        let (partial, scalar) = (random.below(4) == 0, random.element(dtype));
        let values: Vec<u64> = (0..count).map(|_| random.element(stored_as(partial))).collect();
        let leaf = |&value| if partial { value } else { reference::contribution(dtype, op, value, scalar) };
        leaves.push(values.iter().map(leaf).collect());
        let mut buffer = Buffer::new(&values, stored_as(partial).size(), random);
        sources.push(Source { address: buffer.address(), partial, scalar });
        buffers.push(buffer);
    }

    let Source { address, partial, .. } = sources[source_count - 1];
    let mut sinks = vec![Sink { address: address.cast_mut(), partial, streaming: random.coin() }];
    for _ in 0..random.below(4) {
        let partial = random.coin();
        let mut buffer = Buffer::new(&vec![0; count], stored_as(partial).size(), random);
        sinks.push(Sink { address: buffer.address(), partial, streaming: random.coin() });
        buffers.push(buffer);
    }

    // SAFETY: the set is present, and the buffers hold `count` values. Only the first sink is a source.
    unsafe { set.reduce(reduction, &sources, &sinks, count) };

    for (sink, buffer) in sinks.iter().zip(&buffers[source_count - 1..]) {
        for (index, found) in buffer.values().into_iter().enumerate() {
            let total = reference::canonical(dtype, op, 0, source_count, &|source| leaves[source][index]);
            let expected = if sink.partial { total } else { reference::finish(dtype, op, ranks, total) };
            let is_nan = |bits| reference::is_nan(stored_as(sink.partial), bits);
            assert!(
                found == expected || is_nan(found) && is_nan(expected),
                "{set:?} {reduction:?}, {source_count} sources, {sink:?}: \
                 element {index} of {count} is {found:#x}, not {expected:#x}"
            );
        }
    }
}

#[test]
fn every_loop_matches_the_reference() {
    let mut random = Random(1);
    for set in InstructionSet::present() {
        for &dtype in DType::ALL {
            for op in Op::ALL.iter().copied().filter(|op| op.supports(dtype)) {
                for sources in (1..=9).chain([13, 16, 255, 256]) {
                    let counts: &[usize] = if sources < 4 { &[0, 1, 16, 67, 256, 2111] } else { &[3, 331] };
                    for &count in counts {
                        let ranks = [1, 2, 3, 7, 200, 300, 70_000, u32::MAX][random.below(8)];
                        compare(set, Reduction { dtype, op, ranks }, sources, count, &mut random);
                    }
                }
            }
        }
    }
}

#[test]
fn five_floats_are_summed_pairwise() {
    let inputs = [1., 1e8, -1e8, 1., 1f32];
    let sources = inputs.each_ref().map(|input| Source {
        address: (input as *const f32).cast(),
        partial: false,
        scalar: 0,
    });
    let mut sum = 0f32;
    let sink = Sink { address: (&raw mut sum).cast(), partial: false, streaming: false };
    // SAFETY: each address is that of one float.
    unsafe { super::reduce(Reduction { dtype: DType::F32, op: Op::Sum, ranks: 5 }, &sources, &[sink], 1) };
    // From left to right it would be 2.
    assert_eq!(sum, 1.);
}

#[test]
fn a_copy_reaches_every_sink_and_nothing_else() {
    let mut random = Random(2);
    for set in InstructionSet::present() {
        for bytes in (0..300).chain([1000, 4096, 10_007]) {
            let values: Vec<u64> = (0..bytes).map(|_| random.next() & 0xff).collect();
            let mut buffers = vec![Buffer::new(&values, 1, &mut random)];
            for _ in 0..random.below(4) {
                buffers.push(Buffer::new(&vec![0; bytes], 1, &mut random));
            }
            let sinks: Vec<Sink> = buffers
                .iter_mut()
                .map(|buffer| Sink { address: buffer.address(), partial: false, streaming: random.coin() })
                .collect();
            // SAFETY: the set is present, and every buffer holds `bytes` bytes.
            unsafe { set.copy(sinks[0].address, &sinks[random.below(2)..], random.coin(), bytes) };
            assert!(buffers.iter().all(|buffer| buffer.values() == values), "{set:?}, {bytes} bytes");
        }
    }
}
