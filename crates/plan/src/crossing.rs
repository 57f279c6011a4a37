//! The network's share of the cost model: what a plan sends between machines, and how long that takes.
//!
//! Writing every rank's plan would make a large job's first call slow, so a few ranks stand for all.

use crate::{Machine, Operand, Phase, Place, Plan, Topology};

/// Up to about so many steps and phases, all of a sampled machine's ranks are looked at.
const SAMPLED_LENGTH: usize = 512;

/// Parts of the message, as elements and as partial results.
type Parts = [f64; 2];

/// A variant's use of the network in one round.
#[derive(Clone, Debug, Default)]
pub(crate) struct Crossing {
    /// The phases that wait for the network.
    pub hops: usize,
    /// The most peers on other machines that a rank has.
    pub peers: usize,
    /// What the busiest machine sends or receives.
    busiest: Parts,
    /// Added up over the phases: what each one's busiest machine sends or receives, and the further messages of its
    /// busiest rank.
    in_turn: Parts,
    messages: f64,
    /// What one machine hands to the network's reducer.
    reduced: usize,
}

/// The ranks whose plans are looked at, by machine, each with the number of ranks that it stands for. `first`
/// is one rank's plan, which shows how many can be afforded.
pub(crate) fn sample(topology: &Topology, first: &Plan) -> Vec<Vec<(usize, usize)>> {
    let count = topology.machines();
    let fullest = (0..count).rev().max_by_key(|&machine| topology.members(machine).len()).unwrap_or(0);
    // The last of the lower half is a tree's root, and plays a butterfly's ghost.
    let mut machines = vec![0, fullest, (count.next_power_of_two() / 2).saturating_sub(1), count - 1];
    machines.sort_unstable();
    machines.dedup();
    let length: usize = first.phases.iter().map(|phase| 1 + phase.steps.len()).sum();
    let ranks = |machine| match *topology.members(machine) {
        [first, ref between @ .., last] if between.len() > 1 && between.len() * length > SAMPLED_LENGTH => {
            vec![(first, 1), (between[0], between.len()), (last, 1)]
        }
        ref few => few.iter().map(|&rank| (rank, 1)).collect(),
    };
    machines.into_iter().map(ranks).collect()
}

/// One phase on one machine, or the worst of that on several.
#[derive(Clone, Copy, Default)]
struct Tally {
    sent: Parts,
    received: Parts,
    messages: usize,
    is_active: bool,
}

impl Tally {
    fn add(&mut self, phase: &Phase, next: &Phase, weight: usize, is_far: impl Fn(usize) -> bool) {
        let count =
            |parts: &mut Parts, operand: &Operand| parts[usize::from(operand.partial)] += weight as f64;
        let sent = phase.steps.iter().flat_map(|step| &step.destinations);
        sent.filter(|to| is_far(to.rank)).for_each(|to| count(&mut self.sent, to));
        let received =
            next.steps.iter().flat_map(|step| &step.sources).filter(|from| from.place == Place::Slot);
        received.filter(|from| is_far(from.sender)).for_each(|from| count(&mut self.received, from));
        let far = |peers: &[usize]| peers.iter().filter(|&&peer| is_far(peer)).count();
        self.messages = self.messages.max(far(&phase.signals)).max(far(&next.waits));
        self.is_active |=
            !(phase.signals.is_empty() && next.waits.is_empty() && phase.network_reductions.is_empty());
    }

    fn parts(&self) -> Parts {
        most(self.sent, self.received)
    }
}

fn most(one: Parts, other: Parts) -> Parts {
    [one[0].max(other[0]), one[1].max(other[1])]
}

fn sum(parts: impl Iterator<Item = Parts>) -> Parts {
    parts.fold([0.0; 2], |sum, parts| [sum[0] + parts[0], sum[1] + parts[1]])
}

impl Crossing {
    /// From the plans of a [`sample`], which have so many `hops`. It holds one at a time, and is `None` if a rank has none.
    pub fn new(
        topology: &Topology,
        sample: &[Vec<(usize, usize)>],
        hops: usize,
        mut plan_of: impl FnMut(usize) -> Option<Plan>,
    ) -> Option<Self> {
        let mut crossing = Self::default();
        let mut worst = vec![Tally::default(); hops];
        for machine in sample {
            let (mut tallies, mut reduced) = (vec![Tally::default(); worst.len()], 0);
            for &(rank, weight) in machine {
                let plan = plan_of(rank)?;
                let is_far = |peer| !topology.share_machine(rank, peer);
                for (tally, phases) in tallies.iter_mut().zip(plan.phases.windows(2)) {
                    tally.add(&phases[0], &phases[1], weight, is_far);
                    reduced += weight * phases[0].network_reductions.len();
                }
                let peers = plan.phases.iter().flat_map(|phase| phase.waits.iter().chain(&phase.signals));
                let mut peers: Vec<_> = peers.filter(|&&peer| is_far(peer)).collect();
                peers.sort_unstable();
                peers.dedup();
                crossing.peers = crossing.peers.max(peers.len());
            }
            let (sent, received) =
                (sum(tallies.iter().map(|t| t.sent)), sum(tallies.iter().map(|t| t.received)));
            crossing.busiest = most(crossing.busiest, most(sent, received));
            crossing.reduced = crossing.reduced.max(reduced);
            for (worst, tally) in worst.iter_mut().zip(tallies) {
                worst.sent = most(worst.sent, tally.parts());
                worst.messages = worst.messages.max(tally.messages);
                worst.is_active |= tally.is_active;
            }
        }
        // A phase in which the sample is idle is taken to be like those in which it uses the network.
        let seen = worst.iter().filter(|tally| tally.messages > 0);
        if let count @ 1.. = seen.clone().count() {
            crossing.hops = count + worst.iter().filter(|tally| !tally.is_active).count();
            let scale = crossing.hops as f64 / count as f64;
            crossing.in_turn = sum(seen.clone().map(Tally::parts)).map(|parts| parts * scale);
            crossing.messages = seen.map(|tally| tally.messages - 1).sum::<usize>() as f64 * scale;
        }
        Some(crossing)
    }

    /// The bytes that the busiest machine sends or receives, if parts have `stride` bytes.
    pub fn traffic(&self, stride: f64, widening: f64) -> f64 {
        stride * (self.busiest[0] + (self.busiest[1] + self.reduced as f64) * widening)
    }

    /// The microseconds that the network adds to a call. If its data `flows_one_way`, its rounds overlap.
    pub fn time(
        &self,
        machine: &Machine,
        stride: f64,
        widening: f64,
        rounds: u64,
        flows_one_way: bool,
    ) -> f64 {
        let (network, chunk) = (machine.costs.network, stride / rounds as f64);
        let mut round = self.hops as f64 * network.latency
            + self.messages * network.message
            + chunk * (self.in_turn[0] + self.in_turn[1] * widening) / network.rate;
        if let Some(reducer) = machine.switches.reducer.filter(|_| self.reduced > 0) {
            let (machines, bytes) =
                (machine.topology.machines() as f64, chunk * self.reduced as f64 * widening);
            let each_way = reducer.latency
                + machines * reducer.message
                + (bytes / network.rate).max(machines * bytes / reducer.rate);
            round += 2.0 * each_way;
        }
        let overlapped = self.peers as f64 * network.message + self.traffic(chunk, widening) / network.rate;
        round + (rounds - 1) as f64 * if flows_one_way { overlapped.min(round) } else { round }
    }
}
