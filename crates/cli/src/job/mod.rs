//! The ranks that `bench`, `verify`, `tune` and `doctor` start for themselves.
//!
//! The command only supervises. Its ranks run in child processes, one each or all in one, so that it can
//! set their environment and end them whatever they are doing. Orders go down and events come back as JSON.
//! Under a launcher, each of its processes supervises one rank, and that of rank 0 reports for all.

mod launch;
mod meeting;
mod rank;
mod worker;

use std::fmt;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use unisono::internal::Launch;
use unisono::{Device, MAX_RANKS};
use unisono_gpu::driver::Vendor;

use crate::failure::{Failure, Result};
use crate::hosts::{Hosts, Layout};
use crate::text::{Named, counted};
pub use launch::launch;
pub use meeting::now;
pub use rank::Rank;
pub use worker::{Task, serve};

/// Where the ranks run.
#[derive(clap::Args, Clone, Debug)]
#[command(next_help_heading = "Ranks")]
pub struct JobArguments {
    /// How many ranks to start [default: the launcher's, or else one for each GPU and at least 2]
    #[arg(short = 'n', long, value_parser = rank_count)]
    ranks: Option<usize>,
    /// Pretend that the ranks are on so many machines, or on machines of these sizes, such as 2,1,3 or 4x2
    #[arg(long)]
    hosts: Option<Layout>,
    /// Where the buffers are
    #[arg(long, value_enum, ignore_case = true, default_value = "auto")]
    device: WantedDevice,
    /// What a rank is [default: threads if ranks share a GPU, else processes]
    #[arg(long, value_enum, ignore_case = true)]
    placement: Option<Placement>,
    /// Capture the calls in graphs and replay those (GPU only)
    #[arg(long)]
    graph: bool,
    /// Use only registered buffers, which peers can use in place
    #[arg(long)]
    registered: bool,
    /// Pass data through pinned host memory, as GPUs without peer access do (GPU only)
    #[arg(long)]
    host_staging: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum WantedDevice {
    /// A GPU if there is one, else the host
    Auto,
    #[value(alias = "cpu")]
    Host,
    /// Either kind of GPU
    Gpu,
    /// NVIDIA GPUs
    Cuda,
    /// AMD GPUs
    #[value(alias = "rocm")]
    Hip,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase", try_from = "String")]
pub enum Placement {
    #[value(alias = "thread")]
    Threads,
    #[value(alias = "process")]
    Processes,
}

impl TryFrom<String> for Placement {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        Self::from_str(text.trim(), true).map_err(|_| format!("{text:?} is neither threads nor processes"))
    }
}

/// The arguments, with every default decided.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Job {
    pub ranks: usize,
    /// How many GPUs the ranks take in turn; 0 on the host.
    pub gpus: usize,
    /// Whether they are AMD's.
    pub hip: bool,
    pub placement: Placement,
    pub graph: bool,
    pub registered: bool,
    pub host_staging: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hosts: Option<Named<Hosts>>,
    /// This process's place, if a launcher started the ranks.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub launched: Option<Launched>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Launched {
    rank: usize,
    local_rank: usize,
}

/// Reads the value of `-n`.
pub fn rank_count(text: &str) -> Result<usize, String> {
    let ranks = text.trim().parse().ok().filter(|ranks| (1..=MAX_RANKS).contains(ranks));
    ranks.ok_or_else(|| format!("the number of ranks must be from 1 to {MAX_RANKS}"))
}

impl JobArguments {
    /// Like [`resolve`](Self::resolve), but joins a launcher's job if this process is one of several in it.
    pub fn resolve_or_join(&self) -> Result<Job> {
        let launch = Launch::from_env()?;
        let (rank, ranks, local_rank) = (launch.rank, launch.ranks, launch.local_rank);
        if ranks == 1 {
            return self.resolve();
        }
        if self.ranks.is_some_and(|wanted| wanted != ranks) || self.placement == Some(Placement::Threads) {
            let advice = "leave out -n and --placement, or start the command without a launcher";
            return Err(Failure::Usage(format!(
                "a launcher has started {ranks} processes as the ranks: {advice}"
            )));
        }
        let job =
            Self { ranks: Some(ranks), placement: Some(Placement::Processes), ..self.clone() }.resolve()?;
        Ok(Job { launched: Some(Launched { rank, local_rank }), ..job })
    }

