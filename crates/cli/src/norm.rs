//! An all-reduce that ends in a norm, with its test data. All its buffers lie in one block of memory.

use std::fmt;

use fastrand::Rng;
use unisono::internal::norm::{Norm, Quantized};
use unisono::raw::{Call, RmsNorm};
use unisono::{DType, bf16, f16};

use crate::exercise::{Buffers, Exercise};

const EPSILON: f32 = 1e-5;
const ALIGNMENT: usize = 256;

/// Its buffers, in their order in the block.
const BUFFERS: [&str; 6] = ["input", "output", "residual", "weight", "quantized output", "scales"];

/// It is the same on every rank.
#[derive(Clone, Copy, Debug)]
pub struct NormExercise {
    /// An all-reduce that sums whole rows.
    pub sum: Exercise,
    pub row_len: usize,
    pub weight_bias: f32,
    /// The type of a second output, and whether it has a scale for each row.
    pub quantized: Option<(DType, bool)>,
}

impl NormExercise {
    /// With no bias and no second output. Its count is rounded down to whole rows, but not to none.
    pub fn plain(sum: Exercise, row_len: usize) -> Self {
        let sum = Exercise { count: (sum.count / row_len).max(1) * row_len, repeats: true, ..sum };
        Self { sum, row_len, weight_bias: 0.0, quantized: None }
    }

    pub fn bytes(&self) -> usize {
        self.starts()[BUFFERS.len()]
    }

    /// Where each buffer begins, and where the last one ends.
    fn starts(&self) -> [usize; BUFFERS.len() + 1] {
        let (rows, codes) = (self.sum.bytes(), self.quantized.map_or(0, |_| self.sum.count));
        let lengths =
            [0, rows, rows, rows, self.row_len * self.sum.dtype.size(), codes, 4 * codes / self.row_len];
        let mut end = 0;
        lengths.map(|length| {
            end += length.next_multiple_of(ALIGNMENT);
            end
        })
    }

    /// What the block holds before the call.
    pub fn picture(&self, rank: usize) -> Vec<u8> {
        let [_, _, residual, _, codes, scales, end] = self.starts();
        let (mut picture, mut random) =
            (vec![0xa5; end], Rng::with_seed(self.sum.seed ^ (rank as u64) << 32));
        self.sum.input(rank).inspect(|input| input.fill(&mut picture[..self.sum.bytes()]));
        for element in picture[residual..codes].chunks_exact_mut(self.sum.dtype.size()) {
            let value = 64.0 * (random.f32() - 0.5);
            match self.sum.dtype {
                DType::BF16 => element.copy_from_slice(&bf16::from_f32(value).to_ne_bytes()),
                DType::F16 => element.copy_from_slice(&f16::from_f32(value).to_ne_bytes()),
                _ => element.copy_from_slice(&value.to_ne_bytes()),
            }
        }
        if let Some(scale) = picture[scales..].first_chunk_mut() {
            *scale = 0.15f32.to_ne_bytes();
        }
        picture
    }

    pub fn buffers(&self, block: *mut u8) -> Buffers {
        Buffers { input: block, output: block.wrapping_add(self.starts()[1]) }
    }

    pub fn call(&self, rank: usize, block: *mut u8) -> Call {
        let [_, _, residual, weight, codes, scales, _] = self.starts().map(|start| block.wrapping_add(start));
        let norm = RmsNorm::new(residual, weight, self.row_len, EPSILON).weight_bias(self.weight_bias);
        self.sum.calls(rank, self.buffers(block), None)[0].rms_norm(match self.quantized {
            None => norm,
            Some((dtype, false)) => norm.quantized(codes, dtype, scales.cast()),
            Some((dtype, true)) => norm.quantized_by_row(codes, dtype, scales.cast()),
        })
    }

    /// The buffer and the place of each element that differs from what the host makes of the [picture](Self::picture).
    pub fn wrong(&self, rank: usize, before: &[u8], after: &[u8]) -> Vec<(&'static str, usize)> {
        let mut words = aligned(before);
        let (starts, expected) = (self.starts(), bytemuck::cast_slice_mut::<_, u8>(&mut words));
        self.sum.expected(rank)[0].fill(&mut expected[starts[1]..][..self.sum.bytes()]);
        let block = expected.as_mut_ptr() as u64;
        let [_, output, residual, weight, address, scales, _] = starts.map(|start| block + start as u64);
        let norm = Norm {
            residual,
            weight,
            row_len: self.row_len,
            epsilon: EPSILON.to_bits(),
            weight_bias: self.weight_bias.to_bits(),
            quantized: self.quantized.map(|(dtype, per_row)| Quantized { address, dtype, scales, per_row }),
        };
        // SAFETY: the library has accepted this call, and its buffers lie apart within the picture.
        unsafe { norm.apply(self.sum.dtype, output, self.sum.count) };

        let size = self.sum.dtype.size();
        let buffers = BUFFERS.into_iter().zip([size, size, size, size, 1, 4]).zip(starts.windows(2));
        let differing = buffers.filter(|(_, ends)| expected[ends[0]..ends[1]] != after[ends[0]..ends[1]]);
        let wrong = differing.flat_map(|((name, size), ends)| {
            let pairs = expected[ends[0]..ends[1]].chunks(size).zip(after[ends[0]..].chunks(size));
            pairs
                .enumerate()
                .filter(|(_, (wanted, found))| wanted != found)
                .map(move |(index, _)| (name, index))
        });
        wrong.collect()
    }
}

/// A copy of a picture in which floats are aligned.
fn aligned(picture: &[u8]) -> Vec<u32> {
    let mut words = vec![0; picture.len() / 4];
    bytemuck::cast_slice_mut(&mut words).copy_from_slice(picture);
    words
}

impl fmt::Display for NormExercise {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} rms-norm of rows of {} bias {}", self.sum, self.row_len, self.weight_bias)?;
        self.quantized.iter().try_for_each(|(dtype, per_row)| {
            write!(f, " to {dtype}{}", if *per_row { " by row" } else { "" })
        })
    }
}

#[cfg(test)]
mod tests {
    use unisono::{Communicator, Device, raw};

    use super::*;
    use crate::bench::Sweep;

    #[test]
    fn a_wrong_element_is_found_in_every_buffer() {
        let sum = Sweep::plain(vec![4096]).exercises(1)[0];
        let norm = NormExercise { quantized: Some((DType::F8E4M3, true)), ..NormExercise::plain(sum, 64) };
        let before = norm.picture(0);
        let mut words = aligned(&before);
        let after = bytemuck::cast_slice_mut(&mut words);
        let communicator = Communicator::all(&[Device::Host]).unwrap().remove(0);
        // SAFETY: the block is as long as the exercise needs.
        unsafe { raw::submit(&communicator, &[norm.call(0, after.as_mut_ptr())], &[]) }.unwrap();
        assert_eq!(norm.wrong(0, &before, after), []);
        norm.starts()[..BUFFERS.len()].iter().for_each(|&start| after[start] ^= 1);
        assert_eq!(norm.wrong(0, &before, after), BUFFERS.map(|name| (name, 0)));
    }
}
