//! Programs that use NVSHMEM's and rocSHMEM's names, as processes on simulated GPUs.

use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::OnceLock;

use unisono_testkit::{Double, repository};

use crate::{assert_ends, oshrun, oshrun_apart, prefix, run, sources, text, tool};

fn build_for(double: &Double, source: &str, name: &str) -> PathBuf {
    let (program, mut build) = (prefix().join(name), tool("oshc++"));
    build.args(["-std=c++17", "-Wall", "-Wextra", "-Werror", "-rdynamic"]);
    run(build.arg(sources().join(format!("{source}.cc"))).args(double.c_options()).arg("-o").arg(&program));
    program
}

fn build(name: &str) -> PathBuf {
    build_for(&Double::new(), name, name)
}

fn program() -> &'static PathBuf {
    static PROGRAM: OnceLock<PathBuf> = OnceLock::new();
    PROGRAM.get_or_init(|| build("vendors"))
}

fn with_task(mut command: Command, task: &str) -> Command {
    Double::new().devices(2).apply(&mut command);
    command.arg(repository().join("include")).arg(sources()).arg(task);
    command
}

#[test]
fn calls_give_the_right_data_on_both_back_ends() {
    for (variable, value, backend) in
        [("ROCSHMEM_BACKEND", "", "ipc"), ("UNISONO_SHMEM_BACKEND", " RO", "ro")]
    {
        let printed = run(with_task(oshrun(2, program()), "calls").env(variable, value));
        assert_eq!(printed.matches(&format!("passed on {backend}")).count(), 2, "{printed}");
    }
    let printed = run(&mut with_task(oshrun_apart(2, 1, program()), "calls"));
    assert_eq!(printed.matches("passed on ro, as number 0 of").count(), 2, "{printed}");
}

#[test]
fn processes_share_their_heaps_on_amd_gpus() {
    let double = Double::hip("gfx942").devices(2);
    let program = build_for(&double, "vendors", "amd-vendors");
    let with_size = |size| {
        let mut command = oshrun(2, &program);
        double.apply(command.env("ROCSHMEM_HEAP_SIZE", size));
        command.arg(repository().join("include")).arg(sources()).arg("calls");
        command
    };
    let printed = run(&mut with_size(" 8 MiB"));
    assert_eq!(printed.matches("passed on ipc").count(), 2, "{printed}");
    for (size, words) in [("lots", "ROCSHMEM_HEAP_SIZE has a bad value"), ("1T", "ask for a smaller one")] {
        assert_ends(&with_size(size).output().unwrap(), 1, &[words]);
    }
}

#[test]
fn mistakes_end_the_job_with_their_cause() {
    for (task, backend, words) in [
        ("early", "", "malloc: the library is not initialised"),
        ("version", "", "of the device header, but the library has version"),
        ("address", "", "not symmetric"),
        ("calls", "gda", "the GDA back end is not built"),
        ("calls", "fast", "\"fast\" is no back end"),
    ] {
        let output = with_task(oshrun(2, program()), task).env("ROCSHMEM_BACKEND", backend).output().unwrap();
        assert_ends(&output, 1, &["unisono: PE ", words]);
    }
}

/// No launcher ends the survivor here, so the library must.
#[test]
fn a_dead_pe_ends_a_wait_in_a_kernel() {
    let start = |pe: &str| {
        let mut command = with_task(Command::new(program()), "killed");
        command.env("RANK", pe).env("WORLD_SIZE", "2").env("MASTER_PORT", std::process::id().to_string());
        command.stderr(Stdio::piped()).spawn().unwrap()
    };
    let [survivor, victim] = ["0", "1"].map(start).map(|child| child.wait_with_output().unwrap());
    assert_eq!(victim.status.code(), None, "{}", text(&victim.stderr));
    assert_ends(&survivor, 1, &["rank 1", "was killed", "wait on PE 0", "expected == 42 and saw 0"]);
}

#[test]
fn a_job_starts_from_an_id_or_from_mpi() {
    let mut command = Command::new(build("starts"));
    Double::new().apply(command.env("UNISONO_TIMEOUT", "120"));
    run(&mut command);
}
