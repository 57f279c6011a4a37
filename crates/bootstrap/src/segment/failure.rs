//! The errors that pass from rank to rank.

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::{Error, ErrorKind};

/// A report on its way to another machine.
#[derive(Serialize, Deserialize)]
pub(crate) struct Failure {
    pub kind: ErrorKind,
    pub blamed: Option<usize>,
    pub message: String,
}

impl Failure {
    /// What other ranks are told when `rank`, described as `who`, has failed.
    pub fn of(rank: usize, who: &str, cause: &Error) -> Self {
        match (cause.kind(), cause.rank()) {
            (ErrorKind::InvalidUsage | ErrorKind::Timeout, _) | (ErrorKind::Remote, Some(_)) => cause.into(),
            _ => {
                let message = format!("{who} failed: {}", cause.message());
                Self { kind: ErrorKind::Remote, blamed: Some(rank), message }
            }
        }
    }
}

impl From<&Error> for Failure {
    fn from(error: &Error) -> Self {
        Self { kind: error.kind(), blamed: error.rank(), message: error.message().to_owned() }
    }
}

impl From<Failure> for Error {
    fn from(Failure { kind, blamed, message }: Failure) -> Self {
        blamed.into_iter().fold(Self::new(kind, message), Self::blaming)
    }
}

/// The error for a rank, described as `who`, that is gone without a goodbye. A death looks like a reset.
pub(crate) fn loss(rank: usize, who: &str, cause: Errno) -> Error {
    let message = match cause {
        Errno::CONNRESET | Errno::PIPE => {
            format!(
                "{who} was killed, or exited without destroying its communicator; its own output may say why"
            )
        }
        Errno::NOTCONN => format!("{who} cannot be reached: it has ended, or its machine is down or cut off"),
        Errno::BADMSG | Errno::MSGSIZE => {
            format!(
                "{who} sent a damaged message, or it was altered on its way; use one build of unisono on all"
            )
        }
        _ => format!("the link to {who} is cut, or its machine is down: {cause}"),
    };
    Error::new(ErrorKind::Remote, message).blaming(rank)
}

/// The error for two who claim one rank.
pub(crate) fn duplicate(rank: usize, first: &str, second: &str) -> Error {
    let message =
        format!("rank {rank} was given twice, to {first} and to {second}; give each its own number");
    Error::new(ErrorKind::InvalidUsage, message).blaming(rank)
}
