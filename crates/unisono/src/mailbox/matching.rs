//! Pairs messages with receives by tag and source, each in the order of its arrival.

use std::collections::{BTreeMap, BTreeSet};

/// Holds the receives `R` that wait for a message, and the messages `M` that wait for a receive.
pub(super) struct Matching<R, M> {
    /// By tag, source and id.
    posted: BTreeMap<(i64, Option<usize>, u64), R>,
    /// By tag, source and order of arrival.
    unexpected: BTreeMap<(i64, usize, u64), M>,
    /// The same by tag and order of arrival, for receives from any source.
    arrivals: BTreeSet<(i64, u64, usize)>,
    arrived: u64,
}

impl<R, M> Matching<R, M> {
    pub fn new() -> Self {
        Self { posted: BTreeMap::new(), unexpected: BTreeMap::new(), arrivals: BTreeSet::new(), arrived: 0 }
    }

    pub fn take_receive(&mut self, tag: i64, source: usize) -> Option<R> {
        let first = |source| Some(*self.posted.range((tag, source, 0)..=(tag, source, u64::MAX)).next()?.0);
        let oldest = [Some(source), None].into_iter().filter_map(first).min_by_key(|&(_, _, id)| id)?;
        self.posted.remove(&oldest)
    }

    /// Also gives the message's source.
    pub fn take_message(&mut self, tag: i64, source: Option<usize>) -> Option<(usize, M)> {
        let (source, order) = match source {
            Some(source) => {
                (source, self.unexpected.range((tag, source, 0)..=(tag, source, u64::MAX)).next()?.0.2)
            }
            None => self.arrivals.range((tag, 0, 0)..=(tag, u64::MAX, 0)).next().map(|key| (key.2, key.1))?,
        };
        self.arrivals.remove(&(tag, order, source));
        Some((source, self.unexpected.remove(&(tag, source, order))?))
    }

    pub fn keep_receive(&mut self, tag: i64, source: Option<usize>, id: u64, receive: R) {
        self.posted.insert((tag, source, id), receive);
    }

    pub fn keep_message(&mut self, tag: i64, source: usize, message: M) {
        self.arrived += 1;
        self.unexpected.insert((tag, source, self.arrived), message);
        self.arrivals.insert((tag, self.arrived, source));
    }

    /// Says whether the receive was still waiting.
    pub fn withdraw(&mut self, tag: i64, source: Option<usize>, id: u64) -> bool {
        self.posted.remove(&(tag, source, id)).is_some()
    }

    /// Whether a later receive could get the message that is meant for this one.
    pub fn has_rival(&self, tag: i64, source: Option<usize>, id: u64) -> bool {
        let mut others = self.posted.range((tag, None, 0)..=(tag, Some(usize::MAX), u64::MAX));
        others.any(|(&(_, other, later), _)| later > id && (other == source || other.and(source).is_none()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_that_fits_is_taken() {
        let mut matching = Matching::new();
        for (id, (tag, source)) in
            (0..).zip([(1, Some(2)), (1, None), (1, Some(3)), (-1, None), (1, Some(2))])
        {
            matching.keep_receive(tag, source, id, id);
        }
        assert_eq!([0, 1].map(|id| matching.has_rival(1, [Some(2), None][id], id as u64)), [true, true]);
        assert!(!matching.has_rival(1, Some(3), 2));
        let taken = [3, 2, 2, 2, 3].map(|source| matching.take_receive(1, source));
        assert_eq!(taken, [Some(1), Some(0), Some(4), None, Some(2)]);

        [(1, 3, 'a'), (2, 0, 'b'), (1, 2, 'c'), (1, 3, 'd')]
            .into_iter()
            .for_each(|(tag, source, message)| matching.keep_message(tag, source, message));
        let taken = [None, Some(3), Some(3), None, None].map(|source| matching.take_message(1, source));
        assert_eq!(taken, [Some((3, 'a')), Some((3, 'd')), None, Some((2, 'c')), None]);
    }
}
