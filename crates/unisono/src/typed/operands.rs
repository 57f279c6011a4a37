//! What calls take: borrowed elements on any device, and operators.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Bound, RangeBounds};
use std::sync::Arc;

use crate::buffer::Memory;
use crate::{Buffer, Device, Element, Op, Result, refuse};

/// Elements that a call reads: a host slice, array or vector, a [`Buffer`], or [part of one](Buffer::slice).
///
/// Calls convert references to these themselves.
#[derive(Clone, Copy)]
pub struct Slice<'a, T> {
    /// An address on the device, whose provenance has been exposed.
    address: usize,
    len: usize,
    /// `None` for memory that is not the library's, which is on the host.
    pub(crate) memory: Option<&'a Arc<Memory>>,
    borrow: PhantomData<&'a [T]>,
}

/// Elements that a call writes: a mutable host slice, array or vector, a [`Buffer`], or
/// [part of one](Buffer::slice_mut).
pub struct SliceMut<'a, T>(pub(crate) Slice<'a, T>);

impl<T: Element> Slice<'_, T> {
    /// How many elements it has.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The first `count` elements and the rest.
    pub fn split_at(self, count: usize) -> Result<(Self, Self)> {
        Ok((self.range(..count)?, self.range(count..)?))
    }

    fn range(self, range: impl RangeBounds<usize>) -> Result<Self> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => last.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.len,
        };
        if start.max(end) > self.len {
            refuse!(
                InvalidArgument,
                "the buffer is too short for the range {start}..{end}: it has {} elements",
                self.len
            );
        } else if start > end {
            refuse!(InvalidArgument, "the range {start}..{end} ends before it starts");
        }
        Ok(Self { address: self.address + start * size_of::<T>(), len: end - start, ..self })
    }

    pub(crate) fn device(&self) -> Device {
        self.memory.map_or(Device::Host, |memory| memory.device)
    }

    /// Where the element `index` is.
    pub(crate) fn at(&self, index: usize) -> *mut u8 {
        (self.address + index * size_of::<T>()) as *mut u8
    }
}

impl<T: Element> SliceMut<'_, T> {
    /// How many elements it has.
    pub fn len(&self) -> usize {
        self.0.len
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.0.len == 0
    }

    /// The first `count` elements and the rest, which different calls of one group may write.
    pub fn split_at(self, count: usize) -> Result<(Self, Self)> {
        self.0.split_at(count).map(|(first, rest)| (Self(first), Self(rest)))
    }
}

impl<T: Element> Buffer<T> {
    /// Some of the elements, as a call's input.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Slice<'_, T>> {
        Slice::from(self).range(range)
    }

    /// Some of the elements, as a call's output.
    pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> Result<SliceMut<'_, T>> {
        self.slice(range).map(SliceMut)
    }
}

impl<'a, T: Element> From<&'a Buffer<T>> for Slice<'a, T> {
    fn from(buffer: &'a Buffer<T>) -> Self {
        let (address, memory) = (buffer.address() as usize, Some(&buffer.memory));
        Self { address, len: buffer.len(), memory, borrow: PhantomData }
    }
}

impl<'a, T: Element> From<&'a mut Buffer<T>> for SliceMut<'a, T> {
    fn from(buffer: &'a mut Buffer<T>) -> Self {
        Self(Slice::from(&*buffer))
    }
}

/// Converts references to a host collection.
macro_rules! from_host {
    ($collection:ty $(, $length:ident)?) => {
        impl<'a, T: Element $(, const $length: usize)?> From<&'a $collection> for Slice<'a, T> {
            fn from(elements: &'a $collection) -> Self {
                Self { address: elements.as_ptr() as usize, len: elements.len(), memory: None, borrow: PhantomData }
            }
        }

        impl<'a, T: Element $(, const $length: usize)?> From<&'a mut $collection> for SliceMut<'a, T> {
            fn from(elements: &'a mut $collection) -> Self {
                let address = elements.as_mut_ptr() as usize;
                Self(Slice { address, len: elements.len(), memory: None, borrow: PhantomData })
            }
        }
    };
}

from_host!([T]);
from_host!([T; N], N);
from_host!(Vec<T>);

impl<T: Element> fmt::Debug for Slice<'_, T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} {} at {:#x} on {}", self.len, T::DTYPE, self.address, self.device())
    }
}

impl<T: Element> fmt::Debug for SliceMut<'_, T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

/// As a collective's input, says that the input lies in the output's buffer.
#[derive(Clone, Copy, Debug)]
pub struct InPlace;

/// A collective's input: [`InPlace`], or anything that converts to a [`Slice`].
pub trait Input<'a, T> {
    /// `None` stands for [`InPlace`].
    fn into_slice(self) -> Option<Slice<'a, T>>;
}

impl<'a, T> Input<'a, T> for InPlace {
    fn into_slice(self) -> Option<Slice<'a, T>> {
        None
    }
}

impl<'a, T: Element, Elements: Into<Slice<'a, T>>> Input<'a, T> for Elements {
    fn into_slice(self) -> Option<Slice<'a, T>> {
        Some(self.into())
    }
}

/// How a reduction combines elements. Calls convert an [`Op`] to this themselves.
///
/// ```
/// use unisono::{Collectives, Communicator, Device, InPlace, Operator};
///
/// let communicator = Communicator::from_env(Device::Host)?;
/// let mut gradients = [2.0f32, 4.0];
/// communicator.all_reduce(InPlace, &mut gradients, Operator::PreMulSum(0.25))?;
/// assert_eq!(gradients, [0.5, 1.0]);
/// # Ok::<(), unisono::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Operator<'a, T: Element> {
    /// An operator that takes no scalar.
    Plain(Op),
    /// The sum, after this rank's elements are multiplied by the scalar. Each rank gives its own.
    PreMulSum(T),
    /// The same with a scalar in device memory: one element, which is read each time that the call runs.
    PreMulSumAt(Slice<'a, T>),
}

impl<T: Element> From<Op> for Operator<'_, T> {
    fn from(op: Op) -> Self {
        Self::Plain(op)
    }
}
