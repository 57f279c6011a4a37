//! Starts a job's processes and follows them to their end.

use std::env;
use std::io::{self, BufRead, BufReader};
use std::net::Shutdown;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use serde::de::DeserializeOwned;
use unisono::internal::Launch;
use unisono::{Config, UniqueId};

use super::worker::{Message, Orders};
use super::{Job, Launched, Placement, Task};
use crate::children::{Children, tie};
use crate::failure::{Context, Failure, Result};
use crate::text::Named;

/// Runs `task` on every rank, and hands their events to `handle`.
///
/// The first failure ends all ranks, and so does a silence longer than `timeout`.
pub fn launch<E: DeserializeOwned>(
    job: &Job,
    task: &Task,
    timeout: Option<Duration>,
    mut handle: impl FnMut(E) -> Result<()>,
) -> Result<()> {
    let shares: Vec<Range<usize>> = match (job.launched, job.placement) {
        (Some(Launched { rank, .. }), _) => std::iter::once(rank..rank + 1).collect(),
        (None, Placement::Threads) => job
            .hosts
            .map_or_else(|| std::iter::once(0..job.ranks).collect(), |hosts| hosts.0.shares().collect()),
        (None, Placement::Processes) => (0..job.ranks).map(|rank| rank..rank + 1).collect(),
    };
    let id = Named(fresh_id(job)?);
    let (sender, lines) = mpsc::channel();
    let mut children = Children::default();
    for (child, ranks) in shares.iter().enumerate() {
        let orders = Orders { job: *job, id, ranks: ranks.clone(), task: task.clone() };
        let socket = start(&mut children, &orders).context(format!("cannot start {}", name(ranks)))?;
        let sender = sender.clone();
        let listen = move || {
            let lines = BufReader::new(socket).lines().map_while(io::Result::ok);
            lines.map(Some).chain([None]).try_for_each(|line| sender.send((child, line)))
        };
        thread::Builder::new().spawn(listen).context("cannot start a thread")?;
    }
    drop(sender);

    let timeout = timeout.unwrap_or(Duration::MAX);
    loop {
        match lines.recv_timeout(timeout) {
            Ok((_, Some(line))) => match serde_json::from_str(&line).context("a rank's report is damaged")? {
                Message::Event(event) => handle(event)?,
                Message::Failed(message) => return Err(Failure::Run(message)),
            },
            Ok((child, None)) => {
                let status = children.0[child].wait().context("cannot wait for a rank")?;
                if !status.success() {
                    return Err(Failure::Run(format!("{} ended with {status}", name(&shares[child]))));
                }
            }
            Err(RecvTimeoutError::Timeout) => {
                return Err(Failure::Run(format!(
                    "the ranks made no progress for {timeout:?}, and were ended"
                )));
            }
            Err(RecvTimeoutError::Disconnected) => return Ok(()),
        }
    }
}

/// One command may run several jobs, each with an id of its own.
fn fresh_id(job: &Job) -> unisono::Result<UniqueId> {
    static JOBS: AtomicU64 = AtomicU64::new(0);
    if job.launched.is_none() {
        return if job.hosts.is_some() { UniqueId::new() } else { UniqueId::for_this_machine() };
    }
    Ok(Launch::from_env()?.id(&Config::new())?.derive(&JOBS.fetch_add(1, Ordering::Relaxed).to_le_bytes()))
}

/// The child's standard input is a socket to this process, since libraries print to standard output.
fn start(children: &mut Children, orders: &Orders) -> io::Result<UnixStream> {
    let (ours, theirs) = UnixStream::pair()?;
    let mut command = Command::new(env::current_exe()?);
    command.arg("worker").stdin(OwnedFd::from(theirs)).stdout(io::stderr());
    let job = &orders.job;
    let (queues, usual_queues) = job.vendor().hardware_queues();
    if job.gpus == 0 {
        // A library under comparison chooses the host only when it sees no GPU.
        command.env("CUDA_VISIBLE_DEVICES", "").env("HIP_VISIBLE_DEVICES", "-1");
    } else if env::var_os(queues).is_none() {
        match (job.placement, &orders.task) {
            // Ranks of one context need a hardware queue each. Processes under MPS would run out with so many.
            (Placement::Threads, _) => command.env(queues, "32"),
            // Busy neighbours need one each, and MPS may give a process fewer than usual unless it asks.
            (Placement::Processes, Task::Verify(_)) => command.env(queues, usual_queues.to_string()),
            (Placement::Processes, Task::Bench(_) | Task::Experts(_)) => &mut command,
        };
    }
    job.hosts.iter().for_each(|hosts| hosts.0.place(&mut command, orders.ranks.start));
    if job.host_staging {
        command.env("UNISONO_HOST_STAGING", "1");
    }
    command.envs(orders.task.environment(job));
    children.0.push(tie(&mut command).spawn()?);
    serde_json::to_writer(&ours, orders)?;
    ours.shutdown(Shutdown::Write)?;
    Ok(ours)
}

fn name(ranks: &Range<usize>) -> String {
    match ranks.len() {
        1 => format!("rank {}", ranks.start),
        _ => format!("the process of ranks {} to {}", ranks.start, ranks.end - 1),
    }
}
