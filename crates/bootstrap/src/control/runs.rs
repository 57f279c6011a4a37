//! What ranks have given to a control call. Where they agree it takes no more room in a large job than in a small one.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

/// The names of the ranks' calls, and their values.
pub(crate) type Values = [Runs; 2];

/// Bytes by rank, in order. Consecutive ranks that have the same share an entry.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Runs(Vec<(Range<usize>, ByteBuf)>);

impl Runs {
    pub fn new<'a>(entries: impl Iterator<Item = (usize, &'a [u8])>) -> Self {
        let mut runs = Self::default();
        runs.merge(Self(entries.map(|(rank, bytes)| (rank..rank + 1, ByteBuf::from(bytes))).collect()));
        runs
    }

    /// The two may have ranks in common.
    pub fn merge(&mut self, other: Self) {
        self.0.extend(other.0);
        self.0.sort_by_key(|(ranks, _)| ranks.start);
        self.0.dedup_by(|(next, theirs), (run, own)| {
            let continues = next.start <= run.end && theirs == own;
            run.end = run.end.max(if continues { next.end } else { 0 });
            continues
        });
    }

    /// Whether it has each of so many ranks once.
    pub fn covers(&self, ranks: usize) -> bool {
        let next = |end, (run, _): &(Range<usize>, _)| (run.start == end && run.end > end).then_some(run.end);
        self.0.iter().try_fold(0, next) == Some(ranks)
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (Range<usize>, &[u8])> {
        self.0.iter().map(|(ranks, bytes)| (ranks.clone(), &bytes[..]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overlapping_parts_in_any_order_give_the_fewest_runs() {
        for seed in 0..200 {
            let random = &mut fastrand::Rng::with_seed(seed);
            let values: Vec<_> = (0..random.usize(1..40)).map(|_| [random.u8(..8) / 7]).collect();
            let (mut known, mut missing) = (Runs::default(), Vec::from_iter(0..values.len()));
            while !missing.is_empty() {
                assert!(!known.covers(values.len()));
                let part = Vec::from_iter((0..values.len()).filter(|_| random.bool()));
                known.merge(Runs::new(part.iter().map(|&rank| (rank, &values[rank][..]))));
                missing.retain(|rank| !part.contains(rank));
            }
            assert!(known.covers(values.len()));
            assert!(known.iter().flat_map(|(ranks, bytes)| ranks.map(move |_| bytes)).eq(&values));
            assert_eq!(known.iter().len(), values.chunk_by(PartialEq::eq).count());
        }
    }
}
