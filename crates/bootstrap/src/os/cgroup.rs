//! The limits that a container or a batch system puts on groups of processes, through cgroups of either version.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::{Result, Session};

/// What a cgroup may limit.
#[derive(Clone, Copy, Debug)]
pub enum Resource {
    /// Bytes of memory.
    Memory,
    /// Processor time, in cores.
    Cores,
}

/// A group's inode, which is the same in every namespace, and what its processes may use together.
type Limit = (u64, f64);

impl Resource {
    /// The tightest limit on this process.
    pub fn limit(self) -> Option<f64> {
        self.own_limits().into_iter().map(|(_, amount)| amount).reduce(f64::min)
    }

    /// The least that a rank among `ranks` gets, if each group's limit is divided among those in it. A control call.
    pub fn least_share(self, session: &Session, ranks: &[usize]) -> Result<Option<f64>> {
        let all = session.all_gather("cgroups", &self.own_limits())?;
        Ok(least_share(&Vec::from_iter(ranks.iter().flat_map(|&rank| &all[rank]).copied())))
    }

    fn own_limits(self) -> Vec<Limit> {
        self.limits(Path::new("/sys/fs/cgroup"), &fs::read_to_string("/proc/self/cgroup").unwrap_or_default())
    }

    /// A group's ancestors limit it too. In a container the root is often its own group, and the path does not exist.
    fn limits(self, root: &Path, memberships: &str) -> Vec<Limit> {
        let controller = match self {
            Self::Memory => "memory",
            Self::Cores => "cpu",
        };
        let mut limits = Vec::new();
        for line in memberships.lines() {
            let [_, controllers, path] = line.splitn(3, ':').collect::<Vec<_>>()[..] else { continue };
            let mount = match controllers {
                "" => root.to_owned(),
                _ if controllers.split(',').any(|name| name == controller) => root.join(controller),
                _ => continue,
            };
            let groups = Path::new(path.trim_start_matches('/')).ancestors().map(|path| mount.join(path));
            limits
                .extend(groups.filter_map(|group| Some((group.metadata().ok()?.ino(), self.read(&group)?))));
        }
        limits
    }

    fn read(self, group: &Path) -> Option<f64> {
        // No limit is written as `max`, as -1, or as a number near 2^63.
        let number = |file: &str, index: usize| {
            let text = fs::read_to_string(group.join(file)).ok()?;
            let number = text.split_whitespace().nth(index)?.parse::<u64>().ok()?;
            (number < 1 << 62).then_some(number as f64)
        };
        match self {
            Self::Memory => number("memory.max", 0).or_else(|| number("memory.limit_in_bytes", 0)),
            Self::Cores => {
                let quota = number("cpu.max", 0).or_else(|| number("cpu.cfs_quota_us", 0))?;
                Some(quota / number("cpu.max", 1).or_else(|| number("cpu.cfs_period_us", 0))?)
            }
        }
    }
}

/// A group is listed once for each rank in it.
fn least_share(limits: &[Limit]) -> Option<f64> {
    let mut members = HashMap::new();
    limits.iter().for_each(|(group, _)| *members.entry(group).or_insert(0.0) += 1.0);
    limits.iter().map(|(group, amount)| amount / members[group]).reduce(f64::min)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_limit_is_divided_among_the_ranks_under_it() {
        let root = tempfile::tempdir().unwrap();
        for (file, text) in [
            ("job/memory.max", "6000\n"),
            ("job/cpu.max", "150000 100000\n"),
            ("job/a/memory.max", "2500\n"),
            ("job/b/memory.max", "max\n"),
            ("job/b/cpu.max", "max 100000\n"),
            ("memory/memory.limit_in_bytes", "900\n"),
            ("memory/free/memory.limit_in_bytes", "9223372036854771712\n"),
            ("cpu/cpu.cfs_quota_us", "-1\n"),
            ("cpu/slow/cpu.cfs_quota_us", "25000\n"),
            ("cpu/slow/cpu.cfs_period_us", "50000\n"),
        ] {
            let file = root.path().join(file);
            fs::create_dir_all(file.parent().unwrap()).and_then(|()| fs::write(file, text)).unwrap();
        }
        for (ranks, shares) in [
            (&["0::/job/a", "0::/job/b"][..], [Some(2500.0), Some(0.75)]),
            (&["0::/job/a", "0::/job/b", "0::/job/b"], [Some(2000.0), Some(0.5)]),
            (&["4:memory:/free\n3:cpuset:/slow\n1:cpu,cpuacct:/\n0::/"], [Some(900.0), None]),
            (&["4:memory:/docker/f00d\n1:cpu,cpuacct:/slow"], [Some(900.0), Some(0.5)]),
            (&["0::/", ""], [None, None]),
        ] {
            let share = |resource: Resource| {
                least_share(&Vec::from_iter(ranks.iter().flat_map(|text| resource.limits(root.path(), text))))
            };
            assert_eq!([Resource::Memory, Resource::Cores].map(share), shares, "{ranks:?}");
        }
    }
}
