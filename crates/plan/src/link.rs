//! The share of the cost model for links between the GPUs of a machine: what a plan moves over the busiest one.

use crate::{Collective, Place, Plan, Protocol, Route, Shape, Step, Topology};

/// What joins each rank to the others of its machine, where they do not share one memory.
#[derive(Clone, Copy, Debug)]
pub struct Link {
    /// Its kind.
    pub kind: LinkKind,
    /// The microseconds from a store to its arrival.
    pub latency: f64,
    /// The bytes that a rank can send in a microsecond, and receive meanwhile.
    pub rate: f64,
}

/// Where a [`Link`] leads, and what it is good at.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkKind {
    /// NVLink or xGMI.
    Fast,
    /// PCIe, on which loads from a peer are slow.
    Pcie,
    /// PCIe to host memory, in which all slots lie.
    Host,
}

impl Link {
    /// What it adds to a wait. A release first waits out a round trip of the stores before it.
    pub(crate) fn hop(&self, protocol: Protocol) -> f64 {
        self.latency * if protocol == Protocol::Simple { 3.0 } else { 1.0 }
    }
}

/// Parts of the message, as elements and as partial results.
type Parts = [f64; 2];

/// A variant's use of the links.
#[derive(Clone, Debug, Default)]
pub(crate) struct LinkLoad {
    /// What each way of each link carries. A rank's way out is followed by its way in.
    ways: Vec<Parts>,
    /// Added up over the phases: what each one's busiest way carries.
    in_turn: Parts,
    /// Whether a rank waits for loads from a peer's memory where it could have had the data sent.
    pub pulls: bool,
}

impl LinkLoad {
    /// Looks at all ranks of the machine of `root`.
    pub fn new(
        link: &Link,
        topology: &Topology,
        root: usize,
        plan_of: impl Fn(usize) -> Option<Plan>,
    ) -> Option<Self> {
        let members = topology.members(topology.machine_of(root));
        let plans = members.iter().map(|&rank| plan_of(rank)).collect::<Option<Vec<_>>>()?;
        let mut load = Self { ways: vec![[0.0; 2]; 2 * members.len()], ..Self::default() };
        for phase in 0..plans[0].phases.len() {
            let mut ways = vec![[0.0; 2]; load.ways.len()];
            for (user, plan) in plans.iter().enumerate() {
                // A plan that writes in place must load what it reduces.
                let may_load = (link.kind, plan.variant.route) == (LinkKind::Fast, Route::Write);
                for step in &plan.phases[phase].steps {
                    load.pulls |= count(step, user, members, link.kind, &mut ways) && !may_load;
                }
            }
            for kind in 0..2 {
                load.in_turn[kind] += ways.iter().map(|parts| parts[kind]).fold(0.0, f64::max);
                load.ways.iter_mut().zip(&ways).for_each(|(all, now)| all[kind] += now[kind]);
            }
        }
        Some(load)
    }

    /// The bytes of data that the busiest link carries one way, if parts have `stride` bytes.
    pub fn traffic(&self, stride: f64, widening: f64) -> f64 {
        self.ways.iter().map(|parts| stride * (parts[0] + parts[1] * widening)).fold(0.0, f64::max)
    }

    /// The bytes that the call waits for, if so many rounds run at once. A chain leaves most of its links idle.
    pub fn critical_traffic(&self, stride: f64, widening: f64, rounds_at_once: u64) -> f64 {
        let in_turn = stride * (self.in_turn[0] + self.in_turn[1] * widening);
        self.traffic(stride, widening).max(in_turn / rounds_at_once as f64)
    }
}

/// Adds a step of the `user`th member to the ways, and says whether it loads from a peer's memory.
fn count(step: &Step, user: usize, members: &[usize], link: LinkKind, ways: &mut [Parts]) -> bool {
    let mut loads_from_peer = false;
    for (index, operand) in step.sources.iter().chain(&step.destinations).enumerate() {
        let Ok(owner) = members.binary_search(&operand.rank) else { continue };
        let (is_load, kind) = (index < step.sources.len(), usize::from(operand.partial));
        let (of_user, of_owner) = match operand.place {
            Place::Slot if link == LinkKind::Host => (1.0, 0.0),
            Place::Multicast => (1.0 / step.sources.len() as f64, 1.0),
            _ if owner == user => continue,
            _ => {
                loads_from_peer |= is_load;
                (1.0, 1.0)
            }
        };
        ways[2 * user + usize::from(is_load)][kind] += of_user;
        ways[2 * owner + usize::from(!is_load)][kind] += of_owner;
    }
    loads_from_peer
}

/// The least that some link must carry one way, for parts of `bytes` and switches that only forward.
pub(crate) fn least_traffic(shape: Shape, bytes: u64) -> f64 {
    let (ranks, bytes) = (shape.ranks as f64, bytes as f64);
    match shape.collective {
        Collective::AllReduce => 2.0 * (ranks - 1.0) / ranks * bytes,
        Collective::Broadcast | Collective::Reduce => bytes,
        _ => (ranks - 1.0) * bytes,
    }
}
