//! The mesh: one rank's routes to ranks on other machines, over which their control segments stay in step.
//!
//! A rank calls one *neighbour* on each of the machines 1, 2, 4, ... after its own. So its routes grow with the
//! logarithm of the machine count, and no one rank's death or departure keeps news from the others. A rank that
//! waits long for a peer also calls that one.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::Duration;

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::contact::Contact;
use super::multiplexer::{Ending, Envelope, Multiplexer, Receiver};
use super::runs::Values;
use crate::health::history::Calls;
use crate::health::wait_for::{self, Wait};
use crate::segment::Segment;
use crate::segment::entry::{RankState, Record};
use crate::segment::failure::{self, Failure};
use crate::tcp::connection::Connection;
use crate::tcp::dial::REFUSAL_TIMEOUT;
use crate::tcp::{EventFd, Unreachable};
use crate::wire::{decode, encode};
use crate::{Error, Result, Stopwatch, UniqueId, lock};

/// The least time between two questions to one peer. In a long wait it grows to a share of the time waited.
const ASKING_INTERVAL: Duration = Duration::from_millis(200);
const ASKING_SHARE: u32 = 16;
const LONGEST_ASKING_INTERVAL: Duration = Duration::from_secs(2);

/// To how many machines one process sends the job's records.
const FAN_OUT: usize = 2;

#[derive(Serialize, Deserialize)]
enum Message {
    /// Every rank's record, and the leaders to which the receiver is to pass them on.
    Records(Vec<Record>, Vec<usize>),
    Values(Values),
    Failure(Failure),
    /// What has become of some ranks. Each end opens a route with one.
    States(Vec<(usize, RankState)>),
    /// Asks for a status. A rank has one question out at a time, so a stopped peer's buffers do not fill.
    Question,
    Status(Status),
    Goodbye(Status, RankState),
}

/// What the ranks of its own machine can read about a rank in their segment.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Status {
    pub calls: Calls,
    pub waits: Vec<Wait>,
}

pub(crate) struct Mesh {
    id: UniqueId,
    /// How the other ranks reach this one.
    pub contact: Contact,
    token: [u8; 16],
    segment: Arc<Segment>,
    rank: usize,
    /// Wakes a leader that waits for the records.
    joining: Weak<EventFd>,
    state: Mutex<State>,
    pub multiplexer: Arc<Multiplexer>,
}

#[derive(Default)]
struct State {
    peers: BTreeMap<usize, Peer>,
    /// How many of the segment's changes the peers have been told.
    told: usize,
    has_spread_failure: bool,
    has_new_status: bool,
}

#[derive(Default)]
struct Peer {
    /// Both ends may have called. Values go over the first, which keeps them in order.
    routes: Vec<Route>,
    /// Why the call has failed. A refusal stands only after a while, since news may come that explains it.
    unreachable: Option<(Error, Option<Stopwatch>)>,
    values: VecDeque<Values>,
    status: Status,
    asked: Option<Stopwatch>,
    /// How many calls this rank had made when it last asked.
    asked_after: u64,
    owes_answer: bool,
}

/// Two ranks' use of a shared connection.
struct Route {
    connection: Connection,
    envelope: Envelope,
    /// Once the peer has spoken here, it also says goodbye here, unless it dies.
    is_answered: bool,
    is_closed: bool,
}

/// Divides the leaders that lack the records into those who are sent them, each with those that it passes them to.
pub(crate) fn subtrees<T>(leaders: &[T]) -> impl Iterator<Item = (&T, &[T])> {
    leaders.chunks(leaders.len().div_ceil(FAN_OUT).max(1)).filter_map(<[T]>::split_first)
}

