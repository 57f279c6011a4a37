//! The ways in which a command can fail, and the exit status of each.

use std::fmt;

/// The result of a command, or of a part of one.
pub type Result<T, E = Failure> = std::result::Result<T, E>;

/// Why a command did not succeed.
#[derive(Debug)]
pub enum Failure {
    /// The command line asks for something impossible.
    Usage(String),
    /// The data was wrong, or the run failed.
    Run(String),
    /// A program failed, and its status is passed on.
    Program(String, u8),
    /// The reader of standard output has gone, as `head` does.
    ClosedPipe,
}

impl Failure {
    pub fn status(&self) -> u8 {
        match self {
            Self::Run(_) => 1,
            Self::Usage(_) => 2,
            Self::Program(_, status) => *status,
            // What a shell reports for a filter that SIGPIPE has ended.
            Self::ClosedPipe => 128 + libc::SIGPIPE as u8,
        }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Usage(message) | Self::Run(message) | Self::Program(message, _) => f.write_str(message),
            Self::ClosedPipe => f.write_str("standard output is closed"),
        }
    }
}

impl From<unisono::Error> for Failure {
    fn from(error: unisono::Error) -> Self {
        Self::Run(error.to_string())
    }
}

/// Turns any error into a failed run.
pub trait Context<T> {
    /// Puts `what` before the cause.
    fn context(self, what: impl fmt::Display) -> Result<T>;
}

impl<T, E: fmt::Display> Context<T> for Result<T, E> {
    fn context(self, what: impl fmt::Display) -> Result<T> {
        self.map_err(|cause| Failure::Run(format!("{what}: {cause}")))
    }
}
