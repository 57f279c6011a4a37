//! Reducing in the network: what the executor asks of a reducer, and one that works in software.

use std::collections::HashMap;

use unisono_bootstrap::Result;
use unisono_plan::{Network, NetworkReduction, Operand, Phase, Place, Step, Topology};

use super::pipes::Pipes;
use super::round::{Job, Workspace};
use super::schedule::Schedule;

/// Combines one partial result from each machine, and gives each the outcome. A switch can do so on the way.
pub(super) trait Reducer: Send {
    /// The latency to it, its time for each machine's message, and the rate at which it takes in bytes, given those
    /// of the links. All ranks get the same answer.
    fn costs(&self, links: Network) -> Network;

    /// Replaces the partial result in one of the rank's own slots by its reduction over the machines, in any order
    /// that is the same for all of them. It neither divides nor rounds. It fails if the ranks' calls differ, and
    /// stops waiting once the session has failed.
    ///
    /// # Safety
    /// The slot must hold the part's partial result for the job's round.
    unsafe fn reduce(
        &mut self,
        what: NetworkReduction,
        job: &Job,
        pipes: &mut Pipes,
        workspace: &mut Workspace,
    ) -> Result<()>;
}

/// Has one of the contributors stand in for the switch. The machines take turns at that, part by part.
pub(super) struct Software {
    topology: Topology,
    rank: usize,
    /// By slot and part.
    schedules: HashMap<(usize, usize), Schedule>,
}

impl Software {
    pub fn new(topology: Topology, rank: usize) -> Self {
        Self { topology, rank, schedules: HashMap::new() }
    }
}

impl Reducer for Software {
    /// It is a machine like the others, which has to hear from them all.
    fn costs(&self, links: Network) -> Network {
        links
    }

    unsafe fn reduce(
        &mut self,
        what: NetworkReduction,
        job: &Job,
        pipes: &mut Pipes,
        workspace: &mut Workspace,
    ) -> Result<()> {
        let schedule = (self.schedules.entry((what.slot, what.part)))
            .or_insert_with(|| Schedule::new(&phases(&self.topology, self.rank, what), self.rank));
        // SAFETY: the schedule names only the slot, which the caller vouches for.
        schedule.0.iter().try_for_each(|stage| unsafe { job.run_stage(stage, pipes, workspace) })
    }
}

fn phases(topology: &Topology, rank: usize, NetworkReduction { slot, part }: NetworkReduction) -> Vec<Phase> {
    let contributors: Vec<_> =
        (0..topology.machines()).map(|machine| topology.members(machine)[part]).collect();
    let server = contributors[part % contributors.len()];
    let slot = |sender, rank| Operand { place: Place::Slot, rank, index: slot, sender, partial: true };
    let phase = |waits, sources, destinations, signals| {
        let steps = vec![Step { sources, destinations, reduces: rank == server, part }];
        Phase { waits, steps, signals, ..Phase::default() }
    };
    if rank != server {
        return vec![
            phase(vec![], vec![slot(rank, rank)], vec![slot(rank, server)], vec![server]),
            phase(vec![server], vec![slot(server, rank)], vec![slot(rank, rank)], vec![]),
        ];
    }
    let clients: Vec<_> = contributors.iter().copied().filter(|&client| client != rank).collect();
    let sources = contributors.iter().map(|&sender| slot(sender, rank)).collect();
    let destinations = contributors.iter().map(|&receiver| slot(rank, receiver)).collect();
    vec![phase(clients.clone(), sources, destinations, clients)]
}
