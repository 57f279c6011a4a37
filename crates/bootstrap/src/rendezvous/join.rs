//! The rendezvous: from an id to a session, or to the same error on every rank.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use super::client::Envoy;
use crate::LinkKind;
use crate::health::mesh::Mesh;
use crate::health::timeout::{self, GLANCE, SlowWait};
use crate::health::watcher::Watcher;
use crate::rendezvous::configuration::Terms;
use crate::rendezvous::local_socket::{Door, Visit};
use crate::session::entry::{Member, Occupant};
use crate::session::segment::{self, Board};
use crate::tcp::{Listener, Service, Site, check_interfaces};
use crate::{
    AbortFlag, Error, ErrorKind, Interface, MAX_RANKS, Result, Session, Stopwatch, UniqueId, claim, warn,
};

/// How long after a failed join the door stays open for ranks that have not heard of it.
pub(crate) const GRACE: Duration = Duration::from_secs(1);

/// How long a rank that has failed goes on looking for the board or the root, so that the others need not wait for it.
pub(crate) const PARTING: Duration = Duration::from_millis(400);

/// When a join that knows why ranks may be unable to come says so. They may only be late, so it is no error.
const EXPLAIN_AFTER: Duration = Duration::from_secs(5);

/// What a rank brings to [`Session::join`].
#[derive(Clone, Debug)]
pub struct Join {
    /// The same on every rank.
    pub id: UniqueId,
    /// This rank's number, below `ranks`.
    pub rank: usize,
    /// How many ranks there are, from 1 to [`MAX_RANKS`].
    pub ranks: usize,
    /// Named values that must be the same on every rank.
    pub settings: Vec<(&'static str, String)>,
    /// How long to wait for a late rank, in the join and afterwards. `None` is for ever.
    pub timeout: Option<Duration>,
    /// Ends the join when raised, and becomes the session's abort flag.
    pub abort_flag: AbortFlag,
    /// What matters only to ranks on several machines.
    pub network: Network,
    /// Who makes the calls.
    pub interface: Interface,
}

/// A rank's settings for a session that spans machines.
#[derive(Clone, Debug, Default)]
pub struct Network {
    /// Ranks with different values take themselves to be on different machines.
    pub host: Option<String>,
    /// The link to open. It must be the same on every rank.
    pub link: LinkKind,
}

impl Session {
    /// Blocks until all ranks have joined. An error also raises the abort flag.
    ///
    /// After a failure one rank may stay for up to a second, to tell the ranks that are still on their way.
    pub fn join(join: Join) -> Result<Self> {
        let join = Join { id: join.id.with_current_key(), ..join };
        Arrival::new(&join).and_then(Arrival::run).inspect_err(|error| join.abort_flag.raise(error.clone()))
    }
}

impl Join {
    /// A request without settings, a timeout or network settings, and with an abort flag of its own.
    pub fn new(id: UniqueId, rank: usize, ranks: usize) -> Self {
        Self {
            id,
            rank,
            ranks,
            settings: vec![],
            timeout: None,
            abort_flag: AbortFlag::new(),
            network: Network::default(),
            interface: Interface::Native,
        }
    }

    /// The same for ranks that may share a board, if they can reach each other's door.
    pub(crate) fn door_name(&self) -> [u8; 32] {
        self.id.digest("unisono door name", self.network.host.as_deref().unwrap_or_default().as_bytes())
    }

    fn check_numbers(&self) -> Result<()> {
        let Self { rank, ranks, .. } = *self;
        let message = if !(1..=MAX_RANKS).contains(&ranks) {
            format!("rank {rank} gave a rank count of {ranks}; it must be from 1 to {MAX_RANKS}")
        } else if rank >= ranks {
            format!("rank {rank} is out of range; with {ranks} ranks it must be from 0 to {}", ranks - 1)
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorKind::InvalidArgument, message).blaming(rank))
    }
}

/// One rank on its way in.
struct Arrival<'a> {
    join: &'a Join,
    member: Member,
    terms: Terms,
    began: Stopwatch,
    watcher: Arc<Watcher>,
    /// Held by the hub.
    door: Option<Door>,
    /// Held by the hub, if the id can span machines.
    envoy: Option<Envoy>,
    occupant: Option<Occupant>,
    /// Made once another machine has been heard of.
    mesh: Option<Arc<Mesh>>,
    /// Held by rank 0 of a stated id.
    stated_root: Option<Result<Arc<Service>>>,
}

