//! What a phase leaves in the outbox for ranks on other machines.

use crate::{Operand, Phase};

/// One chunk's way from the outbox to a peer's slot.
#[derive(Clone, Copy, Debug)]
pub struct Message {
    /// The peer's slot.
    pub to: Operand,
    /// The part, which decides its length.
    pub part: usize,
    /// Its slot in the outbox, which those with the same data share.
    pub outbox: usize,
}

/// In the order of the steps and their destinations.
pub fn messages(phase: &Phase, is_far: impl Fn(usize) -> bool + Copy) -> impl Iterator<Item = Message> {
    let sending = phase.steps.iter().filter(move |step| step.destinations.iter().any(|to| is_far(to.rank)));
    sending.enumerate().flat_map(move |(outbox, step)| {
        let far = step.destinations.iter().filter(move |to| is_far(to.rank));
        far.map(move |&to| Message { to, part: step.part, outbox })
    })
}