impl Mesh {
    /// Takes calls from now on.
    pub fn new(
        id: UniqueId,
        segment: &Arc<Segment>,
        rank: usize,
        joining: Weak<EventFd>,
    ) -> Result<Arc<Self>> {
        let (token, segment) = (id.credentials("mesh", segment.communicator(), 0).service, segment.clone());
        let multiplexer = Multiplexer::get(id.key())?;
        let (contact, state) = (multiplexer.contact(&id)?, Mutex::default());
        let mesh = Arc::new(Self { id, contact, token, segment, rank, joining, state, multiplexer });
        mesh.multiplexer.register(token, rank, Arc::downgrade(&mesh) as _);
        Ok(mesh)
    }

    /// Begins to call `peer`, unless there is a route to it or it is lost.
    pub fn call(&self, peer: usize) {
        self.call_locked(&mut self.state(), peer);
    }

    /// The ranks that have called this one, or been called by it.
    pub fn peers(&self) -> Vec<usize> {
        self.state().peers.keys().copied().collect()
    }

    /// Whether the call to `peer` is over. It is an error if the peer could not be reached and is not known to be lost.
    pub fn has_reached(&self, peer: usize) -> Result<bool> {
        match self.state().peers.get(&peer).filter(|_| !self.segment.entries()[peer].is_lost()) {
            Some(Peer { unreachable: Some((_, Some(since))), .. }) if since.elapsed() < REFUSAL_TIMEOUT => {
                Ok(false)
            }
            Some(Peer { unreachable: Some((error, _)), .. }) => Err(error.clone()),
            Some(Peer { routes, .. }) => Ok(routes.first().is_none_or(|route| route.is_answered)),
            None => Ok(true),
        }
    }

    /// Enters the records of other machines' ranks in the segment, and passes them on to `leaders`.
    pub fn take_records(&self, records: Vec<Record>, leaders: &[usize]) -> Result<()> {
        // Under the lock, so that a rank whose join this completes finds the routes that it must wait for.
        let mut state = self.state();
        self.segment.mirror(&records, self.segment.key())?;
        for (&leader, rest) in subtrees(leaders) {
            self.call_locked(&mut state, leader);
            state
                .peers
                .get(&leader)
                .inspect(|peer| peer.send(&Message::Records(records.clone(), rest.to_vec())));
        }
        Ok(())
    }

    pub fn post(&self, peer: usize, values: Values) {
        self.call(peer);
        self.state().peers.get(&peer).inspect(|peer| peer.send(&Message::Values(values)));
    }

    /// The next values from `peer`, and whether more could still come.
    pub fn collect(&self, peer: usize) -> (Option<Values>, bool) {
        let entry = &self.segment.entries()[peer];
        let (is_there, has_given_up) = (!entry.has_fallen_silent(), entry.state().blames.is_some());
        match self.state().peers.get_mut(&peer) {
            Some(peer) => {
                let is_closing =
                    !has_given_up && entry.has_left() && peer.open_routes().any(|route| route.is_answered);
                (peer.values.pop_front(), is_there || is_closing)
            }
            None => (None, is_there),
        }
    }

    /// Asks `peer` for its status, if it is time to in a wait that has lasted so long.
    pub fn ask(&self, peer: usize, waited: Duration) {
        let (mut state, made) = (self.state(), self.segment.slot(self.rank).history.count());
        self.call_locked(&mut state, peer);
        let interval = (waited / ASKING_SHARE).clamp(ASKING_INTERVAL, LONGEST_ASKING_INTERVAL);
        state.peers.get_mut(&peer).into_iter().for_each(|peer| peer.ask(interval, made));
    }

    /// Asks those that there are routes to, and that have not been asked since this rank's last call.
    pub fn ask_after_new_calls(&self) {
        let (mut state, made) = (self.state(), self.segment.slot(self.rank).history.count());
        let unasked = state.peers.values_mut().filter(|peer| peer.asked_after != made);
        unasked.for_each(|peer| peer.ask(ASKING_INTERVAL, made));
    }

    /// What `peer` last said of itself.
    pub fn status(&self, peer: usize) -> Status {
        self.state().peers.get(&peer).map(|peer| peer.status.clone()).unwrap_or_default()
    }

