//! `--mps`: runs a program under an MPS daemon of its own, and stops that afterwards.

use std::io::{self, Read};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};

use libc::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;

use super::gpus::VISIBLE;
use crate::children::tie;
use crate::failure::{Context, Failure, Result};
use crate::signals::{is_ignored, prepare_for_children};

/// Owns the daemon until its input closes, so the daemon ends even if this process is killed.
const KEEPER: &str = r#"
trap 'rm -rf "$CUDA_MPS_PIPE_DIRECTORY"' EXIT
nvidia-cuda-mps-control -d </dev/null >&2 || exit
trap '' HUP INT PIPE QUIT TERM
echo
read -r _
echo 'quit -t 10' | nvidia-cuda-mps-control >&2
"#;

struct Daemon(Child);

impl Drop for Daemon {
    fn drop(&mut self) {
        // Waiting closes its input.
        let _ = self.0.wait();
    }
}

/// Gives the status for this process to end with.
pub fn run(program: &mut Command) -> Result<i32> {
    let directory = tempfile::Builder::new().prefix("unisono-mps-").tempdir();
    let directory = directory.context("cannot make a directory for the MPS daemon")?;
    let variables =
        ["CUDA_MPS_PIPE_DIRECTORY", "CUDA_MPS_LOG_DIRECTORY"].map(|name| (name, directory.path()));
    prepare_for_children();
    let mut keeper = Command::new("sh");
    // In a group of its own, the daemon does not get the terminal's Ctrl-C while the program still needs it.
    keeper.args(["-c", KEEPER]).envs(variables).stdin(Stdio::piped()).stdout(Stdio::piped()).process_group(0);
    let mut daemon = Daemon(keeper.spawn().context("cannot start sh")?);
    if daemon.0.stdout.take().is_none_or(|mut output| output.read_exact(&mut [0]).is_err()) {
        let advice = "nvidia-cuda-mps-control comes with NVIDIA's driver, and must be on the PATH";
        return Err(Failure::Run(format!("the MPS daemon did not start; {advice}")));
    }
    let name = format!("cannot start {:?}", program.get_program());
    // The daemon has only the visible cards, and its clients see those.
    supervise(tie(program.envs(variables).env_remove(VISIBLE))).context(name)
}

/// Runs the program, and passes on the signals that another process sends. The terminal's reach it directly.
fn supervise(program: &mut Command) -> io::Result<i32> {
    let handled = [SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2];
    let mut signals =
        SignalsInfo::<WithRawSiginfo>::new(handled.into_iter().filter(|&signal| !is_ignored(signal)))?;
    let mut child = program.spawn()?;
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1));
        }
        for sent in signals.wait().filter(|signal| signal.si_code <= libc::SI_USER) {
            // SAFETY: the call takes no pointer, and the child has not been waited for.
            unsafe { libc::kill(child.id() as i32, sent.si_signo) };
        }
    }
}
