//! The child's side of a job: reads the orders, and runs each of its ranks on a thread.

use std::io::{self, Write};
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Mutex;
use std::{panic, thread};

use serde::{Deserialize, Serialize};
use unisono::UniqueId;

use super::{Job, Rank};
use crate::failure::{Context, Failure, Result};
use crate::text::Named;
use crate::{bench, verify};

/// What every rank of a job does.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Task {
    Bench(bench::Sweep),
    Experts(bench::experts::Layer),
    Verify(verify::Scope),
}

impl Task {
    /// Variables that the ranks get.
    pub(super) fn environment(&self, job: &Job) -> Vec<(&'static str, String)> {
        match self {
            Self::Bench(sweep) => sweep.environment(job),
            Self::Experts(_) | Self::Verify(_) => Vec::new(),
        }
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct Orders {
    pub job: Job,
    pub id: Named<UniqueId>,
    /// The ranks of this process.
    pub ranks: Range<usize>,
    pub task: Task,
}

/// One line from a child.
#[derive(Serialize, Deserialize)]
pub(super) enum Message<E> {
    Event(E),
    Failed(String),
}

/// The way back to the command.
pub(super) struct Parent(Mutex<UnixStream>);

impl Parent {
    pub fn send(&self, message: &Message<impl Serialize>) -> Result<()> {
        let line = serde_json::to_string(message).context("cannot encode a report")? + "\n";
        let mut socket = self.0.lock().context("cannot send a report")?;
        socket.write_all(line.as_bytes()).context("cannot send a report")
    }

    /// Frees nothing and runs no exit handler: either could wait for a kernel that waits for this rank.
    fn give_up(&self, rank: usize, failure: &Failure) -> ! {
        let _ = self.send(&Message::<()>::Failed(format!("rank {rank}: {failure}")));
        // SAFETY: ending the process has no preconditions.
        unsafe { libc::_exit(1) }
    }
}

/// Carries out the orders that arrive on standard input.
pub fn serve() -> Result<()> {
    let orders: Orders = serde_json::from_reader(io::stdin()).context("cannot read a worker's orders")?;
    let socket = io::stdin().as_fd().try_clone_to_owned().context("cannot reach the parent")?;
    let parent: &Parent = Box::leak(Box::new(Parent(Mutex::new(socket.into()))));
    let report_panic = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        report_panic(panic);
        // The process's other ranks would wait for this one.
        std::process::abort();
    }));
    thread::scope(|scope| {
        for number in orders.ranks.clone() {
            let orders = &orders;
            scope.spawn(move || work(orders, number, parent));
        }
    });
    Ok(())
}

fn work(orders: &Orders, number: usize, parent: &'static Parent) {
    let mut rank = match Rank::new(orders.job, number, orders.id.0, parent) {
        Ok(rank) => rank,
        Err(failure) => parent.give_up(number, &failure),
    };
    let outcome = match &orders.task {
        Task::Bench(sweep) => bench::work(&mut rank, sweep),
        Task::Experts(layer) => bench::experts::work(&mut rank, layer),
        Task::Verify(scope) => verify::work(&mut rank, scope),
    };
    if let Err(failure) = outcome.and_then(|()| rank.leave()) {
        parent.give_up(number, &failure);
    }
}
