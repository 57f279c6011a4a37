//! What all ranks must agree on in order to join.

use serde::{Deserialize, Serialize};

use crate::session::segment::{Layout, TERMS_BYTES};
use crate::{Error, ErrorKind, Join, Result};

/// Raise the protocol number with any change to the board's layout or to how it is used.
const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), " (protocol 3)");

/// One rank's side of the agreement. Every version must be able to read every other's.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Terms {
    pub rank: usize,
    pub who: String,
    version: String,
    entries: Vec<(String, String)>,
}

impl Terms {
    pub fn new(join: &Join, who: String) -> Self {
        let count = ("the rank count".to_owned(), join.ranks.to_string());
        let given = join.settings.iter().map(|(name, value)| ((*name).to_owned(), value.clone()));
        Self {
            rank: join.rank,
            who,
            version: VERSION.into(),
            entries: [count].into_iter().chain(given).collect(),
        }
    }

    pub fn post(&self, board: &Layout) -> Result<()> {
        let text =
            serde_json::to_vec(self).ok().filter(|text| text.len() <= TERMS_BYTES).ok_or_else(|| {
                let message =
                    format!("the settings of {} exceed {TERMS_BYTES} bytes: shorten them", self.who);
                Error::new(ErrorKind::InvalidArgument, message)
            })?;
        board.terms.write(&text);
        Ok(())
    }

    pub fn posted(board: &Layout) -> Option<Self> {
        serde_json::from_str(&board.terms.read()).ok()
    }

    pub fn compare_version(&self, hub: &Self) -> Result<()> {
        self.compare("the version of unisono", hub, |terms| Some(&terms.version))
    }

    pub fn compare_entries(&self, hub: &Self) -> Result<()> {
        self.entries.iter().chain(&hub.entries).try_for_each(|(name, _)| {
            self.compare(name, hub, |terms| {
                terms.entries.iter().find(|entry| entry.0 == *name).map(|entry| &entry.1)
            })
        })
    }

    fn compare(&self, name: &str, hub: &Self, value: impl Fn(&Self) -> Option<&String>) -> Result<()> {
        if value(self) == value(hub) {
            return Ok(());
        }
        let side = |terms: &Self| match value(terms) {
            Some(value) => format!("{} has {value:?}", terms.who),
            None => format!("{} has none", terms.who),
        };
        // Either may be the odd one out; rank 0 is taken to be right, and otherwise the first to arrive.
        let (right, wrong) = if self.rank == 0 { (self, hub) } else { (hub, self) };
        let (right_side, wrong_side) = (side(right), side(wrong));
        let message =
            format!("ranks disagree on {name}: {wrong_side} but {right_side}; make it the same on all");
        Err(Error::new(ErrorKind::InvalidUsage, message).blaming(wrong.rank))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::rendezvous::local_socket::Door;
    use crate::session::segment::Board;
    use crate::{Session, UniqueId};

    #[test]
    fn another_version_is_named_on_both_sides() {
        let id = UniqueId::new().unwrap();
        let timeout = Some(Duration::from_secs(20));
        let join = |rank| Join { timeout, ..Join::new(id, rank, 2) };
        let board = Board::create().unwrap();
        Terms { version: "0.0.1".into(), ..Terms::new(&join(0), "rank 0".into()) }.post(&board).unwrap();
        let mut door = Door::open(&join(0)).unwrap().unwrap();
        let visitor = join(1);
        let visitor = std::thread::spawn(|| Session::join(visitor));
        while !visitor.is_finished() {
            door.serve(&board, None, Duration::from_millis(5)).unwrap();
        }
        for error in [visitor.join().unwrap().unwrap_err(), board.reported().unwrap()] {
            assert_eq!((error.kind(), error.rank()), (ErrorKind::InvalidUsage, Some(1)));
            assert!(error.to_string().contains("0.0.1") && error.to_string().contains(VERSION), "{error}");
        }
    }
}
