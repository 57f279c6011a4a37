//! `bench` and `verify` as the ranks of real launchers, and started by hand.

use std::process::{Command, Stdio};

use unisono_testkit::{debian, newest_pytorch};

use crate::{EXECUTABLE, ends_with, fails, succeeds, unisono};

/// Has `launcher` start a shell script, in which `$0` is the command.
fn launch(mut launcher: Command, script: &str) -> Command {
    launcher.args(["sh", "-c", script, EXECUTABLE]);
    launcher.envs(unisono("").get_envs().filter_map(|(name, value)| Some((name, value?))));
    launcher
}

#[test]
fn mpirun_starts_a_job_on_one_machine_and_on_two() {
    if !debian(&["openmpi-bin"]) {
        return;
    }
    let mpirun = |script| {
        let mut mpirun = Command::new("mpirun");
        mpirun.args(["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", "3"]);
        launch(mpirun, script)
    };
    let printed = succeeds(&mut mpirun("\"$0\" bench -b 1K -e 4K -i 3 --json"));
    let report: serde_json::Value = serde_json::from_str(&printed).expect("only rank 0 prints");
    assert_eq!(report["job"]["ranks"], 3);
    let printed =
        succeeds(&mut mpirun("UNISONO_HOST_ID=$((PMIX_RANK / 2)) \"$0\" verify --quick --only barrier"));
    assert_eq!(printed.matches("Passed").count(), 1, "{printed}");
    // What is left is all that a launcher must set to serve PMIx.
    let bare = "unset $(env | grep -o '^OMPI_COMM[A-Z_]*'); WORLD_SIZE=3 \"$0\" bench -b 1K -e 1K -i 1";
    assert!(succeeds(&mut mpirun(bare)).contains("3 ranks"));
    fails(2, &mut mpirun("\"$0\" bench -n 2"), &["a launcher has started 3 processes"]);
}

#[test]
fn torchrun_starts_a_job_on_two_machines_and_restarts_it() {
    let Some(programs) = newest_pytorch() else { return };
    let mut torchrun = Command::new(programs.join("torchrun"));
    torchrun.args(["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "3"]);
    torchrun.args(["--max-restarts", "1", "--no-python"]);
    // The first attempt fails once it has left its keys in the store. In the second, rank 0 comes late.
    let script = "[ $RANK$TORCHELASTIC_RESTART_COUNT = 01 ] && sleep 0.5
        UNISONO_HOST_ID=$((RANK / 2)) \"$0\" verify --quick --only barrier || exit
        [ $RANK$TORCHELASTIC_RESTART_COUNT != 00 ]";
    let printed = succeeds(&mut launch(torchrun, script));
    assert_eq!(printed.matches("Passed").count(), 2, "{printed}");
}

#[test]
fn mpich_starts_a_job_through_a_wrapper_script() {
    if !debian(&["mpich"]) {
        return;
    }
    let mut mpirun = Command::new("mpirun.mpich");
    mpirun.args(["-n", "2"]);
    // The second command keeps the shell from becoming the first.
    assert!(succeeds(&mut launch(mpirun, "\"$0\" bench -b 1K -e 1K -i 1; exit $?")).contains("2 ranks"));
}

/// One of two ranks, at an address that is only a name.
fn by_hand(test: &str, rank: usize, secret: &str) -> Command {
    let mut command = unisono("bench -b 1K -e 1K -i 1");
    command.env("RANK", rank.to_string()).env("WORLD_SIZE", "2").env("UNISONO_SECRET", secret);
    command.env("MASTER_ADDR", "localhost").env("MASTER_PORT", format!("{test} {}", std::process::id()));
    command.stdout(Stdio::null()).stderr(Stdio::piped());
    command
}

#[test]
fn two_jobs_at_one_address_are_told_apart_or_fail() {
    for (secrets, succeeds) in [(["one", "two"], true), (["", ""], false)] {
        let order = [(0, 0), (1, 1), (0, 1), (1, 0)];
        let ranks = order.map(|(job, rank)| by_hand("twins", rank, secrets[job]).spawn().unwrap());
        for end in ranks.map(|rank| rank.wait_with_output().unwrap()) {
            let said = String::from_utf8_lossy(&end.stderr);
            assert_eq!(end.status.success(), succeeds, "{said}");
            assert_eq!(said.contains("nothing tells their jobs apart"), !succeeds, "{said}");
        }
    }
}

#[test]
fn half_of_a_launchers_variables_is_an_error() {
    for name in ["RANK", "PMIX_RANK", "PALS_RANKID"] {
        fails(1, unisono("bench -e 8").env(name, "1"), &[name, "set WORLD_SIZE"]);
    }
}

#[test]
fn every_process_needs_the_secret_and_none_shows_it() {
    let run = |script| {
        let mut run = unisono("run --hosts 2 --");
        run.env("UNISONO_SECRET", "open sesame").env("UNISONO_LOG", "info");
        launch(run, script)
    };
    let (out, log) = ends_with(0, &mut run("\"$0\" doctor"));
    assert!(out.contains("UNISONO_SECRET") && !(out + &log).contains("sesame"));
    let script = "[ $UNISONO_RANK = 1 ] && unset UNISONO_SECRET; \"$0\" bench -e 8";
    fails(1, &mut run(script), &["rank 1 was refused", "UNISONO_SECRET"]);
}
