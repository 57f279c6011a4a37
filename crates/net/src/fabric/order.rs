//! Puts a peer's operations back in order, since a fabric keeps none.
//!
//! Operations to a peer are numbered, and each brings a 32-bit *stamp*. A stamp has room for few bits of the number, so
//! the sender stays within a window of what the receiver has acknowledged.

use std::collections::VecDeque;

use unisono_bootstrap::MAX_RANKS;

pub const WINDOW: u64 = 128;
const ACKNOWLEDGE_EVERY: u64 = WINDOW / 4;

const _: () = assert!(MAX_RANKS <= 1 << 14, "a stamp has 14 bits for the sender");

/// From the top: the sender (14 bits), the number (7), whether it ends a write (1), and the write's word (10, signed).
#[derive(Clone, Copy)]
pub struct Stamp(pub u32);

impl Stamp {
    /// It ends no write whose word it has no room for.
    pub fn new(sender: usize, number: u64, word: Option<u16>) -> Self {
        let word = word.filter(|&word| (-512..512).contains(&(word as i16)));
        let ending = word.map_or(0, |word| 1 << 10 | u32::from(word % 1024));
        Self((sender as u32) << 18 | ((number % WINDOW) as u32) << 11 | ending)
    }

    pub fn sender(self) -> usize {
        (self.0 >> 18) as usize
    }

    pub fn word(self) -> Option<u16> {
        (self.0 & 1 << 10 != 0).then_some(((self.0 as i16) << 6 >> 6) as u16)
    }

    fn number(self) -> u64 {
        u64::from(self.0 >> 11) % WINDOW
    }
}

/// The operations from one peer.
pub struct Sorter<T> {
    /// How many have been handed on, and how many of those the peer has been told of.
    pub sorted: u64,
    pub acknowledged: u64,
    /// From number `sorted` on.
    early: VecDeque<Option<T>>,
}

impl<T> Default for Sorter<T> {
    fn default() -> Self {
        Self { sorted: 0, acknowledged: 0, early: VecDeque::new() }
    }
}

impl<T> Sorter<T> {
    /// False if the number has come before.
    pub fn add(&mut self, stamp: Stamp, arrival: T) -> bool {
        let lead = (stamp.number().wrapping_sub(self.sorted) % WINDOW) as usize;
        if self.early.len() <= lead {
            self.early.resize_with(lead + 1, || None);
        }
        self.early[lead].replace(arrival).is_none()
    }

    pub fn take(&mut self) -> Option<T> {
        let next = self.early.front_mut()?.take()?;
        self.early.pop_front();
        self.sorted += 1;
        Some(next)
    }

    pub fn owes_acknowledgement(&self) -> bool {
        self.sorted - self.acknowledged >= ACKNOWLEDGE_EVERY
    }
}

/// The operations to one peer.
#[derive(Default)]
pub struct Ledger {
    pub posted: u64,
    /// All before this number have completed.
    pub completed: u64,
    pub acknowledged: u64,
    /// A bit for each from `completed` on.
    completed_early: u128,
}

impl Ledger {
    pub fn has_room(&self) -> bool {
        self.posted < self.completed.min(self.acknowledged) + WINDOW
    }

    pub fn complete(&mut self, number: u64) {
        self.completed_early |= 1 << (number - self.completed);
        let run = self.completed_early.trailing_ones();
        self.completed_early = self.completed_early.checked_shr(run).unwrap_or(0);
        self.completed += u64::from(run);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stamp_keeps_its_sender_and_any_word_that_it_takes() {
        let stamps = (0..=u16::MAX).map(|word| (word, Stamp::new(16_383, WINDOW - 1, Some(word))));
        assert!(stamps.clone().all(|(_, stamp)| (stamp.sender(), stamp.number()) == (16_383, WINDOW - 1)));
        assert!(stamps.clone().all(|(word, stamp)| stamp.word().is_none_or(|kept| kept == word)));
        assert_eq!(stamps.filter(|(_, stamp)| stamp.word().is_some()).count(), 1024);
    }

    #[test]
    fn whole_windows_in_reverse_come_out_in_order() {
        let (mut sorter, mut ledger) = (Sorter::default(), Ledger::default());
        for first in [0, WINDOW, 2 * WINDOW] {
            for number in (first..first + WINDOW).rev() {
                assert_eq!((sorter.take(), ledger.completed), (None, first));
                assert!(sorter.add(Stamp::new(255, number, Some(u16::MAX)), number));
                ledger.complete(number);
            }
            assert!(!sorter.add(Stamp::new(255, first, None), first));
            assert!(std::iter::from_fn(|| sorter.take()).eq(first..first + WINDOW));
        }
    }
}
