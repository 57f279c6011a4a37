//! What all ranks must agree on in order to join.

use serde::{Deserialize, Serialize};

use crate::segment::header::{CONFIGURATION_BYTES, Header};
use crate::{Error, ErrorKind, Join, Result};

/// Raise the protocol number with any change to the segment's layout, to a message or to how they are used.
pub(super) const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), " (protocol 5)");

/// One rank's side of the agreement. Every version must be able to read every other's.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Configuration {
    pub rank: usize,
    pub who: String,
    pub version: String,
    entries: Vec<(String, String)>,
}

impl Configuration {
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

    pub fn post(&self, segment: &Header) -> Result<()> {
        let text = serde_json::to_vec(self)
            .ok()
            .filter(|text| text.len() <= CONFIGURATION_BYTES)
            .ok_or_else(|| {
                let message =
                    format!("the settings of {} exceed {CONFIGURATION_BYTES} bytes: shorten them", self.who);
                Error::new(ErrorKind::InvalidArgument, message)
            })?;
        segment.configuration.write(&text);
        Ok(())
    }

    pub fn posted(segment: &Header) -> Option<Self> {
        serde_json::from_str(&segment.configuration.read()).ok()
    }

    pub fn compare_version(&self, leader: &Self) -> Result<()> {
        self.compare("the version of unisono", leader, |side| Some(&side.version))
    }

    pub fn compare_settings(&self, leader: &Self) -> Result<()> {
        self.entries.iter().chain(&leader.entries).try_for_each(|(name, _)| {
            self.compare(name, leader, |side| {
                side.entries.iter().find(|entry| entry.0 == *name).map(|entry| &entry.1)
            })
        })
    }

    fn compare(&self, name: &str, leader: &Self, value: impl Fn(&Self) -> Option<&String>) -> Result<()> {
        if value(self) == value(leader) {
            return Ok(());
        }
        let side = |side: &Self| match value(side) {
            Some(value) => format!("{} has {value:?}", side.who),
            None => format!("{} has none", side.who),
        };
        // Either may be the odd one out; rank 0 is taken to be right, and otherwise the first to arrive.
        let (right, wrong) = if self.rank == 0 { (self, leader) } else { (leader, self) };
        let (right_side, wrong_side) = (side(right), side(wrong));
        let message =
            format!("ranks disagree on {name}: {wrong_side} but {right_side}; make it the same on all");
        Err(Error::new(ErrorKind::InvalidUsage, message).blaming(wrong.rank))
    }
}
