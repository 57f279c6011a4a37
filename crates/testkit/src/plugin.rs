//! Builds the strict network plugin in `simulator/plugin`, which says what it demands and which faults it can have.

use std::process::Command;

use crate::setup::{once, prepend, repository, run, target};

/// Lets the command find the plugin as `libnccl-net.so`, with this version of the interface, and as `libnccl-net-strict.so`.
pub fn strict_plugin(command: &mut Command, version: u32) {
    let (source, directory) =
        (repository().join("simulator/plugin/plugin.c"), target().join(format!("plugin/{version}")));
    once(&directory, &std::fs::read_to_string(&source).expect("the checkout has the plugin"), || {
        let (mut compile, library) = (Command::new("gcc"), directory.join("libnccl-net.so"));
        compile.args(["-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", &format!("-DVERSION={version}")]);
        run(compile.arg(&source).arg("-o").arg(&library));
        std::fs::copy(library, directory.join("libnccl-net-strict.so")).expect("target/ is writable");
    });
    prepend(command, "LD_LIBRARY_PATH", &directory);
}
