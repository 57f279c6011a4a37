//! Finds ranks on several machines that have made different calls, from the calls that they have recorded.
//!
//! Such ranks may run different plans, and so never hear from each other. A rank that has made new calls therefore
//! asks its neighbours for theirs, and so does one that waits long. If any two ranks differ, two neighbours do.

use std::time::Duration;

use crate::health::history::{self, CallNamer};
use crate::session::Watched;
use crate::{Error, ErrorKind, Session, Stopwatch};

/// How long a rank that has found a disagreement gives the watcher to learn who is in the minority.
const INQUIRY: Duration = Duration::from_millis(600);

impl Session {
    /// Has the watcher compare the ranks' [recorded](Self::record) collectives, number by number.
    ///
    /// It is for an executor that spans machines, whose ranks must then all record the same.
    pub fn compare_calls(&self, name: CallNamer) {
        let _ = self.watched.comparison.set(name);
    }

    /// Fails the session because data from `peer` belongs to another call than this rank's.
    ///
    /// `sides` are the two calls, this rank's first, each with its number.
    #[cold]
    pub fn disagree(&self, peer: usize, sides: [(u64, [u64; 2]); 2], name: CallNamer) -> Error {
        let began = Stopwatch::start();
        while let Some(mesh) = self.watched.mesh.as_ref().filter(|_| began.elapsed() < INQUIRY) {
            if let Err(cause) = self.check_now() {
                return cause;
            }
            let far = mesh.peers().into_iter().chain([peer]).filter(|&rank| !self.is_near(rank));
            far.for_each(|rank| mesh.ask(rank, Duration::ZERO));
            std::thread::sleep(Duration::from_millis(5));
        }
        let [(number, own), (peers_number, theirs)] = sides;
        self.fail(if number == peers_number && own != theirs {
            self.watched.disagreement(number, [(self.rank(), own), (peer, theirs)], name)
        } else {
            let message = format!(
                "{} made other calls than {}: its collective call {peers_number}, {}, met call {number}, {}",
                self.describe(peer),
                self.describe(self.rank()),
                name(theirs),
                name(own)
            );
            Error::new(ErrorKind::InvalidUsage, message)
        })
    }
}

impl Watched {
    /// The watcher's part, at each tick.
    pub fn compare_calls(&self) {
        let (Some(mesh), Some(name)) = (&self.mesh, self.comparison.get()) else { return };
        // Answers are judged a tick after the questions, when most have come and can outvote the odd one.
        if mesh.take_new_status() && !self.abort_flag.is_raised() {
            let all = self.known_collectives();
            let first_difference = all[&self.rank].iter().find_map(|(&number, &own)| {
                let mut theirs = all.iter().filter_map(|(&peer, calls)| Some((peer, *calls.get(&number)?)));
                theirs.find(|&(_, words)| words != own).map(|theirs| (number, [(self.rank, own), theirs]))
            });
            if let Some((number, sides)) = first_difference {
                self.abort_flag.raise(self.disagreement(number, sides, *name));
            }
        }
        mesh.ask_after_new_calls();
    }

    fn disagreement(&self, number: u64, mut sides: [(usize, [u64; 2]); 2], name: CallNamer) -> Error {
        let (_, culprit) = history::arbitrate(&self.known_collectives(), sides);
        sides.sort_by_key(|&(rank, _)| rank != culprit);
        let [wrong, right] =
            sides.map(|(rank, words)| format!("{} called {}", self.segment.describe(rank), name(words)));
        Error::disagreement(number, &wrong, &right).blaming(culprit)
    }
}
