//! `unisono verify`: checks every collective, type, operator and plan, bit for bit.

mod case;
mod chain;
mod experts;
mod groups;
mod layout;
mod neighbours;
mod norms;
mod programme;
mod trial;

use std::time::Instant;

use indicatif::ProgressBar;
use serde::{Deserialize, Serialize};

use crate::failure::{Failure, Result};
use crate::job::{JobArguments, Task, launch};
use crate::output::{progress_bar, say};
use crate::text::counted;
pub use trial::work;

const FAILURES_SHOWN: u64 = 12;

#[derive(clap::Args, Debug)]
pub struct Arguments {
    #[command(flatten)]
    scope: Scope,
    #[command(flatten)]
    job: JobArguments,
}

/// Which cases to run.
#[derive(clap::Args, Clone, Debug, Serialize, Deserialize)]
pub struct Scope {
    /// Use fewer and smaller cases, which still cover every plan, type and operator
    #[arg(long)]
    quick: bool,
    /// Run only the cases whose description holds all of these words, such as "all-reduce ring/ float16"
    #[arg(long, value_name = "WORDS")]
    only: Option<String>,
    /// Chooses the data, and which sizes, types and offsets meet which plan
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

#[derive(Serialize, Deserialize)]
enum Event {
    Started {
        description: String,
        cases: u64,
    },
    Checking {
        stage: String,
    },
    Checked {
        cases: u64,
    },
    StageOver,
    Wrong(String),
    /// How many results were wrong, over all ranks.
    Over {
        failures: u64,
    },
}

pub fn main(arguments: Arguments) -> Result<()> {
    let job = arguments.job.resolve_or_join()?;
    let (start, bar) = (Instant::now(), if job.reports() { progress_bar(0) } else { ProgressBar::hidden() });
    let (mut stage_start, mut stage_first, mut shown, mut failures) = (start, 0, 0, 0);
    if job.reports() {
        say(format_args!("Verifying {job}"))?;
    }
    let outcome = launch(&job, &Task::Verify(arguments.scope), None, |event| {
        match event {
            Event::Started { description, cases } => {
                bar.suspend(|| say(description))?;
                bar.set_length(cases);
            }
            Event::Checking { stage } => {
                (stage_start, stage_first) = (Instant::now(), bar.position());
                bar.set_message(stage);
            }
            Event::Checked { cases } => bar.inc(cases),
            Event::StageOver => {
                let (cases, seconds) = (bar.position() - stage_first, stage_start.elapsed().as_secs_f64());
                let line = format!("  {:32} {:>11} {seconds:6.1} s", bar.message(), counted(cases, "case"));
                bar.suspend(|| say(line))?;
            }
            Event::Wrong(failure) => {
                shown += 1;
                if shown <= FAILURES_SHOWN {
                    bar.suspend(|| say(format_args!("WRONG {failure}")))?;
                }
            }
            Event::Over { failures: total } => failures = total,
        }
        Ok(())
    });
    bar.finish_and_clear();
    outcome?;
    if !job.reports() {
        return Ok(());
    }
    match (bar.length().unwrap_or(0), failures) {
        (0, _) => Err(Failure::Usage("no case's description holds all the words of --only".into())),
        (cases, 0) => say(format_args!("Passed: {} in {:.1?}", counted(cases, "case"), start.elapsed())),
        (_, _) => Err(Failure::Run(format!(
            "verification failed: {}; --only runs the cases whose description holds given words",
            counted(failures, "wrong result")
        ))),
    }
}
