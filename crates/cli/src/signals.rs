//! The signal settings that the command inherits: those that it cannot work under, and those that it passes on.

use std::mem::zeroed;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

static INHERITED_SIGPIPE_IS_IGNORED: AtomicBool = AtomicBool::new(false);

/// Rust's runtime ignores SIGPIPE before `main`, so this must look earlier.
#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = {
    extern "C" fn note_sigpipe() {
        INHERITED_SIGPIPE_IS_IGNORED.store(is_ignored(libc::SIGPIPE), Relaxed);
    }
    note_sigpipe
};

/// Whether this process ignores the signal.
pub fn is_ignored(signal: i32) -> bool {
    // SAFETY: an action may be all zeros, and with no new action the call only reads.
    unsafe {
        let mut action: libc::sigaction = zeroed();
        libc::sigaction(signal, null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}

/// While SIGCHLD is ignored no child can be waited for, and a blocked signal ends neither the command nor a rank.
pub fn prepare_for_children() {
    // SAFETY: a set of all zeros is empty, and no handler is installed.
    unsafe {
        libc::signal(libc::SIGCHLD, libc::SIG_DFL);
        libc::pthread_sigmask(libc::SIG_SETMASK, &zeroed(), null_mut());
    }
}

/// Lets a user's program ignore SIGPIPE if it would without this command, as under systemd. `Command` resets it.
pub fn pass_on(command: &mut Command) -> &mut Command {
    let restore = || {
        if INHERITED_SIGPIPE_IS_IGNORED.load(Relaxed) {
            // SAFETY: no handler is installed.
            unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };
        }
        Ok(())
    };
    // SAFETY: between fork and exec, the closure makes one system call and allocates nothing.
    unsafe { command.pre_exec(restore) }
}
