//! `bench` and `verify` as the ranks of real launchers.

use std::process::Command;

use unisono_testkit::{debian, pytorch};

use crate::{EXECUTABLE, fails, succeeds, unisono};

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
    fails(2, &mut mpirun("\"$0\" bench -n 2"), &["a launcher has started 3 processes"]);
}

#[test]
fn torchrun_starts_a_job_on_two_machines_and_restarts_it() {
    let Some(programs) = pytorch() else { return };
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
