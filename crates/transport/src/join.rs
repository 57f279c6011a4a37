//! The rendezvous: from an id to a session, or to the same error on every rank.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use crate::board::Board;
use crate::door::{Door, Visit};
use crate::link::LinkKind;
use crate::patience::{self, GLANCE, SlowWait};
use crate::seat::{Member, Occupant};
use crate::terms::Terms;
use crate::watcher::Watcher;
use crate::{Alarm, Error, ErrorKind, MAX_RANKS, Result, Session, UniqueId};

/// How long after a failed join the door stays open for ranks that have not heard of it.
const GRACE: Duration = Duration::from_secs(1);

/// How long an aborted rank goes on looking for the board, so that the others need not wait for it.
const PARTING: Duration = Duration::from_millis(400);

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
    pub terms: Vec<(&'static str, String)>,
    /// How long to wait for a late rank, in the join and afterwards. `None` is for ever.
    pub timeout: Option<Duration>,
    /// Ends the join when raised, and becomes the session's alarm.
    pub alarm: Alarm,
    /// What matters only to ranks on several machines.
    pub network: Network,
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
    /// Blocks until all ranks have joined. An error also raises the alarm.
    ///
    /// After a failure one rank may stay for up to a second, to tell the ranks that are still on their way.
    pub fn join(join: Join) -> Result<Self> {
        Arrival::new(&join).and_then(Arrival::run).inspect_err(|error| join.alarm.raise(error.clone()))
    }
}

impl Join {
    /// A request without terms, a timeout or network settings, and with an alarm of its own.
    pub fn new(id: UniqueId, rank: usize, ranks: usize) -> Self {
        Self {
            id,
            rank,
            ranks,
            terms: vec![],
            timeout: None,
            alarm: Alarm::new(),
            network: Network::default(),
        }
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
    began: Instant,
    watcher: Arc<Watcher>,
    /// Held by the hub.
    door: Option<Door>,
    occupant: Option<Occupant>,
}

impl<'a> Arrival<'a> {
    fn new(join: &'a Join) -> Result<Self> {
        let member = Member::this_process();
        let who = member.describe(join.rank);
        if !join.id.is_from_this_machine() {
            let message = format!(
                "{who} was given a unique id from another machine, or from before a restart; all ranks must run \
                 on the machine that made the id"
            );
            return Err(Error::new(ErrorKind::InvalidUsage, message).blaming(join.rank));
        }
        let terms = Terms::new(join, who);
        let watcher = Watcher::get().inspect_err(|error| tell_next_hub(join, &terms, error))?;
        Ok(Self { join, member, terms, began: Instant::now(), watcher, door: None, occupant: None })
    }

    fn run(mut self) -> Result<Session> {
        let (visit, board) = self.find_board()?;
        // Only the frozen part of another version's board may be touched, so there is no lingering.
        let hub = Terms::posted(&board);
        if let Some(hub) = &hub {
            self.terms.compare_version(hub).inspect_err(|error| self.report(&board, error))?;
        }
        let seated = self.sit(&board, hub);
        drop(visit);
        let weak = Arc::downgrade(&board);
        self.join.alarm.on_raise(Box::new(move || _ = weak.upgrade().inspect(|board| board.ring())));
        match seated.and_then(|()| self.await_the_others(&board)) {
            Ok(()) => Ok(Session::new(self.join, board, self.occupant.expect("`sit` has succeeded"))),
            Err(error) => {
                self.report(&board, &error);
                self.linger(board);
                Err(error)
            }
        }
    }

    /// Fetches the board from the hub, or becomes the hub.
    fn find_board(&mut self) -> Result<(Option<Visit>, Arc<Board>)> {
        let Join { id, rank, timeout, .. } = *self.join;
        let (began, mut warned, mut parting) = (self.began, false, None);
        let mut go_on = || {
            if self.join.alarm.is_raised() && parting.get_or_insert_with(Instant::now).elapsed() > PARTING {
                return self.join.alarm.check();
            }
            let wait = SlowWait { rank, what: &"initialisation", waited: began.elapsed(), timeout };
            wait.judge(
                || "an answer from the first rank to arrive".into(),
                || !std::mem::replace(&mut warned, true),
            )
        };
        let mut pause = Duration::from_micros(50);
        loop {
            match Visit::knock(&id, &self.terms, &mut go_on)? {
                Some((visit, board)) if !self.is_retrying(&board) => return Ok((Some(visit), board)),
                Some(_) => {}
                None => {
                    if let Some(door) = Door::open(id)? {
                        return self.host(door).map(|board| (None, board));
                    }
                }
            }
            go_on()?;
            std::thread::sleep(pause);
            pause = GLANCE.min(pause * 2);
        }
    }

