//! Puts, gets and atomic operations: loads and stores for a host heap, and a kernel's work for a GPU's.
//! On a host heap, a target that loads and stores cannot reach is on another machine.

use std::sync::atomic::Ordering::{Release, SeqCst};
use std::sync::atomic::fence;

use bytemuck::Zeroable;
use unisono_bootstrap::{Error, ErrorKind, Result};
use unisono_gpu::one_sided::layout::{Atomic, Call, Kind};

use crate::memory::{Blocks, copy_blocks, update};
use crate::pe::Pe;
use crate::refuse;
use crate::route::Route;

/// The update of a 64-bit word that follows a put.
#[derive(Clone, Copy, Debug)]
pub struct SignalUpdate {
    /// The word's symmetric address.
    pub address: usize,
    /// [`Atomic::Set`] or [`Atomic::Add`].
    pub op: Atomic,
    /// Its operand.
    pub value: u64,
}

pub(crate) fn transfer(kind: Kind, to: usize, from: usize, bytes: usize, pe: usize) -> Call {
    Call {
        kind: kind as u32,
        to: to as u64,
        from: from as u64,
        bytes: bytes as u64,
        pe: pe as i32,
        ..Call::zeroed()
    }
}

impl Pe {
    /// Where the bytes at a symmetric address lie on `pe`, for this PE's loads and stores; 0 if out of their reach.
    #[inline]
    pub fn locate(&self, address: usize, bytes: usize, pe: usize) -> Result<usize> {
        for region in std::iter::once(&self.heap).chain(&self.globals) {
            if let (Some(offset), Some(&view)) = (region.offset(address, bytes), region.views.get(pe)) {
                return Ok(if view == 0 { 0 } else { view + offset });
            }
        }
        Err(self.bad_target(address, bytes, pe))
    }

    /// The address at which the program may load and store a symmetric address of `pe`, or 0.
    pub fn pointer(&self, address: usize, pe: usize) -> usize {
        self.shared().index_of(pe).and_then(|_| self.locate(address, 1, pe).ok()).unwrap_or(0)
    }

    /// Like [`locate`](Self::locate), for a word that must be aligned.
    #[inline]
    pub fn locate_word(&self, address: usize, bytes: usize, pe: usize) -> Result<usize> {
        if !address.is_multiple_of(bytes) {
            refuse!(InvalidArgument, "the word at {address:#x} is not aligned to its {bytes} bytes");
        }
        self.locate(address, bytes, pe)
    }

    #[cold]
    fn bad_target(&self, address: usize, bytes: usize, pe: usize) -> Error {
        let message = if pe >= self.count {
            format!("PE {} is out of range; the PEs are 0 to {}", pe as isize, self.count - 1)
        } else {
            let places =
                if self.globals.is_empty() { "" } else { " or among the program's global variables" };
            format!(
                "the {bytes} bytes at {address:#x} are not symmetric: they must lie in the symmetric heap{places}"
            )
        };
        Error::new(ErrorKind::InvalidArgument, message)
    }

    /// Writes to a PE, and then updates the signal there.
    ///
    /// # Safety
    /// `from` is valid for `bytes`, for as long as the route demands.
    #[inline]
    pub unsafe fn put(
        &self,
        to: usize,
        from: *const u8,
        bytes: usize,
        signal: Option<SignalUpdate>,
        route: impl Into<Route>,
    ) -> Result<()> {
        let route @ Route { pe, .. } = route.into();
        let target = if bytes > 0 { self.locate(to, bytes, pe)? } else { 0 };
        let flag = signal.map_or(Ok(0), |signal| self.locate_word(signal.address, 8, pe))?;
        if target | flag == 0 {
            if bytes == 0 && signal.is_none() {
                return Ok(());
            }
            if self.gpu.is_none() {
                let sides = (true, from as usize, self.place_of(to));
                // SAFETY: the caller's promise.
                return unsafe { self.transfer_far(sides, Blocks::one(bytes), signal, route) };
            }
        }
        // SAFETY: the target and the flag are symmetric, and the caller vouches for the source.
        unsafe {
            if let Some(gpu) = &self.gpu {
                let SignalUpdate { address, op, value } =
                    signal.unwrap_or(SignalUpdate { address: 0, op: Atomic::Set, value: 0 });
                let call = transfer(Kind::Put, to, from as usize, bytes, pe);
                return gpu.transfer(&Call { signal: address as u64, op: op as u32, value, ..call });
            }
            if bytes > 0 {
                (target as *mut u8).copy_from(from, bytes);
            }
            if let Some(SignalUpdate { op, value, .. }) = signal {
                update(op, flag, 8, value, 0);
            }
        }
        Ok(())
    }

