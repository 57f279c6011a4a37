//! Counts this process's resources, and makes them run out.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::path::PathBuf;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// The descriptors, shared mappings and threads that the library may hold.
pub fn census(gpu: bool) -> Vec<String> {
    let descriptors =
        descriptors().into_iter().map(|(number, target)| format!("descriptor {number} of {target:?}"));
    let maps = fs::read_to_string("/proc/self/maps").expect("/proc is mounted");
    let mappings = maps.lines().filter(|line| line.split(' ').nth(1).is_some_and(|mode| mode.ends_with('s')));
    let tasks = fs::read_dir("/proc/self/task").expect("/proc is mounted").flatten();
    let names = tasks.filter_map(|task| fs::read_to_string(task.path().join("comm")).ok());
    // Threads without a name of their own, such as a driver's, have the program's.
    let threads = names.filter(|name| name.starts_with("unisono-") && name != "unisono-chaos\n");
    // A GPU's driver keeps much that only the process's end frees.
    let is_ours =
        |held: &String| !gpu || held.contains("memfd:unisono") || held.contains("memfd:simulated-card");
    descriptors.chain(mappings.map(str::to_owned)).filter(is_ours).chain(threads).collect()
}

fn descriptors() -> Vec<(i32, PathBuf)> {
    let entries = fs::read_dir("/proc/self/fd").expect("/proc is mounted").flatten();
    let read = |entry: fs::DirEntry| {
        Some((entry.file_name().to_str()?.parse().ok()?, fs::read_link(entry.path()).ok()?))
    };
    // The listing's own descriptor is left out.
    entries.filter_map(read).filter(|(_, target)| !target.starts_with("/proc")).collect()
}

/// A lowered limit, which is restored when this is dropped.
pub struct Limit(Resource, Rlimit);

impl Limit {
    pub fn on_descriptors(spare: u64) -> Self {
        let open = descriptors();
        let mut free = (0..).filter(|&number| open.iter().all(|&(open, _)| open != number));
        Self::lower(Resource::Nofile, free.nth(spare as usize).expect("the numbers do not end") as u64)
    }

    pub fn on_memory(spare_mebibytes: u64) -> Self {
        let sizes = fs::read_to_string("/proc/self/statm").expect("/proc is mounted");
        let pages: u64 =
            sizes.split(' ').next().and_then(|pages| pages.parse().ok()).expect("it starts with a number");
        // The odd half is for the heap, since Rust ends a process whose small allocations fail.
        Self::lower(
            Resource::As,
            pages * rustix::param::page_size() as u64 + (spare_mebibytes << 20) + (1 << 19),
        )
    }

    fn lower(resource: Resource, value: u64) -> Self {
        let earlier = getrlimit(resource);
        setrlimit(resource, Rlimit { current: Some(value), ..earlier })
            .expect("any process may lower its limits");
        Self(resource, earlier)
    }
}

impl Drop for Limit {
    fn drop(&mut self) {
        setrlimit(self.0, self.1).expect("the hard limit is unchanged");
    }
}

/// Makes every further write to the open trace files fail as on a full disk.
pub fn fill_the_disk() {
    let full = File::options().write(true).open("/dev/full").expect("/dev is mounted");
    for (number, _) in
        descriptors().iter().filter(|(_, target)| target.extension().is_some_and(|end| end == "trace"))
    {
        // SAFETY: the descriptor stays open and its owner's; only the file behind it changes.
        unsafe { libc::dup2(full.as_raw_fd(), *number) };
    }
}
