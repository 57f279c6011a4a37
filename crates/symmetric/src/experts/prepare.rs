//! The host's calls that need no peer, with the results of `kernels/experts/prepare.h`.

use unisono_gpu::experts::layout::{Call, Fault, Finding, Geometry, SCALED_ELEMENTS, Scaling};
use unisono_numeric::{F8E4M3, bf16};

/// The place of a choice that is no expert.
pub const NOWHERE: u64 = u64::MAX;

/// # Safety
/// So many elements lie there, and nothing writes them meanwhile.
pub unsafe fn read<'a, T>(address: u64, len: usize) -> &'a [T] {
    // SAFETY: the caller's promise.
    if len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(address as *const T, len) } }
}

/// An array that the call leaves out is empty.
///
/// # Safety
/// So many elements lie there, and nothing else uses them meanwhile.
pub unsafe fn write<'a, T>(address: u64, len: usize) -> &'a mut [T] {
    if len == 0 || address == 0 {
        return &mut [];
    }
    // SAFETY: the caller's promise.
    unsafe { std::slice::from_raw_parts_mut(address as *mut T, len) }
}

/// # Safety
/// The call's arrays are valid, as for all that follow.
unsafe fn checked_choices<'a>(call: &Call) -> Result<&'a [i64], Finding> {
    let (top_k, experts) = (call.signature.top_k as usize, i64::from(call.signature.experts));
    // SAFETY: the caller's promise.
    let choices: &[i64] = unsafe { read(call.choices, call.tokens as usize * top_k) };
    match choices.iter().position(|choice| !(-1..experts).contains(choice)) {
        Some(at) => {
            Err(Finding::new(Fault::NoSuchExpert, (at / top_k) as u64, choices[at] as u64, experts as u64))
        }
        None => Ok(choices),
    }
}

pub unsafe fn lay_out(call: &Call, ranks: usize) -> Result<(), Finding> {
    let (top_k, experts) = (call.signature.top_k as usize, call.signature.experts as usize);
    // SAFETY: the caller's promise.
    let (choices, mask, counts, expert_counts) = unsafe {
        (
            checked_choices(call)?,
            write::<u8>(call.mask, call.tokens as usize * ranks),
            write::<u32>(call.counts, ranks),
            write::<u32>(call.expert_counts, experts),
        )
    };
    mask.fill(0);
    counts.fill(0);
    expert_counts.fill(0);
    for (at, &expert) in choices.iter().enumerate().filter(|(_, expert)| **expert >= 0) {
        let rank = expert as usize / (experts / ranks);
        expert_counts[expert as usize] += 1;
        counts[rank] += u32::from(std::mem::replace(&mut mask[at / top_k * ranks + rank], 1) == 0);
    }
    Ok(())
}

pub unsafe fn route(call: &Call, geometry: &Geometry, ranks: usize) -> Result<(), Finding> {
    let (tokens, bins, depth) = (call.tokens as usize, geometry.bins as usize, geometry.depth as usize);
    // SAFETY: the caller's promise.
    let (choices, routes) =
        unsafe { (checked_choices(call)?, write::<u64>(call.routes, call.handle_words(ranks)[0])) };
    let (counts, places) = routes.split_at_mut(ranks * bins);
    counts.fill(0);
    let mut next = |bin: usize| {
        counts[bin] += 1;
        ((bin / bins) as u64) << 48 | ((bin % bins) as u64) << 32 | (counts[bin] - 1)
    };
    if call.signature.by_expert != 0 {
        for (at, &choice) in choices.iter().enumerate() {
            let earlier = (at / depth * depth..at).find(|&earlier| choices[earlier] == choice);
            places[at] = if choice < 0 {
                NOWHERE
            } else {
                earlier.map_or_else(|| next(choice as usize), |it| places[it])
            };
        }
    } else {
        // SAFETY: the caller's promise.
        for (at, &goes) in unsafe { read::<u8>(call.mask, tokens * ranks) }.iter().enumerate() {
            places[at % ranks * tokens + at / ranks] = if goes != 0 { next(at % ranks) } else { NOWHERE };
        }
    }
    Ok(())
}

pub unsafe fn quantize(call: &Call) {
    let len = call.tokens as usize * call.signature.hidden as usize;
    let scale_bytes = if call.scaling == Scaling::Exponent as u32 { 1 } else { 4 };
    // SAFETY: the caller's promise.
    let (input, output, scales) = unsafe {
        (
            read::<bf16>(call.input, len),
            write::<F8E4M3>(call.output, len),
            write::<u8>(call.side_output, len / SCALED_ELEMENTS * scale_bytes),
        )
    };
    let groups = input.chunks(SCALED_ELEMENTS).zip(output.chunks_mut(SCALED_ELEMENTS));
    for ((values, narrow), stored) in groups.zip(scales.chunks_mut(scale_bytes)) {
        let most = values
            .iter()
            .map(|&value| widen(value).abs())
            .fold(1e-4, |most, it| if it > most { it } else { most });
        let (mut scale, mut factor) = (most * (1.0f32 / 448.0), 448.0 / most);
        if call.scaling != Scaling::Exact as u32 {
            scale = f32::from_bits((scale.to_bits() + 0x7f_ffff) & 0x7f80_0000);
            factor = 1.0 / scale;
        }
        narrow
            .iter_mut()
            .zip(values)
            .for_each(|(to, &value)| *to = F8E4M3::from_f32(canonical(widen(value) * factor)));
        match stored {
            [exponent] => *exponent = (scale.to_bits() >> 23) as u8,
            _ => stored.copy_from_slice(&scale.to_ne_bytes()),
        }
    }
}

#[inline]
pub fn widen(value: bf16) -> f32 {
    f32::from_bits(u32::from(value.to_bits()) << 16)
}

/// A GPU has one NaN.
#[inline]
pub fn canonical(value: f32) -> f32 {
    if value.is_nan() { f32::from_bits(0x7fff_ffff) } else { value }
}
