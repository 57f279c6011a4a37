//! Makes communicators from some of another's ranks.

use unisono_transport::{Alarm, Session};

use crate::start::start;
use crate::{Communicator, Config, Error, ErrorKind, Result, refuse};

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
        let (session, mut engine) = (&self.core.session, self.core.engine()?);
        let choices = session.all_gather("split", &(color, key))?;
        engine.splits += 1;
        let child = color.map(|color| {
            let mut members: Vec<_> =
                (0..self.ranks()).filter(|&rank| choices[rank].0 == Some(color)).collect();
            members.sort_by_key(|&rank| choices[rank].1);
            let rank = members.iter().take_while(|&&member| member != self.rank()).count();
            let id = session.child_id(format!("split {} {color}", engine.splits).as_bytes(), &members);
            // While the bridge lives, an abort or a death in the parent ends the wait for the child's ranks.
            let (bridge, alarm) = (Alarm::new(), Alarm::new());
            bridge.follow(session.alarm());
            alarm.follow(&bridge);
            start(id, rank, members.len(), self.device(), &self.placed(config), alarm).map_err(|error| {
                let error = renumber(error, session, &members);
                // The culprit may have been unable to tell the child's ranks, or be holding up the parent's too.
                if matches!(error.kind(), ErrorKind::System | ErrorKind::Timeout) {
                    session.alarm().raise(error.clone());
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
    /// Only those others call it, all with the same list. It works whether or not this communicator has failed,
    /// and [`Error::rank`](crate::Error::rank) says whom a failure came from.
    pub fn shrink(&self, excluded: &[usize]) -> Result<Self> {
        self.shrink_with(excluded, &self.core.config)
    }

    /// Like [`shrink`](Self::shrink), with other options.
    pub fn shrink_with(&self, excluded: &[usize], config: &Config) -> Result<Self> {
        self.core.check_process()?;
        let (rank, ranks) = (self.rank(), self.ranks());
        if let Some(stranger) = excluded.iter().find(|&&excluded| excluded >= ranks) {
            refuse!(
                InvalidArgument,
                "shrink: excluded rank {stranger} is out of range; there are {ranks} ranks"
            );
        }
        let survivors: Vec<_> = (0..ranks).filter(|rank| !excluded.contains(rank)).collect();
        let Ok(new_rank) = survivors.binary_search(&rank) else {
            refuse!(InvalidArgument, "shrink: rank {rank} excludes itself; only the ranks that stay call it")
        };
        let id = self.core.session.child_id(format!("shrink to {survivors:?}").as_bytes(), &survivors);
        start(id, new_rank, survivors.len(), self.device(), &self.placed(config), Alarm::new())
    }

    /// A child's rank is where its parent's is, whatever its other options.
    fn placed(&self, config: &Config) -> Config {
        Config { host: self.core.config.host.clone(), link: self.core.config.link, ..config.clone() }
    }
}

/// Turns a child's error into one that blames the same rank by its number in the parent.
fn renumber(error: Error, parent: &Session, members: &[usize]) -> Error {
    let Some((inside, &outside)) = error.rank().and_then(|rank| Some((rank, members.get(rank)?))) else {
        return error;
    };
    let culprit = parent.describe(outside);
    Error::new(
        error.kind(),
        format!("a split failed, in which {culprit} was to be rank {inside}: {}", error.message()),
    )
    .blaming(outside)
}
