//! Finds the first call on which this rank and a peer disagree, from the headers that they have posted.

use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::fence;

use unisono_bootstrap::Error;
use unisono_plan::Signature;

use crate::header::Notice;
use crate::segment::{MOST_LEAD, Segment};

/// Any thread may call it, at any time. It finds nothing if the rank starts another round meanwhile.
pub(crate) fn find(segment: &Segment, describe: impl Fn(usize) -> String) -> Option<Error> {
    let notice = |rank, round| segment.header(rank, round).notice_of(round);
    let latest_of = |rank| segment.desk(rank).round.0.load(Acquire);
    let latest = latest_of(segment.rank);
    let differs = |peer, round| {
        let (own, theirs) = (notice(segment.rank, round)?, notice(peer, round)?);
        (own.digest != theirs.digest).then_some((round, [(segment.rank, own), (peer, theirs)]))
    };
    // Digests that have parted stay apart. A peer may be one round further than its count says.
    let has_parted = |peer| {
        let counted = latest_of(peer);
        [counted, counted + 1].into_iter().any(|round| differs(peer, round.min(latest)).is_some())
    };
    // Rounds further back than the lead have been compared.
    let (round, mut sides) = (segment.peers())
        .filter(|&peer| has_parted(peer))
        .filter_map(|peer| (latest.saturating_sub(MOST_LEAD)..=latest).find_map(|round| differs(peer, round)))
        .min_by_key(|&(round, _)| round)?;

    // The more common call is taken to be right, and among equals the lower rank's.
    let agrees = |rank, with: &Notice| notice(rank, round).is_some_and(|other| other.digest == with.digest);
    sides.sort_by_cached_key(|(rank, own)| ((0..segment.ranks).filter(|&r| agrees(r, own)).count(), !rank));

    // While this rank stays in its round, nobody reuses the headers that were read.
    fence(Acquire);
    if segment.desk(segment.rank).round.0.load(Relaxed) != latest {
        return None;
    }
    let [wrong, right] = sides
        .map(|(rank, notice)| format!("{} called {}", describe(rank), Signature::describe(notice.signature)));
    Some(Error::disagreement(sides[0].1.call, &wrong, &right).blaming(sides[0].0))
}
