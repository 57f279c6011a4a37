//! `unisono run`.

use std::collections::HashSet;
use std::fs;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use rustix::process::{Pid, Signal, kill_process};

use crate::{EXECUTABLE, ends_with, eventually, fails, is_running, succeeds, unisono};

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
fn each_rank_gets_what_pytorch_reads() {
    let echo = "echo $RANK $LOCAL_RANK $WORLD_SIZE $LOCAL_WORLD_SIZE $MASTER_ADDR:$MASTER_PORT";
    let out = succeeds(script(Path::new("/"), echo).env("RANK", "7").env("MASTER_PORT", "1"));
    let port: u16 = out.trim().rsplit(':').next().unwrap().parse().unwrap();
    let expected: HashSet<_> = (0..3).map(|rank| format!("{rank} {rank} 3 3 127.0.0.1:{port}")).collect();
    assert!(port > 1 && out.lines().map(String::from).collect::<HashSet<_>>() == expected, "{out}");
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
fn the_other_ranks_may_finish_after_one_has_failed() {
    let directory = tempfile::tempdir().unwrap();
    let ranks = "if [ $UNISONO_RANK = 1 ]; then echo $$ > 1; exit 1; fi
        until [ -s 1 ] && ! kill -0 $(cat 1); do sleep 0.01; done; sleep 0.1; echo result";
    assert_eq!(ends_with(1, &mut script(directory.path(), ranks)).0, "result\nresult\n");
}

/// Starts it with SIGCHLD and SIGPIPE ignored, and every signal blocked.
fn deaf(command: &mut Command) -> &mut Command {
    // SAFETY: between fork and exec, the closure only makes system calls, with a set that it has filled.
    unsafe {
        command.pre_exec(|| {
            let mut all = std::mem::zeroed();
            libc::sigfillset(&mut all);
            libc::sigprocmask(libc::SIG_BLOCK, &all, std::ptr::null_mut());
            libc::signal(libc::SIGCHLD, libc::SIG_IGN);
            libc::signal(libc::SIGPIPE, libc::SIG_IGN);
            Ok(())
        })
    }
}

#[test]
fn inherited_signal_settings_do_not_matter() {
    succeeds(deaf(&mut unisono("bench -n 2 -e 64 --placement processes")));
    fails(1, deaf(&mut script(Path::new("/"), "exit 7")), &["status: 7"]);
    // The ranks still ignore SIGPIPE.
    succeeds(deaf(&mut script(Path::new("/"), "kill -PIPE $$")));
    fails(1, &mut script(Path::new("/"), "kill -PIPE $$"), &["SIGPIPE"]);
    fails(1, deaf(&mut unisono("run -n 1 sh -c")).arg("kill $PPID; exec sleep 60"), &["interrupted"]);
}

#[test]
fn preload_passes_on_the_signal_settings() {
    unisono_testkit::c_library("nccl");
    let grep = ["-E", "Sig(Ign|Blk)", "/proc/self/status"];
    assert_eq!(
        succeeds(deaf(&mut unisono("preload grep")).args(grep)),
        succeeds(deaf(&mut Command::new("grep")).args(grep))
    );
}

#[test]
fn closed_descriptors_and_readers_change_no_status() {
    let bench = "\"$0\" run -n 2 \"$0\" bench --device host -e 64 <&- >&- 2>&-";
    succeeds(Command::new("sh").args(["-c", bench, EXECUTABLE]));
    let (_, unread) = std::io::pipe().unwrap();
    ends_with(1, unisono("run -n 1 false").stderr(unread));
}

#[test]
fn a_closed_pipe_ends_a_command_quietly() {
    for arguments in [
        "bench --device host -e 64",
        "verify --quick --device host -n 2",
        "doctor",
        "plan all-reduce -n 4 -s 1M",
    ] {
        let (_, unread) = std::io::pipe().unwrap();
        assert_eq!(ends_with(141, unisono(arguments).stdout(unread)).1, "", "{arguments}");
    }
}

#[test]
fn the_count_of_ranks_may_be_typed_as_for_mpirun() {
    for count in ["-np 2", "--np 2", "--same-status -np 2 --", "-n 2"] {
        assert_eq!(succeeds(&mut unisono(&format!("run {count} echo -np"))), "-np\n-np\n");
    }
    fails(2, &mut unisono("run -np 0 true"), &["from 1 to 16384"]);
}

#[test]
fn a_script_that_cannot_start_is_explained() {
    let directory = tempfile::tempdir().unwrap();
    let make = "echo pass > job.py; echo '#!/no/such/shell' > job; chmod +x job";
    succeeds(Command::new("sh").args(["-c", make]).current_dir(&directory));
    for (program, words) in [
        ("job.py", "not executable; name its interpreter, as in `python job.py`"),
        ("./job.py", "`python ./job.py`"),
        ("job", "write ./job"),
        ("./job", "its first line"),
    ] {
        fails(1, unisono("run -n 2").arg(program).current_dir(&directory), &[words]);
    }
}

#[test]
fn a_missing_program_is_named() {
    fails(1, &mut unisono("run -n 2 -- no-such-program"), &["cannot start", "no-such-program"]);
}
