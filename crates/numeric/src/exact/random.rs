//! Random numbers that depend on a key and a counter alone.

/// The `counter`th number of the SplitMix64 sequence that starts at `key`. It can serve as a key in turn.
#[inline]
pub(super) fn draw(key: u64, counter: u64) -> u64 {
    let mut bits = key.wrapping_add(counter.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}

/// A number under `limit`, from the upper half of `random`.
#[inline]
pub(super) fn below(random: u64, limit: u64) -> u64 {
    let fraction = random >> 32;
    fraction * (limit >> 32) + ((fraction * (limit & 0xffff_ffff)) >> 32)
}
