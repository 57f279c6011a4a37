//! A stretch of a buffer with the test data that belongs there, and how the host writes and checks it.

use unisono::verify::{Mismatch, Values, Verdict};

/// A prime, so that data which lands in the wrong chunk or channel still differs.
const PERIOD: usize = 2039;

/// Its places and lengths are in elements.
#[derive(Clone, Copy, Debug)]
pub struct Stretch {
    /// Where it begins in the buffer.
    pub start: usize,
    pub count: usize,
    pub values: Values,
    /// Where it begins in the values.
    pub first: usize,
    /// Whether the values start again after each period.
    pub repeats: bool,
}

impl Stretch {
    pub fn element_bytes(&self) -> usize {
        self.values.dtype().size()
    }

    /// The values of a stretch that does not repeat.
    pub fn endless(&self) -> Values {
        assert!(!self.repeats, "a repeating stretch is no single sequence");
        self.values.skip(self.first as u64)
    }

    /// Writes the stretch to exactly its own bytes.
    pub fn fill(&self, bytes: &mut [u8]) {
        if !self.repeats {
            return self.endless().fill(bytes);
        }
        let (values, head_bytes) = self.head(bytes.len());
        let (head, rest) = bytes.split_at_mut(head_bytes);
        values.fill(head);
        let (period, rest) = rest.split_at_mut(self.period_bytes().min(rest.len()));
        self.values.fill(period);
        rest.chunks_mut(self.period_bytes()).for_each(|later| later.copy_from_slice(&period[..later.len()]));
    }

    /// Compares the stretch with exactly its own bytes.
    pub fn check(&self, bytes: &[u8]) -> Verdict {
        if !self.repeats {
            return self.endless().check(bytes);
        }
        let (values, head_bytes) = self.head(bytes.len());
        let (mut verdict, mut known_good) = (values.check(&bytes[..head_bytes]), &[][..]);
        for (index, period) in bytes[head_bytes..].chunks(self.period_bytes()).enumerate() {
            if known_good.starts_with(period) {
                continue;
            }
            let Verdict { wrong, first } = self.values.check(period);
            let before = (head_bytes / self.element_bytes() + index * PERIOD) as u64;
            verdict.wrong += wrong;
            verdict.first = verdict.first.or(first.map(|at| Mismatch { index: before + at.index, ..at }));
            if wrong == 0 {
                known_good = period;
            }
        }
        verdict
    }

    /// The values and the bytes that come before the first whole period.
    fn head(&self, length: usize) -> (Values, usize) {
        let phase = self.first % PERIOD;
        (self.values.skip(phase as u64), length.min((PERIOD - phase) % PERIOD * self.element_bytes()))
    }

    fn period_bytes(&self) -> usize {
        PERIOD * self.element_bytes()
    }
}

#[cfg(test)]
mod tests {
    use unisono::verify::Pattern;
    use unisono::{DType, Op};

    use super::*;

    #[test]
    fn one_wrong_element_is_found_in_any_period() {
        let values = Pattern::arbitrary(DType::F32, Op::Sum, 3, 1).input(0);
        let whole = Stretch { start: 0, count: 10_000, values, first: 0, repeats: true };
        let mut bytes = vec![0; whole.count * 4];
        whole.fill(&mut bytes);
        let (tail, bytes) = (Stretch { count: 9000, first: 1000, ..whole }, &mut bytes[4000..]);
        assert_eq!(tail.check(bytes), Verdict::default());
        for index in [0, 1038, 1039, 5000, 8999] {
            bytes[index * 4] ^= 1;
            let verdict = tail.check(bytes);
            assert_eq!((verdict.wrong, verdict.first.unwrap().index), (1, index as u64));
            bytes[index * 4] ^= 1;
        }
    }
}
