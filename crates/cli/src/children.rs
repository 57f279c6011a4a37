//! Child processes that cannot outlive this one.

use std::ffi::OsStr;
use std::io;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command};

use rustix::fs::{Access, access};
use rustix::process::{Signal, getpid, getppid, set_parent_process_death_signal};

use crate::failure::Failure;

/// Has the kernel kill the command's process when the thread that starts it ends: use the main thread.
pub fn tie(command: &mut Command) -> &mut Command {
    let parent = getpid();
    let tie = move || {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        // The parent may have died before the signal was asked for.
        if getppid() == Some(parent) { Ok(()) } else { Err(io::ErrorKind::BrokenPipe.into()) }
    };
    // SAFETY: between fork and exec, the closure makes two system calls and allocates nothing.
    unsafe { command.pre_exec(tie) }
}

/// Says why a user's program did not start. The system's own words mislead when it is a script.
pub fn cannot_start(program: &OsStr, cause: io::Error) -> Failure {
    let (file, name) = (Path::new(program), program.display());
    let interpreter = if file.extension().is_some_and(|ending| ending == "py") { "python" } else { "sh" };
    let is_path = program.as_encoded_bytes().contains(&b'/');
    let reason = match cause.kind() {
        io::ErrorKind::NotFound | io::ErrorKind::PermissionDenied if file.is_file() => {
            if access(file, Access::EXEC_OK).is_err() {
                format!(
                    "it is not executable; name its interpreter, as in `{interpreter} {name}`, or use `chmod +x`"
                )
            } else if is_path {
                format!("{cause}; the file exists, so check the interpreter that its first line names")
            } else {
                format!("it is not on the PATH; write ./{name}")
            }
        }
        _ => cause.to_string(),
    };
    Failure::Run(format!("cannot start {program:?}: {reason}"))
}

/// Running children, which are killed when this is dropped.
#[derive(Default)]
pub struct Children(pub Vec<Child>);

impl Drop for Children {
    fn drop(&mut self) {
        self.0.iter_mut().for_each(|child| _ = child.kill());
        self.0.iter_mut().for_each(|child| _ = child.wait());
    }
}
