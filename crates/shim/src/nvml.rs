//! NVML's view. As with real GPUs, it has all of them, whatever `CUDA_VISIBLE_DEVICES` says.

use std::ffi::{CStr, CString, c_char};

use crate::devices::{amend, wrap};
use crate::loader::call;
use crate::view::MACHINE;

/// The place in the machine of a handle's card, and how many shown GPUs share it.
fn card(handle: usize) -> Option<(usize, u64)> {
    let (machine, mut uuid) = (MACHINE.as_ref()?, [0 as c_char; 96]);
    call!(nvmlDeviceGetUUID(handle, uuid.as_mut_ptr(), uuid.len() as u32));
    let uuid = unsafe { CStr::from_ptr(uuid.as_ptr()) }.to_str().ok()?;
    let card = machine.cards.iter().position(|card| card.uuid == uuid)?;
    Some((card, machine.gpus_on(card) as u64))
}

unsafe fn divide<const FIGURES: usize>(status: i32, handle: usize, figures: *mut [u64; FIGURES]) -> i32 {
    unsafe {
        amend(status, figures, |figures| {
            card(handle).map_or(figures, |(_, shares)| figures.map(|bytes| bytes / shares))
        })
    }
}

wrap!([nvmlDeviceGetCount, nvmlDeviceGetCount_v2] (count: *mut u32) ask => unsafe {
    amend(ask(count), count, |cards| MACHINE.as_ref().map_or(cards, |machine| machine.gpus as u32))
});

wrap!([nvmlDeviceGetHandleByIndex, nvmlDeviceGetHandleByIndex_v2] (gpu: u32, handle: *mut usize) ask => {
    let Some(machine) = MACHINE.as_ref() else { return ask(gpu, handle) };
    match CString::new(&*machine.cards[machine.card_of(gpu as usize)].uuid) {
        Ok(uuid) if (gpu as usize) < machine.gpus => call!(nvmlDeviceGetHandleByUUID(uuid.as_ptr(), handle)),
        _ => ask(u32::MAX, handle),
    }
});

// The first shown GPU on a card has the card's own number.
wrap!([nvmlDeviceGetIndex] (handle: usize, gpu: *mut u32) ask => unsafe {
    amend(ask(handle, gpu), gpu, |index| card(handle).map_or(index, |(card, _)| card as u32))
});

wrap!([nvmlDeviceGetMemoryInfo] (handle: usize, figures: *mut [u64; 3]) ask => unsafe {
    divide(ask(handle, figures), handle, figures)
});

// Its figures follow a version.
wrap!([nvmlDeviceGetMemoryInfo_v2] (handle: usize, memory: *mut u64) ask => unsafe {
    divide::<4>(ask(handle, memory), handle, memory.wrapping_add(1).cast())
});
