//! One rank's executor: takes calls, settles on a plan with its peers, and runs the plan's rounds.

use std::sync::Arc;

use unisono_bootstrap::{Result, Session};
use unisono_numeric::streams_poorly;
use unisono_plan::{Call, Chosen, Geometry, Policy, Selector, Transfer};

use crate::call::{check_usable, reduction, scalar, streams, unserved};
use crate::exchange::Exchanges;
use crate::fetch::Fetcher;
use crate::float_mode::DefaultFloatMode;
use crate::rounds::Rounds;
use crate::segment::Segment;
use crate::staging::Staging;
use crate::steps::{Job, Round, Workspace};
use crate::transfers::Transfers;
use crate::wait::Waiter;
use crate::windows::Windows;
use crate::{machine, mismatch, visits};

const MOST_FETCHING_RANKS: usize = 64;

/// Runs one rank's collectives and transfers on host memory.
pub struct Executor {
    segment: Arc<Segment>,
    peers: Vec<usize>,
    selector: Selector,
    rounds: Rounds,
    workspace: Workspace,
    exchanges: Exchanges,
    fetcher: Option<Fetcher>,
    transfers: Transfers,
    windows: Windows,
    streaming_bytes: u64,
}

impl Executor {
    /// All ranks call it together, with the same policy.
    pub fn new(session: Arc<Session>, policy: Policy) -> Result<Self> {
        let ranks = session.ranks();
        let crowded = machine::is_crowded(&session)?;
        let segment = Arc::new(Segment::new(&session)?);
        watch_signatures(&session, &segment);
        let windows = Windows::new(&session);
        // The probe and the fetches both take a system call for each peer.
        let wants_fetcher = !windows.are_in_use() && ranks <= MOST_FETCHING_RANKS;
        let fetcher = if wants_fetcher { Fetcher::probe(&session)? } else { None };
        let fetched_bytes = if fetcher.is_some() { machine::fetched_bytes(&session)? } else { 0..0 };
        let mut selector =
            Selector::new(machine::machine(ranks, crowded, fetched_bytes), policy, session.rank());
        selector.set_peers_reachable(windows.are_in_use());
        Ok(Self {
            rounds: Rounds::new(Waiter::new(session, segment.clone(), crowded)),
            peers: segment.peers().collect(),
            segment,
            selector,
            workspace: Workspace::new(ranks),
            exchanges: Exchanges::new(ranks),
            fetcher,
            transfers: Transfers::default(),
            windows,
            streaming_bytes: machine::streaming_bytes(ranks),
        })
    }

    /// Runs the collectives in order and then all transfers at once, and returns when the buffers are free.
    /// Any failure raises the session's abort flag.
    ///
    /// # Safety
    /// The arguments must have been checked, and each buffer and scalar must be valid and left alone until the
    /// return.
    #[inline]
    pub unsafe fn run(&mut self, calls: &[Call], transfers: &[Transfer]) -> Result<()> {
        check_usable(&self.rounds.waiter.session)?;
        // SAFETY: the caller vouches for the buffers.
        unsafe {
            for call in calls {
                match self.exchanges.knows(&call.signature) {
                    true => self.exchanges.run(call, &mut self.rounds)?,
                    false => self.collective(call)?,
                }
            }
            if !transfers.is_empty() {
                self.transfers.run(&mut self.rounds.waiter, transfers, self.streaming_bytes)?;
            }
        }
        Ok(())
    }

    /// The selection that calls go through.
    pub fn selector(&mut self) -> &mut Selector {
        &mut self.selector
    }

    /// Lets peers use these bytes in place, and gives the window's id. All ranks call it together, and all get
    /// `None` if ranks are in several processes and some rank's bytes are not in one [`HostMemory`].
    ///
    /// [`HostMemory`]: crate::HostMemory
    pub fn register(&mut self, address: u64, bytes: u64) -> Result<Option<u64>> {
        let window = self.windows.register(&self.rounds.waiter.session, address, bytes)?;
        self.selector.set_peers_reachable(self.windows.are_in_use());
        self.exchanges.forget();
        Ok(window)
    }

    /// Stops offering this rank's side of a window. Peers unmap it at the next registration.
    pub fn deregister(&mut self, window: u64) {
        self.windows.deregister(window);
    }

    /// Where an address that `rank` has registered lies in this process.
    pub fn locate(&self, rank: usize, address: u64) -> u64 {
        self.windows.locate(rank, address)
    }

    /// Whether peers could use the call's buffers in place, as far as this rank's buffers decide it.
    #[inline]
    pub fn is_within_reach(&self, call: &Call) -> bool {
        self.windows.reach(call.input, call.input_bytes) && self.windows.reach(call.output, call.output_bytes)
    }

