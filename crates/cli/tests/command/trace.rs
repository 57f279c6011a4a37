//! `unisono trace`, on what real jobs have left.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::thread::{scope, sleep};
use std::time::Duration;

use serde_json::Value;
use unisono::{Buffer, Collectives, Communicator, Config, Device, InPlace, Op, Result, Stream};
use unisono_testkit::{Double, rerun_output};

use crate::{ends_with, fails, unisono};

const AWKWARD_NAME: &str = "a \"name\"\n\x1b[2J\\";
const LATENESS: Duration = Duration::from_millis(1500);

/// Runs the current test again as a traced job, and gives its directory. It is `None` in that job.
fn traced(succeeds: bool, prepare: impl FnOnce(&mut Command)) -> Option<tempfile::TempDir> {
    let directory = tempfile::tempdir().unwrap();
    let end = rerun_output(|command| prepare(command.env("UNISONO_TRACE", directory.path())))?;
    assert_eq!(end.status.success(), succeeds, "{}", String::from_utf8_lossy(&end.stderr));
    Some(directory)
}

fn on_ranks(devices: &[Device], work: impl Fn(&Communicator) -> Result<()> + Sync) {
    let ranks = Communicator::all_with(devices, &Config::new().name(AWKWARD_NAME)).unwrap();
    scope(|scope| ranks.iter().for_each(|rank| _ = scope.spawn(|| work(rank).unwrap())));
}

/// Gives the summary, the warnings and the timeline's events.
fn merge(directory: &Path) -> (String, String, Vec<Value>) {
    let (summary, warnings) = ends_with(0, unisono("trace").arg(directory));
    let timeline: Value =
        serde_json::from_slice(&fs::read(directory.join("timeline.json")).unwrap()).unwrap();
    (summary, warnings, timeline["traceEvents"].as_array().unwrap().clone())
}

fn named<'a>(events: &'a [Value], name: &str) -> Vec<&'a Value> {
    events.iter().filter(|event| event["name"] == name).collect()
}

/// The first rank named must be this one, with about the lateness that it was given.
#[track_caller]
fn assert_late(summary: &str, rank: usize, call: &str) {
    let line = summary.lines().find(|line| line.contains("was late by")).expect(summary);
    let seconds =
        line.split_once("by up to ").and_then(|(_, rest)| rest.split_once("s at ")?.0.parse::<f64>().ok());
    assert!(line.starts_with(&format!("  rank {rank} (")) && line.ends_with(call), "{summary}");
    assert!(seconds.is_some_and(|seconds| seconds < 60.0), "{summary}");
}

#[test]
fn a_late_rank_is_named_and_names_stay_text() {
    let Some(directory) = traced(true, |_| {}) else {
        return on_ranks(&[Device::Host; 3], |rank| {
            rank.barrier()?;
            sleep(if rank.rank() == 1 { LATENESS } else { Duration::ZERO });
            rank.all_reduce(InPlace, &mut [0u8; 7], Op::Max)
        });
    };
    let (summary, warnings, events) = merge(directory.path());
    assert_late(&summary, 1, "call 2, all-reduce(count 7, uint8, max)");
    let name = format!("{AWKWARD_NAME:?}");
    assert!(
        warnings.is_empty() && summary.contains(&name) && !summary.contains("died"),
        "{summary}{warnings}"
    );
    let processes = named(&events, "process_name");
    assert!(processes.len() == 3 && processes[2]["args"]["name"].as_str().unwrap().contains(&name));
    let calls = named(&events, "#2 all-reduce(count 7, uint8, max)");
    assert!(calls.len() == 3 && calls[0]["dur"].as_f64() > Some(1e6), "{calls:?}");
    assert_eq!(merge(directory.path()), (summary, warnings, events));
}

#[test]
fn a_job_that_was_killed_shows_who_never_came() {
    let Some(directory) = traced(false, |_| {}) else {
        return on_ranks(&[Device::Host; 3], |rank| {
            rank.barrier()?;
            if rank.rank() == 2 {
                sleep(LATENESS);
                // SAFETY: the call takes no pointer.
                unsafe { libc::raise(libc::SIGKILL) };
            }
            rank.broadcast(InPlace, &mut [0u8; 7], 2)
        });
    };
    let (summary, _, events) = merge(directory.path());
    let line = |words: &str| summary.lines().find(|line| line.contains(words)).expect(&summary);
    assert!(line("never came to call 2, broadcast").contains("rank 2 ("), "{summary}");
    assert!(
        line("ends after barrier").contains("rank 2 (") && line("ends in broadcast").contains("rank 0 (")
    );
    assert_eq!(named(&events, "#2 broadcast(count 7, uint8, root 2) (never ended)").len(), 2);
}

