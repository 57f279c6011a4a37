//! `unisono doctor --report`: tests a machine's GPUs with the other commands, and keeps all that they print.

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, io, thread};

use unisono_gpu::driver::Vendor;

use crate::children::{Children, tie};
use crate::failure::{Context, Failure, Result};
use crate::output::say;
use crate::text::counted;

/// A fault of the card can hang a call in a way that the library's own deadline does not end.
const PATIENCE: Duration = Duration::from_secs(10 * 60);

const STEPS: [&str; 6] = [
    "doctor",
    "verify --quick --placement processes",
    "verify --quick --placement processes --registered --graph",
    "verify --quick --placement processes --host-staging",
    "verify --quick --placement threads",
    "bench --max-bytes 2M --factor 8",
];

pub fn write(path: &Path, vendor: Vendor) -> Result<()> {
    let unwritable = || format!("cannot write {path:?}");
    let mut file = File::create(path).context(unwritable())?;
    let mut failures = 0;
    for step in STEPS {
        let line = format!("{step} --device {vendor}");
        writeln!(file, "$ unisono {line}").context(unwritable())?;
        let failure = run(&line, &file).context(format!("cannot run `unisono {line}`"))?;
        let outcome = failure.as_deref().unwrap_or("passed");
        writeln!(file, "==> {outcome}\n").context(unwritable())?;
        say(format_args!("  {line:72} {outcome}"))?;
        failures += u64::from(failure.is_some());
    }
    say(format_args!(
        "The report is in {path:?}. It names this machine and its settings: read it before you send it."
    ))?;
    if failures == 0 { Ok(()) } else { Err(Failure::Run(format!("{} failed", counted(failures, "step")))) }
}

/// Says how the command failed, if it did.
fn run(line: &str, file: &File) -> io::Result<Option<String>> {
    let mut command = Command::new(env::current_exe()?);
    command.args(line.split(' ')).stdin(Stdio::null()).stdout(file.try_clone()?).stderr(file.try_clone()?);
    command.env("UNISONO_TIMEOUT", env::var_os("UNISONO_TIMEOUT").unwrap_or("2m".into()));
    let (mut children, start) = (Children(vec![tie(&mut command).spawn()?]), Instant::now());
    while start.elapsed() < PATIENCE {
        if let Some(status) = children.0[0].try_wait()? {
            return Ok((!status.success()).then(|| format!("FAILED with {status}")));
        }
        thread::sleep(Duration::from_millis(20));
    }
    Ok(Some(format!("FAILED: it was ended after {PATIENCE:?}")))
}
