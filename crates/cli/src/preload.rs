//! `unisono preload`: becomes a program, with this library in the place of NCCL.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::failure::{Context, Failure, Result};
use crate::signals::pass_on;

const TORCH_DELAY: &str = "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC";

#[derive(clap::Args, Debug)]
pub struct Arguments {
    /// The program and its arguments
    #[arg(value_name = "COMMAND", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn main(Arguments { command }: Arguments) -> Result<()> {
    let library = find_library()?;
    let (directory, name) = library.parent().zip(library.file_name()).expect("the path names a file");
    let holds_any =
        |characters: &[u8]| library.as_os_str().as_encoded_bytes().iter().any(|c| characters.contains(c));
    if holds_any(b":;") {
        let problem = "the dynamic loader takes no path with a colon or a semicolon: move the installation";
        return Err(Failure::Run(format!("cannot preload {}: {problem}", library.display())));
    }
    // A space would split LD_PRELOAD, but not the search path, which finds the bare name here first.
    let preloaded = if holds_any(b" ") { name } else { library.as_os_str() };
    let mut process = Command::new(&command[0]);
    process.args(&command[1..]);
    process.env("LD_PRELOAD", prepended("LD_PRELOAD", preloaded));
    process.env("LD_LIBRARY_PATH", prepended("LD_LIBRARY_PATH", directory.as_os_str()));
    if env::var_os("VLLM_NCCL_SO_PATH").is_none_or(|path| path.is_empty()) {
        process.env("VLLM_NCCL_SO_PATH", &library);
    }
    // After a failure PyTorch sleeps four times this long, by default a minute, before it ends the job.
    if env::var_os(TORCH_DELAY).is_none() {
        process.env(TORCH_DELAY, "1000");
    }
    Err(pass_on(&mut process).exec()).context(format!("cannot start {:?}", command[0]))
}

/// The library of the installation or the build that this executable belongs to.
pub fn find_library() -> Result<PathBuf> {
    let executable = env::current_exe().context("cannot find this executable")?;
    let directory = executable.parent().unwrap_or(Path::new("/"));
    let installed = directory.parent().unwrap_or(directory).join("lib/libnccl.so.2");
    let built = directory.join("libnccl.so");
    [&installed, &built].into_iter().find(|path| path.is_file()).cloned().ok_or_else(|| {
        let (installed, built) = (installed.display(), built.display());
        Failure::Run(format!("neither {installed} nor {built} exists: `cargo xtask dist` builds the library"))
    })
}

fn prepended(variable: &str, first: &OsStr) -> OsString {
    let rest = env::var_os(variable).filter(|rest| !rest.is_empty());
    rest.map_or(first.to_owned(), |rest| [first, &rest].join(OsStr::new(":")))
}
