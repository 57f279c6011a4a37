//! What in a plan passes between machines. The kernels' work and the proxy's are both derived from this.

use unisono_plan::{Operand, Phase, Plan};

/// The far side of one phase. Sets of ranks are bits.
pub struct Crossings {
    pub waits: u64,
    pub signals: u64,
    /// Whether the kernel waits for the proxy before the phase: for data, for the outbox, or to end the round.
    pub is_gated: bool,
    /// In the order of the steps and their destinations.
    pub parcels: Vec<Parcel>,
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
        let among = move |ranks: &[usize]| far & ranks.iter().fold(0, |set, rank| set | 1 << rank);
        plan.phases.iter().enumerate().map(move |(number, phase)| {
            let (waits, signals) = (among(&phase.waits), among(&phase.signals));
            let is_last = number + 1 == plan.phases.len();
            let is_gated = far != 0 && (waits != 0 || is_last || (signals != 0 && number > 0));
            Self { waits, signals, is_gated, parcels: parcels(phase, far) }
        })
    }
}

fn parcels(phase: &Phase, far: u64) -> Vec<Parcel> {
    let (mut parcels, mut free) = (Vec::new(), 0..);
    for step in &phase.steps {
        // For the step's finished result, and for its partial one.
        let mut slots = [None; 2];
        for &to in step.destinations.iter().filter(|to| far >> to.rank & 1 == 1) {
            let slot = &mut slots[usize::from(to.partial)];
            *slot = slot.or_else(|| free.next());
            parcels.extend(slot.map(|outbox| Parcel { to, part: step.part, outbox }));
        }
    }
    parcels
}
