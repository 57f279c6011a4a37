//! Makes a child session among ranks of which any may be lost meanwhile, with the same outcome on all survivors.

use std::sync::{Arc, Mutex};

use rustix::io::Errno;

use super::Watched;
use crate::health::timeout::{POLL_INTERVAL, SlowWait};
use crate::health::watcher::Next;
use crate::segment::entry::{Entry, RankState};
use crate::{AbortFlag, Error, ErrorKind, Result, Session, Stopwatch, lock};

/// The most ranks that one calls to find out whether they live.
const MOST_SUCCESSORS: usize = 16;

impl Session {
    /// Runs `join`, in which the `members` of this session make a child whose abort flag is `abort_flag`.
    ///
    /// The child's ranks cannot see each other before they have met, so the abort flag is raised from here if a member
    /// `is_gone`. The error has the member's number in the child.
    pub fn watch_members<T>(
        &self,
        members: &[usize],
        is_gone: Absence,
        abort_flag: &AbortFlag,
        join: impl FnOnce() -> T,
    ) -> T {
        // A join can end before the first tick. A death is seen at once on a route, but only slowly by a later call.
        self.watched.call_successors(members);
        let (watched, members, abort_flag) =
            (Arc::clone(&self.watched), members.to_vec(), abort_flag.clone());
        let check = move || {
            watched.call_successors(&members);
            if let Some(place) =
                members.iter().position(|&rank| is_gone.holds(&watched.segment.entries()[rank]))
            {
                let message =
                    format!("{} left the parent communicator", watched.segment.describe(members[place]));
                abort_flag.raise(Error::new(ErrorKind::Remote, message).blaming(place));
            }
        };
        let check = Arc::new(Mutex::new(Some(check)));
        let weak = Arc::downgrade(&check);
        self.watcher().add(move |_| {
            weak.upgrade()
                .and_then(|check| lock(&check).as_ref().map(|run| run()))
                .map_or(Next::Never, |()| Next::Tick)
        });
        let outcome = join();
        // Waits for a check that is running, since a member may rightly leave from now on.
        lock(&check).take();
        outcome
    }

    /// Says that this rank has its communicator, and waits until each other rank has said so or has died.
    ///
    /// A death can fail the set-up of some ranks after others have finished theirs. Those drop their sessions
    /// instead of calling this, which then fails on the rest. It heeds `abort`, and not the session's own flag,
    /// which a death raises.
    pub fn confirm(&self, abort: &AbortFlag) -> Result<()> {
        let (segment, everyone) = (self.segment(), Vec::from_iter(0..self.ranks()));
        segment.update(self.rank(), RankState { is_ready: true, ..RankState::default() });
        segment.ring();
        let (began, mut warned, what) = (Stopwatch::start(), false, &"the end of its set-up");
        loop {
            let rings = segment.rings();
            let unready = everyone.iter().map(|&rank| (rank, segment.entries()[rank].state()));
            let awaited = unready
                .filter(|(_, state)| !state.is_ready && (state.has_left || state.loss.is_none()))
                .max_by_key(|(_, state)| state.has_left);
            self.watched.mesh.iter().for_each(|mesh| mesh.spread());
            let Some((peer, state)) = awaited else { return Ok(()) };
            if state.has_left {
                return Err(self.fail(self.departure(peer, what)));
            }
            crate::interruption::allow();
            abort.check()?;
            SlowWait { rank: self.rank(), what, waited: began.elapsed(), timeout: self.timeout() }
                .judge(|| self.describe(peer), || !std::mem::replace(&mut warned, true))
                .map_err(|error| self.fail(error.blaming(peer)))?;
            self.watched.call_successors(&everyone);
            segment.sleep(rings, POLL_INTERVAL);
        }
    }
}

/// When a rank can no longer be expected in a child.
#[derive(Clone, Copy)]
pub enum Absence {
    /// Once it is [lost](Session::lost). Ranks that have failed still shrink.
    Lost,
    /// Once it [makes no more calls](Session::has_left).
    Silent,
}

impl Absence {
    fn holds(self, entry: &Entry) -> bool {
        match self {
            Self::Lost => entry.is_lost(),
            Self::Silent => entry.has_fallen_silent(),
        }
    }
}

impl Watched {
    /// Mends the mesh after losses, which may have split it or taken all who would see another death.
    ///
    /// Each of `members` calls the next few that it takes to be alive. That closes a ring, and finds those that are not.
    fn call_successors(&self, members: &[usize]) {
        let lost = self.segment.lost(self.ranks);
        let place = members.iter().position(|&rank| rank == self.rank).unwrap_or(0);
        let others = members[place + 1..]
            .iter()
            .chain(&members[..place])
            .filter(|rank| lost.binary_search(rank).is_err());
        for &peer in others.take((2 * lost.len()).min(MOST_SUCCESSORS)) {
            let Some(mesh) = self.mesh_to(peer) else { continue };
            mesh.call(peer);
            if mesh.has_reached(peer).is_err_and(|error| error.kind() == ErrorKind::Remote) {
                mesh.note_loss(peer, Errno::NOTCONN);
            }
        }
    }
}
