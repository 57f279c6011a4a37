//! Checks the calls that the C++ header describes for a GPU heap, and makes or queues them.

use unisono_bootstrap::Result;
use unisono_gpu::driver::Stream;
use unisono_gpu::one_sided::GpuHeap;
use unisono_gpu::one_sided::layout::{Atomic, Call, Compare, Kind, Reduce};
use unisono_numeric::DType;

use super::Team;
use super::programs::translate;
use crate::memory::Blocks;
use crate::refuse;

impl Team {
    /// Makes `call`, in which PEs are numbered as in this team. It gives what an atomic operation or a wait saw.
    ///
    /// # Safety
    /// The local side of a transfer is valid, and a collect's destination has room.
    pub unsafe fn call(&self, call: &Call) -> Result<u64> {
        let (kind, call) = self.check(call)?;
        let gpu = self.gpu()?;
        // SAFETY: the call has been checked, but for what the caller vouches for.
        unsafe {
            match kind {
                Kind::Put | Kind::Get if call.blocks == 0 => gpu.transfer(&call).map(|()| 0),
                Kind::Wait => {
                    let compare = Compare::numbered(call.op).expect("it has been checked");
                    self.pe.wait_until(
                        call.to as usize,
                        DType::ALL[call.dtype as usize],
                        compare,
                        call.expected,
                    )
                }
                Kind::Quiet => self.pe.quiet().map(|()| 0),
                Kind::Sync => self.sync().map(|()| 0),
                Kind::Barrier => self.barrier().map(|()| 0),
                Kind::Put | Kind::Get => self.check_reach(kind, &call).and_then(|()| gpu.perform(&call)),
                Kind::Atomic => gpu.perform(&call),
                _ => self.perform(call).map(|()| 0),
            }
        }
    }

    /// Queues `call`, in which PEs are numbered as in this team.
    ///
    /// # Safety
    /// As for [`call`](Self::call) until it has run, and the stream is alive.
    pub unsafe fn queue(&self, call: &Call, stream: impl Into<Stream>) -> Result<()> {
        let ((kind, call), stream) = (self.check(call)?, stream.into());
        self.check_reach(kind, &call)?;
        self.pe.session().abort_flag().check()?;
        // SAFETY: the call has been checked, but for what the caller vouches for.
        unsafe {
            match self.programs().zip(translate(&call)) {
                Some((programs, call)) => programs.queue(&[call], stream),
                None => self.gpu()?.queue(&call, stream),
            }
        }
    }

    pub(crate) fn gpu(&self) -> Result<&GpuHeap> {
        let Some(gpu) = self.pe.gpu() else { refuse!(InvalidUsage, "the heap is not on a GPU") };
        Ok(gpu)
    }

    fn check_reach(&self, kind: Kind, call: &Call) -> Result<()> {
        let local = if kind == Kind::Put { call.from } else { call.to };
        if matches!(kind, Kind::Put | Kind::Get) && call.bytes > 0 && !self.gpu()?.can_reach(local) {
            refuse!(
                InvalidArgument,
                "the GPU cannot reach {local:#x}; use its own memory, or pinned host memory"
            );
        }
        Ok(())
    }

    /// Gives the call as the kernel takes it, with its target in the world's numbering.
    pub(crate) fn check(&self, call: &Call) -> Result<(Kind, Call)> {
        let (Some(kind), Some(&dtype)) = (Kind::numbered(call.kind), DType::ALL.get(call.dtype as usize))
        else {
            refuse!(InvalidArgument, "a call has the unknown kind {} or type {}", call.kind, call.dtype)
        };
        let (to, from, bytes) = (call.to as usize, call.from as usize, call.bytes as usize);
        let (pe, target, all_parts) =
            (&self.pe, self.member(call.pe as usize)?, bytes.saturating_mul(self.span.size));
        let symmetric =
            |address, bytes| if bytes > 0 { pe.locate(address, bytes, target).map(drop) } else { Ok(()) };
        let mut call = Call { team: self.slot.unwrap_or(usize::MAX) as u32, ..*call };
        match kind {
            Kind::Put | Kind::Get => {
                let (to_stride, from_stride) = (call.to_stride as isize, call.from_stride as isize);
                let blocks = Blocks { count: call.blocks as usize, bytes, to_stride, from_stride };
                let (lowest, span) = if kind == Kind::Put {
                    blocks.extent(to, to_stride)
                } else {
                    blocks.extent(from, from_stride)
                };
                symmetric(lowest, span)?;
                if call.signal != 0 {
                    pe.locate_word(call.signal as usize, 8, target)?;
                    if !matches!(Atomic::numbered(call.op), Some(Atomic::Set | Atomic::Add)) {
                        refuse!(InvalidArgument, "a signal's operation must be set or add");
                    }
                }
                call.pe = target as i32;
            }
            Kind::Atomic => {
                match (Atomic::numbered(call.op), bytes) {
                    (Some(_), 4 | 8) | (Some(Atomic::Fetch | Atomic::Set), 1 | 2) => {
                        pe.locate_word(to, bytes, target)?
                    }
                    _ => {
                        refuse!(InvalidArgument, "there is no atomic operation {} on {bytes} bytes", call.op)
                    }
                };
                call.pe = target as i32;
            }
            Kind::Wait if Compare::numbered(call.op).is_none() => {
                refuse!(InvalidArgument, "the comparison is none of the six")
            }
            Kind::Wait => _ = pe.locate_word(to, dtype.size(), target)?,
            Kind::Quiet | Kind::Sync | Kind::Barrier => {}
            Kind::Broadcast | Kind::Collect => symmetric(to, bytes).and(symmetric(from, bytes))?,
            Kind::Gather => symmetric(to, all_parts).and(symmetric(from, bytes))?,
            Kind::AllToAll => symmetric(to, all_parts).and(symmetric(from, all_parts))?,
            Kind::Reduce => {
                let is_bitwise = |op| matches!(op, Reduce::And | Reduce::Or | Reduce::Xor);
                let suits = |op| !dtype.is_float() || (dtype.size() > 1 && !is_bitwise(op));
                if !Reduce::numbered(call.op).is_some_and(suits) {
                    refuse!(InvalidArgument, "a team on GPUs cannot reduce {dtype} with this operator");
                }
                symmetric(to, bytes).and(symmetric(from, bytes))?;
            }
        }
        Ok((kind, call))
    }
}
