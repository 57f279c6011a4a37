//! Waits and tests, on one word or on many.

use std::cell::Cell;
use std::ffi::c_int;

use unisono::shmem::Compare;
use unisono::shmem::raw::{Number, bits};
use unisono::{DType, Element, Result};

use crate::job::HOST;
use crate::{invalid, types};

/// What the `any` calls give when no element qualifies.
const NONE: usize = usize::MAX;

fn comparison(number: c_int) -> Result<Compare> {
    Compare::numbered(number as u32)
        .ok_or_else(|| invalid(format!("{number} is none of the SHMEM_CMP_ constants")))
}

#[inline(never)]
fn wait_until<T: Element>(word: usize, compare: c_int, value: T) -> Result<u64> {
    HOST.get()?.pe.wait_until(word, T::DTYPE, comparison(compare)?, bits::of(value))
}

/// The elements that a call watches. Its pointers are valid for `count` elements.
struct Watched {
    words: usize,
    count: usize,
    dtype: DType,
    /// Null, or not 0 for each element that is left out.
    excluded: *const c_int,
    compare: c_int,
    values: *const u8,
    /// Whether each element has a value of its own.
    is_vector: bool,
    /// Whether the call waits, or else only tests.
    waits: bool,
}

impl Watched {
    fn includes(&self, index: usize) -> bool {
        // SAFETY: the struct's invariant.
        self.excluded.is_null() || unsafe { self.excluded.add(index).read() } == 0
    }

    fn included(&self) -> impl Iterator<Item = usize> {
        (0..self.count).filter(|&index| self.includes(index))
    }

    /// What element `index` holds, and what it is compared with.
    fn sides(&self, index: usize) -> Result<(Number, Number)> {
        let (size, mut value) = (self.dtype.size(), [0; 8]);
        // SAFETY: the struct's invariant.
        unsafe {
            self.values.add(if self.is_vector { index * size } else { 0 }).copy_to(value.as_mut_ptr(), size)
        };
        let seen = HOST.get()?.pe.load(self.words + index * size, self.dtype)?;
        Ok((Number::new(self.dtype, seen), Number::new(self.dtype, u64::from_le_bytes(value))))
    }

    fn holds(&self, index: usize) -> Result<bool> {
        let (seen, expected) = self.sides(index)?;
        Ok(comparison(self.compare)?.holds(seen, expected))
    }

    fn describe(&self) -> String {
        let unmet = self.included().find(|&index| self.holds(index).is_ok_and(|holds| !holds));
        let example = unmet.and_then(|index| {
            let ((seen, expected), compare) = (self.sides(index).ok()?, comparison(self.compare).ok()?);
            Some(format!(": of element {index} it expected {compare} {expected} and saw {seen}"))
        });
        format!(
            "the {} {} elements at {:#x}{}",
            self.count,
            self.dtype,
            self.words,
            example.unwrap_or_default()
        )
    }

    /// Looks once for a test, and until something is found for a wait.
    fn watch<T>(&self, mut look: impl FnMut() -> Result<Option<T>>) -> Result<Option<T>> {
        let own = &HOST.get()?.pe;
        if self.included().next().is_none() {
            return Ok(None);
        }
        if self.waits {
            return own.wait(|| self.describe(), look).map(Some);
        }
        look()?.map_or_else(|| own.give_way().map(|()| None), |found| Ok(Some(found)))
    }

    #[inline(never)]
    fn all(&self) -> Result<c_int> {
        for index in self.included() {
            if self.watch(|| Ok(self.holds(index)?.then_some(())))?.is_none() {
                return Ok(0);
            }
        }
        Ok(1)
    }

