//! One rank's executor: takes calls, settles on a plan with its peers, and runs its program's rounds.

use std::rc::Rc;
use std::sync::Arc;

use unisono_bootstrap::{Result, Session};
use unisono_numeric::streams_poorly;
use unisono_plan::{Call, Geometry, Policy, Protocol, Selector, Signature, Topology, Transfer};

use crate::call::{check_usable, reduction, scalar, streams, unserved};
use crate::direct::fetch::Fetcher;
use crate::direct::visits;
use crate::direct::windows::Windows;
use crate::exchange::Exchanges;
use crate::float_mode::DefaultFloatMode;
use crate::machine;
use crate::mismatch::Mismatch;
use crate::network::Network;
use crate::rounds::Rounds;
use crate::segment::Segment;
use crate::segment::staging::{Ring, Staging};
use crate::steps::{Execution, Round, Workspace};
use crate::transfers::Transfers;
use crate::wait::Waiter;

const MOST_FETCHING_RANKS: usize = 64;

/// Runs one rank's collectives and transfers on host memory.
///
/// Across machines the ranks must [record](Session::record) their collectives, so that those who disagree are found even
/// when they wait for different peers.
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

// SAFETY: the network is shared only between parts of one executor, which move together.
unsafe impl Send for Executor {}

impl Executor {
    /// All ranks call it together, with the same policy.
    pub fn new(session: Arc<Session>, policy: Policy) -> Result<Self> {
        let topology = Topology::new(session.members().iter().map(|member| member.machine));
        let (oversubscribed, windows) = (machine::is_oversubscribed(&session)?, Windows::new(&session));
        let (model, network, fetcher) = if topology.machines() > 1 {
            let link = unisono_net::open_link(&session, "the host executor")?;
            let model = machine::model(topology, &link.name());
            let area = model.areas[Protocol::Simple as usize].map_or(0, |area| area.bytes as usize);
            let network = Network::new(&session, link, model.most_channels as usize, area);
            (model, Some(Rc::new(network.map_err(|error| session.fail(error))?)), None)
        } else {
            // The probe and the fetches both take a system call for each peer.
            let wants_fetcher = !windows.are_in_use() && session.ranks() <= MOST_FETCHING_RANKS;
            let fetcher = if wants_fetcher { Fetcher::probe(&session)? } else { None };
            let fetched_bytes = if fetcher.is_some() { machine::fetched_bytes(&session)? } else { 0..0 };
            (machine::alone(machine::model(topology, ""), oversubscribed, fetched_bytes), None, fetcher)
        };
        let segment = Arc::new(Segment::new(&session, &model)?);
        watch_signatures(&session, &segment);
        let workspace = Workspace::new(segment.places, model.most_channels as usize);
        let mut selector = Selector::new(model, policy, session.rank());
        selector.set_peers_reachable(windows.are_in_use());
        Ok(Self {
            rounds: Rounds::new(Waiter::new(session, segment.clone(), network, oversubscribed)),
            peers: segment.peers().collect(),
            exchanges: Exchanges::new(segment.places),
            streaming_bytes: machine::streaming_bytes(segment.places),
            transfers: Transfers::new(),
            segment,
            selector,
            workspace,
            fetcher,
            windows,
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
        // SAFETY: the caller vouches for the buffers, and a link that has failed does not touch them again.
        unsafe { self.run_group(calls, transfers) }.map_err(|error| self.rounds.waiter.session.fail(error))
    }

    #[inline]
    unsafe fn run_group(&mut self, calls: &[Call], transfers: &[Transfer]) -> Result<()> {
        // SAFETY: the caller vouches for the buffers.
        unsafe {
            for call in calls {
                match self.exchanges.knows(&call.signature) {
                    true => self.exchanges.run(call, &mut self.rounds)?,
                    false => self.collective(call)?,
                }
                if let Some(norm) = &call.norm {
                    let _mode = DefaultFloatMode::enter(reduction(&call.signature, 1));
                    norm.apply(call.signature.dtype, call.output, call.signature.count as usize);
                }
            }
            if !transfers.is_empty() {
                self.transfers.run(&self.rounds.waiter, transfers, self.streaming_bytes)?;
            }
        }
        let waiter = &self.rounds.waiter;
        let unflushed = || waiter.network.as_ref()?.connections.borrow().unflushed();
        let Some(peer) = unflushed() else { return Ok(()) };
        // The data may be for others than `peer`, which may rightly have finished and left.
        let (session, what) = (&waiter.session, &"the delivery of its last data");
        waiter.poll_until(&[peer], what, &|| unflushed().is_none() || session.has_left(peer))?;
        waiter.poll_until(&[session.rank()], what, &|| unflushed().is_none())
    }

    /// What carries data between the machines, if there are several.
    pub fn link_name(&self) -> Option<String> {
        Some(self.rounds.waiter.network.as_ref()?.connections.borrow().link_name())
    }

    /// The selection that calls go through.
    pub fn selector(&mut self) -> &mut Selector {
        &mut self.selector
    }

    /// Lets peers use these bytes in place, and gives the window's id. All ranks call it together, and all get
    /// `None` if ranks are on several machines, or in several processes and some rank's bytes are not in one [`HostMemory`].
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
        let choice = selector.choose(signature).ok_or_else(|| unserved(signature))?;
        if exchanges.learn(signature, choice, segment) {
            // SAFETY: the caller vouches for the buffers.
            return unsafe { exchanges.run(call, rounds) };
        }
        let direct = choice.direct_for(call.in_place).filter(|_| is_within_reach || choice.fetches);
        let reduction = reduction(signature, rounds.waiter.session.ranks());
        let _mode = DefaultFloatMode::enter(reduction);
        let network = rounds.waiter.network.clone();
        let execution = Execution {
            segment,
            network: network.as_deref(),
            program: &choice.staged.program,
            geometry: &choice.staged.geometry,
            staging: Staging::new(segment.area(Ring::Short), signature.collective, &choice.staged),
            reduction,
            streams: streams(call, *streaming_bytes),
            claims: call.input_bytes.max(call.output_bytes) >= *streaming_bytes && streams_poorly(),
            fetcher: fetcher.as_ref().filter(|_| choice.fetches),
        };
        let (buffers, ring) = ([call.input, call.output], execution.staging.ring);
        workspace.buffers[segment.place] = buffers;
        // SAFETY: the caller vouches for the scalar.
        rounds.begin_call(signature, unsafe { scalar(call) }, direct.map(|_| buffers));
        rounds.begin_round(ring)?;

        if let Some(chosen) = direct {
            // A direct program has no slots to outgrow, and the host counts bytes in 64 bits, so it needs no chunks.
            let (program, geometry) =
                (&*chosen.program, &Geometry { chunk: chosen.geometry.span, ..chosen.geometry });
            let mapped_by = (!choice.fetches).then_some(&*windows);
            let outcome = gather_buffers(rounds, peers, mapped_by, workspace).and_then(|all_offered| {
                if all_offered {
                    // SAFETY: every rank has offered its buffers for this very call.
                    unsafe {
                        Round::new(&Execution { program, geometry, ..execution }, rounds, workspace, 0).run()
                    }?;
                }
                Ok(all_offered)
            });
            let outcome = outcome.map_err(|error| rounds.waiter.session.fail(error));
            if outcome.inspect_err(|_| visits::end(rounds))? {
                return Ok(());
            }
        }
        let (geometry, mut offset) = (&choice.staged.geometry, 0);
        loop {
            // SAFETY: a staged program names only this rank's buffers, which the caller vouches for.
            unsafe { Round::new(&execution, rounds, workspace, offset).run() }?;
            offset += geometry.chunk;
            if offset >= geometry.span.min(geometry.stride).min(geometry.total) {
                return Ok(());
            }
            rounds.waiter.session.abort_flag().check()?;
            rounds.begin_round(ring)?;
        }
    }
}

/// Learns where the peers' buffers are, and says whether all are on offer.
fn gather_buffers(
    rounds: &mut Rounds,
    peers: &[usize],
    mapped_by: Option<&Windows>,
    workspace: &mut Workspace,
) -> Result<bool> {
    rounds.wait_for_all(peers, 0)?;
    for &peer in peers {
        let Some(buffers) = rounds.header(peer).buffers() else { return Ok(false) };
        workspace.buffers[peer] =
            buffers.map(|address| mapped_by.map_or(address, |windows| windows.locate(peer, address)));
    }
    Ok(true)
}

/// Has the watcher compare signatures too, since ranks that only send never wait for each other.
fn watch_signatures(session: &Arc<Session>, segment: &Arc<Segment>) {
    if segment.places < session.ranks() {
        return session.compare_calls(Signature::describe);
    }
    // Were the watcher to hold the session, a rank could be seen to leave only after its drop had returned.
    let names: Vec<_> = (0..session.ranks()).map(|rank| session.describe(rank)).collect();
    let (abort_flag, segment) = (session.abort_flag().clone(), Arc::downgrade(segment));
    session.on_tick(Box::new(move || {
        if let Some(segment) = segment.upgrade().filter(|_| !abort_flag.is_raised())
            && let Some(mismatch) = Mismatch::find(&segment)
        {
            abort_flag.raise(mismatch.error(|rank| names[rank].clone()));
        }
    }));
}

#[cfg(test)]
mod tests {
    use unisono_bootstrap::{Join, UniqueId};
    use unisono_numeric::DType;
    use unisono_plan::Collective;

