//! What becomes of a test that this machine cannot run. Cargo would count it as passed, and hide what it printed.

use std::fmt::Display;
use std::io::Write;

/// Begins the line for a skipped test, as in pytest's summary.
const MARK: &str = "SKIPPED ";

/// Says that the current test, or a part of it, does not run. Under `CI=true` that fails the test.
#[track_caller]
pub fn skip(reason: impl Display) {
    announce(&format!("{MARK}{}: {reason}", std::thread::current().name().unwrap_or("a test")));
}

/// Does the same for each test that a child process, or `pytest -rs`, says that it skipped.
#[track_caller]
pub fn relay_skips(printed: &str) {
    printed.lines().filter(|line| line.starts_with(MARK)).for_each(announce);
}

#[track_caller]
fn announce(line: &str) {
    assert!(!std::env::var("CI").is_ok_and(|ci| ci == "true"), "under CI=true every test must run: {line}");
    // Unlike `eprintln!`, this is not captured.
    let _ = std::io::stderr().write_all(format!("{line}\n").as_bytes());
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    #[test]
    fn a_skip_fails_in_ci_and_shows_elsewhere() {
        const TEST: &str = "skip::tests::a_skip_fails_in_ci_and_shows_elsewhere";
        if let Ok(reason) = std::env::var("REASON_TO_SKIP") {
            return super::skip(reason);
        }
        // Not a rerun, since that turns the capture off.
        let with = |ci| {
            let mut test = Command::new(std::env::current_exe().unwrap());
            test.args([TEST, "--exact"]).env("REASON_TO_SKIP", "no card").env("CI", ci).output().unwrap()
        };
        let (in_ci, elsewhere) = (with("true"), with(""));
        assert!(!in_ci.status.success() && String::from_utf8_lossy(&in_ci.stdout).contains("no card"));
        assert!(elsewhere.status.success());
        assert_eq!(String::from_utf8_lossy(&elsewhere.stderr), format!("SKIPPED {TEST}: no card\n"));
    }
}
