//! Where a process listens, and in which order another should try its addresses.

use std::collections::BTreeSet;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use if_addrs::{IfAddr, Interface};
use serde::{Deserialize, Serialize};

use crate::os::process;
use crate::{Error, ErrorKind, Result};

const MOST_ADDRESSES: usize = 12;

/// Equal for processes that share a loopback interface: one kernel, and one network namespace in it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Site(pub [u8; 6]);

impl Site {
    /// That of an address which the user has stated.
    pub const UNKNOWN: Self = Self([0; 6]);

    pub fn here() -> Self {
        let namespace = rustix::fs::stat("/proc/thread-self/ns/net").map_or(0, |status| status.st_ino);
        let hash =
            blake3::Hasher::new().update(&process::machine()).update(&namespace.to_le_bytes()).finalize();
        Self(crate::first_bytes(hash.as_bytes()))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Address {
    pub site: Site,
    /// 0 if the process does not listen.
    pub port: u16,
    /// Without loopback, which the site implies.
    pub ips: Vec<IpAddr>,
}

impl Address {
    /// Whether it is known to lie beyond this process's loopback interface.
    pub fn is_elsewhere(&self) -> bool {
        ![Site::UNKNOWN, Site::here()].contains(&self.site)
    }

    /// The addresses to try, likeliest first.
    pub fn candidates(&self) -> Vec<SocketAddr> {
        let mut ips = self.ips.clone();
        if self.site == Site::here() {
            ips = vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
        } else {
            let own = outward_interfaces();
            // Every machine of a cluster may have the same address on a bridge.
            ips.retain(|ip| self.site == Site::UNKNOWN || own.iter().all(|interface| interface.ip() != *ip));
            ips.sort_by_key(|&ip| !own.iter().any(|interface| is_on_subnet(&interface.addr, ip)));
        }
        ips.into_iter().map(|ip| SocketAddr::new(ip, self.port)).collect()
    }
}

impl fmt::Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let all: Vec<_> = self.candidates().iter().map(ToString::to_string).collect();
        formatter.write_str(&all.join(", "))
    }
}

/// The names and addresses at which other machines can call this one, as far as `NCCL_SOCKET_IFNAME` admits them.
pub fn interfaces() -> Vec<(String, IpAddr)> {
    let (filter, mut usable) = (filter(), outward_interfaces());
    usable.retain(|interface| admits(&filter, &interface.name));
    // An id has room for only a few, so those that seldom lead off the machine come last.
    let is_bridge =
        |name: &str| ["docker", "br-", "virbr", "cni", "veth"].iter().any(|start| name.starts_with(start));
    usable.sort_by_key(|interface| (is_bridge(&interface.name), interface.ip().is_ipv6()));
    usable.into_iter().map(|interface| (interface.name, interface.addr.ip())).take(MOST_ADDRESSES).collect()
}

/// Fails if `NCCL_SOCKET_IFNAME` admits no interface at all, which matters only to a job of several machines.
pub fn check_interfaces() -> Result<()> {
    let (filter, all) = (filter(), if_addrs::get_if_addrs().unwrap_or_default());
    let names: BTreeSet<_> = all.iter().map(|interface| interface.name.as_str()).collect();
    if names.is_empty() || names.iter().any(|name| admits(&filter, name)) {
        return Ok(());
    }
    let message = format!(
        "NCCL_SOCKET_IFNAME is {filter:?}, which admits no interface of {}, so no other machine can call it; \
         unset it, or choose from {}",
        process::host_name(),
        Vec::from_iter(names).join(", ")
    );
    Err(Error::new(ErrorKind::InvalidUsage, message))
}

fn filter() -> String {
    std::env::var("NCCL_SOCKET_IFNAME").unwrap_or_default()
}

/// Those that can lead to another machine. A link-local IPv6 address means nothing without its interface.
fn outward_interfaces() -> Vec<Interface> {
    let mut all = if_addrs::get_if_addrs().unwrap_or_default();
    all.retain(|interface| {
        !(interface.is_loopback() || interface.ip().is_ipv6() && interface.is_link_local())
    });
    all
}

fn is_on_subnet(interface: &IfAddr, ip: IpAddr) -> bool {
    match (interface, ip) {
        (IfAddr::V4(own), IpAddr::V4(ip)) => own.ip & own.netmask == ip & own.netmask,
        (IfAddr::V6(own), IpAddr::V6(ip)) => own.ip & own.netmask == ip & own.netmask,
        _ => false,
    }
}

/// NCCL's syntax: a list of prefixes, which a leading `^` excludes and a leading `=` makes whole names.
pub fn admits(filter: &str, name: &str) -> bool {
    let filter = filter.trim();
    let (excludes, filter) = filter.strip_prefix('^').map_or((false, filter), |rest| (true, rest.trim()));
    let (is_exact, filter) = filter.strip_prefix('=').map_or((false, filter), |rest| (true, rest));
    let mut patterns = filter.split(',').map(str::trim).filter(|pattern| !pattern.is_empty()).peekable();
    let matches = |pattern: &str| if is_exact { name == pattern } else { name.starts_with(pattern) };
    patterns.peek().is_none() || patterns.any(matches) != excludes
}

#[cfg(test)]
mod tests {
    use super::admits;

    #[test]
    fn interfaces_are_narrowed_as_nccl_does() {
        for (filter, expected) in [
            ("", "eth0 eth01 ib0 docker0"),
            ("eth", "eth0 eth01"),
            (" eth0 , ib,\n", "eth0 eth01 ib0"),
            ("=eth0,ib", "eth0"),
            ("^docker,ib", "eth0 eth01"),
            ("^=eth0", "eth01 ib0 docker0"),
        ] {
            let admitted =
                ["eth0", "eth01", "ib0", "docker0"].into_iter().filter(|name| admits(filter, name));
            assert_eq!(admitted.collect::<Vec<_>>().join(" "), expected, "{filter:?}");
        }
    }
}