    use super::*;
    use crate::segment::header::Notice;

    fn broadcast(executor: &mut Executor, plan: &str, value: u32) {
        let is_root = executor.segment.place == 0;
        let mut data = [if is_root { value } else { 0 }; 50];
        let (collective, variant) = (Collective::Broadcast, plan.parse().ok());
        let call = Call {
            signature: Signature { variant, ..Signature::new(collective, 50, DType::U32) },
            input: data.as_mut_ptr() as u64,
            input_bytes: if is_root { 200 } else { 0 },
            output: data.as_mut_ptr() as u64,
            output_bytes: 200,
            in_place: true,
            scalar: 0,
            scalar_is_address: false,
            norm: None,
        };
        // The receiver is then already looking at the slot when the root starts.
        std::thread::sleep(std::time::Duration::from_micros(if is_root { 300 } else { 0 }));
        // SAFETY: the buffer is as long as the call says.
        unsafe { executor.run(&[call], &[]) }.unwrap();
        assert_eq!(data, [value; 50], "{plan}");
    }

    #[test]
    fn a_peer_that_stalls_as_it_posts_its_first_header_has_its_call_named() {
        let (id, collective) = (UniqueId::new().unwrap(), Collective::Barrier);
        let barrier = Signature::new(collective, 0, DType::F32);
        let odd = Signature { collective: Collective::AllReduce, dtype: DType::I64, ..barrier };
        let rank = |rank| {
            let session = Arc::new(Session::join(Join::new(id, rank, 2)).unwrap());
            let mut rounds = Executor::new(session.clone(), Policy::default()).unwrap().rounds;
            if rank == 1 {
                let (notice, round) =
                    (Notice { call: 1, signature: odd.to_words(), ..Notice::default() }, rounds.round() + 1);
                rounds.segment().header(1, round).post(round, &notice);
            }
            session.all_gather("posted", &()).unwrap();
            if rank == 0 {
                rounds.begin_call(&barrier, 0, None);
                rounds.begin_round(Ring::Simple).unwrap();
                let error = rounds.wait_for(1, 0).unwrap_err().to_string();
                assert!(
                    error.contains(&format!("called {odd}")) && error.contains("called barrier"),
                    "{error}"
                );
            }
        };
        std::thread::scope(|scope| _ = [0, 1].map(|number| scope.spawn(move || rank(number))));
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
