//! Makes communicators from some of another's ranks.

use std::collections::HashSet;
use std::time::Duration;

use unisono_bootstrap::{AbortFlag, Absence, Join, Session, Stopwatch};

use crate::start::start_with;
use crate::{Communicator, Config, Error, ErrorKind, Result, refuse};

/// How long a shrink that has failed waits to hear of a loss that explains it.
const INQUIRY: Duration = Duration::from_secs(1);

impl Communicator {
    /// Divides the ranks by `color` into new communicators, numbered by `key` and then by their rank here.
    ///
    /// Every rank calls it. One with no colour gets no communicator. The children inherit this one's options,
    /// and fail independently of it.
    pub fn split(&self, color: Option<u32>, key: i64) -> Result<Option<Self>> {
        self.split_with(color, key, &self.core.config)
    }

    /// Like [`split`](Self::split), with other options.
    pub fn split_with(&self, color: Option<u32>, key: i64, config: &Config) -> Result<Option<Self>> {
        config.check()?;
        self.split_among_peers(color, key, config).inspect_err(|_| self.core.note_error())
    }

    fn split_among_peers(&self, color: Option<u32>, key: i64, config: &Config) -> Result<Option<Self>> {
        let (session, mut engine) = (&self.core.session, self.core.engine()?);
        let choices = session.all_gather("split", &(color, key))?;
        engine.splits += 1;
        let child = color.map(|color| {
            let mut members: Vec<_> =
                (0..self.ranks()).filter(|&rank| choices[rank].0 == Some(color)).collect();
            members.sort_by_key(|&rank| choices[rank].1);
            let rank = members.iter().take_while(|&&member| member != self.rank()).count();
            let label = format!("split {} {color}", engine.splits);
            // While the bridge lives, an abort or a death in the parent ends the wait for the child's ranks.
            let (bridge, abort_flag) = (AbortFlag::new(), AbortFlag::new());
            bridge.follow(session.abort_flag());
            abort_flag.follow(&bridge);
            let join = || self.start_child(&label, &members, rank, config, &abort_flag);
            session.watch_members(&members, Absence::Silent, &abort_flag, join).map_err(|error| {
                let error = renumber(error, "split", session, &members);
                // The culprit may have been unable to tell the child's ranks, or be holding up the parent's too.
                if matches!(error.kind(), ErrorKind::System | ErrorKind::Timeout) {
                    session.abort_flag().raise(error.clone());
                }
                error
            })
        });
        // No rank may go on to abort the parent while that could still fail a child.
        // Its failure also comes before the child's, which would name the culprit by another number.
        session.all_gather("end of split", &())?;
        child.transpose()
    }

    /// A new communicator without the `excluded` ranks, in which the others keep their order.
    ///
    /// Only those others call it, and it works whether or not this communicator has failed. They get one new
    /// communicator once all give the same list, and it holds every lost rank. While it does not, the call fails on
    /// all of them, and [`Error::lost`] says what to add. So survivors of any number of deaths do this:
    ///
    /// ```
    /// use unisono::{Communicator, Error, Result};
    ///
    /// fn recover(failed: &Communicator, error: &Error) -> Result<Communicator> {
    ///     let mut lost = error.lost().to_vec();
    ///     loop {
    ///         match failed.shrink(&lost) {
    ///             Err(error) if error.lost().len() > lost.len() => lost = error.lost().to_vec(),
    ///             outcome => return outcome,
    ///         }
    ///     }
    /// }
    /// ```
    pub fn shrink(&self, excluded: &[usize]) -> Result<Self> {
        self.shrink_with(excluded, &self.core.config)
    }

    /// Like [`shrink`](Self::shrink), with other options.
    pub fn shrink_with(&self, excluded: &[usize], config: &Config) -> Result<Self> {
        self.core.check_process()?;
        // Takes the failure, which lets the streams that it holds go on.
        let _ = self.status();
        let (rank, ranks) = (self.rank(), self.ranks());
        if let Some(stranger) = excluded.iter().find(|&&excluded| excluded >= ranks) {
            refuse!(
                InvalidArgument,
                "shrink: excluded rank {stranger} is out of range; there are {ranks} ranks"
            );
        }
        let excluded: HashSet<_> = excluded.iter().collect();
        let survivors: Vec<_> = (0..ranks).filter(|rank| !excluded.contains(rank)).collect();
        let Ok(new_rank) = survivors.binary_search(&rank) else {
            refuse!(InvalidArgument, "shrink: rank {rank} excludes itself; only the ranks that stay call it")
        };
        let (session, abort_flag) = (&self.core.session, AbortFlag::new());
        check_survivors(session, &survivors)?;
        let label = format!("shrink to {survivors:?}");
        let explain = |error| explain(error, session, &survivors);
        let join = || self.start_child(&label, &survivors, new_rank, config, &abort_flag);
        let child =
            session.watch_members(&survivors, Absence::Lost, &abort_flag, || join().map_err(explain))?;
        let confirmed = child.core.session.confirm(&config.abort_handle.clone().unwrap_or_default().0);
        confirmed.map(|()| child).map_err(explain)
    }

    /// Joins the child of these `members` as its `rank`.
    fn start_child(
        &self,
        label: &str,
        members: &[usize],
        rank: usize,
        config: &Config,
        abort_flag: &AbortFlag,
    ) -> Result<Self> {
        let session = &self.core.session;
        let join = Join::new(session.child_id(label.as_bytes(), members), rank, members.len());
        let join = Join { known: session.known_ranks(members), abort_flag: abort_flag.clone(), ..join };
        // A child's rank is where its parent's is, whatever its other options.
        let Config { host, link, .. } = self.core.config.clone();
        start_with(join, self.device(), &Config { host, link, ..config.clone() })
    }
}

/// Fails if one of those who are to stay is lost.
fn check_survivors(parent: &Session, survivors: &[usize]) -> Result<()> {
    let lost = parent.lost();
    let Some(&gone) = lost.iter().find(|rank| survivors.binary_search(rank).is_ok()) else { return Ok(()) };
    let message = format!(
        "{} is lost, but rank {} has not excluded it; shrink again, and exclude all lost ranks",
        parent.describe(gone),
        parent.rank()
    );
    Err(Error::new(ErrorKind::Remote, message).blaming(gone).with_lost(lost))
}

/// Puts a shrink's error in the parent's terms. The child may blame a rank that only gave up because of a loss.
fn explain(error: Error, parent: &Session, survivors: &[usize]) -> Error {
    let began = Stopwatch::start();
    while error.kind() == ErrorKind::Remote && began.elapsed() < INQUIRY {
        if let Err(loss) = check_survivors(parent, survivors) {
            return loss;
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    renumber(error, "shrink", parent, survivors)
}

/// Turns a child's error into one that gives ranks their numbers in the parent.
fn renumber(error: Error, call: &str, parent: &Session, members: &[usize]) -> Error {
    let Some((inside, &outside)) = error.rank().and_then(|rank| Some((rank, members.get(rank)?))) else {
        return error.with_lost(parent.lost());
    };
    let culprit = parent.describe(outside);
    let message = format!("a {call} failed, in which {culprit} was to be rank {inside}: {}", error.message());
    Error::new(error.kind(), message).blaming(outside).with_lost(parent.lost())
}