    fn host(&mut self, mut door: Door) -> Result<Arc<Board>> {
        let board = Board::create().and_then(|board| door.reserve_a_descriptor().map(|()| board));
        // Without a board the door closes here, so that another rank can open it.
        self.door = board.is_ok().then_some(door);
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
        let agreed = self.join.alarm.check().and(agreed).inspect_err(|error| self.report(board, error));
        self.occupant = Occupant::sit(board, rank, &self.member, &self.watcher);
        agreed?;
        if self.occupant.is_some() {
            return Ok(());
        }
        let (first, second) = (board.describe(rank), &self.terms.who);
        let message =
            format!("rank {rank} was given twice, to {first} and to {second}; give each its own number");
        Err(board.reported().unwrap_or_else(|| Error::new(ErrorKind::InvalidUsage, message).blaming(rank)))
    }

    fn await_the_others(&mut self, board: &Board) -> Result<()> {
        let Join { rank, ranks, timeout, .. } = *self.join;
        loop {
            let rings = board.rings();
            let missing = unseated(board, ranks);
            let failure = board.failure(ranks);
            if board.started.load(Acquire) != 0 {
                return Ok(());
            }
            self.join.alarm.check()?;
            failure.map_or(Ok(()), Err)?;
            // The door closes first, so that a rank that joins again under this id finds a new board.
            if missing.is_empty() && self.door.take().is_some() {
                board.started.store(1, Release);
                board.ring();
                return Ok(());
            }
            let whom = || match &missing[..] {
                [] => Terms::posted(board).map_or_else(String::new, |hub| hub.who),
                _ => format!("{} to join", patience::list(&missing, |rank| format!("rank {rank}"))),
            };
            SlowWait { rank, what: &"initialisation", waited: self.began.elapsed(), timeout }
                .judge(whom, || board.warned.fetch_max(1, Relaxed) == 0)
                .map_err(|error| missing.first().map_or(error.clone(), |&late| error.blaming(late)))?;
            match &mut self.door {
                Some(door) => door.serve(board, GLANCE)?,
                None => board.sleep(rings, patience::nap(ranks)),
            }
        }
    }

    fn report(&self, board: &Board, error: &Error) {
        board.report(self.join.rank, &self.terms.who, error);
    }

    /// Keeps the failed board on offer until all ranks have seen it or the grace is over.
    fn linger(self, board: Arc<Board>) {
        let Self { join, watcher, door, occupant, .. } = self;
        drop(occupant);
        let deadline = Instant::now() + GRACE;
        let is_needed = move |board: &Board| {
            let expected = board.expected.load(Relaxed) as usize;
            Instant::now() < deadline && (expected == 0 || !unseated(board, expected).is_empty())
        };
        // If the hub has died, a survivor takes its place.
        let hub_died = || board.seats.iter().any(|seat| seat.has_died());
        let take_over = || (is_needed(&board) && hub_died()).then(|| Door::open(join.id).ok()?)?;
        let Some(mut door) = door.or_else(take_over) else { return };
        let mut serve = move |patience| is_needed(&board) && door.serve(&board, patience).is_ok();
        // Waiting here keeps the process, and with it the door, alive. An abort may not wait.
        while !join.alarm.is_raised() {
            if !serve(GLANCE) {
                return;
            }
        }
        let keep_running = watcher.clone();
        watcher.add(move || {
            let _ = &keep_running;
            serve(Duration::ZERO)
        });
    }
}

/// For a rank that has no board of its own on which to report `error`.
fn tell_next_hub(join: &Join, terms: &Terms, error: &Error) {
    let deadline = Instant::now() + GRACE;
    let go_on = || if Instant::now() < deadline { join.alarm.check() } else { Err(error.clone()) };
    while join.ranks > 1 && go_on().is_ok() {
        match Visit::knock(&join.id, terms, go_on) {
            Ok(Some((_, board))) => return board.report(join.rank, &terms.who, error),
            Ok(None) => std::thread::sleep(GLANCE),
            Err(_) => return,
        }
    }
}

fn unseated(board: &Board, ranks: usize) -> Vec<usize> {
    (0..ranks.min(MAX_RANKS)).filter(|&rank| !board.seats[rank].was_taken()).collect()
}
