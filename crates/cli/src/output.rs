//! Writes results to standard output, and progress to standard error.

use std::fmt::Display;
use std::io;

use indicatif::{ProgressBar, ProgressStyle};
use rustix::io::Errno;
use unisono_bootstrap::standard::write_all;

use crate::failure::{Context, Failure, Result};

/// Prints a line. Unlike `println!`, it does not panic when the reader has gone.
pub fn say(line: impl Display) -> Result<()> {
    match write_all(io::stdout(), format!("{line}\n").as_bytes()) {
        Err(Errno::PIPE) => Err(Failure::ClosedPipe),
        outcome => outcome.context("cannot write to standard output"),
    }
}

/// Names a problem on standard error. Unlike `eprintln!`, it does not panic when the reader has gone.
pub fn complain(problem: impl Display) {
    let _ = write_all(io::stderr(), format!("unisono: {problem}\n").as_bytes());
}

/// A bar that shows only on a terminal.
pub fn progress_bar(length: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg:32} {wide_bar} {pos}/{len} {elapsed}");
    ProgressBar::new(length).with_style(style.expect("the template is valid"))
}
