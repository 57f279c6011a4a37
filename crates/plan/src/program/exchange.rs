//! The quick form of a program that is one round of packets: a rank sends from its input, and then receives.
//!
//! One lane can then carry its share of every part from end to end, with no barrier between the two phases.

use crate::{Place, Plan, Protocol};

/// All of its ranks are on one machine, so their places are their numbers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Exchange {
    /// At most one for each peer.
    pub sends: Vec<Send>,
    /// The sources of the one reduction, in order, or else the copies.
    pub receives: Vec<Receive>,
    /// Whether the receives are reduced into one part.
    pub reduces: bool,
    /// How many slots it takes at each rank.
    pub slots: usize,
}

/// A part of the input, and the peer's slot that it goes to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Send {
    /// Of the input.
    pub part: usize,
    /// The peer.
    pub place: usize,
    /// At the peer.
    pub slot: usize,
}

/// What goes to a part of the output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Receive {
    /// Where it lies.
    pub source: Source,
    /// Who put it there.
    pub sender: usize,
    /// Of the output.
    pub part: usize,
}

/// Where a rank finds what it receives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// One of its slots.
    Slot(usize),
    /// A part of its own input. Only one receive has such a source.
    Input(usize),
}

impl Exchange {
    pub(crate) fn of(plan: &Plan) -> Option<Self> {
        let [sending, receiving] = &plan.phases[..] else { return None };
        if plan.variant.protocol != Protocol::LL || plan.carries_partials || plan.splits() {
            return None;
        }
        let mut sends = Vec::<Send>::new();
        for step in &sending.steps {
            let ([from], false) = (&step.sources[..], step.reduces) else { return None };
            for to in &step.destinations {
                let is_push = from.place == Place::Input && to.place == Place::Slot && to.rank != from.rank;
                (is_push && sends.iter().all(|send| send.place != to.rank)).then_some(())?;
                sends.push(Send { part: from.index, place: to.rank, slot: to.index });
            }
        }
        let reduces = matches!(&receiving.steps[..], [step] if step.reduces);
        let mut receives = Vec::new();
        for step in &receiving.steps {
            let ([to], true) = (&step.destinations[..], step.reduces == reduces) else { return None };
            for from in &step.sources {
                let source = match (from.place, to.place, from.rank == to.rank) {
                    (Place::Slot, Place::Output, true) => Source::Slot(from.index),
                    (Place::Input, Place::Output, true) => Source::Input(from.index),
                    _ => return None,
                };
                receives.push(Receive { source, sender: from.sender, part: to.index });
            }
        }
        let own = receives.iter().filter(|receive| matches!(receive.source, Source::Input(_))).count();
        (own <= 1).then_some(Self { sends, receives, reduces, slots: plan.slots })
    }
}
