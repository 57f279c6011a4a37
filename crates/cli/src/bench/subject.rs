//! What the benchmark needs from a library, and this library's side of that.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use unisono::Communicator;
use unisono::internal::{Identity, Placement, identity};
use unisono::raw::{self, Call, PlanName};

use crate::exercise::{Buffers, Exercise, Operation};
use crate::failure::Result;
use crate::job::Rank;
use crate::text::Named;

/// Queues one call or group, each time that it is called.
pub type Caller<'a> = Box<dyn Fn() -> unisono::Result<()> + 'a>;

/// One call of a group, with its own data and buffers.
pub type Member = (Exercise, Buffers);

/// What is being measured.
#[derive(Serialize, Deserialize)]
pub struct About {
    pub description: String,
    /// The device's name and the placement, as a tuning file has them. Another library has none.
    pub identity: Option<(String, Named<Placement>)>,
}

/// A library under measurement, on one rank.
pub trait Subject {
    fn about(&self) -> About;

    /// A buffer that lasts as long as the subject, registered if the job says so. It is collective.
    fn allocate(&mut self, rank: &mut Rank, bytes: usize) -> Result<*mut u8>;

    /// `None` if the library has no such call.
    ///
    /// # Safety
    /// The buffers must be long enough, and must stay valid until the calls have run.
    unsafe fn caller<'a>(&'a self, rank: &'a Rank, group: &[Member]) -> Result<Option<Caller<'a>>>;

    /// The same for a call that only this library has.
    ///
    /// # Safety
    /// As for [`caller`](Self::caller).
    unsafe fn own_caller<'a>(&'a self, _: &'a Rank, _: Call) -> Option<Caller<'a>> {
        None
    }

    /// Waits for the queued calls, if a failed one would hold its stream.
    fn drain(&self) -> Result<()> {
        Ok(())
    }

    /// The plans that an exercise can name.
    fn plans(&self, _: Operation) -> Vec<PlanName> {
        Vec::new()
    }

    /// The plan that the exercise gets on these buffers, where that can be known.
    fn plan_of(&self, _: &Exercise, _: Buffers) -> Result<Option<PlanName>> {
        Ok(None)
    }

    /// Frees what the rank does not own. It is collective.
    fn finish(&mut self) -> Result<()> {
        Ok(())
    }
}

/// This library.
pub struct Unisono(pub Arc<Communicator>);

impl Subject for Unisono {
    fn about(&self) -> About {
        let Identity { device, placement, .. } = identity(&self.0);
        About { description: self.0.description(), identity: Some((device, Named(placement))) }
    }

    fn allocate(&mut self, rank: &mut Rank, bytes: usize) -> Result<*mut u8> {
        let address = rank.allocate(bytes)?;
        if rank.job.registered {
            // SAFETY: this is the range that was just allocated.
            unsafe { rank.register(&self.0, address, bytes) }?;
        }
        Ok(address)
    }

    unsafe fn caller<'a>(&'a self, rank: &'a Rank, group: &[Member]) -> Result<Option<Caller<'a>>> {
        let calls: Vec<_> = group
            .iter()
            .flat_map(|(exercise, buffers)| exercise.calls(rank.number, *buffers, None))
            .collect();
        // SAFETY: our caller vouches for the buffers.
        Ok(Some(Box::new(move || unsafe { rank.submit(&self.0, &calls) })))
    }

    unsafe fn own_caller<'a>(&'a self, rank: &'a Rank, call: Call) -> Option<Caller<'a>> {
        // SAFETY: our caller vouches for the buffers.
        Some(Box::new(move || unsafe { rank.submit(&self.0, &[call]) }))
    }

    fn drain(&self) -> Result<()> {
        Ok(self.0.finish()?)
    }

    fn plans(&self, operation: Operation) -> Vec<PlanName> {
        operation.collective().map(|collective| raw::plans(&self.0, collective)).unwrap_or_default()
    }

    fn plan_of(&self, exercise: &Exercise, buffers: Buffers) -> Result<Option<PlanName>> {
        let plan = || raw::plan_of(&self.0, &exercise.calls(self.0.rank(), buffers, None)[0]);
        Ok(exercise.operation.collective().map(|_| plan()).transpose()?)
    }
}
