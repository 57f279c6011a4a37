//! Hints that bring a cache line to this core ahead of its use. Any address will do.

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use std::arch::asm;

/// Asks for a copy of the line.
#[inline(always)]
pub fn for_reading(address: *const u8) {
    // SAFETY: a prefetch never faults, and changes no memory.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("prefetcht0 [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
}

/// Asks for the line, and takes it from other cores.
#[inline(always)]
pub fn for_writing(address: *const u8) {
    // SAFETY: a prefetch never faults, and changes no memory. Processors that lack this one ignore it.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        asm!("prfm pstl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
}
