//! What selection is told about a job on any topology, also for tools that ask without running one.

use unisono_plan::{Area, Machine, Topology};

use super::reducer::{Reducer, Software};
use crate::machine::{cluster, cluster_area_bytes, machine};

/// The host's executor, with a core for each rank and the named kind of link between machines.
pub fn model(topology: Topology, link: &str) -> Machine {
    match topology.machines() {
        1 => machine(topology.ranks(), false, 0..0),
        _ => with_reducer(topology.clone(), link, &Software::new(topology, 0)),
    }
}

pub(super) fn with_reducer(topology: Topology, link: &str, reducer: &dyn Reducer) -> Machine {
    // Only a cluster that is larger than any job needs more than the executor has.
    let area = cluster_area_bytes(topology.ranks()).max(Area::least_bytes(topology.ranks()) as usize);
    let mut machine = cluster(topology, area, link);
    machine.switches.reducer = Some(reducer.costs(machine.costs.network));
    machine
}