    /// Whether any status has come since the last call.
    pub fn take_new_status(&self) -> bool {
        std::mem::take(&mut self.state().has_new_status)
    }

    /// How long `peer` has owed an answer, if that is long.
    pub fn silence(&self, peer: usize) -> Option<Duration> {
        let state = self.state();
        let is_silent = |known: &&Peer| known.owes_answer && !self.segment.entries()[peer].is_lost();
        let asked = state.peers.get(&peer).filter(is_silent)?.asked?;
        Some(asked.elapsed()).filter(|&silence| silence > wait_for::SILENCE)
    }

    /// Tells the peers of the failure and the changes in the segment, unless they have been told.
    pub fn spread(&self) {
        self.segment.note_deaths();
        let mut state = self.state();
        // A rank reports before it leaves, so in this order no departure gets ahead of its cause.
        let (states, told) = self.segment.states_since(state.told);
        let failure = if state.has_spread_failure { None } else { self.segment.reported() };
        (state.told, state.has_spread_failure) = (told, state.has_spread_failure || failure.is_some());
        let failure = failure.map(|failure| Message::Failure((&failure).into()));
        for news in failure.into_iter().chain((!states.is_empty()).then_some(Message::States(states))) {
            let news = encode(&news);
            state.open_routes().for_each(|route| route.envelope.send(&route.connection, &news));
        }
    }

    /// Says goodbye, and waits up to `timeout` for the other machines' kernels to have it.
    pub fn leave(&self, timeout: Duration) {
        self.spread();
        let (goodbye, began) = (self.goodbye(), Stopwatch::start());
        self.state().open_routes().for_each(|route| route.send(&goodbye));
        let is_pending = |route: &Route| route.connection.is_open() && !route.connection.is_delivered();
        while began.elapsed() < timeout && self.state().open_routes().any(is_pending) {
            std::thread::sleep(Duration::from_micros(100).max(began.elapsed() / 4));
        }
    }

    /// Tells all that `peer` has gone without a goodbye.
    pub fn note_loss(&self, peer: usize, cause: Errno) {
        self.note(&[(peer, RankState { loss: Some(cause.raw_os_error()), ..RankState::default() })]);
    }

    fn call_locked(&self, state: &mut State, peer: usize) {
        if self.segment.entries().get(peer).is_some_and(|entry| !entry.is_lost())
            && !state.peers.contains_key(&peer)
        {
            let contact = self.segment.record(peer).and_then(|record| record.contact).unwrap_or_default();
            let route = self.open(peer, self.multiplexer.connect(&contact, &self.id));
            state.peers.entry(peer).or_default().routes.push(route);
        }
    }

    /// Says all that is known so far. The caller holds the lock, so that later news and the goodbye find the route.
    fn open(&self, peer: usize, connection: Connection) -> Route {
        let envelope = Envelope { token: self.token, from: self.rank, to: peer };
        let route = Route { connection, envelope, is_answered: false, is_closed: false };
        let (has_left, (states, _)) =
            (self.segment.entries()[self.rank].has_left(), self.segment.states_since(0));
        self.segment.reported().inspect(|failure| route.send(&Message::Failure(failure.into())));
        route.send(&Message::States(states));
        if has_left {
            route.send(&self.goodbye());
        }
        route
    }

