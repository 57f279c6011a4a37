//! Counts, chooses and describes the shown GPUs, and joins those of one card to each other.

use crate::loader::call;
use crate::view::{CHOSEN, View, are_twins, real, shares, shown};

const MULTICAST_SUPPORTED: u32 = 132;
const P2P_PERFORMANCE_RANK: u32 = 1;
/// Where `totalGlobalMem` is in `cudaDeviceProp`, in CUDA 12 and 13.
const TOTAL_MEMORY_OFFSET: usize = 288;

/// Defines the same wrapper for each of the functions. `$real` calls NVIDIA's own.
macro_rules! wrap {
    ([$($name:ident),+] $arguments:tt $real:ident => $body:expr) => { $(wrap!(@one $name $arguments $real $body);)+ };
    (@one $name:ident ($($argument:ident: $type:ty),*) $real:ident $body:expr) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> i32 {
            let $real = |$($argument: $type),*| call!($name($($argument),*));
            $body
        }
    };
}
pub(crate) use wrap;

/// Changes what a call has written, if it has succeeded.
pub unsafe fn amend<T: Copy>(status: i32, place: *mut T, change: impl FnOnce(T) -> T) -> i32 {
    if status == 0 && !place.is_null() {
        unsafe { *place = change(*place) };
    }
    status
}

/// The shown GPU of the current context.
pub fn current() -> Option<i32> {
    let mut card = 0;
    (call!(cuCtxGetDevice(&raw mut card)) == 0).then(|| shown(card, CHOSEN.get()))
}

wrap!([cudaGetDeviceCount, cuDeviceGetCount] (count: *mut i32) ask => unsafe {
    amend(ask(count), count, |cards| View::get().map_or(cards, View::count))
});

// Programs pass a device's number where its handle is due, so the two are the same here as in the driver.
wrap!([cuDeviceGet] (handle: *mut i32, gpu: i32) ask => unsafe { amend(ask(handle, real(gpu)), handle, |_| gpu) });

wrap!([cudaSetDevice] (gpu: i32) choose => {
    let status = choose(real(gpu));
    if status == 0 {
        CHOSEN.set(gpu);
    }
    status
});

wrap!([cuDeviceGetAttribute] (value: *mut i32, attribute: u32, gpu: i32) ask => unsafe {
    // A multicast object takes each card once.
    let is_lost = attribute == MULTICAST_SUPPORTED && shares(real(gpu)) > 1;
    amend(ask(value, attribute, real(gpu)), value, |value| if is_lost { 0 } else { value })
});

wrap!([cudaGetDeviceProperties, cudaGetDeviceProperties_v2] (properties: *mut u8, gpu: i32) ask => unsafe {
    let total = properties.wrapping_add(TOTAL_MEMORY_OFFSET).cast::<usize>();
    amend(ask(properties, real(gpu)), total, |total| total / shares(real(gpu)))
});

wrap!([cuDeviceTotalMem_v2] (total: *mut usize, gpu: i32) ask => unsafe {
    amend(ask(total, real(gpu)), total, |total| total / shares(real(gpu)))
});

wrap!([cudaMemGetInfo, cuMemGetInfo_v2] (free: *mut usize, total: *mut usize) ask => unsafe {
    let status = ask(free, total);
    let shares = current().map_or(1, |gpu| shares(real(gpu)));
    amend(amend(status, free, |free| free / shares), total, |total| total / shares)
});

wrap!([cudaDeviceCanAccessPeer, cuDeviceCanAccessPeer] (can: *mut i32, gpu: i32, peer: i32) ask => unsafe {
    amend(ask(can, real(gpu), real(peer)), can, |can| can | i32::from(are_twins(gpu, peer)))
});

wrap!([cudaDeviceGetP2PAttribute, cuDeviceGetP2PAttribute] (value: *mut i32, attribute: u32, gpu: i32, peer: i32) ask => {
    if are_twins(gpu, peer) && !value.is_null() {
        return unsafe { amend(0, value, |_| i32::from(attribute != P2P_PERFORMANCE_RANK)) };
    }
    ask(value, attribute, real(gpu), real(peer))
});

fn is_twin_of_current(peer: i32) -> bool {
    are_twins(current().unwrap_or(CHOSEN.get()), peer)
}

wrap!([cudaDeviceEnablePeerAccess] (peer: i32, flags: u32) enable => {
    if is_twin_of_current(peer) { 0 } else { enable(real(peer), flags) }
});

wrap!([cudaDeviceDisablePeerAccess] (peer: i32) disable => if is_twin_of_current(peer) { 0 } else { disable(real(peer)) });

fn is_current_and_shared(context: usize) -> bool {
    let mut own = 0;
    call!(cuCtxGetCurrent(&raw mut own));
    own == context && current().is_some_and(|gpu| shares(real(gpu)) > 1)
}

wrap!([cuCtxEnablePeerAccess] (context: usize, flags: u32) enable => {
    if is_current_and_shared(context) { 0 } else { enable(context, flags) }
});

wrap!([cuCtxDisablePeerAccess] (context: usize) disable => if is_current_and_shared(context) { 0 } else { disable(context) });
