//! The envoy: a hub's line to the root, which keeps its machine's board in step with the others during a join.

use std::collections::HashSet;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use rustix::io::Errno;

use super::root::{News, Word};
use crate::health::timeout::GLANCE;
use crate::rendezvous::configuration::Terms;
use crate::rendezvous::join::PARTING;
use crate::session::segment::{self, Board, Failure};
use crate::tcp::connection::{Line, encode};
use crate::tcp::socket::SHORTAGE_PATIENCE;
use crate::tcp::{Caller, Dial, Dialled, EventFd, Reactor};
use crate::{Error, ErrorKind, Join, MAX_RANKS, Result, UniqueId, lock};

/// Where all ranks may well be on this machine, the hub waits this long for them before it tries the network.
const HEAD_START: Duration = Duration::from_millis(25);

pub(crate) struct Envoy {
    id: UniqueId,
    /// What it says first.
    entry: Vec<u8>,
    terms: Terms,
    ranks: usize,
    board: Arc<Board>,
    /// Whether the join cannot succeed without the root.
    is_needed: bool,
    began: Instant,
    sets_out: Instant,
    journey: Option<Journey>,
}

struct Journey {
    line: Arc<Line>,
    ear: Arc<Ear>,
    /// The ranks whose seats the root has been sent.
    sent: HashSet<usize>,
    has_sent_failure: bool,
    _dial: Dial,
    _reactor: Arc<Reactor>,
}

/// The part that the reactor uses.
struct Ear {
    id: UniqueId,
    board: Arc<Board>,
    terms: Terms,
    ranks: usize,
    bell: EventFd,
    /// The root's process, once there is company.
    root: Mutex<Option<(String, u32, u128)>>,
    unreachable: Mutex<Option<Error>>,
}

impl Envoy {
    /// `None` if the id leads to no root.
    pub fn new(join: &Join, terms: &Terms, board: &Arc<Board>) -> Option<Self> {
        let is_needed = join.id.root().is_elsewhere();
        let is_expected = is_needed || join.network.host.is_some();
        has_root(join).then(|| Self {
            id: join.id,
            entry: entry(join, terms),
            terms: terms.clone(),
            ranks: join.ranks,
            board: board.clone(),
            is_needed,
            began: Instant::now(),
            sets_out: Instant::now() + if is_expected { Duration::ZERO } else { HEAD_START },
            journey: None,
        })
    }

    /// Tells the root what is new on the board. Gives how soon to call again, unless the [bell](Self::bell) rings.
    pub fn sync(&mut self) -> Result<Duration> {
        let failure = self.board.failure(self.ranks);
        let rest = self.sets_out.saturating_duration_since(Instant::now());
        if self.journey.is_none() && !rest.is_zero() && failure.is_none() {
            return Ok(rest);
        }
        let outcome = match self.journey {
            Some(_) => self.report(),
            None => self.set_out().and_then(|()| self.report()),
        };
        outcome.or_else(|error| {
            (self.journey, self.sets_out) = (None, Instant::now() + GLANCE);
            // Even where the root is here, missing ranks may be elsewhere, so only a brief shortage is borne.
            let is_starved = error.kind() == ErrorKind::System && self.began.elapsed() >= SHORTAGE_PATIENCE;
            if error.kind() == ErrorKind::Remote && self.id.root().site == crate::tcp::Site::here() {
                self.board.trouble.write(
                    b"\n  the process that made the unique id does not answer; if it was a rank, its own output may say why",
                );
            }
            let has_wrong_key = error.kind() == ErrorKind::InvalidUsage;
            let may_be_early = error.kind() == ErrorKind::Remote && self.id.may_find_port_closed();
            if self.is_needed && !may_be_early || is_starved || has_wrong_key {
                Err(error)
            } else {
                Ok(GLANCE)
            }
        })
    }

