//! Maps a buffer of each rank at evenly spaced addresses, so that a kernel computes a peer's from its number.

use std::ops::Range;
use std::os::fd::AsFd;

use unisono_bootstrap::{Result, Session};

use crate::driver::{Gpu, Reservation};

/// NCCL's device code counts the stride in these.
const STRIDE_UNIT: u64 = 1 << 32;

/// The buffers of all ranks of one machine. Dropping it unmaps them, without waiting for kernels.
pub struct StridedMapping {
    /// Where rank 0's buffer is.
    pub base: u64,
    /// How far each rank's is from the one before: a multiple of 4 GiB.
    pub stride: u64,
    _reservation: Reservation,
}

impl StridedMapping {
    /// A control call. All ranks get `None` unless each gives a range in one shareable allocation of CUDA's virtual
    /// memory, at the same offset in its page, and can map the others'.
    pub fn new(session: &Session, gpu: &Gpu, range: Option<Range<u64>>) -> Result<Option<Self>> {
        let own = range.and_then(|range| {
            let [piece] = &gpu.pieces(range.clone())?[..] else { return None };
            Some((
                (range.start - piece.range.start, piece.range.end - piece.range.start),
                piece.descriptor(gpu)?,
            ))
        });
        let shapes = session.all_gather("strided buffers", &own.as_ref().map(|own| own.0))?;
        let (Some(shapes), Some((_, descriptor))) = (shapes.into_iter().collect::<Option<Vec<_>>>(), own)
        else {
            return Ok(None);
        };
        // Whole allocations are mapped, each so that its buffer lies this far into its rank's stride.
        let lead = shapes.iter().map(|&(offset, _)| offset).max().unwrap_or(0);
        let reach = shapes.iter().map(|&(offset, bytes)| lead - offset + bytes).max().unwrap_or(0);
        let stride = reach.next_multiple_of(STRIDE_UNIT);
        let mut reservation = Reservation::new(gpu, stride as usize * shapes.len()).ok();
        session.share("strided buffers", &(), Some(descriptor.as_fd()), |rank, (), descriptor| {
            let (offset, bytes) = shapes[rank];
            let at = (rank as u64 * stride + lead - offset) as usize;
            reservation = reservation.take().zip(descriptor).and_then(|(mut reservation, descriptor)| {
                reservation.import(at, bytes as usize, descriptor.as_fd()).ok().map(|()| reservation)
            });
            Ok(())
        })?;
        let is_everywhere = !session.all_gather("strided mapping", &reservation.is_some())?.contains(&false);
        let mapping = |reservation: Reservation| Self {
            base: reservation.address() + lead,
            stride,
            _reservation: reservation,
        };
        Ok(reservation.filter(|_| is_everywhere).map(mapping))
    }
}
