//! How large a heap in host memory is, if the program has not said.

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};
use unisono_bootstrap::cgroup::Resource;
use unisono_bootstrap::{Result, Session, check_file_size};

use super::regions::footprint;

const LEAST_BYTES: usize = 1 << 20;

/// A PE's share of the memory that its job may use, or less if the limits on some process demand it. A control call.
pub fn default(session: &Session) -> Result<usize> {
    let (system, near) = (rustix::system::sysinfo(), session.near_ranks());
    let of_machine = system.totalram as usize * system.mem_unit as usize / near.len();
    let of_cgroup = Resource::Memory.least_share(session, &near)?;
    let mut bytes = of_cgroup.map_or(of_machine, |share| of_machine.min(share as usize));
    // A PE maps every heap of its machine, and the program needs as much address space again.
    let fits = |bytes: usize| check_file_size(bytes as u64).is_ok() && can_reserve(2 * near.len() * bytes);
    while bytes > LEAST_BYTES && !fits(footprint(bytes)) {
        bytes -= bytes / 8;
    }
    Ok(session.all_gather("memory", &bytes)?.into_iter().fold(bytes, usize::min))
}

/// Besides `ulimit -v`, Valgrind and the sanitizers limit address space, and only an attempt shows by how much.
fn can_reserve(bytes: usize) -> bool {
    // SAFETY: the kernel picks the address, and nothing uses the mapping.
    unsafe {
        let mapping = mmap_anonymous(std::ptr::null_mut(), bytes, ProtFlags::empty(), MapFlags::PRIVATE);
        mapping.and_then(|address| munmap(address, bytes)).is_ok()
    }
}
