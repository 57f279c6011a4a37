//! Runs the current test again in a child process, whose environment can then differ from the start.

use std::env;
use std::process::{Command, Output};

const INSIDE: &str = "TESTKIT_INSIDE";

/// Is true in the child. In the parent it waits for the child, panics if that failed, and is false.
///
/// ```no_run
/// if !unisono_testkit::rerun(unisono_testkit::real_nvrtc) {
///     return;
/// }
/// ```
#[must_use]
pub fn rerun(prepare: impl FnOnce(&mut Command)) -> bool {
    let Some(output) = rerun_output(prepare) else { return true };
    let (printed, errors) =
        (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success(), "the child ended with {}:\n{printed}{errors}", output.status);
    eprint!("{printed}{errors}");
    false
}

/// Is `None` in the child. In the parent it gives how the child ended, for tests that expect a failure.
#[must_use]
pub fn rerun_output(prepare: impl FnOnce(&mut Command)) -> Option<Output> {
    let thread = std::thread::current();
    let test = thread.name().filter(|name| *name != "main").expect("called on a test's own thread");
    if env::var(INSIDE).is_ok_and(|inside| inside == test) {
        return None;
    }
    let mut command = Command::new(env::current_exe().expect("the test binary has a path"));
    command.args([test, "--exact", "--nocapture"]).env(INSIDE, test);
    prepare(&mut command);
    let output = command.output().expect("the test binary can be started");
    let printed = String::from_utf8_lossy(&output.stdout);
    assert!(!printed.contains("running 0 tests"), "the child found no test named {test}");
    crate::relay_skips(&String::from_utf8_lossy(&output.stderr));
    Some(output)
}
