//! Lets a job's ranks wait for each other on the host, apart from the communicator under test.

use rustix::time::{ClockId, clock_gettime};
use unisono::raw::{self, Call};
use unisono::{Collective, Communicator, Config, DType, Device, Op, UniqueId};

use crate::failure::Result;

/// Nanoseconds on a clock that all processes of the machine share.
pub fn now() -> i64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec * 1_000_000_000 + time.tv_nsec
}

/// All ranks of a job, on the host.
pub struct Meeting(Communicator);

impl Meeting {
    pub(super) fn join(id: &UniqueId, rank: usize, ranks: usize) -> Result<Self> {
        // A tuning file for the job's GPUs says nothing about the host.
        let config = Config::default().untuned();
        Ok(Self(Communicator::join_with(&id.derive(b"meeting"), rank, ranks, Device::Host, &config)?))
    }

    /// Returns once every rank has arrived.
    pub fn wait(&self) -> Result<()> {
        self.greatest([0]).map(drop)
    }

    /// The greatest of each of the ranks' values.
    pub fn greatest<const N: usize>(&self, values: [i64; N]) -> Result<[i64; N]> {
        self.reduce(values, Op::Max)
    }

    /// The sum of the ranks' counts.
    pub fn total(&self, count: u64) -> Result<u64> {
        Ok(self.reduce([count as i64], Op::Sum)?[0] as u64)
    }

    fn reduce<const N: usize>(&self, mut values: [i64; N], op: Op) -> Result<[i64; N]> {
        let buffer = values.as_mut_ptr().cast();
        let call = Call::collective(Collective::AllReduce, buffer, buffer, N, DType::I64).op(op);
        // SAFETY: the buffer holds `N` elements, and a host call is over when it returns.
        unsafe { raw::submit(&self.0, &[call], &[]) }?;
        Ok(values)
    }
}