impl<'a> Arrival<'a> {
    fn new(join: &'a Join) -> Result<Self> {
        let member = Member::this_process();
        let who = member.describe(join.rank);
        // Finding the site takes a descriptor the first time, so it comes before any is held.
        let (root, here) = (join.id.root(), Site::here());
        if root.port == 0 && root.site != here {
            let message = format!(
                "{who} was given a unique id from another machine that holds no network address; make the id on a \
                 machine that can open a TCP port, or run all ranks there"
            );
            return Err(Error::new(ErrorKind::InvalidUsage, message).blaming(join.rank));
        }
        let stated_root = offer_stated_root(join);
        let terms = Terms::new(join, who);
        let watcher = Watcher::get().inspect_err(|error| tell_next_hub(join, &terms, error))?;
        Ok(Self {
            join,
            member,
            terms,
            began: Stopwatch::start(),
            watcher,
            door: None,
            envoy: None,
            occupant: None,
            mesh: None,
            stated_root,
        })
    }

    fn run(mut self) -> Result<Session> {
        let (visit, board) = self.find_board()?;
        // Only the frozen part of another version's board may be touched, so there is no lingering.
        let hub = Terms::posted(&board);
        if let Some(hub) = &hub {
            self.terms.compare_version(hub).inspect_err(|error| self.report(&board, error))?;
        }
        let seated = self.sit(&board, hub).and_then(|()| self.open_port(&board));
        drop(visit);
        let weak = Arc::downgrade(&board);
        self.join.abort_flag.on_raise(Box::new(move || _ = weak.upgrade().inspect(|board| board.ring())));
        match seated.and_then(|()| self.await_the_others(&board)) {
            Ok(()) => {
                let occupant = self.occupant.expect("`sit` has succeeded");
                let session = Session::new(self.join, board, occupant, self.mesh);
                // Until the mesh stands, failures still travel by way of the envoy.
                session.call_neighbours().map(|()| session)
            }
            Err(error) => {
                self.report(&board, &error);
                let is_starved = error.kind() == ErrorKind::System;
                if self.envoy.take_if(|envoy| is_starved && envoy.is_stranded()).is_some() {
                    self.door.iter_mut().for_each(Door::give_up_the_reserve);
                    Envoy::stand_in(self.join, &self.terms, &error);
                }
                self.linger(board);
                Err(error)
            }
        }
    }

    /// Fetches the board from the hub, or becomes the hub.
    fn find_board(&mut self) -> Result<(Option<Visit>, Arc<Board>)> {
        let Join { rank, timeout, .. } = *self.join;
        let (began, mut warned, mut parting) = (self.began, false, None);
        let mut go_on = |hub: u32| {
            if self.join.abort_flag.is_raised()
                && parting.get_or_insert_with(Instant::now).elapsed() > PARTING
            {
                return self.join.abort_flag.check();
            }
            let wait = SlowWait { rank, what: &"initialisation", waited: began.elapsed(), timeout };
            // A hub that has not answered has not told its rank, but the kernel knows its process.
            let process = if hub == 0 { String::new() } else { format!(", pid {hub}") };
            wait.judge(
                || format!("an answer from the first rank to arrive ({}{process})", self.member.host),
                || !std::mem::replace(&mut warned, true),
            )
        };
        let mut pause = Duration::from_micros(50);
        loop {
            match Visit::knock(self.join, &self.terms, &mut go_on)? {
                Some((visit, board)) if !self.is_retrying(&board) => return Ok((Some(visit), board)),
                Some(_) => {}
                None => {
                    if let Some(door) = Door::open(self.join)? {
                        return self.host(door).map(|board| (None, board));
                    }
                }
            }
            go_on(0)?;
            std::thread::sleep(pause);
            pause = GLANCE.min(pause * 2);
        }
    }

    fn host(&mut self, mut door: Door) -> Result<Arc<Board>> {
        let board = Board::create().and_then(|board| door.reserve_a_descriptor().map(|()| board));
        // Without a board the door closes here, so that another rank can open it.
        self.door = board.is_ok().then_some(door);
        self.envoy = board.as_ref().ok().and_then(|board| Envoy::new(self.join, &self.terms, board));
        if let (Ok(board), Some(obstacle)) = (&board, obstacle(self.join)) {
            board.trouble.write(format!("\n  {obstacle}").as_bytes());
        }
        board.inspect_err(|error| tell_next_hub(self.join, &self.terms, error))
    }

