//! Runs plans on ranks that are on several machines.
//!
//! Each ordered pair of ranks has a *pipe* for collectives and one for transfers: a ring in the receiver's memory,
//! which the sender fills through shared memory or over the link. What a phase writes to one peer's slots travels
//! as one *parcel*, whose head says which call it belongs to. A pipe costs nothing until it is used, and a rank
//! hears only from the peers that its plan names.

mod model;
mod nearby;
mod pages;
mod pipes;
mod reducer;
mod ring;
mod round;
mod schedule;
mod transfers;
mod wait;

use std::collections::HashMap;
use std::sync::Arc;

use unisono_bootstrap::{Result, Session};
use unisono_plan::{Call, Policy, Selector, Signature, Topology, Transfer};

use crate::call::{check_usable, reduction, scalar, streams, unserved};
use crate::float_mode::DefaultFloatMode;
use crate::machine;
use crate::rounds::digest_after;
use crate::transfers::Transfers;
pub use model::model;
use pipes::Pipes;
use reducer::{Reducer, Software};
use ring::Label;
use round::{Job, Workspace};
use schedule::Schedule;

/// Runs one rank's collectives and transfers on host memory, across machines.
///
/// The ranks must [record](Session::record) their collectives, so that those who disagree are found even when they
/// wait for different peers.
pub struct ClusterExecutor {
    pipes: Pipes,
    selector: Selector,
    reducer: Box<dyn Reducer>,
    /// By the address of the plan, which the selector keeps.
    schedules: HashMap<usize, Schedule>,
    workspace: Workspace,
    transfers: Transfers<transfers::Progress>,
    /// That of the last collective.
    label: Label,
    streaming_bytes: u64,
}

impl ClusterExecutor {
    /// All ranks call it together, with the same policy.
    pub fn new(session: Arc<Session>, policy: Policy) -> Result<Self> {
        let topology = Topology::new(session.members().iter().map(|member| member.machine));
        let area = machine::cluster_area_bytes(session.ranks());
        let streaming_bytes = machine::streaming_bytes(session.near_ranks().len());
        session.compare_calls(Signature::describe);
        let (rank, pipes) = (session.rank(), Pipes::new(session, area)?);
        let reducer = Box::new(Software::new(topology.clone(), rank));
        Ok(Self {
            selector: Selector::new(
                model::with_reducer(topology, &pipes.link.name(), &*reducer),
                policy,
                rank,
            ),
            reducer,
            pipes,
            schedules: HashMap::new(),
            workspace: Workspace::new(area)?,
            transfers: Transfers::default(),
            label: Label::default(),
            streaming_bytes,
        })
    }

    /// Like [`Executor::run`](crate::Executor::run).
    ///
    /// # Safety
    /// As for that.
    pub unsafe fn run(&mut self, calls: &[Call], transfers: &[Transfer]) -> Result<()> {
        check_usable(&self.pipes.session)?;
        // SAFETY: the caller vouches for the buffers, and a link that has failed does not touch them again.
        let outcome = unsafe {
            calls.iter().try_for_each(|call| self.collective(call)).and_then(|()| match transfers {
                [] => Ok(()),
                _ => transfers::run(&mut self.transfers, &mut self.pipes, transfers, self.streaming_bytes),
            })
        };
        outcome.map_err(|error| self.pipes.session.fail(error))
    }

    /// The selection that calls go through.
    pub fn selector(&mut self) -> &mut Selector {
        &mut self.selector
    }

    /// What carries data between the machines.
    pub fn link_name(&self) -> String {
        self.pipes.link.name()
    }

    unsafe fn collective(&mut self, call: &Call) -> Result<()> {
        let (signature, session) = (&call.signature, &self.pipes.session);
        let chosen = &self.selector.choose(signature).ok_or_else(|| unserved(signature))?.staged;
        let schedule = (self.schedules.entry(Arc::as_ptr(&chosen.plan).addr()))
            .or_insert_with(|| Schedule::new(&chosen.plan.phases, session.rank()));
        let (words, number) = (signature.to_words(), self.label.call + 1);
        self.label = Label {
            digest: digest_after(self.label.digest, number, words),
            call: number,
            words,
            // SAFETY: the caller vouches for the scalar.
            scalar: unsafe { scalar(call) },
        };
        let reduction = reduction(signature, session.ranks());
        let _mode = DefaultFloatMode::enter(reduction);
        let (geometry, streams) = (&chosen.geometry, streams(call, self.streaming_bytes));
        for round in 0..geometry.rounds() {
            let job =
                Job { call, label: self.label, geometry, reduction, streams, offset: round * geometry.chunk };
            // SAFETY: the caller vouches for the buffers, and the geometry is theirs.
            unsafe { job.run(schedule, &mut self.pipes, &mut self.workspace, &mut *self.reducer) }?;
            self.pipes.session.abort_flag().check()?;
        }
        Ok(())
    }
}
