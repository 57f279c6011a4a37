//! Puts, gets and signals. The non-blocking forms differ only for a target on another machine.

use std::ffi::c_int;

use unisono::shmem::raw::{Atomic, Blocks, Route, SignalUpdate};
use unisono::{Element, Result};

use super::Target;
use crate::image::Image;
use crate::{invalid, types};

fn check_local(address: usize, bytes: usize) -> Result<()> {
    if address == 0 && bytes > 0 { Err(invalid("the local buffer is null")) } else { Ok(()) }
}

#[inline(always)]
unsafe fn put_inline<const IS_BLOCKING: bool>(
    target: Target,
    to: usize,
    from: *const u8,
    bytes: usize,
    signal: Option<SignalUpdate>,
) -> Result<()> {
    let (own, route) = target.resolve()?;
    check_local(from as usize, bytes)?;
    // SAFETY: the caller's promise.
    unsafe { own.put(to, from, bytes, signal, Route { is_blocking: IS_BLOCKING, ..route }) }
}

#[inline(always)]
unsafe fn get_inline<const IS_BLOCKING: bool>(
    target: Target,
    to: *mut u8,
    from: usize,
    bytes: usize,
) -> Result<()> {
    let (own, route) = target.resolve()?;
    check_local(to as usize, bytes)?;
    // SAFETY: the caller's promise, and a constant is as good a source here as on its PE.
    unsafe {
        own.get(to, from, bytes, Route { is_blocking: IS_BLOCKING, ..route }).or_else(|error| {
            let is_constant = route.pe < own.count() && Image::get().is_constant(from, bytes);
            is_constant.then(|| to.copy_from(from as *const u8, bytes)).ok_or(error)
        })
    }
}

// Hundreds of entry points share these few copies of the code. All need their local side to be valid.

#[inline(never)]
unsafe fn put<const IS_BLOCKING: bool>(
    target: Target,
    to: usize,
    from: *const u8,
    bytes: usize,
) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { put_inline::<IS_BLOCKING>(target, to, from, bytes, None) }
}

#[inline(never)]
unsafe fn get<const IS_BLOCKING: bool>(target: Target, to: *mut u8, from: usize, bytes: usize) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { get_inline::<IS_BLOCKING>(target, to, from, bytes) }
}

#[inline(never)]
unsafe fn put_signal<const IS_BLOCKING: bool>(
    target: Target,
    to: usize,
    from: *const u8,
    bytes: usize,
    signal: (usize, u64, c_int),
) -> Result<()> {
    let op = match signal.2 {
        0 => Atomic::Set,
        1 => Atomic::Add,
        other => return Err(invalid(format!("{other} is neither SHMEM_SIGNAL_SET nor SHMEM_SIGNAL_ADD"))),
    };
    // SAFETY: the caller's promise.
    unsafe {
        put_inline::<IS_BLOCKING>(
            target,
            to,
            from,
            bytes,
            Some(SignalUpdate { address: signal.0, op, value: signal.1 }),
        )
    }
}

#[inline(never)]
fn put_element<T: Element>(target: Target, to: usize, value: T) -> Result<()> {
    // SAFETY: the source is the value.
    unsafe { put_inline::<true>(target, to, (&raw const value).cast(), size_of::<T>(), None) }
}

#[inline(never)]
fn get_element<T: Element>(target: Target, from: usize) -> Result<T> {
    let mut value = T::zeroed();
    // SAFETY: the target is the value, which any bytes suit.
    unsafe { get_inline::<true>(target, (&raw mut value).cast(), from, size_of::<T>()) }.map(|()| value)
}

/// The shape of `count` blocks of `length` elements of `size` bytes, with strides in elements.
pub fn blocks(size: usize, [to, from]: [isize; 2], length: usize, count: usize) -> Blocks {
    let (to_stride, from_stride) = (to.saturating_mul(size as isize), from.saturating_mul(size as isize));
    Blocks { count, bytes: length.saturating_mul(size), to_stride, from_stride }
}

#[inline(never)]
unsafe fn strided(is_put: bool, target: Target, to: usize, from: usize, blocks: Blocks) -> Result<()> {
    let (own, route) = target.resolve()?;
    check_local(if is_put { from } else { to }, blocks.count.min(blocks.bytes))?;
    // SAFETY: the caller's promise.
    unsafe { own.begin(is_put, to, from, blocks, route) }
}

macro_rules! contiguous {
    ($size:expr, $before:expr, $after:expr) => {
        contiguous!($size, $before, $after, "", true);
        contiguous!($size, $before, $after, "_nbi", false);
    };
    ($size:expr, $before:expr, $after:expr, $manner:expr, $is_blocking:literal) => {
        export_remote!([$before, "put", $after, $manner] (to: usize, from: *const u8, count: usize), |target| {
            put::<$is_blocking>(target, to, from, count.saturating_mul($size))
        });
        export_remote!([$before, "get", $after, $manner] (to: *mut u8, from: usize, count: usize), |target| {
            get::<$is_blocking>(target, to, from, count.saturating_mul($size))
        });
        export_remote!(
            [$before, "put", $after, "_signal", $manner]
            (to: usize, from: *const u8, count: usize, flag: usize, value: u64, op: c_int),
            |target| put_signal::<$is_blocking>(target, to, from, count.saturating_mul($size), (flag, value, op))
        );
    };
}

macro_rules! all_transfers {
    ($size:expr, $before:expr, $after:expr) => {
        contiguous!($size, $before, $after);
        all_transfers!($size, $before, $after, "put", true);
        all_transfers!($size, $before, $after, "get", false);
    };
    ($size:expr, $before:expr, $after:expr, $verb:expr, $is_put:expr) => {
        export_remote!(
            [$before, "i", $verb, $after] (to: usize, from: usize, to_stride: isize, from_stride: isize, count: usize),
            |target| strided($is_put, target, to, from, blocks($size, [to_stride, from_stride], 1, count))
        );
        export_remote!(
            [$before, "ib", $verb, $after]
            (to: usize, from: usize, to_stride: isize, from_stride: isize, length: usize, count: usize),
            |target| strided($is_put, target, to, from, blocks($size, [to_stride, from_stride], length, count))
        );
    };
}

macro_rules! typed {
    ($name:ident) => {
        all_transfers!(size_of::<types::$name>(), concat!(stringify!($name), "_"), "");
    };
}

macro_rules! sized {
    ($bits:literal) => {
        all_transfers!($bits / 8, "", $bits);
    };
}

macro_rules! elements {
    ($name:ident) => {
        export_remote!([stringify!($name), "_p"] (to: usize, value: types::$name), |target| put_element(target, to, value));
        export_remote!([stringify!($name), "_g"] (from: usize) -> types::$name, |target| get_element(target, from));
    };
}

types_standard!(typed);
types_sized!(sized);
types_number!(elements);
contiguous!(1, "", "mem");