    #[inline(never)]
    fn any(&self) -> Result<usize> {
        // A series of calls must come to every element that qualifies. A start that only moved on by one could
        // keep in step with calls on other arrays, so it is scattered.
        thread_local!(static CALLS: Cell<u64> = const { Cell::new(0) });
        let scattered = CALLS.replace(CALLS.get().wrapping_add(0x9e37_79b9_7f4a_7c15));
        let first = ((u128::from(scattered) * self.count as u128) >> 64) as usize;
        let look = || {
            for index in (first..self.count).chain(0..first).filter(|&index| self.includes(index)) {
                if self.holds(index)? {
                    return Ok(Some(index));
                }
            }
            Ok(None)
        };
        Ok(self.watch(look)?.unwrap_or(NONE))
    }

    /// # Safety
    /// `indices` has room for `count`.
    #[inline(never)]
    unsafe fn some(&self, indices: *mut usize) -> Result<usize> {
        let look = || {
            let mut found = 0;
            for index in self.included() {
                if self.holds(index)? {
                    // SAFETY: the caller's promise.
                    unsafe { super::answer(indices.wrapping_add(found), index) }?;
                    found += 1;
                }
            }
            Ok((found > 0).then_some(found))
        };
        Ok(self.watch(look)?.unwrap_or(0))
    }
}

/// The waits for all elements are declared to give nothing, which C's calling convention lets them ignore.
macro_rules! many {
    ($name:ident, $verb:literal, $waits:literal, $suffix:literal, $is_vector:literal, |$value:ident: $type:ty| $values:expr) => {
        const _: () = {
            fn watched(words: usize, count: usize, excluded: *const c_int, compare: c_int, $value: &$type) -> Watched {
                let (dtype, values) = (types::$name::DTYPE, ($values).cast());
                Watched { words, count, dtype, excluded, compare, values, is_vector: $is_vector, waits: $waits }
            }

            export!(["shmem_", stringify!($name), $verb, "_all", $suffix]
                (words: usize, count: usize, excluded: *const c_int, compare: c_int, value: $type) -> c_int {
                watched(words, count, excluded, compare, &value).all()
            });
            export!(["shmem_", stringify!($name), $verb, "_any", $suffix]
                (words: usize, count: usize, excluded: *const c_int, compare: c_int, value: $type) -> usize {
                watched(words, count, excluded, compare, &value).any()
            });
            export!(["shmem_", stringify!($name), $verb, "_some", $suffix]
                (words: usize, count: usize, indices: *mut usize, excluded: *const c_int, compare: c_int, value: $type) -> usize {
                watched(words, count, excluded, compare, &value).some(indices)
            });
        };
    };
    ($name:ident, $verb:literal, $waits:literal) => {
        many!($name, $verb, $waits, "", false, |value: types::$name| std::ptr::from_ref(value));
        many!($name, $verb, $waits, "_vector", true, |values: *const types::$name| *values);
    };
}

fn test<T: Element>(words: usize, compare: c_int, value: T) -> Result<c_int> {
    let (excluded, values) = (std::ptr::null(), (&raw const value).cast());
    Watched { words, count: 1, dtype: T::DTYPE, excluded, compare, values, is_vector: false, waits: false }
        .all()
}

macro_rules! one {
    ($type:ty, $prefix:expr) => {
        export!([$prefix, "_wait_until"] (word: usize, compare: c_int, value: $type) {
            wait_until(word, compare, value).map(drop)
        });
        export!([$prefix, "_wait"] (word: usize, value: $type) {
            wait_until(word, Compare::NotEqual as c_int, value).map(drop)
        });
    };
}

macro_rules! typed {
    ($name:ident) => {
        one!(types::$name, concat!("shmem_", stringify!($name)));
        export!(["shmem_", stringify!($name), "_test"] (word: usize, compare: c_int, value: types::$name) -> c_int {
            test(word, compare, value)
        });
        many!($name, "_wait_until", true);
        many!($name, "_test", false);
    };
}

types_watched!(typed);
one!(types::long, "shmem");

export!(["shmem_signal_fetch"] (word: usize) -> u64 { HOST.get()?.pe.load(word, DType::U64) });
export!(["shmem_signal_wait_until"] (word: usize, compare: c_int, value: u64) -> u64 { wait_until(word, compare, value) });