    /// Whether `board` belongs to a failed join that this rank has already come out of.
    fn is_retrying(&self, board: &Board) -> bool {
        let (Some(failure), Some(seat)) = (board.reported(), board.seats.get(self.join.rank)) else {
            return false;
        };
        // After invalid usage, another thread with this rank's number is more likely one more duplicate.
        match failure.kind() {
            ErrorKind::InvalidUsage => seat.was_taken_by_this_thread(),
            _ => seat.was_taken_by_this_process(),
        }
    }

    fn sit(&mut self, board: &Arc<Board>, hub: Option<Terms>) -> Result<()> {
        let Join { rank, ranks, .. } = *self.join;
        let agreed = self.join.check_numbers().and_then(|()| {
            board.expected.fetch_max(ranks as u32, Relaxed);
            match hub {
                _ if self.join.id.is_contested() => Err(claim::conflict(rank, &self.terms.who)),
                Some(hub) => self.terms.compare_entries(&hub),
                None if self.door.is_some() => self.terms.post(board),
                // The hub failed before it could post its terms, and has reported why.
                None => Ok(()),
            }
        });
        // An earlier failure is the better explanation of a disagreement with the hub.
        let agreed = agreed.map_err(|error| match error.kind() {
            ErrorKind::InvalidUsage => board.reported().unwrap_or(error),
            _ => error,
        });
        // The report comes before the seat, or the hub could count this rank and start. The seat is taken even
        // so, to show that this rank need not be waited for.
        let agreed = self.join.abort_flag.check().and(agreed).inspect_err(|error| self.report(board, error));
        self.occupant = Occupant::sit(board, rank, &self.member, &self.watcher);
        agreed?;
        if self.occupant.is_some() {
            return Ok(());
        }
        Err(board
            .reported()
            .unwrap_or_else(|| segment::duplicate(rank, &board.describe(rank), &self.terms.who)))
    }

    /// Lets other machines call this rank, if there are any.
    fn open_port(&mut self, board: &Arc<Board>) -> Result<()> {
        if let Some(Err(_)) = self.stated_root {
            self.stated_root = offer_stated_root(self.join);
        }
        if self.mesh.is_none() && board.spans_machines() {
            check_interfaces().map_err(|error| error.blaming(self.join.rank))?;
            let mesh = self.mesh.insert(Mesh::new(self.join.id, board, self.join.rank)?);
            board.seats[self.join.rank].post_address(&mesh.listener.address);
        }
        Ok(())
    }

    fn await_the_others(&mut self, board: &Arc<Board>) -> Result<()> {
        let Join { rank, ranks, timeout, .. } = *self.join;
        let mut has_explained = false;
        loop {
            let rings = board.rings();
            self.open_port(board)?;
            let patience = self.envoy.as_mut().map_or(Ok(GLANCE), Envoy::sync)?;
            let missing = unseated(board, ranks);
            let failure = board.failure(ranks);
            if board.started.load(Acquire) != 0 {
                return Ok(());
            }
            self.join.abort_flag.check()?;
            failure.map_or(Ok(()), Err)?;
            Listener::check(self.began.elapsed())?;
            // The door closes first, so that a rank that joins again under this id finds a new board.
            let is_complete = missing.is_empty() && self.envoy.as_ref().is_none_or(Envoy::has_sent_seats);
            if is_complete && self.door.take().is_some() {
                if !board.spans_machines() {
                    self.join.id.notify_maker(false);
                }
                board.started.store(1, Release);
                board.ring();
                return Ok(());
            }
            let whom = || match &missing[..] {
                [] => Terms::posted(board).map_or_else(String::new, |hub| hub.who),
                _ => format!("{} to join", timeout::list(&missing, |rank| format!("rank {rank}"))),
            };
            if !has_explained && self.began.elapsed() > EXPLAIN_AFTER {
                let (trouble, speaks) =
                    (self.trouble(board), self.door.is_some() || self.stated_root.is_some());
                if speaks && !trouble.is_empty() {
                    warn!("rank {rank} is waiting for {}{trouble}", whom());
                    has_explained = true;
                }
            }
            SlowWait { rank, what: &"initialisation", waited: self.began.elapsed(), timeout }
                .judge_and_explain(whom, |_| self.trouble(board), || board.warned.fetch_max(1, Relaxed) == 0)
                .map_err(|error| missing.first().map_or(error.clone(), |&late| error.blaming(late)))?;
            match &mut self.door {
                Some(door) => serve(door, self.envoy.as_ref(), board, patience)?,
                None => board.sleep(rings, timeout::nap(ranks)),
            }
        }
    }

