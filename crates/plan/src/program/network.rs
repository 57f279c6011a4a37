//! What a phase sends to ranks on other machines and receives from them, and how the network reduces.

use std::borrow::Cow;
use std::collections::HashMap;

use super::{Operand, Phase, Step};
use crate::{NetworkReduction, Place, Plan, Topology};

/// One slot on its way between two machines, or a bare signal. Both ends list a phase's messages in the same order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Message {
    /// The other end.
    pub place: usize,
    /// A step that fills or reads the slot, and which of its [operands](Step::operands) that is.
    slot: Option<(usize, usize)>,
}

impl Phase {
    /// The step that fills or reads the message's slot, and that slot of the outbox or the inbox.
    #[inline]
    pub fn slot_of(&self, message: &Message) -> Option<(&Step, &Operand)> {
        let (step, operand) = message.slot?;
        Some((&self.steps[step], self.steps[step].operands().nth(operand)?))
    }
}

/// A use of a slot that lies at the receiver.
pub(super) struct Crossing {
    pub place: usize,
    pub slot: usize,
    pub step: usize,
    pub operand: usize,
}

/// The messages for each of `places` in turn: one for each slot, or else a signal.
pub(super) fn messages(places: &[usize], crossings: Vec<Crossing>) -> Vec<Message> {
    let mut by_place: HashMap<_, _> = places.iter().map(|&place| (place, Vec::new())).collect();
    for crossing in crossings {
        let own = by_place.get_mut(&crossing.place);
        own.expect("a phase waits for or signals each peer whose slots it uses").push(crossing);
    }
    let mut messages = Vec::new();
    for &place in places {
        let Some(mut crossings) = by_place.remove(&place) else { continue };
        crossings.sort_by_key(|crossing| crossing.slot);
        crossings.dedup_by_key(|crossing| crossing.slot);
        messages.extend(crossings.is_empty().then_some(Message { place, slot: None }));
        messages.extend(crossings.iter().map(|at| Message { place, slot: Some((at.step, at.operand)) }));
    }
    messages
}

/// The plan with one of the contributors standing in for the switch in each [`NetworkReduction`]. The machines
/// take turns at that, part by part.
pub fn with_software_reducer<'a>(plan: &'a Plan, topology: &Topology, rank: usize) -> Cow<'a, Plan> {
    let mut served = Cow::Borrowed(plan);
    for (number, phase) in plan.phases.iter().enumerate() {
        for &NetworkReduction { slot, part } in &phase.network_reductions {
            let contributors = (0..topology.machines()).map(|machine| topology.members(machine)[part]);
            let server = topology.members(part % topology.machines())[part];
            let at = |sender, rank, index| crate::Operand {
                place: Place::Slot,
                rank,
                index,
                sender,
                partial: true,
            };
            let own = at(rank, rank, slot);
            let contribution = |sender| match sender == server {
                true => own,
                false => at(sender, server, slot + 1 + topology.machine_of(sender)),
            };
            let [before, between, after, ..] = &mut served.to_mut().phases[number..] else {
                unreachable!("a plan leaves the network a phase, and then reads the result")
            };
            before.network_reductions.clear();
            if rank == server {
                between.waits.extend(contributors.clone().filter(|&client| client != rank));
                between.signals.extend(contributors.clone().filter(|&client| client != rank));
                let sources = contributors.clone().map(contribution).collect();
                let destinations = contributors.map(|receiver| at(rank, receiver, slot)).collect();
                between.steps.push(crate::Step { sources, destinations, reduces: true, part });
                continue;
            }
            let destinations = before.steps.iter_mut().flat_map(|step| &mut step.destinations);
            destinations.filter(|to| **to == own).for_each(|to| *to = contribution(rank));
            before.signals.push(server);
            after.waits.push(server);
            let sources = after.steps.iter_mut().flat_map(|step| &mut step.sources);
            sources.filter(|from| **from == own).for_each(|from| from.sender = server);
        }
    }
    served
}
