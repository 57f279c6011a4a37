//! `unisono preload`: becomes a program, with this library in the place of NCCL.

mod gpus;
mod mps;

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::failure::{Context, Failure, Result};
use crate::signals::pass_on;

const SHIM: &str = "libunisono_shim.so";
const TORCH_DELAY: &str = "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC";

#[derive(clap::Args, Debug)]
pub struct Arguments {
    /// Show the program so many GPUs, spread over the real ones
    #[arg(long, value_name = "N", value_parser = gpus::count)]
    gpus: Option<usize>,
    /// Run it under an MPS daemon of its own, so that ranks on one card run at the same time
    #[arg(long)]
    mps: bool,
    /// Also serve a PyTorch program that asks for Gloo, or for no back end
    #[arg(long)]
    gloo: bool,
    /// The program and its arguments
    #[arg(value_name = "COMMAND", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn main(Arguments { gpus, mps, gloo, command }: Arguments) -> Result<()> {
    let library = find_library()?;
    let directory = library.parent().expect("the path names a file");
    let holds_any =
        |characters: &[u8]| library.as_os_str().as_encoded_bytes().iter().any(|c| characters.contains(c));
    if holds_any(b":;") {
        let problem = "the dynamic loader takes no path with a colon or a semicolon: move the installation";
        return Err(Failure::Run(format!("cannot preload {}: {problem}", library.display())));
    }
    // A space would split LD_PRELOAD, but not the search path, which finds the bare name here first.
    let preloaded =
        |path: &Path| path.file_name().filter(|_| holds_any(b" ")).unwrap_or(path.as_os_str()).to_owned();
    let mut libraries = vec![preloaded(&library)];
    let mut process = Command::new(&command[0]);
    process.args(&command[1..]);
    if let Some(count) = gpus {
        // From here on the variable chooses among the GPUs that are shown.
        process.env(gpus::VARIABLE, gpus::describe(count, mps)?).env_remove(gpus::VISIBLE);
        libraries.push(preloaded(&find([SHIM; 2])?));
    }
    if gloo {
        serve_gloo(&mut process, directory)?;
    }
    process.env("LD_PRELOAD", prepended("LD_PRELOAD", &libraries.join(OsStr::new(":"))));
    process.env("LD_LIBRARY_PATH", prepended("LD_LIBRARY_PATH", directory.as_os_str()));
    if env::var_os("VLLM_NCCL_SO_PATH").is_none_or(|path| path.is_empty()) {
        process.env("VLLM_NCCL_SO_PATH", &library);
    }
    // After a failure PyTorch sleeps four times this long, by default a minute, before it ends the job.
    if env::var_os(TORCH_DELAY).is_none() {
        process.env(TORCH_DELAY, "1000");
    }
    if mps {
        gpus::cards("--mps")?;
        std::process::exit(mps::run(pass_on(&mut process))?);
    }
    Err(pass_on(&mut process).exec()).context(format!("cannot start {:?}", command[0]))
}

/// The Python package does the rest, when PyTorch loads its entry point.
fn serve_gloo(process: &mut Command, libraries: &Path) -> Result<()> {
    if !libraries.join("../../torch/__init__.py").is_file() {
        let advice = "`pip install` it beside PyTorch, and use the `unisono` command that comes with it";
        return Err(Failure::Run(format!("--gloo needs the Python package: {advice}")));
    }
    process.env("_UNISONO_SERVES_GLOO", "1").env("TORCH_DEVICE_BACKEND_AUTOLOAD", "1");
    Ok(())
}

pub fn find_library() -> Result<PathBuf> {
    find(["libnccl.so.2", "libnccl.so"])
}

/// A library of the installation or the build that this executable belongs to, by its names in those.
fn find([installed, built]: [&str; 2]) -> Result<PathBuf> {
    let executable = env::current_exe().context("cannot find this executable")?;
    let directory = executable.parent().unwrap_or(Path::new("/"));
    let installed = directory.parent().unwrap_or(directory).join("lib").join(installed);
    let built = directory.join(built);
    [&installed, &built].into_iter().find(|path| path.is_file()).cloned().ok_or_else(|| {
        let (installed, built) = (installed.display(), built.display());
        Failure::Run(format!("neither {installed} nor {built} exists: `cargo xtask dist` builds the library"))
    })
}

fn prepended(variable: &str, first: &OsStr) -> OsString {
    let rest = env::var_os(variable).filter(|rest| !rest.is_empty());
    rest.map_or(first.to_owned(), |rest| [first, &rest].join(OsStr::new(":")))
}
