//! `cargo xtask chaos`: runs seeded random programs with a fault in each, and judges how they end.

mod call;
mod canary;
mod equipment;
mod fault;
mod judge;
mod machines;
mod program;
mod rank;
mod report;
mod resources;
mod supervise;
mod trial;
mod worker;

use std::collections::BTreeMap;
use std::process::ExitCode;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use clap::Parser;
use unisono_testkit::Switch;

use fault::Fault;
use machines::Cluster;
use trial::{Conditions, Trial};

/// A trial that is not clean gives the reason.
type Result<T = (), E = String> = std::result::Result<T, E>;

/// Runs seeded random programs with a fault in each. A trial is clean if every rank gets correct data or the right
/// error, in time, and nothing is left behind.
#[derive(Parser)]
#[command(bin_name = "cargo xtask chaos", args_override_self = true)]
struct Arguments {
    /// The first trial's seed; the others count up from it [default: random]
    #[arg(long)]
    seed: Option<u32>,
    /// How many trials to run
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u32).range(1..))]
    trials: u32,
    /// How many trials to run at once
    #[arg(long, default_value_t = 4, value_parser = clap::value_parser!(u8).range(1..))]
    jobs: u8,
    /// The faults to take in turn [default: all that the device can suffer]
    #[arg(long, value_enum, ignore_case = true, value_delimiter = ',')]
    faults: Vec<Fault>,
    /// Print each trial's program, and what its ranks said
    #[arg(long)]
    verbose: bool,
    #[command(flatten)]
    conditions: Conditions,
    /// Serve as some of a trial's ranks
    #[arg(long, hide = true, exclusive = true)]
    worker: bool,
}

/// The trials of one fault.
#[derive(Default)]
struct Tally {
    trials: u32,
    clean: u32,
    /// The longest that an error came after it was due.
    slowest: Option<Duration>,
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let outcome = if arguments.worker { worker::serve() } else { run(&arguments) };
    outcome.map_err(|problem| eprintln!("chaos: {problem}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn run(arguments: &Arguments) -> Result {
    let Arguments { trials, jobs, conditions, .. } = *arguments;
    let faults = Fault::choose(&arguments.faults, conditions)?;
    let switch = machines::enter(conditions)?;
    let first = u64::from(arguments.seed.unwrap_or_else(|| fastrand::u32(..)));
    conditions.prepare()?;

    let (next, tallies) = (AtomicU64::new(first), Mutex::new(BTreeMap::<Fault, Tally>::new()));
    let seeds = first..first + u64::from(trials);
    let work = || {
        while let Some(seed) = Some(next.fetch_add(1, Ordering::Relaxed)).filter(|seed| seeds.contains(seed))
        {
            let fault = faults[(seed % faults.len() as u64) as usize];
            let outcome =
                attempt(&Trial::new(seed as u32, fault, conditions), switch.as_ref(), arguments.verbose);
            let mut tallies = tallies.lock().expect("counting does not panic");
            let tally = tallies.entry(fault).or_default();
            tally.trials += 1;
            tally.clean += u32::from(outcome.is_some());
            tally.slowest = tally.slowest.max(outcome.flatten());
        }
    };
    std::thread::scope(|scope| (0..jobs).for_each(|_| _ = scope.spawn(work)));

    let tallies = tallies.into_inner().expect("counting does not panic");
    println!("{:12} {:>6} {:>6}  slowest error", "fault", "trials", "clean");
    for (fault, Tally { trials, clean, slowest }) in &tallies {
        let slowest = slowest.map_or("-".to_owned(), |delay| format!("{} ms", delay.as_millis()));
        println!("{:12} {trials:6} {clean:6}  {slowest}", fault.to_string());
    }
    let clean: u32 = tallies.values().map(|tally| tally.clean).sum();
    println!("{clean} of {trials} trials from seed {first} are clean");
    if clean == trials { Ok(()) } else { Err(format!("{} were not", trials - clean)) }
}

/// Runs a trial and, if it is clean, gives how long its slowest error took.
fn attempt(trial: &Trial, switch: Option<&Switch>, verbose: bool) -> Option<Option<Duration>> {
    let mut evidence = report::Evidence::default();
    let verdict = supervise::run(trial, &Cluster::new(trial, switch), &mut evidence)
        .and_then(|()| judge::judge(trial, &evidence));
    match &verdict {
        Err(problem) => {
            println!(
                "FAILED: {problem}\n{trial}{evidence}replay it with: cargo xtask chaos {}\n",
                trial.flags()
            )
        }
        Ok(_) if verbose => println!("{trial}{evidence}"),
        Ok(_) => {}
    }
    verdict.ok()
}
