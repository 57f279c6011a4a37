//! What selection is told about a job on any topology, for tools that ask without running one.

use unisono_plan::{Area, Machine, Network, Topology};

use crate::machine::machine;

/// The host's executor on machines that have a core for each rank.
pub fn model(topology: Topology, network: Network) -> Machine {
    let mut machine = machine(topology.ranks(), false, false);
    if topology.machines() > 1 {
        machine.areas = [None, None, Some(Area { bytes: 4 << 20, depth: 2, payload: 1, frame: 1 })];
    }
    machine.costs.network = network;
    Machine { topology, ..machine }
}
