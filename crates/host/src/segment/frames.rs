//! The two protocols in which data carries its own flags: LL in every word, LL128 in every cache line.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::shared::{copy_nonoverlapping, word};

/// A way to cut data into frames that show when they have arrived.
pub(crate) trait Frames {
    /// The bytes of data in a frame.
    const PAYLOAD: usize;
    /// The bytes of a frame, and its alignment.
    const FRAME: usize;
    /// Whether a matching flag proves that the sender is in the same call.
    const SHOWS_DIGEST: bool;

    /// Never zero.
    fn flag(round: u64, digest: u64) -> u64;

    /// # Safety
    /// `frame` must be the caller's to write, and `data` readable for `bytes`, which are at most a payload.
    unsafe fn write(frame: *mut u8, data: *const u8, bytes: usize, flag: u64);

    /// # Safety
    /// `frame` must lie in an area of this protocol.
    unsafe fn has_arrived(frame: *const u8, flag: u64) -> bool;

    /// # Safety
    /// `frame` must have arrived, and `data` be writable for `bytes`, which are at most a payload.
    unsafe fn read(frame: *const u8, data: *mut u8, bytes: usize);
}

/// LL. Data and flag are one atomic word, and the flag is the round's number within its *epoch*.
pub(crate) struct Words;

/// LL128. The flag is the digest, and is released after the data.
pub(crate) struct Lines;

impl Words {
    const EPOCH_BITS: u32 = 31;

    pub fn epoch(round: u64) -> u64 {
        round >> Self::EPOCH_BITS
    }
}

impl Frames for Words {
    const PAYLOAD: usize = 4;
    const FRAME: usize = 8;
    const SHOWS_DIGEST: bool = false;

    #[inline]
    fn flag(round: u64, _: u64) -> u64 {
        u64::from(round as u32 | 1 << Self::EPOCH_BITS)
    }

    #[inline(always)]
    unsafe fn write(frame: *mut u8, data: *const u8, bytes: usize, flag: u64) {
        let mut payload = [0; 4];
        // SAFETY: the caller vouches for both.
        unsafe {
            copy_short(data, payload.as_mut_ptr(), bytes);
            word(frame).store(flag << 32 | u64::from(u32::from_ne_bytes(payload)), Release);
        }
    }

    #[inline(always)]
    unsafe fn has_arrived(frame: *const u8, flag: u64) -> bool {
        // SAFETY: the caller vouches for the frame.
        unsafe { word(frame) }.load(Acquire) >> 32 == flag
    }

    #[inline(always)]
    unsafe fn read(frame: *const u8, data: *mut u8, bytes: usize) {
        // SAFETY: the caller vouches for both.
        unsafe { copy_short((word(frame).load(Relaxed) as u32).to_ne_bytes().as_ptr(), data, bytes) }
    }
}

impl Lines {
    /// Takes the lines that `bytes` of data would fill from the cores that last read them.
    #[inline]
    pub fn claim(first: *const u8, bytes: usize) {
        for frame in 0..bytes.div_ceil(Self::PAYLOAD) {
            unisono_numeric::prefetch::for_writing(first.wrapping_add(frame * Self::FRAME));
        }
    }
}

impl Frames for Lines {
    const PAYLOAD: usize = 56;
    const FRAME: usize = 64;
    const SHOWS_DIGEST: bool = true;

    #[inline]
    fn flag(_: u64, digest: u64) -> u64 {
        digest.max(1)
    }

    #[inline(always)]
    unsafe fn write(frame: *mut u8, data: *const u8, bytes: usize, flag: u64) {
        // SAFETY: the caller vouches for both.
        unsafe {
            copy_short(data, frame, bytes);
            word(frame.add(Self::PAYLOAD)).store(flag, Release);
        }
    }

    #[inline(always)]
    unsafe fn has_arrived(frame: *const u8, flag: u64) -> bool {
        // SAFETY: the caller vouches for the frame.
        unsafe { word(frame.add(Self::PAYLOAD)) }.load(Acquire) == flag
    }

    #[inline(always)]
    unsafe fn read(frame: *const u8, data: *mut u8, bytes: usize) {
        // SAFETY: the caller vouches for both.
        unsafe { copy_short(frame, data, bytes) }
    }
}

/// Writes `bytes` of data as frames.
///
/// # Safety
/// As for [`Frames::write`], for all the data and all the frames that it takes.
#[inline]
pub(crate) unsafe fn pack<F: Frames>(mut frame: *mut u8, mut data: *const u8, mut bytes: usize, flag: u64) {
    // SAFETY: the caller vouches for each frame and its data.
    unsafe {
        while bytes > F::PAYLOAD {
            F::write(frame, data, F::PAYLOAD, flag);
            (frame, data, bytes) = (frame.add(F::FRAME), data.add(F::PAYLOAD), bytes - F::PAYLOAD);
        }
        F::write(frame, data, bytes, flag);
    }
}

/// Reads `bytes` of data from frames, calling `await_frame` for each that has not arrived.
///
/// # Safety
/// As for [`Frames::read`], for all the data. `await_frame` must succeed only once its frame has arrived.
#[inline]
pub(crate) unsafe fn unpack<F: Frames, E>(
    mut frame: *const u8,
    mut data: *mut u8,
    mut bytes: usize,
    flag: u64,
    await_frame: impl Fn(*const u8) -> Result<(), E>,
) -> Result<(), E> {
    // SAFETY: the caller vouches for each frame and its data, and a frame is read only after it has arrived.
    unsafe {
        loop {
            if !F::has_arrived(frame, flag) {
                await_frame(frame)?;
            }
            if bytes <= F::PAYLOAD {
                F::read(frame, data, bytes);
                return Ok(());
            }
            F::read(frame, data, F::PAYLOAD);
            (frame, data, bytes) = (frame.add(F::FRAME), data.add(F::PAYLOAD), bytes - F::PAYLOAD);
        }
    }
}

/// Copies up to 64 bytes with two moves that may overlap, which is quicker than a call.
///
/// # Safety
/// As for [`copy_nonoverlapping`].
#[inline(always)]
unsafe fn copy_short(from: *const u8, to: *mut u8, bytes: usize) {
    // SAFETY: each arm's width is at most `bytes`, so both moves lie within what the caller vouches for.
    let both_ends = |width: usize| unsafe {
        copy_nonoverlapping(from, to, width);
        copy_nonoverlapping(from.add(bytes - width), to.add(bytes - width), width);
    };
    match bytes {
        32.. => both_ends(32),
        16.. => both_ends(16),
        8.. => both_ends(8),
        4.. => both_ends(4),
        2.. => both_ends(2),
        1 => both_ends(1),
        0 => {}
    }
}
