//! The calls that reach into another PE's arrays.

use std::fmt;

use super::Place;
use super::raw::bits;
use super::raw::{self, Atomic, Blocks, SignalUpdate};
use crate::{Element, Result};

mod sealed {
    pub trait Sealed {}
}

/// The elements that can be awaited, and fetched, set and swapped atomically: those of 32 and 64 bits.
pub trait Word: Element + sealed::Sealed {}

/// The [`Word`]s that have atomic arithmetic.
pub trait Integer: Word {}

macro_rules! implement {
    ($name:path: $($type:ty),*) => { $(impl $name for $type {})* };
}
implement!(sealed::Sealed: i32, u32, i64, u64, f32, f64);
implement!(Word: i32, u32, i64, u64, f32, f64);
implement!(Integer: i32, u32, i64, u64);

/// What a put does to its signal once its data has arrived.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signal {
    /// Stores a value.
    Set(u64),
    /// Adds to it, atomically.
    Add(u64),
}

/// An atomic change to an integer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Update<T> {
    /// A sum that wraps.
    Add(T),
    /// Bitwise and.
    And(T),
    /// Bitwise or.
    Or(T),
    /// Bitwise exclusive or.
    Xor(T),
}

/// The shape of a transfer between two arrays, in elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Strides {
    /// How many blocks are moved.
    pub blocks: usize,
    /// The length of each.
    pub len: usize,
    /// From one block's start to the next in the destination.
    pub to: usize,
    /// The same in the source.
    pub from: usize,
}

impl Strides {
    /// One run of `len` elements.
    pub fn contiguous(len: usize) -> Self {
        Self { blocks: 1, len, to: 0, from: 0 }
    }
}

/// Makes one-sided calls, with PEs numbered as in its [`Team`](super::Team). Any threads may use it at once.
///
/// A put may still be on its way when it returns. [`fence`](Self::fence) orders puts, and
/// [`quiet`](Self::quiet) completes them.
#[derive(Clone, Copy)]
pub struct Context<'a>(pub(super) &'a raw::Team);

