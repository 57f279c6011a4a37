//! Checks the headers, the exported names and the package files against each other.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use unisono_testkit::{repository, tools};

use crate::built::{client, library, prefix, run};

const PROGRAM: &str = "int main(void) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  ncclSimInfo_t simulation = NCCL_SIM_INFO_INITIALIZER;
  STREAM stream = NULL;
  int version = 0;
  ncclGetVersion(&version);
  return version != NCCL_VERSION(2, 31, 2) || NCCL_VERSION_CODE != NCCL_VERSION(NCCL_MAJOR, 27, NCCL_PATCH) ||
         config.size != 72 || simulation.size != 24 ||
         ncclSend(NULL, 0, ncclChar, 0, NCCL_COMM_NULL, stream) != ncclInvalidArgument;
}
";

fn exports() -> BTreeSet<String> {
    let listing =
        run(Command::new("nm").args(["--dynamic", "--defined-only", "--format=posix"]).arg(library()));
    listing.lines().filter_map(|line| line.split(' ').next()).map(String::from).collect()
}

/// The names in these files that come just before `follower`.
fn names_in(files: &[&str], follower: char) -> BTreeSet<String> {
    let text: String =
        files.iter().map(|file| fs::read_to_string(repository().join(file)).unwrap()).collect();
    let words = text.split_inclusive(|letter: char| !letter.is_alphanumeric() && letter != '_');
    words
        .filter_map(|word| word.strip_suffix(follower))
        .filter(|word| ["nccl", "msccl", "unisono"].iter().any(|prefix| word.starts_with(prefix)))
        .map(String::from)
        .collect()
}

#[test]
fn the_exports_are_exactly_the_names_of_nccl_and_rccl_and_our_norm() {
    let rccl = "ncclAllToAll ncclAllToAllv ncclAllReduceWithBias mscclLoadAlgo mscclRunAlgo mscclUnloadAlgo";
    let expected =
        include_str!("nccl-names.txt").lines().chain(rccl.split(' ')).chain(["unisonoAllReduceRmsNorm"]);
    assert_eq!(exports(), expected.map(String::from).collect());
}

#[test]
fn what_is_declared_is_exported_and_the_rest_is_in_the_manual() {
    let (declared, exports) =
        (names_in(&["include/nccl.h", "include/rccl/rccl.h", "include/unisono/norm.h"], '('), exports());
    assert_eq!(declared.difference(&exports).next(), None);
    let documented = names_in(&["docs/nccl.md"], '`');
    let unknown: Vec<_> = exports.difference(&declared).filter(|name| !documented.contains(*name)).collect();
    assert!(unknown.is_empty(), "neither declared nor in the manual: {unknown:?}");
}

#[test]
fn it_has_nccls_soname_and_needs_only_the_c_runtime() {
    let headers = run(Command::new("objdump").arg("-p").arg(library()));
    let values = |key| headers.lines().filter_map(move |line| Some(line.trim().strip_prefix(key)?.trim()));
    assert_eq!(values("SONAME").collect::<Vec<_>>(), ["libnccl.so.2"]);
    // Before 2.34, glibc kept some of its functions in the last three.
    let allowed = ["libc.so", "libm.so", "libgcc_s.so", "ld-linux", "libdl.so", "libpthread.so", "librt.so"];
    for needed in values("NEEDED") {
        assert!(allowed.iter().any(|name| needed.starts_with(name)), "it needs {needed}");
    }
}

#[test]
fn programs_build_as_c_and_cxx_with_and_without_cuda() {
    let mut query = Command::new("pkg-config");
    let flags = run(query
        .env("PKG_CONFIG_PATH", prefix().join("lib/pkgconfig"))
        .args(["--cflags", "--libs", "nccl"]));
    let scratch = tempfile::tempdir().unwrap();
    let (source, program) = (scratch.path().join("source"), scratch.path().join("program"));
    for (headers, stream) in [
        (&["nccl.h"][..], "cudaStream_t"),
        (&["cuda.h", "nccl.h"], "CUstream"),
        (&["nccl.h", "cuda_runtime.h"], "cudaStream_t"),
        (&["rccl/rccl.h"], "hipStream_t"),
    ] {
        let includes: String = headers.iter().map(|header| format!("#include <{header}>\n")).collect();
        fs::write(&source, includes + &PROGRAM.replace("STREAM", stream)).unwrap();
        for (compiler, language, standard) in [("cc", "c", "-std=c99"), ("c++", "c++", "-std=c++11")] {
            let mut command = Command::new(compiler);
            command.args([standard, "-Wall", "-Wextra", "-pedantic", "-Werror", "-x", language]).arg(&source);
            if headers.len() > 1 {
                command.arg("-isystem").arg(&tools().cuda_include);
            }
            run(command.args(flags.split_whitespace()).arg("-o").arg(&program));
            run(&mut client(&program, 0));
        }
    }
}

#[test]
fn cmake_finds_the_library() {
    if Command::new("cmake").arg("--version").output().is_err()
        && !unisono_testkit::debian(&["cmake", "make"])
    {
        return;
    }
    let scratch = tempfile::tempdir().unwrap();
    let project = "cmake_minimum_required(VERSION 3.16)\nproject(user C)\nfind_package(NCCL 2.18 REQUIRED)\n\
        find_package(rccl REQUIRED)\nadd_executable(user user.c)\ntarget_link_libraries(user roc::rccl)\n";
    fs::write(scratch.path().join("CMakeLists.txt"), project).unwrap();
    fs::write(
        scratch.path().join("user.c"),
        format!("#include <nccl.h>\n{}", PROGRAM.replace("STREAM", "cudaStream_t")),
    )
    .unwrap();
    run(Command::new("cmake").current_dir(&scratch).arg(".").env("CMAKE_PREFIX_PATH", prefix()));
    run(Command::new("cmake").current_dir(&scratch).args(["--build", "."]));
    run(&mut client(scratch.path().join("user"), 0));
}
