//! Turns a short plan into the addresses that the packet kernels take.

use bytemuck::Zeroable;
use unisono_plan::{Call, Choice, Operand, Place};

use crate::{
    encode,
    layout::{Context, Hop, PACKET_RANKS, Packets},
};

/// A call in the packet kernels' form.
pub struct Lowered {
    pub args: Packets,
    pub sums: bool,
    /// Whether every packet is full and every buffer aligned to one.
    pub whole: bool,
}

/// `None` unless the call is one round of LL that sends from the input and then copies or sums to the output.
pub fn lower(call: &Call, choice: &Choice, context: &Context, arenas: &[u64]) -> Option<Lowered> {
    let (plan, geometry, signature) = (&choice.staged.plan, &choice.staged.geometry, &call.signature);
    let [sending, receiving] = &plan.phases[..] else { return None };
    let is_short = plan.is_one_exchange() || sending.steps.len() + receiving.steps.len() == 0;
    let fits = (2..=PACKET_RANKS as usize).contains(&arenas.len()) && geometry.rounds() == 1;
    if !is_short || !fits || choice.direct.is_some() {
        return None;
    }
    let mut alignment = geometry.stride;
    let mut address = |operand: &Operand| {
        let index = operand.index as u64;
        let address = match operand.place {
            Place::Input => call.input + index * geometry.stride,
            Place::Output => call.output + index * geometry.stride,
            Place::Multicast => unreachable!("packets are never multicast"),
            Place::Slot => arenas[operand.rank] + u64::from(context.area_start[0]) + index * geometry.slot,
        };
        alignment |= address;
        address
    };
    let mut args = Packets {
        context: *context,
        signature: signature.to_words(),
        identity: encode::identity(signature.dtype),
        bytes: geometry.stride as u32,
        span: geometry.span as u32,
        dtype: signature.dtype as u32,
        scale: encode::sum_scale(signature, arenas.len())?,
        own_position: u32::MAX,
        output: call.output,
        output_bytes: call.output_bytes,
        ..Packets::zeroed()
    };
    args.arenas[..arenas.len()].copy_from_slice(arenas);

    let mut sends = args.sends.iter_mut();
    for step in &sending.steps {
        for destination in &step.destinations {
            *sends.next()? = Hop { from: address(&step.sources[0]), to: address(destination) };
        }
    }
    let sums = matches!(&receiving.steps[..], [step] if step.reduces);
    let mut position = 0;
    for step in &receiving.steps {
        let ([destination], true) = (&step.destinations[..], step.reduces == sums) else { return None };
        let to = address(destination);
        for source in &step.sources {
            let hop = Hop { from: address(source), to };
            if source.place == Place::Slot {
                *args.receives.get_mut(position)? = hop;
            } else {
                (args.own, args.own_position) = (hop, position as u32);
            }
            position += 1;
        }
    }
    Some(Lowered { args, sums, whole: alignment % 8 == 0 })
}
