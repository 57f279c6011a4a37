//! Finds the first call on which this rank and a peer of its machine disagree, from the headers that they have posted.

use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::fence;

use unisono_bootstrap::{Error, Session};
use unisono_plan::Signature;

use crate::segment::header::Notice;
use crate::segment::{MOST_LEAD, Segment};

/// Two places with their different calls, the one at fault first.
pub(crate) struct Mismatch([(usize, Notice); 2]);

impl Mismatch {
    /// Any thread may call it, at any time. It finds nothing if the rank starts another round meanwhile.
    pub fn find(segment: &Segment) -> Option<Self> {
        let round = &segment.entry(segment.place).round.0;
        let latest = round.load(Acquire);
        let found = Self::up_to(segment, latest);
        // While this rank stays in its round, nobody reuses the headers that were read.
        fence(Acquire);
        found.filter(|_| round.load(Relaxed) == latest)
    }

    /// Never `None` if this rank and a peer have posted different digests for the round `latest`.
    pub fn up_to(segment: &Segment, latest: u64) -> Option<Self> {
        let notice = |place, round| segment.header(place, round).notice_of(round);
        // Digests that have parted stay apart, and rounds further back than the lead have been compared.
        let parting = |peer| {
            let both = |round| {
                Some((round, [(segment.place, notice(segment.place, round)?), (peer, notice(peer, round)?)]))
            };
            let rounds = (latest.saturating_sub(MOST_LEAD)..=latest).rev().filter_map(both);
            rounds.take_while(|(_, [own, theirs])| own.1.digest != theirs.1.digest).last()
        };
        let (round, mut sides) = segment.peers().filter_map(parting).min_by_key(|&(round, _)| round)?;
        // The more common call is taken to be right, and among equals the lower rank's.
        let agrees =
            |place, with: &Notice| notice(place, round).is_some_and(|other| other.digest == with.digest);
        sides.sort_by_cached_key(|(place, own)| {
            ((0..segment.places).filter(|&p| agrees(p, own)).count(), !place)
        });
        Some(Self(sides))
    }

    /// The error of a job on one machine, where places are ranks.
    pub fn error(&self, describe: impl Fn(usize) -> String) -> Error {
        let [wrong, right] = self.0.map(|(rank, notice)| {
            format!("{} called {}", describe(rank), Signature::describe(notice.signature))
        });
        Error::disagreement(self.0[0].1.call, &wrong, &right).blaming(self.0[0].0)
    }

    /// Fails the session. The ranks of other machines have a vote on who is at fault.
    #[cold]
    pub fn raise(mut self, session: &Session, segment: &Segment) -> Error {
        if segment.places == session.ranks() {
            return session.fail(self.error(|rank| session.describe(rank)));
        }
        self.0.sort_by_key(|&(place, _)| place != segment.place);
        let sides = self.0.map(|(_, notice)| (notice.call, notice.signature));
        session.disagree(segment.ranks[self.0[1].0], sides, Signature::describe)
    }
}
