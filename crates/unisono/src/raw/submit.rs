//! Hands groups of calls to the executor.

use std::sync::Arc;

use unisono_gpu::driver::Stream;

use super::check::{Checked, Checker, pair_own_transfers};
use super::detour::Detour;
use super::{Call, StreamHandle};
use crate::communicator::Core;
use crate::engine::Engine;
use crate::{Communicator, Device, Error, Result, refuse};

/// Runs `calls` as one group: the collectives in order, and then all sends and receives at once.
///
/// If any call has a bad argument, none runs. On the host the group is complete on return. On a GPU it is queued
/// as one launch that waits for and holds all `streams`; with none, it uses the default stream.
///
/// # Safety
/// Until the group has run, or for as long as a graph that captured it can be replayed, its buffers stay valid,
/// nothing else writes them, and nothing else reads its outputs. The streams are alive and belong to the
/// communicator's GPU.
pub unsafe fn submit(communicator: &Communicator, calls: &[Call], streams: &[StreamHandle]) -> Result<()> {
    let core = &*communicator.core;
    // SAFETY: the caller's promise.
    unsafe { check_and_run(core, calls, streams) }.inspect_err(|_| core.note_error())
}

/// # Safety
/// As for [`submit`].
#[inline(always)]
unsafe fn check_and_run(core: &Core, calls: &[Call], streams: &[StreamHandle]) -> Result<()> {
    let streams = StreamHandle::unwrap_all(streams);
    let engine = &mut *core.engine()?;
    core.session.abort_flag().check()?;
    if let [call] = calls
        && let Some(checked) = engine.recent.get(call)
    {
        // SAFETY: the call has been checked, and the caller vouches for the memory and the streams.
        return unsafe {
            engine.executor.run(&mut engine.recorder, streams, std::slice::from_ref(checked), &[])
        };
    }
    engine.gather(core, calls, streams)?;
    if engine.calls.is_empty() && engine.transfers.is_empty() {
        return Ok(());
    }
    // SAFETY: as above.
    unsafe { engine.executor.run(&mut engine.recorder, streams, &engine.calls, &engine.transfers) }
}

/// [Submits](submit) a group to each of several communicators, none waiting for another, so that one thread can
/// drive many ranks, even on one stream. If any call has a bad argument, none runs.
///
/// # Safety
/// As for [`submit`].
pub unsafe fn submit_all(groups: &[(&Communicator, &[Call], &[StreamHandle])]) -> Result<()> {
    let run = |&(communicator, calls, streams): &(&Communicator, &[Call], &[StreamHandle])| {
        // SAFETY: the caller's promise covers every group, and threads are joined before this returns.
        unsafe { submit(communicator, calls, streams) }
    };
    if let [group] = groups {
        return run(group);
    }
    for (index, (communicator, calls, streams)) in groups.iter().enumerate() {
        let core = &communicator.core;
        if groups[..index].iter().any(|earlier| Arc::ptr_eq(&earlier.0.core, core)) {
            refuse!(InvalidUsage, "a communicator is listed twice; put all of its calls in one group");
        }
        core.engine()?.gather(core, calls, StreamHandle::unwrap_all(streams))?;
    }
    let on_host = |group: &&(&Communicator, _, _)| group.0.device() == Device::Host;
    let on_gpus = groups.iter().filter(|group| !on_host(group));
    let places = on_gpus.clone().map(|group| (group.0, group.2));
    let detours = places.clone().map(|own| Detour::start(own, places.clone())).collect::<Result<Vec<_>>>()?;
    let launch = |(&(communicator, calls, streams), detour): (&(_, _, _), &Option<Detour>)| {
        let own = detour.as_ref().map(|detour| std::slice::from_ref(&detour.stream));
        // SAFETY: the caller's promise, and the communicator keeps a detour's stream alive.
        unsafe { submit(communicator, calls, own.unwrap_or(streams)) }
    };
    // A failure does not stop the other groups, whose peers would then wait for them.
    let launched = on_gpus.zip(&detours).map(launch).fold(Ok(()), Result::and);
    let queued = detours.iter().flatten().map(Detour::end).fold(launched, Result::and);
    let mut blocking = groups.iter().filter(on_host);
    let Some(first) = blocking.next() else { return queued };
    std::thread::scope(|scope| {
        let spawn = |group| {
            std::thread::Builder::new().spawn_scoped(scope, move || run(group)).map_err(|cause| {
                let error = Error::system("starting a thread for a rank's calls", cause);
                group.0.core.session.abort_flag().raise(error.clone());
                error
            })
        };
        let threads: Vec<_> = blocking.map(spawn).collect();
        let own = queued.and(run(first));
        let joined = threads
            .into_iter()
            .map(|thread| thread?.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        joined.fold(own, Result::and)
    })
}

impl Engine {
    /// Checks a group into the lists.
    #[inline(never)]
    fn gather(&mut self, core: &Core, calls: &[Call], streams: &[Stream]) -> Result<()> {
        self.calls.clear();
        self.transfers.clear();
        for call in calls {
            if let Some(checked) = self.recent.get(call) {
                self.calls.push(*checked);
                continue;
            }
            match (Checker { core, call, streams: Some(streams) }).check()? {
                Checked::Collective(checked) => {
                    self.check_plan(&checked)?;
                    self.recent.insert(call, &checked);
                    self.calls.push(checked);
                }
                Checked::Transfer(transfer) => self.transfers.push(transfer),
                Checked::Nothing => {}
            }
        }
        pair_own_transfers(&mut self.transfers, core.rank)
    }
}
