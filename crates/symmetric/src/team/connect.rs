//! Decides which teams get a communicator on the GPU, and makes it.
//!
//! Teams cannot share a communicator, since their members may order two teams' calls differently. Each costs device memory,
//! so only a few teams get one. The others make their collectives with the device header, in one block.

use std::sync::Arc;

use unisono_bootstrap::{AbortFlag, Result, log};

use super::Team;
use super::programs::Programs;
use crate::communicator::exchange;
use crate::pe::Pe;

/// How many of a PE's teams may have a communicator on the GPU at a time.
const MOST_COMMUNICATORS: usize = 4;

impl Pe {
    /// Whether another team may have a communicator. None may unless the world has, which loads the kernels at the start:
    /// later, that could wait behind a kernel of the program's that is waiting for this PE.
    pub(crate) fn has_room_for_programs(&self) -> bool {
        self.communicators.get().is_some_and(|count| Arc::strong_count(count) <= MOST_COMMUNICATORS)
    }
}

impl Team {
    /// Every PE calls it on the world team, at the start.
    pub(crate) fn start_programs(&self) -> Result<()> {
        self.connect(self.pe.gpu().is_some())?;
        if let Some(programs) = self.programs() {
            self.pe.communicators.get_or_init(|| programs.counted.clone());
        }
        Ok(())
    }

    /// For a team that was made without deciding. Only a call that waits for all members anyway can do that.
    pub(crate) fn connect_late(&self) -> Result<()> {
        if self.programs.get().is_some() {
            return Ok(());
        }
        let all = exchange(self.communicator()?, &[self.pe.has_room_for_programs().into()])?;
        self.connect(!all.contains(&0))
    }

    /// Decides for good whether the team has a communicator. All members call it alike.
    pub(crate) fn connect(&self, is_wanted: bool) -> Result<()> {
        self.programs.get_or_init(|| {
            let joined = (is_wanted && self.span.size > 1).then(|| self.join())?;
            joined
                .inspect_err(|cause| log::info!("a team's collectives will use one block, since {cause}"))
                .ok()
        });
        self.pe.session().abort_flag().check()
    }

    fn join(&self) -> Result<Programs> {
        let (pe, job, abort_flag) = (&self.pe, self.pe.session().abort_flag(), AbortFlag::new());
        let members = self.world_numbers();
        let id = pe.session().child_id(&self.id.derive(b"programs").to_bytes(), &members);
        // The job can do without a communicator that does not start, but fails with one that has.
        abort_flag.follow(job);
        let communicator = pe.world.start((id, self.number, members.len()), true, abort_flag.clone())?;
        let heap = self.gpu()?;
        if let Some(hold) =
            communicator.adopt(heap, members.iter().map(|&member| heap.address(member)).collect())?
        {
            // A failed call holds its stream only until the job has failed too, since that ends every wait on a heap.
            let (job, hold) = (job.clone(), Arc::downgrade(&hold));
            abort_flag.on_cause(move |cause| {
                job.raise(cause);
                hold.upgrade().inspect(|hold| hold.take());
            });
        }
        Ok(Programs { communicator, counted: pe.communicators.get().cloned().unwrap_or_default() })
    }

    pub(crate) fn programs(&self) -> Option<&Programs> {
        self.programs.get()?.as_ref()
    }
}
