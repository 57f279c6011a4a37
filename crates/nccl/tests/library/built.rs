//! Builds the library, and lays it out as an installation.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

pub use unisono_testkit::run;
use unisono_testkit::{Double, c_library, repository};

pub fn package() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

/// A prefix with `lib/` and `include/`, which is laid out afresh for each run of the tests.
pub fn prefix() -> &'static Path {
    static PREFIX: OnceLock<PathBuf> = OnceLock::new();
    PREFIX.get_or_init(|| {
        let scratch = Path::new(env!("CARGO_TARGET_TMPDIR"));
        let (prefix, lib) = (scratch.join("nccl"), scratch.join("nccl/lib"));
        let _ = fs::remove_dir_all(&prefix);
        fs::create_dir_all(&prefix).unwrap();
        run(Command::new("cp").arg("-R").arg(package().join("package")).arg(&lib));
        fs::copy(c_library("nccl"), lib.join("libnccl.so.2")).unwrap();
        symlink("libnccl.so.2", lib.join("libnccl.so")).unwrap();
        symlink("libnccl.so.2", lib.join("librccl.so.1")).unwrap();
        symlink(repository().join("include"), prefix.join("include")).unwrap();
        prefix
    })
}

pub fn library() -> PathBuf {
    prefix().join("lib/libnccl.so.2")
}

/// A command that finds the library, sees `devices` simulated GPUs, and inherits no settings.
pub fn client(program: impl AsRef<Path>, devices: usize) -> Command {
    let mut command = Command::new(program.as_ref());
    let is_setting = |name: &str| name.starts_with("NCCL_") || name.starts_with("UNISONO_");
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_setting)) {
        command.env_remove(name);
    }
    command.env("LD_LIBRARY_PATH", prefix().join("lib"));
    Double::new().devices(devices).apply(&mut command);
    command
}
