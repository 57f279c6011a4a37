//! Turns a direct plan into the addresses that its short cut takes.

use bytemuck::Zeroable;
use unisono_plan::{Call, Chosen, Place};

use crate::{
    encode,
    layout::{Direct, PACKET_RANKS, Told},
    rank_set,
};

/// The kernel counts a step's vectors in 32 bits.
const MOST_BYTES: u64 = 1 << 34;

/// The size of the blocks that will run the call.
pub struct Block {
    pub threads: u32,
    pub wave: u32,
}

/// `None` unless the plan is one phase of like steps that copy or sum, and then a wait. `views` has each
/// rank's addresses for the input and the output, where those are not the call's own.
pub fn lower(
    call: &Call,
    Chosen { plan, geometry }: &Chosen,
    rank: usize,
    arenas: &[u64],
    views: Option<&[u64]>,
    Block { threads, wave }: Block,
) -> Option<Direct> {
    let ([moving, parting], signature) = (&plan.phases[..], &call.signature) else { return None };
    let (first, teams) = (moving.steps.first()?, moving.steps.len().next_power_of_two() as u32);
    let outline = |step: &unisono_plan::Step| {
        (step.sources.len(), step.destinations.len(), geometry.length(step.part, 0, u64::MAX))
    };
    let (sources, destinations, bytes) = outline(first);
    let is_uniform =
        moving.steps.iter().all(|step| outline(step) == outline(first)) && parting.steps.is_empty();
    let fits = (2..=PACKET_RANKS as usize).contains(&arenas.len()) && geometry.rounds() == 1;
    if !is_uniform || !fits || bytes > MOST_BYTES || threads / teams < wave {
        return None;
    }
    let mut direct = Direct {
        signature: signature.to_words(),
        identity: encode::identity(signature.dtype),
        bytes,
        scale: encode::sum_scale(signature, arenas.len())?,
        dtype: signature.dtype as u8,
        element_bytes: signature.dtype.size() as u8,
        steps: moving.steps.len() as u8,
        sources: sources as u8,
        destinations: destinations as u8,
        team_shift: (threads / teams).ilog2() as u8,
        waits: rank_set::of(parting.waits.iter().copied()) as u8,
        signals: rank_set::of(moving.signals.iter().copied()) as u8,
        publishes: plan.publishes(moving).into(),
        ..Direct::zeroed()
    };
    let operands = moving.steps.iter().flat_map(|step| step.sources.iter().chain(&step.destinations));
    for (index, operand) in operands.enumerate() {
        let own_buffer = if operand.place == Place::Input { call.input } else { call.output };
        let base = if operand.rank == rank { own_buffer } else { 0 };
        *direct.offsets.get_mut(index)? = base + operand.index as u64 * geometry.stride;
        direct.owners[index] = operand.rank as u8;
        direct.reads |= u16::from(operand.place == Place::Input) << index;
    }
    for (peer, &arena) in arenas.iter().enumerate() {
        let (input, output) =
            views.map_or((call.input, call.output), |views| (views[2 * peer], views[2 * peer + 1]));
        direct.told[peer] = Told { arena, input, output };
    }
    Some(direct)
}