#[test]
fn truncated_and_foreign_files_are_named_and_the_rest_is_shown() {
    let Some(directory) = traced(true, |_| {}) else {
        return on_ranks(&[Device::Host; 3], |rank| rank.barrier());
    };
    let mut files: Vec<_> = fs::read_dir(&directory).unwrap().map(|entry| entry.unwrap().path()).collect();
    files.sort();
    let [first, second, third] = [0, 1, 2].map(|rank| fs::read_to_string(&files[rank]).unwrap());
    fs::write(&files[0], first.replace('\n', "\r\n").replace("\"host\":\"", "\"host\":\"\\u001b\\n"))
        .unwrap();
    fs::write(&files[1], &second[..second.len() - 9]).unwrap();
    let strangers = [
        ("copy.trace", third.clone().into_bytes(), "second trace of rank 2"),
        ("empty.trace", vec![], "header"),
        ("long.trace", [third.as_bytes(), &[0; 3 << 20]].concat(), "longer than 1 MiB"),
        ("newer.trace", third.replace("\"version\":1", "\"version\":99").into_bytes(), "version 99"),
        ("photo.png", vec![0x89; 5000], "header"),
        ("range.trace", third.replace("\"rank\":2", "\"rank\":3").into_bytes(), "damaged"),
    ];
    strangers
        .iter()
        .for_each(|(name, bytes, _)| fs::write(directory.path().join(format!("z-{name}")), bytes).unwrap());

    let (summary, warnings, events) = merge(directory.path());
    for (name, reason) in
        strangers.iter().map(|(name, _, reason)| (*name, *reason)).chain([("rank1.trace", "truncated")])
    {
        assert!(
            warnings.lines().any(|line| line.contains(name) && line.contains(reason)),
            "{name}: {warnings}"
        );
    }
    assert!(summary.contains("rank 1 has left no trace") && !summary.contains('\x1b'), "{summary}");
    assert_eq!(named(&events, "#1 barrier").len(), 2);
}

#[test]
fn a_directory_without_traces_is_an_error() {
    let directory = tempfile::tempdir().unwrap();
    fails(1, unisono("trace").arg(directory.path()), &["no trace", "UNISONO_TRACE"]);
    fails(1, unisono("trace").arg(directory.path().join("missing")), &["cannot read", "missing"]);
    fails(2, unisono("trace -o job-rank0.trace").arg(directory.path()), &["another ending"]);
    fails(
        1,
        unisono("bench -e 8 --device host").env("UNISONO_TRACE", "/dev/null/traces"),
        &["UNISONO_TRACE"],
    );
}

#[test]
fn kernels_show_a_late_replay_their_phases_their_peers_and_an_abort() {
    let Some(directory) = traced(true, |command| Double::new().apply(command)) else {
        return on_ranks(&[Device::Cuda(0), Device::Cuda(1)], |rank| {
            let (device, peer) = (rank.device(), 1 - rank.rank());
            let (stream, mut values) = (Stream::new(device)?, Buffer::<f32>::zeroed(device, 100_000)?);
            let on = rank.on(&stream);
            let graph = stream.capture(|| on.all_reduce(InPlace, &mut values, Op::Sum))?;
            sleep(if rank.rank() == 0 { LATENESS } else { Duration::ZERO });
            graph.launch(&stream)?;
            if peer == 1 {
                on.send(values.slice(..5)?, peer)
            } else {
                on.receive(values.slice_mut(..5)?, peer)
            }?;
            on.barrier()?;
            stream.synchronize()?;
            if peer == 0 {
                on.barrier()?;
                sleep(LATENESS / 5);
                rank.abort_handle().abort();
            }
            Ok(())
        });
    };
    let (summary, _, events) = merge(directory.path());
    assert_late(&summary, 0, "a kernel's all-reduce(count 100000, float32, sum)");
    assert!(summary.contains("rank 1 failed: the communicator was aborted"), "{summary}");
    for name in ["kernel", "all-reduce(count 100000, float32, sum) on channel 0", "phase 0", "sent to rank 1"]
    {
        assert!(!named(&events, name).is_empty(), "the timeline has no {name}");
    }
    assert_eq!(named(&events, "received from rank 0")[0]["args"]["bytes"], 20);

    // The GPU's clock has another origin than the machine's.
    let time = |event: &Value| event["ts"].as_f64().unwrap();
    let (abort, failure) =
        (time(named(&events, "abort")[0]), time(named(&events, "failure").last().unwrap()));
    assert!((abort - failure).abs() < 30e6, "{abort} {failure}");
}

#[test]
fn machines_share_one_clock() {
    // A namespace for time takes the same rights.
    let Some(_) = unisono_testkit::Namespace::new() else { return };
    let directory = tempfile::tempdir().unwrap();
    let script =
        "exec unshare --time --monotonic ${UNISONO_RANK}00000 --fork \"$0\" bench --device host -e 8 -i 1";
    let mut job = unisono("run --hosts 3 sh -c");
    crate::succeeds(job.args([script, crate::EXECUTABLE]).env("UNISONO_TRACE", directory.path()));
    let (_, _, events) = merge(directory.path());
    let ends: Vec<_> =
        named(&events, "destroyed").iter().map(|event| event["ts"].as_f64().unwrap()).collect();
    assert!(ends.len() >= 3 && ends.iter().all(|&microseconds| microseconds < 1e9), "{ends:?}");
}

#[test]
fn traces_of_release_0_1_open_whole() {
    let (saved, timeline) = (
        Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/command/saved/traces"),
        tempfile::NamedTempFile::new().unwrap(),
    );
    let (summary, warnings) = ends_with(0, unisono("trace").arg(saved).arg("-o").arg(timeline.path()));
    assert!(
        warnings.is_empty() && summary.contains("rank 1 failed: the communicator was aborted"),
        "{summary}{warnings}"
    );
    assert_late(&summary, 0, "a kernel's all-reduce(count 100000, float32, sum)");
    let timeline = fs::read_to_string(timeline.path()).unwrap();
    assert!(["phase 0", "sent to rank 1", "abort", "destroyed"].iter().all(|name| timeline.contains(name)));
}
