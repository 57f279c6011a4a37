//! One sequence of a pattern: writes it to a buffer, or compares a buffer with it.

use super::pattern::Kind;
use super::recipe::Recipe;
use super::{KernelArgs, Pattern, arbitrary};
use crate::{DType, reference};

/// An endless sequence of elements: one rank's input, or the result of a reduction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Values {
    pattern: Pattern,
    /// Whose input this is; none for the result.
    rank: Option<u32>,
    first: u64,
}

/// What [`Values::check`] found.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Verdict {
    /// How many elements are wrong.
    pub wrong: u64,
    /// The first of them.
    pub first: Option<Mismatch>,
}

/// One wrong element.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mismatch {
    /// Its place in the checked buffer, in elements.
    pub index: u64,
    /// The bits that it should have.
    pub expected: u64,
    /// The bits that it has.
    pub found: u64,
}

impl Values {
    pub(super) fn new(pattern: Pattern, rank: Option<u32>) -> Self {
        Self { pattern, rank, first: 0 }
    }

    /// The same sequence without its first `elements`.
    #[must_use]
    pub fn skip(self, elements: u64) -> Self {
        Self { first: self.first.wrapping_add(elements), ..self }
    }

    /// The type of the elements.
    pub fn dtype(self) -> DType {
        self.pattern.dtype
    }

    /// Writes the start of the sequence to `buffer`, which needs no alignment.
    ///
    /// # Panics
    ///
    /// If the buffer does not hold a whole number of elements.
    pub fn fill(self, buffer: &mut [u8]) {
        self.generate(buffer.len(), |offset, bytes| buffer[offset..][..bytes.len()].copy_from_slice(bytes));
    }

    /// Compares `buffer`, which needs no alignment, with the start of the sequence, bit for bit.
    ///
    /// # Panics
    ///
    /// If the buffer does not hold a whole number of elements.
    pub fn check(self, buffer: &[u8]) -> Verdict {
        let (dtype, size) = (self.dtype(), self.dtype().size());
        let nans_match = self.pattern.kind == Kind::Arbitrary && self.rank.is_none();
        let mut verdict = Verdict::default();
        self.generate(buffer.len(), |offset, expected| {
            let found = &buffer[offset..][..expected.len()];
            if found == expected {
                return;
            }
            let pairs = expected.chunks(size).map(bits_of).zip(found.chunks(size).map(bits_of));
            for (index, (expected, found)) in ((offset / size) as u64..).zip(pairs) {
                let excused =
                    nans_match && reference::is_nan(dtype, expected) && reference::is_nan(dtype, found);
                if found != expected && !excused {
                    verdict.wrong += 1;
                    verdict.first.get_or_insert(Mismatch { index, expected, found });
                }
            }
        });
        verdict
    }

    /// The arguments with which the kernels fill or check `count` aligned elements at `address`; none for
    /// arbitrary floats, which only the host makes.
    ///
    /// `result` is the address of two 64-bit words that start as 0 and `u64::MAX`. The check adds the number
    /// of wrong elements to the first, and lowers the second to the first wrong index.
    #[doc(hidden)]
    pub fn kernel_args(self, address: u64, count: u64, result: u64) -> Option<KernelArgs> {
        let recipe = (self.pattern.kind != Kind::Arbitrary).then(|| Recipe::new(self.pattern, self.rank))?;
        Some(KernelArgs { recipe, first: self.first, address, count, result })
    }

    /// Hands `visit` the first `length` bytes of the sequence, a batch at a time, with each batch's offset.
    fn generate(self, length: usize, mut visit: impl FnMut(usize, &[u8])) {
        const BATCH: usize = 256;
        let (dtype, size) = (self.dtype(), self.dtype().size());
        assert!(length.is_multiple_of(size), "{length} bytes are not a whole number of {dtype} elements");
        let recipe = Recipe::new(self.pattern, self.rank);
        let (mut elements, mut bytes) = ([0; BATCH], [0; BATCH * 8]);
        for offset in (0..length).step_by(BATCH * size) {
            let elements = &mut elements[..BATCH.min((length - offset) / size)];
            let first = self.first.wrapping_add((offset / size) as u64);
            match self.pattern.kind {
                Kind::Arbitrary => arbitrary::generate(self.pattern, self.rank, first, elements),
                Kind::Exact | Kind::Bits => recipe.generate(first, elements),
            }
            match size {
                1 => pack::<1>(elements, &mut bytes),
                2 => pack::<2>(elements, &mut bytes),
                4 => pack::<4>(elements, &mut bytes),
                _ => pack::<8>(elements, &mut bytes),
            }
            visit(offset, &bytes[..elements.len() * size]);
        }
    }
}

fn pack<const SIZE: usize>(elements: &[u64], bytes: &mut [u8]) {
    for (element, place) in elements.iter().zip(bytes.as_chunks_mut::<SIZE>().0) {
        place.copy_from_slice(&element.to_le_bytes()[..SIZE]);
    }
}

pub(super) fn bits_of(element: &[u8]) -> u64 {
    element.iter().rfold(0, |bits, &byte| bits << 8 | u64::from(byte))
}
