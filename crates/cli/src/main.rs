//! The `unisono` command.

mod bench;
mod children;
mod doctor;
mod exercise;
mod failure;
mod hosts;
mod job;
mod norm;
mod output;
mod plan;
mod preload;
mod report;
mod run;
mod signals;
mod stretch;
mod text;
mod trace;
mod tune;
mod verify;

use std::process::ExitCode;

use clap::Parser;

/// Fast, reproducible collectives for GPU and host memory.
#[derive(Parser)]
#[command(name = "unisono", version)]
#[command(after_help = "Exit status: 0 for success, 1 for wrong data or a failed run, 2 for bad usage.")]
enum Command {
    /// Time collectives over a sweep of sizes, and check their results
    Bench(Box<bench::Arguments>),
    /// Check every collective, type, operator and plan, bit for bit
    Verify(verify::Arguments),
    /// Start a program once for each rank, on this machine
    Run(run::Arguments),
    /// Run a program that uses NCCL with this library in its place
    Preload(preload::Arguments),
    /// Measure every plan on this machine, and write the winners where selection reads them
    Tune(tune::Arguments),
    /// Show how a call would run on a cluster of any size: candidates, choice, checker and steps
    Plan(plan::Arguments),
    /// Show what this machine offers, try it, and say what to do about anything wrong
    Doctor(doctor::Arguments),
    /// Merge the traces of a job's ranks into one timeline, and say which rank was late
    Trace(trace::Arguments),
    /// Serve as some of the ranks of another unisono command
    #[command(hide = true)]
    Worker,
}

/// clap has no long options with one dash, and reads mpirun's `-np` as `-n p`, which fails.
fn parse() -> Command {
    Command::try_parse().unwrap_or_else(|_| {
        let mut words: Vec<_> = std::env::args_os().collect();
        if let Some(word) = words.iter_mut().find(|word| *word == "-np") {
            *word = "-n".into();
        }
        Command::parse_from(words)
    })
}

fn main() -> ExitCode {
    let command = parse();
    // That one becomes the user's program, which must find what it would have inherited.
    if !matches!(command, Command::Preload(_)) {
        signals::prepare_for_children();
    }
    let outcome = match command {
        Command::Bench(arguments) => bench::main(*arguments),
        Command::Verify(arguments) => verify::main(arguments),
        Command::Run(arguments) => run::main(arguments),
        Command::Preload(arguments) => preload::main(arguments),
        Command::Tune(arguments) => tune::main(arguments),
        Command::Plan(arguments) => plan::main(arguments),
        Command::Doctor(arguments) => doctor::main(arguments),
        Command::Trace(arguments) => trace::main(arguments),
        Command::Worker => job::serve(),
    };
    outcome.map_or_else(
        |failure| {
            if !matches!(failure, failure::Failure::ClosedPipe) {
                output::complain(&failure);
            }
            ExitCode::from(failure.status())
        },
        |()| ExitCode::SUCCESS,
    )
}
