//! `--hosts`: the machines that the ranks of one computer pretend to be on.

use std::fmt;
use std::process::Command;
use std::str::FromStr;

use unisono::MAX_RANKS;

use crate::failure::{Failure, Result};

/// The machine of each rank, which is never lower than that of the rank before.
#[derive(Clone, Copy, Debug)]
pub struct Hosts {
    machines: [u8; MAX_RANKS],
    ranks: usize,
}

impl Hosts {
    /// The rank count, which `-n` may repeat.
    pub fn ranks(&self, wanted: Option<usize>) -> Result<usize> {
        match wanted.filter(|&wanted| wanted != self.ranks) {
            Some(wanted) => Err(Failure::Usage(format!(
                "--hosts has {} ranks but -n is {wanted}: leave out -n",
                self.ranks
            ))),
            None => Ok(self.ranks),
        }
    }

    /// The ranks of each machine.
    pub fn shares(&self) -> impl Iterator<Item = std::ops::Range<usize>> {
        self.machines[..self.ranks].chunk_by(|a, b| a == b).scan(0, |end, ranks| {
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
        let mut hosts = Self { machines: [0; MAX_RANKS], ranks: 0 };
        for (machine, ranks) in parse_sizes(text, MAX_RANKS)?.into_iter().enumerate() {
            hosts.machines[hosts.ranks..][..ranks].fill(machine as u8);
            hosts.ranks += ranks;
        }
        Ok(hosts)
    }
}

/// Reads each machine's ranks, of which there may be `most` in all.
pub fn parse_sizes(text: &str, most: usize) -> Result<Vec<usize>, String> {
    let advice = || {
        format!(
            "give each machine's ranks, such as 2,1,3 or 4x2 for four machines of 2, and at most {most} in all"
        )
    };
    let number =
        |text: &str| text.trim().parse().ok().filter(|number| (1..=most).contains(number)).ok_or_else(advice);
    let (mut sizes, mut left) = (Vec::new(), most);
    for entry in text.split(',') {
        let (times, ranks) = entry.split_once(['x', 'X']).unwrap_or(("1", entry));
        let (times, ranks) = (number(times)?, number(ranks)?);
        left = left.checked_sub(times * ranks).ok_or_else(advice)?;
        sizes.extend(std::iter::repeat_n(ranks, times));
    }
    Ok(sizes)
}

impl fmt::Display for Hosts {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let sizes: Vec<_> = self.shares().map(|ranks| ranks.len()).collect();
        let spell = |run: &[usize]| {
            if run.len() == 1 { run[0].to_string() } else { format!("{}x{}", run.len(), run[0]) }
        };
        f.write_str(&sizes.chunk_by(|a, b| a == b).map(spell).collect::<Vec<_>>().join(","))
    }
}