    /// Reads from a PE.
    ///
    /// # Safety
    /// `to` is valid for `bytes`, for as long as the route demands.
    #[inline]
    pub unsafe fn get(&self, to: *mut u8, from: usize, bytes: usize, route: impl Into<Route>) -> Result<()> {
        let route @ Route { pe, .. } = route.into();
        if bytes == 0 {
            return Ok(());
        }
        let source = self.locate(from, bytes, pe)?;
        // SAFETY: the source is symmetric, and the caller vouches for the target.
        unsafe {
            match &self.gpu {
                Some(gpu) => return gpu.transfer(&transfer(Kind::Get, to as usize, from, bytes, pe)),
                None if source == 0 => {
                    return self.transfer_far(
                        (false, to as usize, self.place_of(from)),
                        Blocks::one(bytes),
                        None,
                        route,
                    );
                }
                None => to.copy_from(source as *const u8, bytes),
            }
        }
        Ok(())
    }

    /// Starts a strided put, or a get, which [`quiet`](Self::quiet) completes. On the host its local side is done with at once.
    ///
    /// # Safety
    /// The local side is valid for the blocks, in the heap's kind of memory, until then.
    pub unsafe fn begin(
        &self,
        is_put: bool,
        to: usize,
        from: usize,
        blocks: Blocks,
        route: impl Into<Route>,
    ) -> Result<()> {
        let route @ Route { pe, .. } = route.into();
        let Blocks { count, bytes, to_stride, from_stride } = blocks;
        if count == 0 || bytes == 0 {
            return Ok(());
        }
        let (remote, stride) = if is_put { (to, to_stride) } else { (from, from_stride) };
        let (lowest, span) = blocks.extent(remote, stride);
        let view = self.locate(lowest, span, pe)?;
        if let Some(gpu) = &self.gpu {
            let call = transfer(if is_put { Kind::Put } else { Kind::Get }, to, from, bytes, pe);
            let (to_stride, from_stride) = (to_stride as i64, from_stride as i64);
            // SAFETY: the remote side is symmetric, and the caller vouches for the other.
            return unsafe { gpu.begin(&Call { blocks: count as u64, to_stride, from_stride, ..call }) };
        }
        if view == 0 {
            let sides = (is_put, if is_put { from } else { to }, self.place_of(remote));
            // SAFETY: as above.
            return unsafe { self.transfer_far(sides, blocks, None, route) };
        }
        let remote = view + (remote - lowest);
        let (to, from) = if is_put { (remote, from) } else { (to, remote) };
        // SAFETY: as above.
        unsafe { copy_blocks(to as *mut u8, from as *const u8, blocks) };
        Ok(())
    }

    /// Applies `op` to a word of 1, 2, 4 or 8 bytes on `pe`, and gives its old value unless `op` is a set.
    #[inline]
    pub fn atomic(
        &self,
        op: Atomic,
        address: usize,
        bytes: usize,
        value: u64,
        expected: u64,
        pe: usize,
    ) -> Result<u64> {
        self.change((op, true), (address, bytes), (value, expected), pe)
    }

    /// Like [`atomic`](Self::atomic). Unless it `fetches`, it may return before the word has changed.
    #[inline]
    pub fn change(
        &self,
        (op, fetches): (Atomic, bool),
        (address, bytes): (usize, usize),
        (value, expected): (u64, u64),
        route: impl Into<Route>,
    ) -> Result<u64> {
        let route @ Route { pe, .. } = route.into();
        let word = self.locate_word(address, bytes, pe)?;
        // SAFETY: the word is symmetric and aligned.
        unsafe {
            match &self.gpu {
                Some(gpu) => gpu.perform(&Call {
                    op: op as u32,
                    value,
                    expected,
                    ..transfer(Kind::Atomic, address, 0, bytes, pe)
                }),
                None if word == 0 => {
                    self.atomic_far((op, fetches), (address, bytes), (value, expected), route)
                }
                None => Ok(update(op, word, bytes, value, expected)),
            }
        }
    }

    /// Orders the calls before it ahead of those after it.
    #[inline]
    pub fn fence(&self) -> Result<()> {
        fence(Release);
        self.gpu.as_ref().map_or(Ok(()), |gpu| gpu.quiet())
    }

    /// Completes the calls before it.
    #[inline]
    pub fn quiet(&self) -> Result<()> {
        self.complete(None)
    }

    /// Completes the calls of one [context](Route::context), and waits for no other's answers from other machines.
    #[inline]
    pub fn quiet_context(&self, context: usize) -> Result<()> {
        self.complete(Some(context))
    }

    #[inline]
    fn complete(&self, context: Option<usize>) -> Result<()> {
        fence(SeqCst);
        if let Some(progress) = &self.progress {
            return progress.quiet(context);
        }
        self.gpu.as_ref().map_or_else(|| self.session().abort_flag().check(), |gpu| gpu.quiet())
    }
}