    unsafe fn collective(&mut self, call: &Call) -> Result<()> {
        let is_within_reach = self.is_within_reach(call);
        let Self {
            segment,
            peers,
            selector,
            rounds,
            workspace,
            exchanges,
            fetcher,
            windows,
            streaming_bytes,
            ..
        } = self;
        let signature = &call.signature;
        let Some(choice) = selector.choose(signature) else {
            return Err(rounds.waiter.fail(unserved(signature)));
        };
        if exchanges.learn(signature, choice, segment) {
            // SAFETY: the caller vouches for the buffers.
            return unsafe { exchanges.run(call, rounds) };
        }
        let direct = choice.direct_for(call.in_place).filter(|_| is_within_reach || choice.fetches);
        let reduction = reduction(signature, segment.ranks);
        let _mode = DefaultFloatMode::enter(reduction);
        let job = Job {
            segment,
            chosen: &choice.staged,
            staging: Staging::new(segment.ranks, signature.collective, &choice.staged),
            reduction,
            streams: streams(call, *streaming_bytes),
            claims: call.input_bytes.max(call.output_bytes) >= *streaming_bytes && streams_poorly(),
            fetcher: fetcher.as_ref().filter(|_| choice.fetches),
        };
        let (buffers, ring) = ([call.input, call.output], job.staging.ring);
        workspace.buffers[segment.rank] = buffers;
        // SAFETY: the caller vouches for the scalar.
        rounds.begin_call(signature, unsafe { scalar(call) }, direct.map(|_| buffers));
        rounds.begin_round(ring)?;

        if let Some(chosen) = direct {
            let whole = (chosen.geometry.chunk < chosen.geometry.stride).then(|| in_one_round(chosen));
            let chosen = whole.as_ref().unwrap_or(chosen);
            let mapped_by = (!choice.fetches).then_some(&*windows);
            let outcome = gather_buffers(rounds, peers, mapped_by, workspace).and_then(|all_offered| {
                if all_offered {
                    // SAFETY: every rank has offered its buffers for this very call.
                    unsafe { Round::new(&Job { chosen, ..job }, rounds, workspace, 0).run() }?;
                }
                Ok(all_offered)
            });
            if outcome.inspect_err(|_| visits::end(rounds))? {
                return Ok(());
            }
        }
        let (geometry, mut offset) = (&choice.staged.geometry, 0);
        loop {
            // SAFETY: a staged plan names only this rank's buffers, which the caller vouches for.
            unsafe { Round::new(&job, rounds, workspace, offset).run() }?;
            offset += geometry.chunk;
            if offset >= geometry.stride.min(geometry.total) {
                return Ok(());
            }
            rounds.waiter.session.abort_flag().check()?;
            rounds.begin_round(ring)?;
        }
    }
}

/// A direct plan has no slots to outgrow, and the host counts bytes in 64 bits, so it needs no chunks.
#[cold]
fn in_one_round(direct: &Chosen) -> Chosen {
    debug_assert_eq!(direct.plan.slots, 0);
    Chosen { geometry: Geometry { chunk: direct.geometry.stride, ..direct.geometry }, ..direct.clone() }
}

/// Learns where the peers' buffers are, and says whether all are on offer.
fn gather_buffers(
    rounds: &mut Rounds,
    peers: &[usize],
    mapped_by: Option<&Windows>,
    workspace: &mut Workspace,
) -> Result<bool> {
    rounds.hear_all(peers, 0)?;
    for &peer in peers {
        let Some(buffers) = rounds.header(peer).buffers() else { return Ok(false) };
        workspace.buffers[peer] =
            buffers.map(|address| mapped_by.map_or(address, |windows| windows.locate(peer, address)));
    }
    Ok(true)
}

/// Has the watcher compare signatures too, since ranks that only send never wait for each other.
fn watch_signatures(session: &Arc<Session>, segment: &Arc<Segment>) {
    // Were the watcher to hold the session, a rank could be seen to leave only after its drop had returned.
    let names: Vec<_> = (0..session.ranks()).map(|rank| session.describe(rank)).collect();
    let (abort_flag, segment) = (session.abort_flag().clone(), Arc::downgrade(segment));
    session.on_tick(Box::new(move || {
        if let Some(segment) = segment.upgrade().filter(|_| !abort_flag.is_raised())
            && let Some(error) = mismatch::find(&segment, |rank| names[rank].clone())
        {
            abort_flag.raise(error);
        }
    }));
}

#[cfg(test)]
mod tests {
    use unisono_bootstrap::{Join, UniqueId};
    use unisono_numeric::{DType, Op};
    use unisono_plan::{Collective, Signature};

    use super::*;

    fn broadcast(executor: &mut Executor, plan: &str, value: u32) {
        let is_root = executor.segment.rank == 0;
        let mut data = [if is_root { value } else { 0 }; 50];
        let (collective, variant) = (Collective::Broadcast, plan.parse().ok());
        let call = Call {
            signature: Signature { collective, count: 50, dtype: DType::U32, op: Op::Sum, root: 0, variant },
            input: data.as_mut_ptr() as u64,
            input_bytes: if is_root { 200 } else { 0 },
            output: data.as_mut_ptr() as u64,
            output_bytes: 200,
            in_place: true,
            scalar: 0,
            scalar_is_address: false,
        };
        // The receiver is then already looking at the slot when the root starts.
        std::thread::sleep(std::time::Duration::from_micros(if is_root { 300 } else { 0 }));
        // SAFETY: the buffer is as long as the call says.
        unsafe { executor.run(&[call], &[]) }.unwrap();
        assert_eq!(data, [value; 50], "{plan}");
    }

    #[test]
    fn flags_that_wrap_around_match_no_stale_data() {
        const CALLS: u64 = 40;
        let id = UniqueId::new().unwrap();
        let rank = |rank| {
            let join = Join::new(id, rank, 2);
            let session = Arc::new(Session::join(join).unwrap());
            let mut executor = Executor::new(session.clone(), Policy::default()).unwrap();
            let mut values = 1..;
            for plan in
                ["one-shot/ll/push", "one-shot/ll/pull", "one-shot/ll128/pull", "one-shot/simple/pull"]
            {
                // First across a wrap-around, and then to the rounds whose low bits the last calls have left behind.
                for low_bits in [(1 << 32) - CALLS / 2, CALLS / 2 - 4] {
                    session.all_gather("skip", &()).unwrap();
                    let round = executor.rounds.round();
                    executor.rounds.skip(round.next_multiple_of(1 << 32) + low_bits - round);
                    (0..CALLS).for_each(|_| broadcast(&mut executor, plan, values.next().unwrap()));
                }
            }
        };
        std::thread::scope(|scope| _ = [0, 1].map(|number| scope.spawn(move || rank(number))));
    }
}
