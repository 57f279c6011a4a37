//! `unisono preload`.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::{EXECUTABLE, ends_with, fails, succeeds};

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
