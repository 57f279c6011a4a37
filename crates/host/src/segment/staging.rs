//! Where a plan's slots lie: in which ring of areas, and whether two ranks trade them.

use unisono_plan::{Area, Chosen, Collective, Machine, Protocol};

/// Areas that rounds use in turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ring {
    LL,
    LL128,
    Simple,
    /// For two ranks' short rounds of `simple`. A core refills lines at half its speed while they are still in
    /// the reader's first cache, and a deep ring lets them age.
    Short,
}

impl Ring {
    /// Each ring's area, in their order.
    pub fn areas(machine: &Machine) -> [Area; 4] {
        let [ll, ll128, simple] = machine.areas.map(|area| area.expect("the host has every protocol"));
        let is_pair = machine.topology.ranks() == 2 && machine.topology.machines() == 1;
        [ll, ll128, simple, Area { bytes: if is_pair { 32 << 10 } else { 0 }, depth: 16, ..simple }]
    }
}

/// How a call's rounds use their areas. It is the same on all ranks that agree on the call.
#[derive(Clone, Copy)]
pub(crate) struct Staging {
    pub ring: Ring,
    /// Whether the ranks trade slots with each lap of the ring. Each then fills the lines that it read last, which
    /// its core still holds. With a third rank, one that disagreed could spoil what the other two exchange.
    pub trades: bool,
}

impl Staging {
    /// `short` is the area of that ring, which only a job of two ranks on one machine has.
    #[inline]
    pub fn new(short: Area, collective: Collective, Chosen { program, geometry, .. }: &Chosen) -> Self {
        let ring = match program.variant.protocol {
            Protocol::LL => return Self { ring: Ring::LL, trades: false },
            Protocol::LL128 => return Self { ring: Ring::LL128, trades: false },
            Protocol::Simple if (1..=short.bytes).contains(&(program.slots as u64 * geometry.slot)) => {
                Ring::Short
            }
            Protocol::Simple => Ring::Simple,
        };
        // After a second hop, a line is back with the rank that filled it.
        Self { ring, trades: short.bytes > 0 && program.length() == 2 && !collective.has_root() }
    }
}
