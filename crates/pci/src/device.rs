//! A device's place in the tree of PCI bridges.

use std::fs;
use std::path::{Path, PathBuf};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::Distance;

const AMD: &str = "0x1022";
/// The bytes that a lane carries in a microsecond for each GT/s. It gives NCCL's 12 GB/s for 16 lanes of PCIe 3.
const LANE_RATE: f64 = 93.75;

/// A function of a PCI card.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Device {
    /// Its directory in sysfs, which lies inside those of its bridges.
    directory: PathBuf,
}

/// Reads `0000:17:00.0`: the domain, the bus, the device and the function.
fn parse(address: &str) -> Option<[u32; 4]> {
    let fields = address.trim().split([':', '.']).map(|field| u32::from_str_radix(field, 16).ok());
    fields.collect::<Option<Vec<_>>>()?.try_into().ok()
}

fn is_device(directory: &Path) -> bool {
    directory.file_name().and_then(|name| parse(name.to_str()?)).is_some()
}

fn read(directory: &Path, name: &str) -> Option<String> {
    Some(fs::read_to_string(directory.join(name)).ok()?.trim().to_owned())
}

impl Device {
    /// The one at an address such as `0000:17:00.0`, unless sysfs is hidden.
    pub fn at(address: &str) -> Option<Self> {
        let [domain, bus, device, function] = parse(address)?;
        Self::behind(format!("/sys/bus/pci/devices/{domain:04x}:{bus:02x}:{device:02x}.{function:x}"))
    }

    /// The one that a path of sysfs leads to or into, such as `/sys/class/infiniband/mlx5_0`.
    pub fn behind(path: impl AsRef<Path>) -> Option<Self> {
        let path = fs::canonicalize(path).ok()?;
        Some(Self { directory: path.ancestors().find(|directory| is_device(directory))?.to_owned() })
    }

    /// The text of a file in its directory.
    pub fn attribute(&self, name: &str) -> Option<String> {
        read(&self.directory, name)
    }

    /// Itself, and then each bridge up to the root port.
    fn chain(&self) -> impl Iterator<Item = &Path> {
        self.directory.ancestors().take_while(|directory| is_device(directory))
    }

    /// What PCIe traffic between the two crosses.
    pub fn distance(&self, other: &Self) -> Distance {
        let meeting = self
            .chain()
            .enumerate()
            .find_map(|(up, bridge)| Some(up.max(other.chain().position(|theirs| theirs == bridge)?)));
        match meeting {
            Some(0) => Distance::Same,
            // A switch is an upstream port, with a downstream port for each device.
            Some(1 | 2) => Distance::Switch,
            Some(_) => Distance::Switches,
            None if self.attribute("numa_node") == other.attribute("numa_node") => Distance::HostBridge,
            None => Distance::System,
        }
    }

    /// Whether its root port is that of an AMD processor.
    pub fn is_under_amd_cpu(&self) -> bool {
        self.chain().skip(1).last().is_some_and(|port| read(port, "vendor").as_deref() == Some(AMD))
    }

    /// The bytes that its slot carries each way in a microsecond. An idle link slows down, so this is its most.
    pub fn rate(&self) -> Option<f64> {
        let least = |name| {
            let ends =
                self.chain().take(2).filter_map(|end| read(end, name)?.split(' ').next()?.parse().ok());
            ends.filter(|&value: &f64| value > 0.0).min_by(f64::total_cmp)
        };
        Some(least("max_link_speed")? * least("max_link_width")? * LANE_RATE)
    }

    /// Runs `work` on those of the thread's CPUs that are nearest to the device. The pages that it touches first
    /// then lie there, and the threads that it starts stay there.
    pub fn run_nearby<T>(&self, work: impl FnOnce() -> T) -> T {
        let earlier = sched_getaffinity(None).ok().filter(|allowed| {
            self.nearby_cpus(allowed).is_some_and(|nearby| sched_setaffinity(None, &nearby).is_ok())
        });
        let outcome = work();
        earlier.inspect(|earlier| _ = sched_setaffinity(None, earlier));
        outcome
    }

    /// `None` if that is all of them, or none.
    fn nearby_cpus(&self, allowed: &CpuSet) -> Option<CpuSet> {
        let mut nearby = CpuSet::new();
        for range in self.attribute("local_cpulist")?.split(',') {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let cpus = first.parse().ok()?..=last.parse::<usize>().ok()?.min(CpuSet::MAX_CPU - 1);
            cpus.filter(|&cpu| allowed.is_set(cpu)).for_each(|cpu| nearby.set(cpu));
        }
        (1..allowed.count()).contains(&nearby.count()).then_some(nearby)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Makes a device from the buses on the way to it.
    fn device(root: &Path, buses: &str, files: &[(&str, &str)]) -> Device {
        let chain: PathBuf = buses.split('/').map(|bus| format!("0000:{bus}.0")).collect();
        let directory = root.join("pci0000:00").join(chain);
        fs::create_dir_all(directory.join("infiniband/mlx5_0")).unwrap();
        files.iter().for_each(|(name, text)| fs::write(directory.join(name), format!("{text}\n")).unwrap());
        Device::behind(directory.join("infiniband/mlx5_0")).unwrap()
    }

    #[test]
    fn distances_follow_the_bridges_and_the_numa_nodes() {
        let root = tempfile::tempdir().unwrap();
        let devices = [
            ("00:01/01:00/02:00/03:00", "0"),
            ("00:01/01:00/02:04/04:00", "0"),
            ("00:01/01:00/02:08/05:00/06:00/07:00", "0"),
            ("00:02/08:00", "0"),
            ("80:01/81:00", "1"),
        ];
        let devices = devices.map(|(buses, node)| device(root.path(), buses, &[("numa_node", node)]));
        let distances = devices.each_ref().map(|other| devices[0].distance(other).to_string());
        assert_eq!(distances, ["LOC", "PIX", "PXB", "PHB", "SYS"]);
        assert_eq!(devices.each_ref().map(|other| other.distance(&devices[0]).to_string()), distances);
        assert_eq!(
            [Device::behind(root.path()), Device::at("fffe:ff:1f.7"), Device::at("../..")],
            [const { None }; 3]
        );
    }

    #[test]
    fn the_slower_end_sets_the_rate() {
        let root = tempfile::tempdir().unwrap();
        let link = |speed, width| [("max_link_speed", speed), ("max_link_width", width), ("vendor", AMD)];
        let port = device(root.path(), "00:01", &link("16.0 GT/s PCIe", "16"));
        let card = device(root.path(), "00:01/01:00", &link("32.0 GT/s PCIe", "8"));
        assert_eq!(card.rate(), Some(12e3));
        assert!(card.is_under_amd_cpu() && !port.is_under_amd_cpu());
        assert_eq!(device(root.path(), "00:02", &link("Unknown", "0")).rate(), None);
    }

    #[test]
    fn work_and_its_threads_run_beside_the_device_and_the_caller_gets_its_cpus_back() {
        let (root, cpus) = (tempfile::tempdir().unwrap(), || sched_getaffinity(None).unwrap());
        let before = cpus();
        let first = (0..CpuSet::MAX_CPU).find(|&cpu| before.is_set(cpu)).unwrap();
        let near = device(root.path(), "00:01", &[("local_cpulist", &format!("{first},5000-6000"))]);
        let inside = near.run_nearby(|| std::thread::spawn(cpus)).join().unwrap();
        assert!(inside.count() == 1 && inside.is_set(first) && cpus() == before);
        assert_eq!(device(root.path(), "00:02", &[("local_cpulist", "5000-6000")]).run_nearby(cpus), before);
    }
}
