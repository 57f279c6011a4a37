//! The cluster that `unisono plan` is asked about.

use unisono::MAX_RANKS;
use unisono_plan::{Link, LinkKind, Machine, Network, Topology};

use crate::failure::{Failure, Result};
use crate::hosts::Layout;
use crate::text::counted;

/// Those of an NVL72.
const MOST_LINKED_GPUS: usize = 72;

#[derive(clap::Args, Debug)]
#[group(id = "ClusterArguments")]
pub struct Arguments {
    /// How many ranks, up to 16384 [default: 8 for each host, or as --hosts lists them]
    #[arg(short = 'n', long, value_parser = parse_count)]
    ranks: Option<usize>,
    /// How many hosts share the ranks evenly, or the ranks of each, such as 8,8,4 or 16x8
    #[arg(long, default_value = "1")]
    hosts: Layout,
    /// Deal the ranks to the hosts in turn, in place of consecutive ones to each
    #[arg(long)]
    round_robin: bool,
    /// The links between hosts, at nominal speeds
    #[arg(long, value_parser = ["tcp", "rdma"], ignore_case = true, default_value = "tcp")]
    network: String,
    /// The links within a host
    #[arg(long, value_enum, ignore_case = true, default_value = "host")]
    links: Links,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Links {
    /// Ranks on the CPU, in shared memory
    Host,
    /// An H100 for each rank, on NVSwitch
    Nvlink,
    /// An H100 for each rank, with peer access over PCIe 5
    Pcie,
    /// The same without peer access, staged through host memory
    Staged,
}

fn parse_count(text: &str) -> Result<usize, String> {
    let count = text.trim().replace('_', "").parse().ok().filter(|count| (1..=MAX_RANKS).contains(count));
    count.ok_or_else(|| format!("write a number from 1 to {MAX_RANKS}"))
}

impl Arguments {
    /// What the executor would tell selection there.
    pub fn machine(&self) -> Result<Machine> {
        let sizes = self.hosts.sizes(self.ranks, 8)?;
        let places =
            sizes.iter().enumerate().flat_map(|(host, &size)| (0..size).map(move |turn| (turn, host)));
        let mut places: Vec<_> = places.collect();
        if self.round_robin {
            places.sort_unstable();
        }
        let topology = Topology::new(places.into_iter().map(|(_, host)| host));
        let kind = match self.links {
            Links::Host => return Ok(unisono_host::model(topology, &self.network)),
            Links::Nvlink => LinkKind::Fast,
            Links::Pcie => LinkKind::Pcie,
            Links::Staged => LinkKind::Host,
        };
        if topology.sizes().any(|gpus| gpus > MOST_LINKED_GPUS) {
            return Err(Failure::Usage(format!(
                "a host has up to {MOST_LINKED_GPUS} GPUs; give more --hosts"
            )));
        }
        Ok(unisono_gpu::model(topology, kind, &self.network))
    }
}

pub fn describe(Machine { topology, costs, .. }: &Machine) -> String {
    let (ranks, hosts) = (counted(topology.ranks() as u64, "rank"), topology.machines());
    let Network { latency, rate, .. } = costs.network;
    let cluster = match hosts {
        1 => format!("{ranks} of 1 host"),
        _ => format!("{ranks} of {hosts} hosts, with links of {latency} us and {} GB/s", rate / 1e3),
    };
    let Some(Link { kind, latency, rate }) = costs.link else { return cluster };
    let name = match kind {
        LinkKind::Fast => "NVLink",
        LinkKind::Pcie => "PCIe",
        LinkKind::Host => "PCIe and host memory",
    };
    format!("{cluster}; between GPUs, {name} of {latency} us and {:.0} GB/s each way", rate / 1e3)
}
