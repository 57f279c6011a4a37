//! `unisono run`.

use std::collections::HashSet;
use std::fs;
use std::path::Path;
use std::process::Command;

use rustix::process::{Pid, Signal, kill_process};

use crate::{eventually, fails, is_running, succeeds, unisono};

/// Three ranks of a shell script, in `directory`.
fn script(directory: &Path, script: &str) -> Command {
    let mut command = unisono("run -n 3 -- sh -c");
    command.arg(script).current_dir(directory);
    command
}

/// The process ids that the ranks have written to files named after them.
fn written(directory: &Path) -> Vec<String> {
    let texts = (0..3).filter_map(|rank| fs::read_to_string(directory.join(rank.to_string())).ok());
    texts.filter(|text| text.ends_with('\n')).collect()
}

#[test]
fn each_rank_gets_its_number_and_the_same_id() {
    let out = succeeds(&mut script(Path::new("/"), "echo $UNISONO_RANK/$UNISONO_RANKS $UNISONO_ID"));
    let (ranks, ids): (HashSet<_>, HashSet<_>) =
        out.lines().map(|line| line.split_once(' ').unwrap()).unzip();
    assert_eq!(ranks, HashSet::from(["0/3", "1/3", "2/3"]));
    assert!(ids.len() == 1 && ids.iter().all(|id| id.parse::<unisono::UniqueId>().is_ok()));
}

#[test]
fn arguments_reach_the_program_as_typed() {
    assert_eq!(succeeds(unisono("run -n 1 printf %s|%s -n").arg("a $HOME; b")), "-n|a $HOME; b");
}

#[test]
fn a_failing_rank_is_named_and_ends_the_rest_with_their_children() {
    for (ending, named) in [("exit 7", "status: 7"), ("kill -KILL $$", "SIGKILL")] {
        let directory = tempfile::tempdir().unwrap();
        let ranks = format!(
            "if [ $UNISONO_RANK = 1 ]; then until [ -s 0 -a -s 2 ]; do sleep 0.01; done; {ending}; fi
            [ $UNISONO_RANK = 2 ] && trap '' TERM
            sleep 1000 & echo $! > $UNISONO_RANK; wait"
        );
        fails(1, &mut script(directory.path(), &ranks), &["rank 1 (process", named]);
        let children = written(directory.path());
        assert!(children.len() == 2 && !children.iter().any(|child| is_running(child)));
    }
}

#[test]
fn no_rank_outlives_the_launcher() {
    for signal in [Signal::TERM, Signal::KILL] {
        let directory = tempfile::tempdir().unwrap();
        let mut launcher =
            script(directory.path(), "echo $$ > $UNISONO_RANK; exec sleep 1000").spawn().unwrap();
        eventually(|| written(directory.path()).len() == 3);
        kill_process(Pid::from_child(&launcher), signal).unwrap();
        assert!(!launcher.wait().unwrap().success());
        eventually(|| !written(directory.path()).iter().any(|rank| is_running(rank)));
    }
}

#[test]
fn a_missing_program_is_named() {
    fails(1, &mut unisono("run -n 2 -- no-such-program"), &["cannot start", "no-such-program"]);
}
