//! `unisono trace`: merges the files that `UNISONO_TRACE` left into one timeline, and says which rank was late.

mod read;
mod summary;
mod timeline;

use std::collections::BTreeMap;
use std::path::PathBuf;

use crate::failure::{Context, Failure, Result};
use crate::output::say;
use crate::text::counted;
use read::RankTrace;

#[derive(clap::Args, Debug)]
pub struct Arguments {
    /// The directory that UNISONO_TRACE named
    directory: PathBuf,
    /// Where to write the timeline [default: timeline.json in that directory]
    #[arg(short, long)]
    output: Option<PathBuf>,
}

/// The ranks of one communicator that have left a file, by rank.
type Communicator = BTreeMap<usize, RankTrace>;

pub fn main(Arguments { directory, output }: Arguments) -> Result<()> {
    let output = output.unwrap_or_else(|| directory.join(read::TIMELINE));
    if output.extension().is_some_and(|extension| extension == "trace") {
        return Err(Failure::Usage(format!(
            "{output:?} could be a rank's trace: give the timeline another ending"
        )));
    }
    let communicators = read::directory(&directory, &output)?;
    let files = communicators.iter().map(|ranks| ranks.len() as u64).sum();
    if files == 0 {
        return Err(Failure::Run(format!(
            "{directory:?} holds no trace: run the job with UNISONO_TRACE set to it"
        )));
    }
    communicators.iter().flat_map(summary::lines).try_for_each(say)?;
    timeline::write(&communicators, &output).context(format!("cannot write {output:?}"))?;
    say(format_args!("The timeline of {} is in {output:?}; Perfetto opens it.", counted(files, "file")))
}
