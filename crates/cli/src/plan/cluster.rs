//! The cluster that `unisono plan` is asked about.

use unisono_plan::{Machine, Network, Topology};

use crate::failure::{Failure, Result};
use crate::text::counted;

const MOST_RANKS: usize = 16_384;

#[derive(clap::Args, Debug)]
#[group(id = "ClusterArguments")]
pub struct Arguments {
    /// How many ranks, up to 16384 [default: 8 for each host, or as --hosts lists them]
    #[arg(short = 'n', long, value_parser = parse_count)]
    ranks: Option<usize>,
    /// How many hosts share the ranks evenly, or the ranks of each, such as 8,8,4
    #[arg(long, default_value = "1", value_delimiter = ',', value_parser = parse_count)]
    hosts: Vec<usize>,
    /// Deal the ranks to the hosts in turn, in place of consecutive ones to each
    #[arg(long)]
    round_robin: bool,
    /// The links between hosts, at nominal speeds
    #[arg(long, value_enum, ignore_case = true, default_value_t = Links::Tcp)]
    network: Links,
}

#[derive(clap::ValueEnum, Clone, Copy, Debug)]
enum Links {
    Tcp,
    Rdma,
}

fn parse_count(text: &str) -> Result<usize, String> {
    let count = text.trim().replace('_', "").parse().ok().filter(|count| (1..=MOST_RANKS).contains(count));
    count.ok_or_else(|| format!("write a number from 1 to {MOST_RANKS}"))
}

impl Arguments {
    /// What the host's executor would tell selection there.
    pub fn machine(&self) -> Result<Machine> {
        let sizes = self.sizes()?;
        let places =
            sizes.iter().enumerate().flat_map(|(host, &size)| (0..size).map(move |turn| (turn, host)));
        let mut places: Vec<_> = places.collect();
        if self.round_robin {
            places.sort_unstable();
        }
        Ok(unisono_host::model(Topology::new(places.into_iter().map(|(_, host)| host)), self.links()))
    }

    fn links(&self) -> Network {
        match self.network {
            Links::Tcp => Network::TCP,
            Links::Rdma => Network::RDMA,
        }
    }

    fn sizes(&self) -> Result<Vec<usize>> {
        let listed = if let [hosts] = self.hosts[..] { 8 * hosts } else { self.hosts.iter().sum() };
        let problem = match (self.ranks.unwrap_or(listed), &self.hosts[..]) {
            (ranks, _) if ranks > MOST_RANKS => {
                format!("that makes {ranks} ranks, and the most is {MOST_RANKS}")
            }
            (ranks, &[hosts]) if ranks >= hosts => {
                return Ok((0..hosts)
                    .map(|host| ranks / hosts + usize::from(host < ranks % hosts))
                    .collect());
            }
            (ranks, &[hosts]) => format!("{hosts} hosts need at least as many ranks, not {ranks}"),
            (ranks, _) if ranks != listed => {
                format!("--hosts lists {listed} ranks, but --ranks says {ranks}")
            }
            _ => return Ok(self.hosts.clone()),
        };
        Err(Failure::Usage(problem))
    }

    pub fn describe(&self, topology: &Topology) -> String {
        let (ranks, hosts) = (counted(topology.ranks() as u64, "rank"), topology.machines());
        let Network { latency, rate, .. } = self.links();
        match hosts {
            1 => format!("{ranks} of 1 host"),
            _ => format!("{ranks} of {hosts} hosts, with links of {latency} us and {} GB/s", rate / 1e3),
        }
    }
}