impl Context<'_> {
    /// Writes `elements` into the array of `pe`.
    #[inline]
    pub fn put<T: Element>(&self, to: Place<T>, elements: &[T], pe: usize) -> Result<()> {
        self.put_with(to, elements, None, pe)
    }

    /// Like [`put`](Self::put), and then updates `flag` on `pe`. Whoever sees that update sees these elements.
    #[inline]
    pub fn put_signal<T: Element>(
        &self,
        to: Place<T>,
        elements: &[T],
        flag: Place<u64>,
        signal: Signal,
        pe: usize,
    ) -> Result<()> {
        let (op, value) = match signal {
            Signal::Set(value) => (Atomic::Set, value),
            Signal::Add(value) => (Atomic::Add, value),
        };
        self.put_with(
            to,
            elements,
            Some(SignalUpdate { address: flag.address(self.0.pe(), 1)?, op, value }),
            pe,
        )
    }

    #[inline]
    fn put_with<T: Element>(
        &self,
        to: Place<T>,
        elements: &[T],
        signal: Option<SignalUpdate>,
        pe: usize,
    ) -> Result<()> {
        let (to, pe) = (to.address(self.0.pe(), elements.len())?, self.0.member(pe)?);
        // SAFETY: the source is the slice.
        unsafe { self.0.pe().put(to, elements.as_ptr().cast(), size_of_val(elements), signal, pe) }
    }

    /// Fills `elements` from the array of `pe`.
    #[inline]
    pub fn get<T: Element>(&self, elements: &mut [T], from: Place<T>, pe: usize) -> Result<()> {
        let (from, pe) = (from.address(self.0.pe(), elements.len())?, self.0.member(pe)?);
        // SAFETY: the target is the slice, and any bytes are valid elements.
        unsafe { self.0.pe().get(elements.as_mut_ptr().cast(), from, size_of_val(elements), pe) }
    }

    /// Starts a put from one of this PE's arrays, which the next [`quiet`](Self::quiet) completes.
    ///
    /// There is nothing to hold or to forget: both arrays' space stays until then, even if they are dropped.
    pub fn begin_put<T: Element>(
        &self,
        to: Place<T>,
        from: Place<T>,
        strides: Strides,
        pe: usize,
    ) -> Result<()> {
        self.begin(true, to, from, strides, pe)
    }

    /// Starts a get into one of this PE's arrays, which the next [`quiet`](Self::quiet) completes.
    pub fn begin_get<T: Element>(
        &self,
        to: Place<T>,
        from: Place<T>,
        strides: Strides,
        pe: usize,
    ) -> Result<()> {
        self.begin(false, to, from, strides, pe)
    }

    fn begin<T: Element>(
        &self,
        is_put: bool,
        to: Place<T>,
        from: Place<T>,
        strides: Strides,
        pe: usize,
    ) -> Result<()> {
        let (own, pe, Strides { blocks, len, .. }) = (self.0.pe(), self.0.member(pe)?, strides);
        let span = |stride: usize| {
            blocks.checked_sub(1).map_or(0, |gaps| gaps.saturating_mul(stride).saturating_add(len))
        };
        let (to, from) = (to.address(own, span(strides.to))?, from.address(own, span(strides.from))?);
        // The strides lie within the arrays, unless there is no second block for them to lead to.
        let bytes = |elements: usize| elements.wrapping_mul(size_of::<T>());
        let (to_stride, from_stride) = (bytes(strides.to) as isize, bytes(strides.from) as isize);
        // SAFETY: both sides lie in the heap, whose blocks are reused only after a quiet.
        unsafe {
            own.begin(
                is_put,
                to,
                from,
                Blocks { count: blocks, bytes: bytes(len), to_stride, from_stride },
                pe,
            )
        }
    }

    /// Reads an element atomically.
    pub fn fetch<T: Word>(&self, word: Place<T>, pe: usize) -> Result<T> {
        self.atomic(Atomic::Fetch, word, T::zeroed(), T::zeroed(), pe)
    }

    /// Writes an element atomically.
    pub fn set<T: Word>(&self, word: Place<T>, value: T, pe: usize) -> Result<()> {
        self.atomic(Atomic::Set, word, value, T::zeroed(), pe).map(drop)
    }

    /// Replaces an element, and gives the old one.
    pub fn swap<T: Word>(&self, word: Place<T>, value: T, pe: usize) -> Result<T> {
        self.atomic(Atomic::Swap, word, value, T::zeroed(), pe)
    }

    /// Replaces an element if it is `expected`, and gives the old one either way.
    pub fn compare_swap<T: Integer>(&self, word: Place<T>, expected: T, value: T, pe: usize) -> Result<T> {
        self.atomic(Atomic::CompareSwap, word, value, expected, pe)
    }

    /// Changes an element, and gives the old one.
    pub fn update<T: Integer>(&self, word: Place<T>, update: Update<T>, pe: usize) -> Result<T> {
        let (op, value) = match update {
            Update::Add(value) => (Atomic::Add, value),
            Update::And(value) => (Atomic::And, value),
            Update::Or(value) => (Atomic::Or, value),
            Update::Xor(value) => (Atomic::Xor, value),
        };
        self.atomic(op, word, value, T::zeroed(), pe)
    }

    #[inline]
    fn atomic<T: Word>(&self, op: Atomic, word: Place<T>, value: T, expected: T, pe: usize) -> Result<T> {
        let (address, pe) = (word.address(self.0.pe(), 1)?, self.0.member(pe)?);
        self.0.pe().atomic(op, address, size_of::<T>(), bits::of(value), bits::of(expected), pe).map(bits::to)
    }

    /// Has the puts and atomic operations before it reach each PE ahead of those after it.
    #[inline]
    pub fn fence(&self) -> Result<()> {
        self.0.pe().fence()
    }

    /// Completes all calls before it. If the job has failed, it gives the cause.
    #[inline]
    pub fn quiet(&self) -> Result<()> {
        self.0.pe().quiet()
    }
}

impl fmt::Debug for Context<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Context({:?})", self.0.span())
    }
}
