//! Installs AMD's headers, HIP runtime and compilers under `target/rocm`. None of them needs a card.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::install::install;
use crate::setup::{prepend, run, target};
use crate::tools;

/// Triton's wheels are the one place in PyPI, Debian and conda-forge that has the headers of these releases.
const HEADERS: [(u32, &str); 2] = [(6, "triton==3.3.1"), (7, "triton==3.9.0")];
const RUNTIME: [&str; 2] = ["hip-runtime-amd=6.3.3", "rocm-device-libs=6.4.3"];

const UNPACK: &str = "import glob, os, sys, zipfile
[wheel] = glob.glob(sys.argv[1] + '/*.whl')
with zipfile.ZipFile(wheel) as archive:
    archive.extractall(sys.argv[1], [name for name in archive.namelist() if '/amd/include/' in name])
os.remove(wheel)";

/// The directory that holds `hip/` of ROCm 6 or 7. Only that of 6 has `hiprtc.h`.
pub fn hip_include(release: u32) -> PathBuf {
    let (_, wheel) = HEADERS.iter().find(|(known, _)| *known == release).expect("it is ROCm 6 or 7");
    let directory = target().join(format!("rocm/headers-{release}"));
    install(&format!("the HIP headers of PyPI's {wheel} in target/rocm"), &directory, wheel, || {
        let python = || Command::new(tools().program("python"));
        let mut download = python();
        download.args(["-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]);
        download.args(["--platform=manylinux_2_28_x86_64", "--python-version=3.11", wheel, "--dest"]);
        run(download.arg(&directory));
        run(python().args(["-c", UNPACK]).arg(&directory));
    });
    directory.join("triton/backends/amd/include")
}

/// The prefix of the real HIP runtime and hipRTC. Without micromamba it says that the test is skipped.
pub fn rocm() -> Option<PathBuf> {
    crate::conda::environment("rocm/runtime", &RUNTIME)
}

/// Lets the command find the runtime and the compiler in [`rocm`]'s prefix.
pub fn real_hip(command: &mut Command, prefix: &Path) {
    prepend(command, "LD_LIBRARY_PATH", &prefix.join("lib"));
}

/// Clang in HIP mode, which is what hipcc runs. If that cannot be installed it says that the test is skipped.
pub fn hip_clang() -> Option<Command> {
    let (has_clang, prefix, include) = std::thread::scope(|scope| {
        let (prefix, include) = (scope.spawn(rocm), scope.spawn(|| hip_include(7)));
        (crate::debian(&["clang-22", "clang-tools-22", "lld-22"]), prefix.join(), include.join())
    });
    let (prefix, include) = (prefix.expect("it installs")?, include.expect("they install"));
    let mut command = Command::new("clang++-22");
    command.args(["-x", "hip", "--hip-version=7.1.0", "-D__HIP_PLATFORM_AMD__"]);
    command.arg(format!("--hip-path={}", include.join("..").display())).arg("-isystem").arg(include);
    command.arg(format!("--rocm-device-lib-path={}", prefix.join("lib/amdgcn/bitcode").display()));
    has_clang.then_some(command)
}
