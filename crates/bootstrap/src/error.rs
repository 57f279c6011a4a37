//! The error type of the whole library.

use std::sync::Arc;
use std::{fmt, io};

use serde::{Deserialize, Serialize};

/// The result of a call that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What sort of thing went wrong, for callers that react to some failures and not to others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument is wrong in itself, such as a root that is not a rank.
    InvalidArgument,
    /// The calls do not fit together, such as ranks that disagree on a count.
    InvalidUsage,
    /// Another rank failed, was aborted, died or left too early.
    Remote,
    /// Another rank did not arrive in time.
    Timeout,
    /// This rank's communicator was aborted.
    Aborted,
    /// The operating system refused something, such as memory or a file descriptor.
    System,
    /// A GPU, its driver or its compiler failed or is missing.
    Device,
    /// A bug in this library.
    Internal,
}

/// A failure: its kind, a message that says what happened and what to do next, and the rank at fault.
///
/// `Display` prints the message and, on lines of their own, the lost ranks and the last calls of the ranks
/// concerned. Cloning is cheap.
#[derive(Clone)]
pub struct Error(Arc<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    message: String,
    rank: Option<usize>,
    /// Lines that follow the message. They do not travel with it, since each rank adds its own.
    last_calls: String,
    /// Each rank adds its own here too.
    lost: Vec<usize>,
    /// Whether a call failed only because it needed a rank that had left.
    is_departure: bool,
}

impl Error {
    /// An error that blames no rank.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        let (rank, last_calls, lost, is_departure) = Default::default();
        Self(Arc::new(Details { kind, message: message.into(), rank, last_calls, lost, is_departure }))
    }

    /// A [`ErrorKind::System`] error that reads "`doing` failed: cause", and names the resource if one ran out.
    #[cold]
    pub fn system(doing: &str, cause: impl Into<io::Error>) -> Self {
        let cause = cause.into();
        let advice = match cause.raw_os_error() {
            Some(libc::EMFILE | libc::ETOOMANYREFS) => {
                "; file descriptors ran out: raise the limit with `ulimit -n`"
            }
            Some(libc::ENFILE) => "; the machine's file descriptors ran out: raise fs.file-max",
            Some(libc::ENOMEM | libc::ENOBUFS) => {
                "; memory ran out: use fewer ranks or smaller buffers, or raise the memory limit"
            }
            Some(libc::ENOSPC | libc::EDQUOT) => "; disk space ran out: free some",
            Some(libc::EFBIG) => {
                "; the limit on a file's size, shared memory's too, ran out: see `ulimit -f`"
            }
            Some(libc::EAGAIN) => "; threads or memory ran out: see `ulimit -u`, `ulimit -v` and `ulimit -l`",
            _ => "",
        };
        Self::new(ErrorKind::System, format!("{doing} failed: {cause}{advice}"))
    }

    /// The error for two different collective calls of one `number`, each given as "who called what".
    #[doc(hidden)]
    #[cold]
    pub fn disagreement(number: u64, wrong: &str, right: &str) -> Self {
        let message = format!(
            "ranks disagree on collective call {number}: {wrong} but {right}; make the same calls in the same order on all"
        );
        Self::new(ErrorKind::InvalidUsage, message)
    }

    /// The same error with `rank` as the rank at fault.
    #[must_use]
    pub fn blaming(mut self, rank: usize) -> Self {
        Arc::make_mut(&mut self.0).rank = Some(rank);
        self
    }

    pub(crate) fn with_last_calls(mut self, lines: String) -> Self {
        Arc::make_mut(&mut self.0).last_calls = lines;
        self
    }

    /// The same error with these [lost](Self::lost) ranks.
    #[doc(hidden)]
    #[must_use]
    pub fn with_lost(mut self, ranks: Vec<usize>) -> Self {
        Arc::make_mut(&mut self.0).lost = ranks;
        self
    }

    pub(crate) fn of_departure(mut self) -> Self {
        Arc::make_mut(&mut self.0).is_departure = true;
        self
    }

    pub(crate) fn is_departure(&self) -> bool {
        self.0.is_departure
    }

    /// The message alone, for one that passes it on.
    #[doc(hidden)]
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// What sort of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The rank at fault, where one is known.
    pub fn rank(&self) -> Option<usize> {
        self.0.rank
    }

    /// Every rank that was known to be lost when the error arose: dead, unreachable, or done with its communicator.
    ///
    /// They are in order, and have their numbers in the communicator that was called. A shrink must exclude them.
    pub fn lost(&self) -> &[usize] {
        &self.0.lost
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0.message)?;
        for (index, rank) in self.0.lost.iter().enumerate() {
            write!(formatter, "{}{rank}", if index == 0 { "\n  lost ranks: " } else { ", " })?;
        }
        formatter.write_str(&self.0.last_calls)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Details { kind, rank, .. } = &*self.0;
        formatter
            .debug_struct("Error")
            .field("kind", kind)
            .field("message", &self.to_string())
            .field("rank", rank)
            .finish()
    }
}

impl std::error::Error for Error {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_result_is_one_pointer_wide() {
        assert_eq!(size_of::<Result<()>>(), size_of::<usize>());
    }

    #[test]
    fn system_errors_name_the_resource() {
        for (code, resource) in [
            (libc::EMFILE, "descriptors ran"),
            (libc::ENOMEM, "memory ran"),
            (libc::ENOSPC, "disk space ran"),
        ] {
            let error = Error::system("opening", io::Error::from_raw_os_error(code));
            assert!(error.to_string().contains(resource), "{error}");
        }
    }
}
