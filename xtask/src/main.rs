//! Builds and tests the project: `cargo xtask --help`.

mod dist;
mod lint;
mod shell;

use std::process::ExitCode;

use clap::Parser;

use shell::{Result, cargo, run};

/// Builds and tests the project.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Install the tools, then run the linters and every test
    Test,
    /// Install the tools, then run only the linters
    Lint,
    /// Build the install prefix in dist/
    Dist,
}

fn main() -> ExitCode {
    let outcome = match Task::parse() {
        Task::Test => lint::lint().and_then(|()| test()),
        Task::Lint => lint::lint(),
        Task::Dist => dist::dist(),
    };
    outcome.map_or_else(
        |problem| {
            eprintln!("xtask: {problem}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn test() -> Result {
    // `cargo test` does not build the C library, which some tests load.
    run(&mut cargo("build --locked"))?;
    run(&mut cargo("test --locked --workspace --no-fail-fast"))
}
