//! `unisono preload`.

use std::fs;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use unisono_testkit::Double;

use crate::{EXECUTABLE, ends_with, eventually, fails, succeeds};

/// `preload` from an installation in `prefix`, on a shell script.
fn preload(prefix: &Path, script: &str) -> Command {
    let executable = prefix.join("bin/unisono");
    fs::create_dir_all(prefix.join("bin")).unwrap();
    fs::create_dir_all(prefix.join("lib")).unwrap();
    // A copy could still be open for writing in another test's forked child, and then would not run.
    fs::hard_link(EXECUTABLE, &executable).unwrap();
    let mut command = Command::new(executable);
    command.args(["preload", "--", "sh", "-c", script]).env_remove("VLLM_NCCL_SO_PATH");
    command
}

#[test]
fn the_library_reaches_the_programs_children() {
    for name in ["plain", "with a space"] {
        let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let prefix = directory.path().canonicalize().unwrap().join(name);
        let script = "echo \"$LD_PRELOAD|$LD_LIBRARY_PATH|$VLLM_NCCL_SO_PATH\"; cat /proc/self/maps; exit 3";
        let mut command = preload(&prefix, script);
        let library = prefix.join("lib/libnccl.so.2");
        fs::copy(unisono_testkit::c_library("nccl"), &library).unwrap();
        let (out, error) =
            ends_with(3, command.env("LD_PRELOAD", "libm.so.6").env("LD_LIBRARY_PATH", "/earlier"));
        let (variables, maps) = out.split_once('\n').unwrap();
        let (prefix, library) = (prefix.display(), library.to_str().unwrap());
        assert!(
            variables.ends_with(&format!("libnccl.so.2:libm.so.6|{prefix}/lib:/earlier|{library}")),
            "{variables}"
        );
        assert!(maps.contains(library) && error.is_empty(), "{error}");
    }
}

#[test]
fn a_cargo_build_has_its_library_too() {
    let library = unisono_testkit::c_library("nccl").canonicalize().unwrap();
    let mut command = crate::unisono("preload sh -c");
    let out = succeeds(
        command.arg("echo $VLLM_NCCL_SO_PATH; cat /proc/self/maps").env("VLLM_NCCL_SO_PATH", "mine"),
    );
    assert!(out.starts_with("mine\n") && out.contains(library.to_str().unwrap()), "{out}");
}

#[test]
fn a_missing_library_is_named() {
    let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    fails(1, &mut preload(directory.path(), "true"), &["lib/libnccl.so.2", "cargo xtask dist"]);
}

/// PyTorch's ROCm wheels hold a `librccl.so`, which their libraries find by a path of their own.
#[test]
fn a_program_with_its_own_rccl_gets_this_library() {
    let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let library = "int ncclGetVersion(int* version) { *version = 1; return 0; }";
    let program = "int ncclGetVersion(int*); int main() { int version; ncclGetVersion(&version); return version == 1; }";
    fs::write(directory.path().join("rccl.c"), library).unwrap();
    fs::write(directory.path().join("user.c"), program).unwrap();
    let build = "cc -shared -fPIC rccl.c -o librccl.so && cc user.c -L. -lrccl -Wl,--disable-new-dtags,-rpath,'$ORIGIN'";
    succeeds(Command::new("sh").args(["-c", build]).current_dir(&directory));
    let program = directory.path().join("a.out");
    ends_with(1, &mut Command::new(&program));
    unisono_testkit::c_library("nccl");
    succeeds(crate::unisono("preload").arg(program));
}

#[test]
fn the_library_leaves_no_standard_descriptor_free_for_its_own_use() {
    unisono_testkit::c_library("nccl");
    succeeds(crate::unisono("preload sh -c").arg("exec env test /dev/stdout -ef /dev/null >&-"));
}

#[test]
fn gloo_needs_the_python_package() {
    unisono_testkit::c_library("nccl");
    fails(1, &mut crate::unisono("preload --gloo true"), &["--gloo needs the Python package"]);
}

/// `preload --mps` on a shell script, with a control program that only notes what it is told in `log`.
fn under_mps(directory: &Path, control: &str, script: &str) -> Command {
    let write =
        format!("echo '#!/bin/sh\n{control}' > nvidia-cuda-mps-control; chmod +x nvidia-cuda-mps-control");
    succeeds(Command::new("sh").args(["-c", &write]).current_dir(directory));
    unisono_testkit::c_library("nccl");
    let mut command = crate::unisono("preload --mps sh -c");
    command.arg(script).current_dir(directory).env("CUDA_VISIBLE_DEVICES", "1").env("TMPDIR", directory);
    Double::new().apply(command.env("PATH", format!("{}:/usr/bin:/bin", directory.display())));
    command
}

const CONTROL: &str = r#"echo "$*$(cat) $CUDA_VISIBLE_DEVICES $CUDA_MPS_PIPE_DIRECTORY" >> log"#;

#[test]
fn the_mps_daemon_runs_around_the_program_and_never_outlives_it() {
    for signal in [None, Some(Signal::INT), Some(Signal::TERM), Some(Signal::KILL)] {
        let directory = tempfile::tempdir().unwrap();
        let log = || fs::read_to_string(directory.path().join("log")).unwrap_or_default();
        let ending = if signal.is_some() { "exec sleep 1000" } else { "exit 7" };
        let script = format!(
            r#"echo "job ${{CUDA_VISIBLE_DEVICES-unset}} $CUDA_MPS_PIPE_DIRECTORY" >> log; {ending}"#
        );
        let mut command = under_mps(directory.path(), CONTROL, &script);
        // A shell's background job, as these tests may be, ignores Ctrl-C.
        // SAFETY: the closure makes one system call.
        unsafe { command.pre_exec(|| Ok(_ = libc::signal(libc::SIGINT, libc::SIG_DFL))) };
        let mut launcher = command.process_group(0).spawn().unwrap();
        eventually(|| log().contains("job"));
        let send = if signal == Some(Signal::INT) { kill_process_group } else { kill_process };
        signal.inspect(|&signal| send(Pid::from_child(&launcher), signal).unwrap());
        let status = launcher.wait().unwrap();
        let pipes = log().split_whitespace().nth(2).unwrap().to_owned();
        if signal == Some(Signal::KILL) {
            eventually(|| !Path::new(&pipes).exists());
        } else {
            assert_eq!(status.code(), Some(signal.map_or(7, |signal| 128 + signal.as_raw())));
        }
        assert_eq!(log(), format!("-d 1 {pipes}\njob unset {pipes}\nquit -t 10 1 {pipes}\n"));
        assert!(!Path::new(&pipes).exists());
    }
}

#[test]
fn without_an_mps_daemon_the_program_does_not_start() {
    let directory = tempfile::tempdir().unwrap();
    fails(1, &mut under_mps(directory.path(), "exit 1", "touch started"), &["the MPS daemon did not start"]);
    assert!(!directory.path().join("started").exists());
}
