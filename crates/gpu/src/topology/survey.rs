//! The paths between all GPUs of a communicator, which every rank learns alike.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};
use unisono_bootstrap::{Result, Session};
use unisono_pci::{Device, Distance, site};
use unisono_plan::{Link, LinkKind, Topology};

use super::nvml::{self, Clique};
use super::{Detour, Detours, Options, Path, Placement, Slot, costs, path};
use crate::driver::Gpu;
use crate::layout::MOST_NEAR;

/// What one rank has found.
#[derive(Serialize, Deserialize)]
struct Findings {
    /// The ranks of its machine whose GPUs' memory it may not use, and one reason for that.
    refused: Vec<usize>,
    detour: Option<Detour>,
    /// Whether PCIe carries its data to another GPU of its machine.
    crosses_pcie: bool,
    /// Present if it may use NVLink to other machines.
    clique: Option<Clique>,
    /// Its bytes in a microsecond, over NVLink or xGMI and over PCIe.
    fast_rate: f64,
    pcie_rate: f64,
}

pub struct Survey {
    ranks: Vec<Findings>,
    machines: Topology,
    /// This rank's GPU, unless sysfs is hidden.
    device: Option<Device>,
}

impl Survey {
    /// Collective.
    pub fn take(session: &Session, gpu: &Gpu, options: &Options) -> Result<Self> {
        let (rank, info, members, near) =
            (session.rank(), gpu.info(), session.members(), session.near_ranks());
        let slots = session.all_gather("slots", &(Slot::of(gpu), info.shares_memory))?;
        let count_gpus =
            |ranks: &[usize]| ranks.iter().map(|&rank| slots[rank].0.uuid).collect::<HashSet<_>>().len();
        let gpus = count_gpus(&near);
        let path_to = |peer: usize| -> Result<_> {
            let (slot, shares_memory) = &slots[peer];
            let mut path = Path::between(gpu, slot, &format!("the GPUs of ranks {rank} and {peer}"), gpus)?;
            if options.host_staging {
                path.detour = Some(Detour::asked("UNISONO_HOST_STAGING is on"));
            } else if !info.has_coherent_memory {
                let cause = format!("the GPU of rank {rank} has no fine-grained memory");
                path.detour = Some(Detour::unasked(cause, "try HSA_FORCE_FINE_GRAIN_PCIE=1"));
            } else if !(info.shares_memory && *shares_memory)
                && members[peer].process != members[rank].process
            {
                let cause =
                    format!("ranks {rank} and {peer} cannot share memory without virtual memory management");
                path.detour.get_or_insert(Detour::unasked(cause, "make the ranks threads of one process"));
            }
            Ok((peer, path))
        };
        let paths = near.iter().copied().map(path_to).collect::<Result<Vec<_>>>()?;

        let machines = Topology::new(members.iter().map(|member| member.machine));
        let may_join = machines.machines() > 1
            && count_gpus(machines.order()) == members.len()
            && info.has_fabric_handles
            && paths.iter().all(|(_, path)| path.carries_atomics())
            && site::number("NCCL_MNNVL_ENABLE") != Some(0)
            && path::asked_level().is_none_or(|(level, _)| level >= Distance::FastLink);
        let device = Device::at(&info.bus);
        let detours = || paths.iter().filter_map(|(peer, path)| Some((*peer, path.detour.as_ref()?)));
        let own = Findings {
            refused: detours().map(|(peer, _)| peer).collect(),
            // One that needs a warning comes first.
            detour: detours().map(|(_, detour)| detour).min_by_key(|detour| detour.cure.is_none()).cloned(),
            crosses_pcie: paths
                .iter()
                .any(|(_, path)| path.distance > Distance::Same && !path.carries_atomics()),
            clique: may_join.then(|| nvml::clique(&info.bus)).flatten(),
            fast_rate: costs::fast_rate(info.architecture),
            pcie_rate: device.as_ref().and_then(Device::rate).unwrap_or(costs::PCIE_RATE),
        };
        Ok(Self { ranks: session.all_gather("paths", &own)?, machines, device })
    }

    /// The ranks by machine.
    pub fn machines(&self) -> Topology {
        self.machines.clone()
    }

    /// The ranks by NVLink clique, if every rank has one, and that joins some machines and splits none.
    pub fn cliques(&self) -> Option<Topology> {
        let cliques = Topology::new(self.ranks.iter().map(|rank| rank.clique).collect::<Option<Vec<_>>>()?);
        let first_beside = |rank| self.machines.members(self.machines.machine_of(rank))[0];
        let suits = (0..self.ranks.len()).all(|rank| cliques.share_machine(rank, first_beside(rank)))
            && cliques.sizes().all(|size| size <= MOST_NEAR as usize);
        (suits && cliques.machines() < self.machines.machines()).then_some(cliques)
    }

    /// The pairs of a machine that may not use each other's GPU memory.
    pub fn detours(&self, topology: &Topology) -> Detours {
        let mut detours = Detours::none(topology);
        for (rank, Findings { refused, detour, .. }) in self.ranks.iter().enumerate() {
            detour.iter().for_each(|detour| refused.iter().for_each(|&peer| detours.add(rank, peer, detour)));
        }
        detours
    }

    /// Whether PCIe carries the data between some two GPUs of a machine.
    pub fn crosses_pcie(&self) -> bool {
        self.ranks.iter().any(|rank| rank.crosses_pcie)
    }

    /// The slowest link between near GPUs.
    pub fn link(&self, placement: &Placement, detours: &Detours) -> Option<Link> {
        let joins_gpus = |machine| {
            let ranks = placement.topology.members(machine);
            ranks.iter().any(|&rank| placement.uuids[rank] != placement.uuids[ranks[0]])
        };
        let kind = match detours.reasons().next() {
            None if !self.crosses_pcie() => LinkKind::Fast,
            _ if detours.is_total() => LinkKind::Host,
            _ => LinkKind::Pcie,
        };
        let rates = self
            .ranks
            .iter()
            .map(|rank| if kind == LinkKind::Fast { rank.fast_rate } else { rank.pcie_rate });
        let rate = rates.fold(f64::INFINITY, f64::min) / f64::from(placement.ranks_per_gpu);
        (0..placement.topology.machines()).any(joins_gpus).then(|| costs::link(kind, rate))
    }

    /// Runs `work` so that the host memory which it touches, and the threads which it starts, are on the GPU's socket.
    pub fn run_beside_gpu<T>(&self, work: impl FnOnce() -> T) -> T {
        match &self.device {
            Some(device) => device.run_nearby(work),
            None => work(),
        }
    }
}
