//! Locks that serve PEs in the order of their arrival.
//!
//! The lock's word on PE 0 holds the next ticket in its high half, and the ticket being served in its low half.

use std::ffi::c_int;

use unisono::Result;
use unisono::shmem::raw::Atomic;

use crate::invalid;
use crate::job::HOST;

const HOME: usize = 0;
const ONE_TICKET: u64 = 1 << 32;

fn apply(op: Atomic, lock: usize, value: u64, expected: u64) -> Result<u64> {
    HOST.get()?.pe.atomic(op, lock, 8, value, expected, HOME)
}

fn read(lock: usize) -> Result<u64> {
    apply(Atomic::Fetch, lock, 0, 0)
}

fn is_free(word: u64) -> bool {
    word / ONE_TICKET == word % ONE_TICKET
}

export!(["shmem_set_lock"] (lock: usize) {
    let ticket = apply(Atomic::Add, lock, ONE_TICKET, 0)? / ONE_TICKET;
    let is_served = || Ok((read(lock)? % ONE_TICKET == ticket).then_some(()));
    HOST.get()?.pe.wait(|| format!("the lock at {lock:#x}"), is_served)
});

export!(["shmem_test_lock"] (lock: usize) -> c_int {
    let word = read(lock)?;
    let is_taken = is_free(word) && apply(Atomic::CompareSwap, lock, word.wrapping_add(ONE_TICKET), word)? == word;
    if is_taken { Ok(0) } else { HOST.get()?.pe.give_way().map(|()| 1) }
});

export!(["shmem_clear_lock"] (lock: usize) {
    HOST.get()?.pe.quiet()?;
    let word = read(lock)?;
    if is_free(word) {
        return Err(invalid(format!("the lock at {lock:#x} is not set")));
    }
    // The low half must wrap without carrying into the high one.
    let step = if word as u32 == u32::MAX { 1u64.wrapping_sub(ONE_TICKET) } else { 1 };
    apply(Atomic::Add, lock, step, 0).map(drop)
});