    /// Closes the route to `peer` over `connection`, if there is one.
    fn close(&self, peer: usize, connection: &Connection, ending: &Ending) {
        let (segment, mut state) = (&self.segment, self.state());
        let Some(known) = state.peers.get_mut(&peer) else { return };
        let is_open = |route: &&mut Route| route.connection == *connection && !route.is_closed;
        let Some(route) = known.routes.iter_mut().find(is_open) else { return };
        route.is_closed = true;
        let blame = |cause: &Unreachable| cause.blaming(self.rank, peer, &segment.describe(peer));
        match *ending {
            Ending::Unreachable(ref cause) => known.unreachable = Some((blame(cause), None)),
            Ending::Broken(cause) if !route.is_answered => {
                let contact = segment.record(peer).and_then(|record| record.contact).unwrap_or_default();
                known.unreachable =
                    Some((blame(&Unreachable::at(&contact.address, cause)), Some(Stopwatch::start())));
            }
            // A peer hangs up when it hears this rank's goodbye.
            _ if segment.entries()[peer].has_left() || segment.entries()[self.rank].has_left() => {}
            Ending::Broken(cause) => {
                drop(state);
                match cause {
                    Errno::BADMSG | Errno::MSGSIZE => {
                        self.fail(&failure::loss(peer, &segment.describe(peer), cause))
                    }
                    _ => self.note_loss(peer, cause),
                }
            }
        }
        segment.ring();
    }

    fn fail(&self, error: &Error) {
        self.segment.report(self.rank, &self.segment.describe(self.rank), error);
        self.spread();
    }

    fn note(&self, states: &[(usize, RankState)]) {
        states.iter().for_each(|&(rank, state)| self.segment.mirror_state(rank, state));
        // Other news waits for the next tick, which passes it on in one batch.
        if states.iter().any(|(_, state)| state.blames.is_some() || state.loss.is_some()) {
            self.spread();
        }
    }

    fn note_status(&self, peer: usize, status: Status) {
        let mut state = self.state();
        state.has_new_status = true;
        let known = state.peers.entry(peer).or_default();
        (known.status, known.owes_answer) = (status, false);
    }

    fn own_status(&self) -> Status {
        let slot = self.segment.slot(self.rank);
        Status { calls: slot.history.calls(), waits: slot.waits.chain() }
    }

    fn goodbye(&self) -> Message {
        Message::Goodbye(self.own_status(), self.segment.state(self.rank))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }
}

impl Receiver for Mesh {
    fn receive(&self, connection: &Connection, peer: usize, bytes: &[u8]) {
        let hung_up = Ending::Broken(Errno::CONNRESET);
        if bytes.is_empty() || peer >= self.segment.entries().len() {
            return self.close(peer, connection, &hung_up);
        }
        let mut state = self.state();
        let routes = &mut state.peers.entry(peer).or_default().routes;
        let place = routes.iter().position(|route| route.connection == *connection).unwrap_or_else(|| {
            routes.push(self.open(peer, connection.clone()));
            routes.len() - 1
        });
        routes[place].is_answered = true;
        let envelope = routes[place].envelope;
        drop(state);
        match decode(bytes) {
            None => self.close(peer, connection, &Ending::Broken(Errno::BADMSG)),
            Some(Message::Question) => {
                return envelope.send(connection, &encode(&Message::Status(self.own_status())));
            }
            Some(Message::Status(status)) => return self.note_status(peer, status),
            Some(Message::Records(records, leaders)) => {
                self.take_records(records, &leaders).unwrap_or_else(|error| self.fail(&error));
                self.joining.upgrade().inspect(|leader| leader.ring());
            }
            Some(Message::Values(values)) => {
                self.state().peers.entry(peer).or_default().values.push_back(values)
            }
            Some(Message::Failure(failure)) => self.fail(&failure.into()),
            Some(Message::States(states)) => self.note(&states),
            Some(Message::Goodbye(status, state)) => {
                self.note_status(peer, status);
                self.note(&[(peer, state)]);
                self.close(peer, connection, &hung_up);
                // It carries the acknowledgement that the peer waits for, which the kernel would delay.
                envelope.send(connection, &[]);
            }
        }
        self.segment.ring();
    }

    fn lose(&self, connection: &Connection, ending: &Ending) {
        self.peers().into_iter().for_each(|peer| self.close(peer, connection, ending));
    }
}

impl Drop for Mesh {
    fn drop(&mut self) {
        self.multiplexer.unregister(self.token, self.rank);
        self.state().open_routes().for_each(|route| route.envelope.send(&route.connection, &[]));
    }
}

