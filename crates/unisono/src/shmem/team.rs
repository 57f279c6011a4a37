//! Sets of PEs with a numbering and collectives of their own.

use std::fmt;

use super::raw::{self, Span};
use super::{Context, Place};
use crate::{Element, Op, Result, refuse};

/// Some of a job's PEs, as one of them holds it. Dropping it waits for no peer.
///
/// All members make a team's collective calls in the same order, with the same arguments. Different teams share
/// no state, so threads may use them at once.
pub struct Team(pub(super) raw::Team);

impl Team {
    /// This PE's number in the team.
    pub fn pe(&self) -> usize {
        self.0.number()
    }

    /// How many members it has.
    pub fn pes(&self) -> usize {
        self.0.span().size
    }

    /// The number that its member `pe` has in `other`, if it is a member of both.
    pub fn translate(&self, pe: usize, other: &Self) -> Option<usize> {
        other.0.span().index_of(self.0.span().member(pe)?)
    }

    /// The `unisono::shmem::Team` by which kernels know it.
    pub fn device_handle(&self) -> i32 {
        self.0.slot().map_or(-1, |slot| slot as i32)
    }

    /// A context in which PEs have their numbers in this team.
    pub fn context(&self) -> Context<'_> {
        Context(&self.0)
    }

    /// Makes a team of `size` members, from `start` on and `stride` apart. A negative stride reverses their order.
    ///
    /// Every member of this team calls it, and those that are left out get `None`.
    pub fn split(&self, start: usize, stride: isize, size: usize) -> Result<Option<Self>> {
        Ok(self.0.split(Span { start, stride, size }, 0)?.map(Self))
    }

    /// Lays the members out in rows of `columns`, and gives this PE's row and its column.
    pub fn split_grid(&self, columns: usize) -> Result<[Self; 2]> {
        Ok(self.0.split_grid(columns, [0; 2])?.map(Self))
    }

    /// Completes this PE's calls, and waits until every member has.
    pub fn barrier(&self) -> Result<()> {
        self.0.barrier()
    }

    /// Waits for every member, and completes no call.
    pub fn sync(&self) -> Result<()> {
        self.0.sync()
    }

    /// Gives every member `len` elements of the member `root`. The two places may be the same.
    pub fn broadcast<T: Element>(&self, to: Place<T>, from: Place<T>, len: usize, root: usize) -> Result<()> {
        let (to, from) = self.buffers(to, len, from, len, true)?;
        // SAFETY: both lie in arrays, with the lengths that the call needs.
        unsafe { self.0.broadcast(to, from, len * size_of::<T>(), root) }
    }

    /// Gives every member all members' elements in order, and how many that is. Each has a `len` of its own.
    pub fn collect<T: Element>(&self, to: Place<T>, from: Place<T>, len: usize) -> Result<usize> {
        let room = to.room();
        let (to, from) = self.buffers(to, room, from, len, false)?;
        // SAFETY: both lie in arrays, and the call keeps within the room.
        Ok(unsafe { self.0.collect(to, from, len * size_of::<T>(), room * size_of::<T>()) }? / size_of::<T>())
    }

    /// Sends the source's part `i`, of `len` elements, to member `i`.
    pub fn all_to_all<T: Element>(&self, to: Place<T>, from: Place<T>, len: usize) -> Result<()> {
        let all = len.saturating_mul(self.pes());
        let (to, from) = self.buffers(to, all, from, all, false)?;
        // SAFETY: both lie in arrays, with the lengths that the call needs.
        unsafe { self.0.all_to_all(to, from, len * size_of::<T>()) }
    }

    /// Combines the members' elements, pairwise by their numbers. The two places may be the same.
    ///
    /// The operator is a sum, a product, a minimum, a maximum or a bitwise one.
    pub fn reduce<T: Element>(&self, to: Place<T>, from: Place<T>, len: usize, op: Op) -> Result<()> {
        let (to, from) = self.buffers(to, len, from, len, true)?;
        // SAFETY: both lie in arrays, with the lengths that the call needs.
        unsafe { self.0.reduce(to, from, len, T::DTYPE, op) }
    }

    fn buffers<T: Element>(
        &self,
        to: Place<T>,
        to_len: usize,
        from: Place<T>,
        from_len: usize,
        may_coincide: bool,
    ) -> Result<(*mut u8, *const u8)> {
        let (to, from) = (to.address(self.0.pe(), to_len)?, from.address(self.0.pe(), from_len)?);
        let overlap = to.max(from) < (to + to_len * size_of::<T>()).min(from + from_len * size_of::<T>());
        if overlap && !(may_coincide && to == from) {
            refuse!(InvalidArgument, "a collective's source and destination overlap; use two arrays");
        }
        Ok((to as *mut u8, from as *const u8))
    }
}

impl fmt::Debug for Team {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Team(PE {} of {:?})", self.pe(), self.0.span())
    }
}
