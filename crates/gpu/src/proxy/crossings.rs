//! What in a plan passes between machines. The kernels' work and the proxy's are both derived from this.

use unisono_plan::{Operand, Phase, Plan};

use crate::rank_set;

/// The far side of one phase. Sets of ranks are bits.
pub struct Crossings {
    pub waits: u64,
    pub signals: u64,
    /// Whether the kernel waits for the proxy before the phase: for data, for the outbox, or to end the round.
    pub is_gated: bool,
}

/// One chunk's way from the outbox to a peer's slot.
pub struct Parcel {
    pub to: Operand,
    pub part: usize,
    /// Its slot in the outbox, which those with the same data share.
    pub outbox: usize,
}

impl Crossings {
    /// One for each phase, where the ranks in `far` are on other machines.
    pub fn of(plan: &Plan, far: u64) -> impl Iterator<Item = Self> {
        let among = move |ranks: &[usize]| far & rank_set::of(ranks.iter().copied());
        plan.phases.iter().enumerate().map(move |(number, phase)| {
            let (waits, signals) = (among(&phase.waits), among(&phase.signals));
            let is_last = number + 1 == plan.phases.len();
            let is_gated = far != 0 && (waits != 0 || is_last || (signals != 0 && number > 0));
            Self { waits, signals, is_gated }
        })
    }
}

/// In the order of the steps and their destinations.
pub fn parcels(phase: &Phase, far: u64) -> impl Iterator<Item = Parcel> {
    let is_far = move |to: &&Operand| far >> to.rank & 1 == 1;
    let firsts = phase.steps.iter().scan(0, move |free, step| {
        // A step takes a slot for its finished result and one for its partial result, if it sends them.
        let sends = |partial| step.destinations.iter().filter(is_far).any(|to| to.partial == partial);
        let (finished, partial) = (*free, *free + usize::from(sends(false)));
        *free = partial + usize::from(sends(true));
        Some((step, [finished, partial]))
    });
    firsts.flat_map(move |(step, slots)| {
        let parcel =
            move |&to: &Operand| Parcel { to, part: step.part, outbox: slots[usize::from(to.partial)] };
        step.destinations.iter().filter(is_far).map(parcel)
    })
}
