//! Runs the formatters and linters of every language in the project.

use std::path::PathBuf;
use std::process::Command;

use unisono_testkit::tools;

use crate::shell::{Result, cargo, files, run};

/// Runs all of them, even after one has failed.
pub fn lint() -> Result {
    let sources = files("")?;
    let with_extension = |extensions: &[&str]| -> Vec<&PathBuf> {
        let has_one =
            |path: &&PathBuf| path.extension().is_some_and(|found| extensions.iter().any(|e| found == *e));
        sources.iter().filter(has_one).collect()
    };
    let python = with_extension(&["py", "pyi"]);
    let typed: Vec<_> =
        python.iter().copied().filter(|path| !path.iter().any(|part| part == "tests")).collect();
    let native = with_extension(&["c", "cc", "cpp", "cu", "h", "hpp"]);

    let mut documentation = cargo("doc --locked --workspace --no-deps");
    documentation.env("RUSTDOCFLAGS", "-D warnings");
    let commands = [
        Some(cargo("fmt --all --check")),
        Some(cargo("clippy --locked --workspace --all-targets -- -D warnings")),
        tool("clang-format", "--dry-run --Werror", &native),
        tool("ruff", "check --no-cache", &python),
        tool("ruff", "format --no-cache --check", &python),
        // The examples import frameworks that are too large to install for this.
        tool("mypy", "--cache-dir target/mypy --disallow-untyped-defs --ignore-missing-imports", &typed),
        Some(documentation),
    ];
    let failures: Vec<_> =
        commands.into_iter().flatten().filter_map(|mut command| run(&mut command).err()).collect();
    if failures.is_empty() { Ok(()) } else { Err(failures.join("\n       ")) }
}

/// `None` if there are no files for it.
fn tool(name: &str, arguments: &str, files: &[&PathBuf]) -> Option<Command> {
    let mut command = Command::new(tools().program(name));
    command.args(arguments.split(' ')).args(files);
    (!files.is_empty()).then_some(command)
}
