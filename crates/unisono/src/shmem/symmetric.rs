//! Arrays that every PE has a copy of, and places in them.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use super::raw::Pe;
use crate::{Element, Result, refuse};

/// An array that lies at the same place in every PE's heap.
///
/// Dropping it waits for nobody. Its space is reused by a later allocation, once every PE has dropped it and has
/// completed its calls.
pub struct Symmetric<T> {
    pe: Arc<Pe>,
    address: usize,
    len: usize,
    element: PhantomData<T>,
}

/// An element of a [`Symmetric`] array, and the start of a run of them. A call checks it against the array's end.
#[derive(Clone, Copy)]
pub struct Place<'a, T> {
    array: &'a Symmetric<T>,
    index: usize,
}

impl<T: Element> Symmetric<T> {
    pub(super) fn new(pe: Arc<Pe>, address: usize, len: usize) -> Self {
        Self { pe, address, len, element: PhantomData }
    }

    /// How many elements it has on each PE.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Its element `index`.
    #[inline]
    pub fn at(&self, index: usize) -> Place<'_, T> {
        Place { array: self, index }
    }

    /// Its first element's address on this PE's device, for the program's own kernels.
    pub fn address(&self) -> u64 {
        self.address as u64
    }

    /// Copies `elements` into this PE's array, starting at element `offset`.
    pub fn write(&self, offset: usize, elements: &[T]) -> Result<()> {
        let to = self.at(offset).address(&self.pe, elements.len())?;
        // SAFETY: the source is the slice.
        unsafe { self.pe.put(to, elements.as_ptr().cast(), size_of_val(elements), None, self.pe.number()) }
    }

    /// A copy of this PE's elements.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        let mut elements = vec![T::zeroed(); self.len];
        let bytes = size_of_val(&elements[..]);
        // SAFETY: the target is the vector, and any bytes are valid elements.
        unsafe { self.pe.get(elements.as_mut_ptr().cast(), self.address, bytes, self.pe.number()) }?;
        Ok(elements)
    }
}

impl<T: Element> Place<'_, T> {
    /// How many elements there are from here on.
    pub(super) fn room(self) -> usize {
        self.array.len.saturating_sub(self.index)
    }

    /// Its address, if `count` elements from here lie in an array of the heap of `pe`.
    #[inline]
    pub(super) fn address(self, pe: &Pe, count: usize) -> Result<usize> {
        let Self { array, index } = self;
        if !std::ptr::eq(&*array.pe, pe) {
            refuse!(
                InvalidArgument,
                "the array is not symmetric here: it belongs to another heap or another PE"
            );
        }
        if index.checked_add(count).is_none_or(|end| end > array.len) {
            refuse!(
                InvalidArgument,
                "the array is too short for {count} elements from {index}: it has {}",
                array.len
            );
        }
        Ok(array.address + index * size_of::<T>())
    }
}

impl<T> Drop for Symmetric<T> {
    fn drop(&mut self) {
        if self.len > 0 {
            self.pe.abandon(self.address);
        }
    }
}

impl<T: Element> fmt::Debug for Symmetric<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Symmetric({} {} on {})", self.len, T::DTYPE, self.pe.device())
    }
}

impl<T: Element> fmt::Debug for Place<'_, T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:?}[{}]", self.array, self.index)
    }
}