impl State {
    fn open_routes(&self) -> impl Iterator<Item = &Route> {
        self.peers.values().flat_map(Peer::open_routes)
    }
}

impl Peer {
    fn open_routes(&self) -> impl Iterator<Item = &Route> {
        self.routes.iter().filter(|route| !route.is_closed)
    }

    fn send(&self, message: &Message) {
        self.open_routes().next().inspect(|route| route.send(message));
    }

    fn ask(&mut self, interval: Duration, made: u64) {
        if !self.owes_answer && self.asked.is_none_or(|at| at.elapsed() >= interval) {
            self.send(&Message::Question);
            (self.asked, self.asked_after, self.owes_answer) = (Some(Stopwatch::start()), made, true);
        }
    }
}

impl Route {
    fn send(&self, message: &Message) {
        self.envelope.send(&self.connection, &encode(message));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorKind;
    use crate::control::runs::Runs;
    use crate::segment::entry::Member;

    /// Whatever a connection brings, the decoder neither panics nor takes memory without bound.
    #[test]
    fn damaged_messages_are_borne() {
        let mut random = fastrand::Rng::with_seed(17);
        let gone =
            RankState { blames: Some(3), loss: Some(104), collectives: Some(9), ..RankState::default() };
        let wait = Wait { communicator: 1, waiter: 2, awaited: 3, text: "a call".into() };
        let status = Status { calls: Calls::default(), waits: vec![wait] };
        let record = Record { rank: 2, member: Member::this_process(), home: 5, contact: None };
        let messages = [
            Message::Records(vec![record], vec![2, 3]),
            Message::Values([b"label", b"value"].map(|bytes| Runs::new([(1, &bytes[..])].into_iter()))),
            Message::Failure((&Error::new(ErrorKind::Timeout, "late").blaming(2)).into()),
            Message::States(vec![(2, gone), (3, RankState::default())]),
            Message::Status(status.clone()),
            Message::Goodbye(status, gone),
        ];
        let mut refusals = 0;
        for _ in 0..200 {
            let (id, segment) = (UniqueId::from_name("damage"), Segment::create(4).unwrap());
            let (mesh, connection) =
                (Mesh::new(id, &segment, 0, Weak::new()).unwrap(), Connection::default());
            for _ in 0..25 {
                let envelope = Envelope { token: mesh.token, from: 1, to: 0 };
                let mut bytes =
                    [encode(&envelope), encode(&messages[random.usize(..messages.len())])].concat();
                for _ in 0..random.usize(1..4) {
                    let place = random.usize(bytes.len().min(17) - 1..bytes.len());
                    match random.u8(..4) {
                        0 => bytes.truncate(place + 1),
                        1 => drop(bytes.splice(place..place, vec![0xff; random.usize(1..10)])),
                        _ => bytes[place] = random.u8(..),
                    }
                }
                refusals += usize::from(mesh.multiplexer.deliver(&connection, &bytes).is_err());
            }
            let named = segment.reported().is_some_and(|error| error.to_string().contains("damaged message"));
            refusals += usize::from(named);
            let _ = (segment.failure(4), segment.lost(4), segment.states_since(0));
        }
        assert!(refusals > 100, "only {refusals} were refused");
    }

    #[test]
    fn the_records_reach_every_leader_once_and_nobody_sends_many() {
        fn depth(leaders: &[usize], reached: &mut Vec<usize>) -> usize {
            assert!(subtrees(leaders).count() <= FAN_OUT);
            let below = |(&leader, rest)| {
                reached.push(leader);
                1 + depth(rest, reached)
            };
            subtrees(leaders).map(below).max().unwrap_or(0)
        }
        for count in [0, 1, 2, 3, 7, 100, crate::MAX_RANKS] {
            let (leaders, mut reached) = (Vec::from_iter(0..count), Vec::new());
            assert!(depth(&leaders, &mut reached) <= (count + 1).ilog2() as usize + 1);
            assert_eq!(reached, leaders);
        }
    }
}
