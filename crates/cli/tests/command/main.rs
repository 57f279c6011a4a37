//! The `unisono` command on the host, as its users type it.

mod amd;
mod bench;
mod clusters;
mod launchers;
mod plan;
mod preload;
mod run;
mod tools;
mod trace;
mod verify;

use std::path::Path;
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

const EXECUTABLE: &str = env!("CARGO_BIN_EXE_unisono");

/// The command with arguments that hold no spaces. It sees no GPU and no tuning file.
fn unisono(arguments: &str) -> Command {
    let mut command = Command::new(EXECUTABLE);
    command.args(arguments.split_whitespace());
    command.env("CUDA_VISIBLE_DEVICES", "").env("HIP_VISIBLE_DEVICES", "-1");
    command.env("UNISONO_TUNING", "off").env("UNISONO_TIMEOUT", "2m");
    command
}

/// Runs a command that must end with `status`, and gives its standard output and its standard error.
#[track_caller]
fn ends_with(status: i32, command: &mut Command) -> (String, String) {
    let output = command.output().unwrap();
    let [out, error] =
        [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text).into_owned());
    assert_eq!(output.status.code(), Some(status), "{command:?}\n{out}\n{error}");
    (out, error)
}

#[track_caller]
fn succeeds(command: &mut Command) -> String {
    ends_with(0, command).0
}

/// Runs a command that must end with `status` and say each of `words` on standard error.
#[track_caller]
fn fails(status: i32, command: &mut Command, words: &[&str]) {
    let (_, error) = ends_with(status, command);
    assert!(words.iter().all(|word| error.contains(word)), "{command:?} does not say {words:?}:\n{error}");
}

/// Waits for something that another process does.
#[track_caller]
fn eventually(mut holds: impl FnMut() -> bool) {
    assert!((0..6000).any(|_| holds() || (sleep(Duration::from_millis(10)), false).1), "it never happened");
}

fn is_running(process: &str) -> bool {
    let status = std::fs::read_to_string(Path::new("/proc").join(process.trim()).join("status"));
    status.is_ok_and(|status| !status.contains("State:\tZ"))
}

#[test]
fn bad_usage_is_status_2_and_names_the_cause() {
    for (arguments, cause) in [
        ("", "Usage"),
        ("bench all-reduse", "all-reduse"),
        ("bench -n 0", "from 1 to 16384"),
        ("verify -n 16385", "from 1 to 16384"),
        ("bench -d float24", "float24"),
        ("bench -o xor", "integer"),
        ("bench broadcast -n 2 -r 2", "root 2"),
        ("bench -b 1M -e 1K", "above the last"),
        ("bench -e 12Q", "12Q"),
        ("bench -e 9999T", "up to 1 TiB"),
        ("bench -f 1", "above 1"),
        ("bench -f 1.0000001", "raise -f"),
        ("bench -i 0", "--iterations"),
        ("bench --plan fastest", "no plan"),
        ("bench --device host --graph", "needs a GPU"),
        ("bench --plot /nowhere/picture.svg", "/nowhere"),
        ("bench --from saved.json -n 2", "cannot be used with"),
        ("verify --quick --only nonsense", "--only"),
        ("run -n 2", "PROGRAM"),
        ("preload", "COMMAND"),
    ] {
        fails(2, &mut unisono(arguments), &[cause]);
    }
}

#[test]
fn a_missing_device_is_a_failed_run() {
    fails(1, &mut unisono("bench --device hip"), &["ROC"]);
    let (_, error) = ends_with(1, &mut unisono("verify --device CUDA"));
    // The second is what a machine that has a driver says.
    assert!(error.contains("libcuda") || error.contains("CUDA_VISIBLE_DEVICES"), "{error}");
}

#[test]
fn a_rank_that_fails_ends_the_job_with_its_message() {
    fails(
        1,
        unisono("bench -n 3").env("UNISONO_TRACE", "/dev/null/x"),
        &["rank ", "UNISONO_TRACE", "/dev/null/x"],
    );
    fails(1, unisono("bench -n 3").env("UNISONO_PROTO", "pigeon"), &["UNISONO_PROTO", "pigeon"]);
}
