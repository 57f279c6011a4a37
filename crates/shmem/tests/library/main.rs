//! The C library, its headers and its commands, as a program's author meets them.

mod headers;
mod openshmem;
mod sites;
mod vendors;

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::OnceLock;

use unisono_testkit::{c_library, command, repository, run};

const STRICT: [&str; 4] = ["-Wall", "-Wextra", "-pedantic", "-Werror"];

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

#[track_caller]
fn assert_ends(output: &Output, status: i32, words: &[&str]) {
    let said = words.iter().all(|word| text(&output.stderr).contains(word));
    assert!(output.status.code() == Some(status) && said, "{words:?}: {output:?}");
}

fn sources() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/c")
}

/// An installation, laid out afresh for each run of the tests. Its path has a space in it, as a user's may.
fn prefix() -> &'static Path {
    static PREFIX: OnceLock<PathBuf> = OnceLock::new();
    PREFIX.get_or_init(|| {
        let prefix = Path::new(env!("CARGO_TARGET_TMPDIR")).join("open shmem");
        let _ = fs::remove_dir_all(&prefix);
        run(Command::new("cp")
            .arg("-R")
            .arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("package"))
            .arg(&prefix));
        fs::copy(c_library("shmem"), prefix.join("lib/libshmem.so")).unwrap();
        fs::copy(command(), prefix.join("bin/unisono")).unwrap();
        symlink(repository().join("include"), prefix.join("include")).unwrap();
        prefix
    })
}

/// One of the installation's commands, which inherits no settings.
fn tool(name: &str) -> Command {
    let mut command = Command::new(prefix().join("bin").join(name));
    let is_setting =
        |name: &str| ["UNISONO_", "SHMEM_", "SMA_", "ROCSHMEM_"].iter().any(|start| name.starts_with(start));
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_setting)) {
        command.env_remove(name);
    }
    // Cargo's own directories would otherwise come before the installation.
    command.env_remove("LD_LIBRARY_PATH").env("UNISONO_TIMEOUT", "120");
    command
}

/// Like [`oshrun`], with `together` PEs on each pretended machine.
fn oshrun_apart(pes: usize, together: usize, program: &Path) -> Command {
    let mut command = oshrun(pes, Path::new("sh"));
    let script = format!("UNISONO_HOST_ID=$((UNISONO_RANK / {together})) exec \"$0\" \"$@\"");
    command.args(["-c", &script]).arg(program);
    command
}

fn oshrun(pes: usize, program: &Path) -> Command {
    let mut command = tool("oshrun");
    command.args(["-np", &pes.to_string()]).arg(program);
    command
}
