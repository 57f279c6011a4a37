//! `unisono run`: starts a program's ranks, and ends them all when one fails.

use std::ffi::OsString;
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::sleep;
use std::time::{Duration, Instant};
use std::{fs, io};

use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, set_child_subreaper, wait};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use unisono::UniqueId;

use crate::children::{cannot_start, tie};
use crate::failure::{Context, Failure, Result};
use crate::hosts::Layout;
use crate::job::rank_count;
use crate::signals::{is_ignored, pass_on};

const POLL: Duration = Duration::from_millis(10);
/// How long the other ranks have to end by themselves after one has failed, and again once they are asked to.
const GRACE: Duration = Duration::from_secs(2);

#[derive(clap::Args, Debug)]
pub struct Arguments {
    /// How many ranks to start; -np works too
    #[arg(short = 'n', long, alias = "np", value_parser = rank_count, required_unless_present = "hosts")]
    ranks: Option<usize>,
    /// Pretend that the ranks are on so many machines, or on machines of these sizes, such as 2,1,3 or 4x2
    #[arg(long)]
    hosts: Option<Layout>,
    /// Exit with the status of the first rank that fails, rather than with 1
    #[arg(long)]
    same_status: bool,
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn main(arguments: Arguments) -> Result<()> {
    // What a rank has started then passes to this process when the rank ends, and can be ended too.
    set_child_subreaper(Some(getpid())).context("cannot adopt the ranks' children")?;
    let interrupted = Arc::new(AtomicBool::new(false));
    // `nohup` and a shell's background jobs ignore some, and the ranks must inherit that.
    for signal in [SIGHUP, SIGINT, SIGTERM].into_iter().filter(|&signal| !is_ignored(signal)) {
        signal_hook::flag::register(signal, interrupted.clone()).context("cannot handle signals")?;
    }
    let outcome = start(&arguments).and_then(|ranks| supervise(&ranks, &interrupted, arguments.same_status));
    end_descendants();
    outcome
}

fn start(Arguments { ranks, hosts, command, .. }: &Arguments) -> Result<Vec<Pid>> {
    let hosts = hosts.as_ref().map(|layout| layout.resolve(*ranks)).transpose()?;
    let ranks = hosts.map(|hosts| hosts.ranks).or(*ranks).unwrap_or(1);
    let id = UniqueId::new()?.to_string();
    let port = free_port().context("cannot find a port for PyTorch's store")?.to_string();
    let start_rank = |rank: usize| {
        let mut process = Command::new(&command[0]);
        process.args(&command[1..]).stdin(if rank == 0 { Stdio::inherit() } else { Stdio::null() });
        process.env("UNISONO_ID", &id).env("UNISONO_RANK", rank.to_string());
        process.env("UNISONO_RANKS", ranks.to_string());
        // What `torch.distributed` reads. All ranks are on this machine, even if they pretend otherwise.
        process.envs(["RANK", "LOCAL_RANK"].map(|name| (name, rank.to_string())));
        process.envs(["WORLD_SIZE", "LOCAL_WORLD_SIZE"].map(|name| (name, ranks.to_string())));
        process.env("MASTER_ADDR", "127.0.0.1").env("MASTER_PORT", &port);
        process.env_remove("TORCHELASTIC_USE_AGENT_STORE");
        hosts.iter().for_each(|hosts| hosts.place(&mut process, rank));
        let child = tie(pass_on(&mut process)).spawn().map_err(|cause| cannot_start(&command[0], cause))?;
        Ok(Pid::from_child(&child))
    };
    (0..ranks).map(start_rank).collect()
}

fn free_port() -> io::Result<u16> {
    Ok(TcpListener::bind((Ipv4Addr::UNSPECIFIED, 0))?.local_addr()?.port())
}

fn supervise(ranks: &[Pid], interrupted: &AtomicBool, same_status: bool) -> Result<()> {
    let mut running = ranks.len();
    while running > 0 {
        sleep(POLL);
        // A rank's peers fail soon after it, so all that have ended by now are named.
        let (mut failures, mut first_status) = (Vec::new(), None);
        while let Ok(Some((process, status))) = wait(WaitOptions::NOHANG) {
            let Some(rank) = ranks.iter().position(|&rank| rank == process) else { continue };
            running -= 1;
            let (process, status) = (process.as_raw_nonzero(), ExitStatus::from_raw(status.as_raw()));
            if !status.success() {
                first_status = first_status.or(status.code()).or(status.signal().map(|signal| 128 + signal));
                failures.push(format!("rank {rank} (process {process}) ended with {status}"));
            }
        }
        if interrupted.load(Ordering::Relaxed) {
            return Err(Failure::Run("interrupted; the ranks were ended".into()));
        }
        if !failures.is_empty() {
            let have_ended = let_end(ranks, running, interrupted);
            let rest = if have_ended { "" } else { "; the other ranks were ended" };
            let status = first_status.filter(|_| same_status).unwrap_or(1);
            return Err(Failure::Program(failures.join("; ") + rest, status as u8));
        }
    }
    Ok(())
}

/// Lets the `running` ranks write their results, or their side of the failure. Says whether all have ended.
fn let_end(ranks: &[Pid], mut running: usize, interrupted: &AtomicBool) -> bool {
    let deadline = Instant::now() + GRACE;
    while running > 0 && Instant::now() < deadline && !interrupted.load(Ordering::Relaxed) {
        match wait(WaitOptions::NOHANG) {
            Ok(Some((process, _))) => running -= usize::from(ranks.contains(&process)),
            _ => sleep(POLL),
        }
    }
    running == 0
}

fn end_descendants() {
    let (deadline, mut asked) = (Instant::now() + GRACE, Vec::new());
    // Waiting fails once no child is left.
    while let Ok(ended) = wait(WaitOptions::NOHANG) {
        if ended.is_some() {
            continue;
        }
        let overdue = Instant::now() > deadline;
        let children = children();
        if overdue && children.is_empty() {
            // Without /proc they cannot be found, and the ranks die with this process.
            return;
        }
        for child in children {
            if overdue {
                let _ = kill_process(child, Signal::KILL);
            } else if !asked.contains(&child) {
                let _ = kill_process(child, Signal::TERM);
                asked.push(child);
            }
        }
        sleep(POLL);
    }
}

/// This process's children, adopted ones too. Their ids cannot be reused before it has waited for them.
fn children() -> Vec<Pid> {
    let parent_line = format!("PPid:\t{}", std::process::id());
    let child = |entry: fs::DirEntry| {
        let process = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        let status = fs::read(entry.path().join("status")).ok()?;
        String::from_utf8_lossy(&status).lines().any(|line| line == parent_line).then_some(process)
    };
    fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(child).collect()
}
