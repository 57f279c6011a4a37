//! Each rank's last calls, in a ring in the segment, where its peers can read them even after it has died.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};

use serde::{Deserialize, Serialize};

const ENTRIES: u64 = 32;

/// How many runs of equal calls a message shows.
const SHOWN: usize = 4;

/// Puts the two words that stand for a call into text.
pub type CallNamer = fn([u64; 2]) -> String;

/// Written by its rank alone, and read only when something has gone wrong.
#[repr(C, align(128))]
#[derive(Default)]
pub(crate) struct History {
    /// How many calls have been recorded. It publishes their entries.
    recorded: AtomicU64,
    /// A call's number, or 0 if it has none, and its two words.
    entries: [[AtomicU64; 3]; ENTRIES as usize],
}

impl History {
    #[inline]
    pub fn record(&self, number: u64, [first, second]: [u64; 2]) {
        let recorded = self.recorded.load(Relaxed);
        for (cell, word) in self.entries[(recorded % ENTRIES) as usize].iter().zip([number, first, second]) {
            cell.store(word, Relaxed);
        }
        self.recorded.store(recorded + 1, Release);
    }

    /// How many calls there have been.
    pub fn count(&self) -> u64 {
        self.recorded.load(Acquire)
    }

    /// The number of the last collective, 0 if there has been none, or `None` if the ring no longer shows it.
    pub fn last_collective(&self) -> Option<u64> {
        let last = self.calls().collectives().into_keys().next_back();
        last.or((self.count() < ENTRIES).then_some(0))
    }

    pub fn calls(&self) -> Calls {
        let end = self.count();
        let start = end.saturating_sub(ENTRIES);
        let entry =
            |index| self.entries[(index % ENTRIES) as usize].each_ref().map(|cell| cell.load(Relaxed));
        let calls: Vec<_> = (start..end).map(entry).collect();
        // The rank may have gone on, and be writing one more entry than it has counted.
        fence(Acquire);
        let first_intact = (self.recorded.load(Relaxed) + 1).saturating_sub(ENTRIES);
        Calls(calls.into_iter().skip(first_intact.saturating_sub(start) as usize).collect())
    }
}

/// A copy of what a ring holds, oldest first.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Calls(Vec<[u64; 3]>);

impl Calls {
    /// The last few, or `None` if there have been none.
    pub fn describe(&self, name: CallNamer) -> Option<String> {
        let runs: Vec<_> = self.0.chunk_by(|earlier, later| earlier[1..] == later[1..]).collect();
        let describe = |run: &&[[u64; 3]]| {
            let ([first, words @ ..], last) = (run[0], run[run.len() - 1][0]);
            match (first, run.len()) {
                (0, 1) => name(words),
                (0, times) => format!("{times} times {}", name(words)),
                (_, 1) => format!("#{first} {}", name(words)),
                _ => format!("#{first} to #{last} {}", name(words)),
            }
        };
        let shown: Vec<_> = runs[runs.len().saturating_sub(SHOWN)..].iter().map(describe).collect();
        (!shown.is_empty()).then(|| shown.join("; "))
    }

    /// The collectives, by number.
    pub fn collectives(&self) -> BTreeMap<u64, [u64; 2]> {
        self.0.iter().filter(|call| call[0] != 0).map(|&[number, words @ ..]| (number, words)).collect()
    }
}

/// The collectives of the ranks whose calls are known, by rank and then by number.
pub(crate) type Collectives = BTreeMap<usize, BTreeMap<u64, [u64; 2]>>;

/// For two ranks that made different calls: the calls' number if the rings still show it, and the odd one out.
///
/// The more common call is taken to be right, and among equals the lower rank's.
pub(crate) fn arbitrate(calls: &Collectives, sides: [(usize, [u64; 2]); 2]) -> (Option<u64>, usize) {
    let made =
        |rank: usize, number: u64, words| calls.get(&rank).and_then(|made| made.get(&number)) == Some(&words);
    let mut numbers = calls.get(&sides[0].0).into_iter().flat_map(BTreeMap::keys).copied();
    let number = numbers.find(|&number| sides.iter().all(|&(rank, words)| made(rank, number, words)));
    let votes = |words| calls.keys().filter(|&&rank| number.is_some_and(|at| made(rank, at, words))).count();
    let [first, second] = sides.map(|(rank, words)| (votes(words), !rank));
    (number, sides[usize::from(second < first)].0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_runs_are_shown_after_the_ring_has_turned() {
        let (history, name): (_, CallNamer) = (History::default(), |words| format!("call{}", words[0]));
        assert_eq!(history.calls().describe(name), None);
        (1..=100).for_each(|number| history.record(number, [number.min(98), 0]));
        [7, 7, 8].into_iter().for_each(|word| history.record(0, [word, 0]));
        assert_eq!(
            history.calls().describe(name).unwrap(),
            "#97 call97; #98 to #100 call98; 2 times call7; call8"
        );
    }

    #[test]
    fn the_rarer_call_is_at_fault_or_else_the_higher_rank() {
        let histories: [History; 3] = Default::default();
        for (history, count) in histories.iter().zip([6, 5, 5]) {
            history.record(1, [5, 0]);
            history.record(2, [count, 0]);
        }
        let known =
            |ranks| (0..ranks).map(|rank: usize| (rank, histories[rank].calls().collectives())).collect();
        assert_eq!(arbitrate(&known(3), [(1, [5, 0]), (0, [6, 0])]), (Some(2), 0));
        assert_eq!(arbitrate(&known(2), [(0, [6, 0]), (1, [5, 0])]), (Some(2), 1));
        assert_eq!(arbitrate(&known(3), [(2, [8, 0]), (0, [9, 0])]), (None, 2));
    }
}