    /// Whose GPUs to look for.
    pub fn vendor(&self) -> Vendor {
        match self.device {
            WantedDevice::Cuda => Vendor::Cuda,
            WantedDevice::Hip => Vendor::Hip,
            _ => Vendor::current(),
        }
    }

    /// Looks for GPUs and decides the defaults.
    pub fn resolve(&self) -> Result<Job> {
        let visible = match self.device {
            WantedDevice::Host => 0,
            WantedDevice::Auto => self.vendor().count().unwrap_or(0),
            _ => match self.vendor().count()? {
                0 => {
                    let advice = self.vendor().advice_on_missing_gpus();
                    return Err(Failure::Run(format!("no GPU is visible: {advice}")));
                }
                visible => visible,
            },
        };
        for (flag, given) in [("--graph", self.graph), ("--host-staging", self.host_staging)] {
            if given && visible == 0 {
                return Err(Failure::Usage(format!("{flag} needs a GPU, and these ranks run on the host")));
            }
        }
        let hosts = self.hosts.as_ref().map(|layout| layout.resolve(self.ranks)).transpose()?;
        let ranks = hosts.map(|hosts| hosts.ranks).or(self.ranks).unwrap_or(visible.max(2));
        let usual = if (1..ranks).contains(&visible) { Placement::Threads } else { Placement::Processes };
        Ok(Job {
            ranks,
            gpus: visible.min(ranks),
            hip: visible > 0 && self.vendor() == Vendor::Hip,
            placement: self.placement.unwrap_or(usual),
            graph: self.graph,
            registered: self.registered,
            host_staging: self.host_staging,
            hosts: hosts.map(Named),
            launched: None,
        })
    }
}

impl Job {
    /// Whether this process prints the results.
    pub fn reports(&self) -> bool {
        self.launched.is_none_or(|launched| launched.rank == 0)
    }

    pub fn device(&self, rank: usize) -> Device {
        let rank = self.launched.map_or(rank, |launched| launched.local_rank);
        rank.checked_rem(self.gpus).map_or(Device::Host, if self.hip { Device::Hip } else { Device::Cuda })
    }

    /// The ranks on the fullest GPU, or more if a launcher has spread them over several machines.
    pub fn ranks_per_gpu(&self) -> usize {
        self.ranks.div_ceil(self.gpus.max(1))
    }

    /// Those of the first GPU.
    pub fn multiprocessors(&self) -> usize {
        self.vendor().open(0).map_or(32, |gpu| gpu.info().multiprocessors as usize)
    }

    pub fn vendor(&self) -> Vendor {
        if self.hip { Vendor::Hip } else { Vendor::Cuda }
    }
}

impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let place = if self.gpus == 0 { "the host".to_owned() } else { counted(self.gpus as u64, "GPU") };
        let place = if self.launched.is_some() && self.gpus > 0 { "GPUs".to_owned() } else { place };
        let placement = if self.placement == Placement::Threads { "threads" } else { "processes" };
        write!(f, "{} on {place}, as {placement}", counted(self.ranks as u64, "rank"))?;
        self.hosts.iter().try_for_each(|hosts| write!(f, " on pretended machines of {hosts}"))?;
        let notes = [
            (self.launched.is_some(), " of a launcher"),
            (self.registered, ", registered buffers"),
            (self.graph, ", from graphs"),
            (self.host_staging, ", staged through the host"),
        ];
        notes.iter().filter(|(applies, _)| *applies).try_for_each(|(_, note)| f.write_str(note))
    }
}