    /// Tells the root of a failure that no envoy can carry. That takes one descriptor, and no thread or board.
    pub fn stand_in(join: &Join, terms: &Terms, error: &Error) {
        let deadline = Instant::now() + PARTING;
        let dial = || Dial::until(deadline, &join.id.root(), join.id.root_pass());
        let Some(socket) = has_root(join).then(dial).flatten() else { return };
        let failure = Word::Failure(Failure::of(join.rank, &terms.who, error));
        let words = [entry(join, terms), encode(&failure), encode(&Word::Done)].concat();
        let mut unsent = &words[..];
        // The root hangs up once it has heard all.
        while let (Ok(sent), Ok(_)) = (socket.write(unsent), socket.read(&mut [0; 4096]))
            && Instant::now() < deadline
        {
            unsent = &unsent[sent..];
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    /// Whether it has yet to reach the root.
    pub fn is_stranded(&self) -> bool {
        self.journey.as_ref().is_none_or(|journey| !journey.line.is_open())
    }

    pub fn bell(&self) -> Option<&EventFd> {
        self.journey.as_ref().map(|journey| &journey.ear.bell)
    }

    /// Whether the other machines have been sent all that they need of this one's seats.
    pub fn has_sent_seats(&self) -> bool {
        let is_sent = |rank| self.journey.as_ref().is_some_and(|journey| journey.sent.contains(&rank));
        !self.board.spans_machines()
            || (0..self.ranks).all(|rank| is_sent(rank) || !self.board.seats[rank].is_on(self.board.key()))
    }

    /// Whether the root still lacks something that it could be told.
    pub fn is_under_way(&self) -> bool {
        self.journey.as_ref().is_some_and(|journey| !journey.line.is_delivered())
    }

    fn set_out(&mut self) -> Result<()> {
        self.id.notify_maker(true);
        let (reactor, root) = (Reactor::get()?, self.id.root());
        let (board, terms, ranks) = (self.board.clone(), self.terms.clone(), self.ranks);
        let (met, unreachable) = Default::default();
        let ear =
            Arc::new(Ear { id: self.id, board, terms, ranks, bell: EventFd::new()?, root: met, unreachable });
        let line = Line::new(&reactor.handle);
        line.send_encoded(&self.entry);
        if root.site != crate::tcp::Site::here() {
            self.board
                .trouble
                .write(format!("\n  there is no answer from the meeting point, {root}").as_bytes());
        }
        let (weak_ear, weak_line) = (Arc::downgrade(&ear), Arc::downgrade(&line));
        let done = move |dialled| _ = weak_ear.upgrade().inspect(|ear| ear.arrive(dialled, &weak_line));
        let dial = Dial::start(&reactor.handle, &root, self.id.root_pass(), Caller::default(), done);
        let sent = HashSet::new();
        self.journey =
            Some(Journey { line, ear, sent, has_sent_failure: false, _dial: dial, _reactor: reactor });
        Ok(())
    }

    fn report(&mut self) -> Result<Duration> {
        let (journey, board) = (self.journey.as_mut().expect("it has set out"), &self.board);
        journey.ear.bell.silence();
        lock(&journey.ear.unreachable).take().map_or(Ok(()), Err)?;
        let is_news = |&rank: &usize| board.seats[rank].is_on(board.key()) && !journey.sent.contains(&rank);
        let cards = (0..board.expected_ranks().max(self.ranks).min(MAX_RANKS)).filter(is_news);
        let cards: Vec<_> = cards.filter_map(|rank| board.seats[rank].card(rank)).collect();
        // A rank reports before it sits, so no seat gets ahead of the failure that goes with it.
        let failure = board.failure(self.ranks);
        if let Some(failure) = failure.as_ref().filter(|_| !journey.has_sent_failure) {
            journey.line.send(&Word::Failure(failure.into()));
            journey.has_sent_failure = true;
        }
        let mut patience = GLANCE;
        for card in cards {
            if card.address.is_some() || failure.is_some() {
                journey.sent.insert(card.rank);
                journey.line.send(&Word::Seat(card));
            } else if board.spans_machines() {
                // The rank has been woken to open its port, and cannot wake the hub in turn.
                patience = Duration::from_millis(1);
            }
        }
        Ok(patience)
    }
}

fn has_root(join: &Join) -> bool {
    join.id.may_span() && join.ranks > 1
}

fn entry(join: &Join, terms: &Terms) -> Vec<u8> {
    let topic = join.id.digest("unisono topic", &[]);
    let door =
        join.id.digest("unisono machine", &[&crate::tcp::Site::here().0[..], &join.door_name()].concat());
    encode(&Word::Enter { topic, door, ranks: join.ranks, terms: terms.clone() })
}

impl Drop for Envoy {
    fn drop(&mut self) {
        let Some(journey) = &self.journey else { return };
        if let Some(failure) = self.board.reported().filter(|_| !journey.has_sent_failure) {
            journey.line.send(&Word::Failure((&failure).into()));
        }
        journey.line.send(&Word::Done);
    }
}

impl Ear {
    fn arrive(self: &Arc<Self>, dialled: Dialled, line: &Weak<Line>) {
        match (dialled, line.upgrade()) {
            (Dialled::Accepted(socket), Some(line)) => {
                if self.id.root().site != crate::tcp::Site::here() {
                    self.board.trouble.write(&[]);
                }
                let weak = Arc::downgrade(self);
                line.attach(socket, move |_, news| _ = weak.upgrade().inspect(|ear| ear.hear(news)));
            }
            (Dialled::Failed(unreachable), _) => {
                let error = unreachable.error(self.terms.rank, "the process that made the unique id");
                *lock(&self.unreachable) = Some(error);
            }
            _ => {}
        }
        self.bell.ring();
    }

    fn hear(&self, news: Result<News, Errno>) {
        let (board, Terms { rank, who, .. }) = (&self.board, &self.terms);
        let is_seat = matches!(news, Ok(News::Seat(_)));
        let outcome = match news {
            Ok(News::Company { .. }) if self.id.lacks_key() => {
                let message = format!(
                    "{who} cannot join ranks on other machines without UNISONO_SECRET, since anyone who reaches {} \
                     could take a rank; set it to the same random text for every rank",
                    self.id.root()
                );
                Err(Error::new(ErrorKind::InvalidUsage, message))
            }
            Ok(News::Company { key, terms, root }) => {
                *lock(&self.root) = Some(root);
                board.communicator.store(key, Relaxed);
                let agreed =
                    self.terms.compare_version(&terms).and_then(|()| self.terms.compare_entries(&terms));
                agreed.map(|()| {
                    board.spanning.store(1, Release);
                    board.ring();
                })
            }
            Ok(News::Seat(card)) if card.board == board.key() => Ok(()),
            Ok(News::Seat(card)) => match board.seats.get(card.rank) {
                Some(seat) if !seat.mirror(&card) => Err(segment::duplicate(
                    card.rank,
                    &board.describe(card.rank),
                    &card.member.describe(card.rank),
                )),
                _ => Ok(()),
            },
            Ok(News::Failure(failure)) => Err(failure.into()),
            Err(cause) => self.lose_root(cause),
        };
        match outcome {
            Err(error) => board.report(*rank, who, &error),
            // Hundreds of hubs that each woke for every seat would starve the root.
            Ok(()) if is_seat && !self.is_complete() => return,
            Ok(()) => {}
        }
        self.bell.ring();
    }

    fn is_complete(&self) -> bool {
        self.board.seats.iter().take(self.ranks).all(|seat| seat.was_taken())
    }

    fn lose_root(&self, cause: Errno) -> Result<()> {
        let seats = &self.board.seats[..self.ranks.min(MAX_RANKS)];
        if self.is_complete() {
            return Ok(());
        }
        let Some((host, pid, process)) = lock(&self.root).clone() else {
            let message =
                format!("rank {} lost the process that made the unique id: {cause}", self.terms.rank);
            *lock(&self.unreachable) = Some(Error::new(ErrorKind::Remote, message));
            return Ok(());
        };
        Err(
            match seats.iter().position(|seat| seat.member().is_some_and(|member| member.process == process))
            {
                Some(rank) => segment::loss(rank, &self.board.describe(rank), cause),
                None => Error::new(
                    ErrorKind::Remote,
                    format!(
                        "the process that made the unique id ({host}, pid {pid}) was lost before all ranks had joined: {cause}"
                    ),
                ),
            },
        )
    }
}
