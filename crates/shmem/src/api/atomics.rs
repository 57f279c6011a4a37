//! Atomic operations.

use std::ffi::c_int;

use unisono::shmem::raw::{Atomic, bits};
use unisono::{Element, Result};

use super::{Target, answer};
use crate::types;

/// Gives the old value. The operation is a constant so that each one is a single instruction.
#[inline(never)]
fn apply<T: Element, const OP: u32, const FETCHES: bool>(
    target: Target,
    word: usize,
    value: T,
    expected: T,
) -> Result<T> {
    let ((own, route), op) = (target.resolve()?, Atomic::numbered(OP).expect("it was made from one"));
    own.change((op, FETCHES), (word, size_of::<T>()), (bits::of(value), bits::of(expected)), route)
        .map(bits::to)
}

/// Exports the forms of one operation. Each takes the word, then the `$operand`s, and last the PE.
macro_rules! operation {
    ($form:ident $type:ty, [$($part:expr),+] ($($operand:ident),*) $op:ident($value:expr, $expected:expr)) => {
        operation!(@$form $type, [$($part),+] ($($operand),*), |target, word| {
            apply::<$type, { Atomic::$op as u32 }, { operation!(@fetches $form) }>(target, word, $value as $type, $expected as $type)
        });
    };
    (@fetches silent) => { false };
    (@fetches old_silent) => { false };
    (@fetches $form:ident) => { true };
    (@fetching $type:ty, [$($part:expr),+] ($($operand:ident),*), |$target:ident, $word:ident| $body:expr) => {
        export_remote!([$($part),+] ($word: usize, $($operand: $type),*) -> $type, |$target| $body);
        export_remote!([$($part),+, "_nbi"] (old: *mut $type, $word: usize, $($operand: $type),*), |$target| {
            answer(old, $body?)
        });
    };
    (@silent $type:ty, [$($part:expr),+] ($($operand:ident),*), |$target:ident, $word:ident| $body:expr) => {
        export_remote!([$($part),+] ($word: usize, $($operand: $type),*), |$target| $body.map(drop));
    };
    (@old_fetching $type:ty, [$($part:expr),+] ($($operand:ident),*), |$target:ident, $word:ident| $body:expr) => {
        export!(["shmem_", $($part),+] ($word: usize, $($operand: $type,)* pe: c_int) -> $type {
            let $target = Target::of(pe);
            $body
        });
    };
    (@old_silent $type:ty, [$($part:expr),+] ($($operand:ident),*), |$target:ident, $word:ident| $body:expr) => {
        export!(["shmem_", $($part),+] ($word: usize, $($operand: $type,)* pe: c_int) {
            let $target = Target::of(pe);
            $body.map(drop)
        });
    };
}

macro_rules! family {
    ($name:ident: $($form:ident $call:literal ($($operand:ident),*) $op:ident($value:expr, $expected:expr);)*) => {$(
        operation!($form types::$name, [stringify!($name), "_", $call] ($($operand),*) $op($value, $expected));
    )*};
}

types_word!(family:
    fetching "atomic_fetch" () Fetch(0, 0);
    silent "atomic_set" (value) Set(value, 0);
    fetching "atomic_swap" (value) Swap(value, 0);
);
types_counter!(family:
    fetching "atomic_compare_swap" (expected, value) CompareSwap(value, expected);
    fetching "atomic_fetch_inc" () Add(1, 0);
    silent "atomic_inc" () Add(1, 0);
    fetching "atomic_fetch_add" (value) Add(value, 0);
    silent "atomic_add" (value) Add(value, 0);
);
types_bits!(family:
    fetching "atomic_fetch_and" (value) And(value, 0);
    silent "atomic_and" (value) And(value, 0);
    fetching "atomic_fetch_or" (value) Or(value, 0);
    silent "atomic_or" (value) Or(value, 0);
    fetching "atomic_fetch_xor" (value) Xor(value, 0);
    silent "atomic_xor" (value) Xor(value, 0);
);
types_word!(family:
    old_fetching "fetch" () Fetch(0, 0);
    old_silent "set" (value) Set(value, 0);
    old_fetching "swap" (value) Swap(value, 0);
);
types_counter!(family:
    old_fetching "cswap" (expected, value) CompareSwap(value, expected);
    old_fetching "finc" () Add(1, 0);
    old_silent "inc" () Add(1, 0);
    old_fetching "fadd" (value) Add(value, 0);
    old_silent "add" (value) Add(value, 0);
);
operation!(old_fetching types::long, ["swap"] (value) Swap(value, 0));
operation!(silent u64, ["signal_set"] (value) Set(value, 0));
operation!(silent u64, ["signal_add"] (value) Add(value, 0));
