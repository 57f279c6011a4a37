//! Makes things under `target/` once, however many tests ask for them together.

use std::ffi::OsString;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

/// The root of the checkout.
pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).expect("the crate lies in crates/")
}

pub fn target() -> PathBuf {
    repository().join("target")
}

/// Runs `make`, unless it has already filled `directory` from the same `recipe`.
pub fn once(directory: &Path, recipe: &str, make: impl FnOnce()) {
    let stamp = directory.join(".recipe");
    let is_made = || fs::read_to_string(&stamp).is_ok_and(|made| made == recipe);
    if is_made() {
        return;
    }
    fs::create_dir_all(directory).expect("target/ is writable");
    let lock = File::create(directory.join(".lock")).expect("target/ is writable");
    lock.lock().expect("target/ supports file locks");
    if !is_made() {
        make();
        fs::write(&stamp, recipe).expect("target/ is writable");
    }
    lock.unlock().expect("target/ supports file locks");
}

/// Runs a command that must succeed, and gives what it printed.
pub fn run(command: &mut Command) -> String {
    // A test that already runs under the sanitizer must not pass it on to the tools.
    let output = command.env_remove("LD_PRELOAD").output();
    let output = output.unwrap_or_else(|cause| panic!("cannot run {command:?}: {cause}"));
    let [printed, errors] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success(), "{command:?} ended with {}:\n{printed}{errors}", output.status);
    printed.trim().to_owned()
}

/// Puts `path` first in a list that the command would otherwise get or inherit.
pub fn prepend(command: &mut Command, variable: &str, path: &Path) {
    let earlier = match command.get_envs().find(|(name, _)| *name == variable) {
        Some((_, value)) => value.map(OsString::from),
        None => std::env::var_os(variable),
    };
    let mut list = OsString::from(path);
    if let Some(earlier) = earlier.filter(|earlier| !earlier.is_empty()) {
        list.push(":");
        list.push(earlier);
    }
    command.env(variable, list);
}