    /// Why other machines may be missing, as lines for the end of a message.
    fn trouble(&self, board: &Board) -> String {
        match &self.stated_root {
            Some(Err(error)) => format!("\n  only ranks on this machine can join: {}", error.message()),
            _ => board.trouble.read(),
        }
    }

    fn report(&self, board: &Board, error: &Error) {
        board.report(self.join.rank, &self.terms.who, error);
    }

    /// Keeps the failed board on offer until all ranks have seen it or the grace is over.
    fn linger(self, board: Arc<Board>) {
        let Self { join, watcher, door, mut envoy, occupant, mesh, .. } = self;
        drop((occupant, mesh));
        let began = Instant::now();
        let is_needed = move |board: &Board| {
            let expected = board.expected_ranks();
            began.elapsed() < GRACE && (expected == 0 || !unseated(board, expected).is_empty())
        };
        // If the hub has died, a survivor takes its place.
        let hub_died = || board.seats.iter().any(|seat| seat.has_died());
        let take_over = || (is_needed(&board) && hub_died()).then(|| Door::open(join).ok()?)?;
        let Some(mut door) = door.or_else(take_over) else { return };
        // Says whether the other machines are yet to be told, unless the lingering is over.
        let mut serve = move |patience: Duration| {
            let tells_others = is_needed(&board) || board.spans_machines();
            envoy.take_if(|envoy| !tells_others || envoy.sync().is_err());
            let is_under_way = envoy.as_ref().is_some_and(Envoy::is_under_way) && began.elapsed() < PARTING;
            ((is_needed(&board) || is_under_way)
                && serve(&mut door, envoy.as_ref(), &board, patience).is_ok())
            .then_some(is_under_way)
        };
        // Waiting here keeps the process, and with it the door, alive. An abort may not wait for more ranks.
        loop {
            let is_aborted = join.abort_flag.is_raised();
            match serve(if is_aborted { Duration::from_millis(1) } else { GLANCE }) {
                None => return,
                Some(false) if is_aborted => break,
                Some(_) => {}
            }
        }
        let keep_running = watcher.clone();
        watcher.add(move || {
            let _ = &keep_running;
            serve(Duration::ZERO).is_some()
        });
    }
}

/// A failure is not final: the ranks of one machine do without the port, and it may become free.
fn offer_stated_root(join: &Join) -> Option<Result<Arc<Service>>> {
    (join.id.is_stated() && join.rank == 0 && join.ranks > 1)
        .then(|| Listener::get_for_good()?.offer_stated_root(&join.id))
}

/// What keeps ranks on other machines from coming, if that is known from the start.
fn obstacle(join: &Join) -> Option<String> {
    let root = join.id.root();
    if join.id.is_assumed_local() {
        Some(
            "all ranks are taken to be on this machine and in one batch job, with the same MASTER_ADDR, MASTER_PORT \
             and UNISONO_SECRET; for several machines, set MASTER_ADDR to rank 0's"
                .into(),
        )
    } else if root.port == 0 && join.network.host.is_some() {
        Some("the id holds no network address, so all ranks need the same UNISONO_HOST_ID".into())
    } else if join.id.may_span() && root.ips.is_empty() {
        check_interfaces().err().map(|error| error.message().to_owned())
    } else {
        None
    }
}

fn serve(door: &mut Door, envoy: Option<&Envoy>, board: &Board, patience: Duration) -> Result<()> {
    door.serve(board, envoy.and_then(Envoy::bell).map(AsFd::as_fd), patience.min(GLANCE))
}

/// For a rank that has no board of its own on which to report `error`.
fn tell_next_hub(join: &Join, terms: &Terms, error: &Error) {
    Envoy::stand_in(join, terms, error);
    let deadline = Instant::now() + GRACE;
    let go_on = || if Instant::now() < deadline { join.abort_flag.check() } else { Err(error.clone()) };
    while join.ranks > 1 && go_on().is_ok() {
        match Visit::knock(join, terms, |_| go_on()) {
            Ok(Some((_, board))) => return board.report(join.rank, &terms.who, error),
            Ok(None) => std::thread::sleep(GLANCE),
            Err(_) => return,
        }
    }
}

fn unseated(board: &Board, ranks: usize) -> Vec<usize> {
    (0..ranks.min(MAX_RANKS)).filter(|&rank| !board.seats[rank].was_taken()).collect()
}
