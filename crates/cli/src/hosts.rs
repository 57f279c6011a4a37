//! `--hosts`: how ranks are spread over machines, pretended ones or those that `plan` is asked about.

use std::fmt;
use std::process::Command;
use std::str::FromStr;

use unisono::MAX_RANKS;

use crate::failure::{Failure, Result};

/// The flag's value.
#[derive(Clone, Debug)]
pub enum Layout {
    /// So many machines share the ranks evenly.
    Count(usize),
    /// The ranks of each machine.
    Sizes(Vec<usize>),
}

impl Layout {
    /// The ranks of each machine. Where nothing says how many ranks there are, each has the `usual` number.
    pub fn sizes(&self, ranks: Option<usize>, usual: usize) -> Result<Vec<usize>> {
        let problem = match self {
            &Self::Count(hosts) => match ranks.unwrap_or(usual * hosts) {
                ranks if ranks > MAX_RANKS => {
                    format!("that makes {ranks} ranks, and the most is {MAX_RANKS}")
                }
                ranks if ranks < hosts => format!("{hosts} hosts need at least as many ranks, not {ranks}"),
                ranks => return Ok((0..hosts).map(|host| (ranks + hosts - 1 - host) / hosts).collect()),
            },
            Self::Sizes(sizes) => match (sizes.iter().sum::<usize>(), ranks) {
                (listed, Some(ranks)) if listed != ranks => {
                    format!("--hosts lists {listed} ranks, but --ranks says {ranks}")
                }
                _ => return Ok(sizes.clone()),
            },
        };
        Err(Failure::Usage(problem))
    }

    /// Places the ranks of a job.
    pub fn resolve(&self, ranks: Option<usize>) -> Result<Hosts> {
        let sizes = self.sizes(ranks, 1)?.into_iter().enumerate();
        let machines: Vec<_> =
            sizes.flat_map(|(machine, ranks)| std::iter::repeat_n(machine, ranks)).collect();
        Ok(Hosts { ranks: machines.len(), machines: machines.leak() })
    }
}

impl FromStr for Layout {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let advice = || {
            format!(
                "give a number of machines, or each one's ranks, such as 2,1,3 or 4x2 for four machines of 2, \
                 and from 1 to {MAX_RANKS} ranks in all"
            )
        };
        let number = |text: &str| {
            let number = text.trim().replace('_', "").parse().ok();
            number.filter(|number| (1..=MAX_RANKS).contains(number)).ok_or_else(advice)
        };
        if !text.contains([',', 'x', 'X']) {
            return number(text).map(Self::Count);
        }
        let (mut sizes, mut left) = (Vec::new(), MAX_RANKS);
        for entry in text.split(',') {
            let (times, ranks) = entry.split_once(['x', 'X']).unwrap_or(("1", entry));
            let (times, ranks) = (number(times)?, number(ranks)?);
            left = left.checked_sub(times * ranks).ok_or_else(advice)?;
            sizes.extend(std::iter::repeat_n(ranks, times));
        }
        Ok(Self::Sizes(sizes))
    }
}

/// The pretended machine of each rank, which is never lower than that of the rank before.
#[derive(Clone, Copy, Debug)]
pub struct Hosts {
    /// A command has one layout, until it ends.
    machines: &'static [usize],
    pub ranks: usize,
}

impl Hosts {
    /// The ranks of each machine.
    pub fn shares(&self) -> impl Iterator<Item = std::ops::Range<usize>> {
        self.machines.chunk_by(|a, b| a == b).scan(0, |end, ranks| {
            *end += ranks.len();
            Some(*end - ranks.len()..*end)
        })
    }

    /// Puts the process that `command` starts on the machine of `rank`.
    pub fn place(&self, command: &mut Command, rank: usize) {
        command.env("UNISONO_HOST_ID", format!("host-{}", self.machines[rank]));
    }
}

impl FromStr for Hosts {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.parse::<Layout>()?.resolve(None).map_err(|failure| failure.to_string())
    }
}

impl fmt::Display for Hosts {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let sizes: Vec<_> = self.shares().map(|ranks| ranks.len()).collect();
        // A number alone would be a count of machines.
        let spell = |run: &[usize]| match run {
            [only] if sizes.len() > 1 => only.to_string(),
            _ => format!("{}x{}", run.len(), run[0]),
        };
        f.write_str(&sizes.chunk_by(|a, b| a == b).map(spell).collect::<Vec<_>>().join(","))
    }
}
