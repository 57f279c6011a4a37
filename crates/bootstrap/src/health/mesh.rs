//! The mesh: one rank's lines to ranks on other machines, over which the boards stay in step.
//!
//! A rank calls one *neighbour* on each of the machines 1, 2, 4, ... after its own. So its lines grow with the
//! logarithm of the machine count, and no one rank's death or departure keeps news from the others. A rank that
//! waits long for a peer also calls that one.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::health::history::Calls;
use crate::health::wait_for::{self, Wait};
use crate::session::entry::Standing;
use crate::session::segment::{self, Board, Failure};
use crate::tcp::connection::{Line, encode};
use crate::tcp::{Caller, Dial, Dialled, Listener, Service, Socket};
use crate::{Error, MAX_RANKS, Result, Stopwatch, UniqueId, lock};

/// The least time between two questions to one peer.
const ASKING_INTERVAL: Duration = Duration::from_millis(200);

/// What some ranks have given to a control call, each with its number.
pub(crate) type Parcel = Vec<(usize, String)>;

#[derive(Serialize, Deserialize)]
enum Message {
    Parcel(Parcel),
    Failure(Failure),
    /// What has become of some ranks.
    Standings(Vec<(usize, Standing)>),
    /// Asks for a status. A rank has one question out at a time, so a stopped peer's buffers do not fill.
    Question,
    Status(Status),
    Goodbye(Status, Vec<(usize, Standing)>),
}

/// What the ranks of its own machine can read about a rank on their board.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Status {
    pub calls: Calls,
    pub waits: Vec<Wait>,
}

pub(crate) struct Mesh {
    id: UniqueId,
    board: Arc<Board>,
    rank: usize,
    state: Mutex<State>,
    _services: [Arc<Service>; 2],
    pub listener: Arc<Listener>,
}

#[derive(Default)]
struct State {
    peers: BTreeMap<usize, Peer>,
    /// What the peers have been told, by rank.
    told: BTreeMap<usize, Standing>,
    has_spread_failure: bool,
    has_new_status: bool,
}

#[derive(Default)]
struct Peer {
    /// Both ends may have called. Messages go over the first, which keeps them in order.
    lines: Vec<Arc<Line>>,
    dial: Option<Dial>,
    unreachable: Option<Error>,
    parcels: VecDeque<Parcel>,
    status: Status,
    asked: Option<Stopwatch>,
    owes_answer: bool,
}

impl Mesh {
    /// Takes calls from now on. It is also the root of the children's ids that name this rank.
    pub fn new(id: UniqueId, board: &Arc<Board>, rank: usize) -> Result<Arc<Self>> {
        let listener = Listener::get()?;
        Ok(Arc::new_cyclic(|weak: &std::sync::Weak<Self>| {
            let weak = weak.clone();
            let take = move |call: crate::tcp::listener::Incoming| {
                let peer = usize::from(call.caller.rank);
                let Some(mesh) = weak.upgrade().filter(|_| peer < MAX_RANKS) else { return };
                // Under the lock, so that the line gets a goodbye however soon this rank leaves.
                let mut state = mesh.state();
                if let Some(socket) = call.accept() {
                    mesh.attach(peer, &mesh.add_line(&mut state, peer), socket, false);
                }
            };
            let services =
                [listener.offer(id.pass("mesh", board.communicator(), rank), take), listener.offer_root(&id)];
            Self { id, board: board.clone(), rank, state: Mutex::default(), _services: services, listener }
        }))
    }

    /// Begins to call `peer`, unless there is a line to it or it is lost.
    pub fn call(self: &Arc<Self>, peer: usize) {
        let (mut state, seat) = (self.state(), &self.board.seats[peer]);
        if seat.is_lost() || state.peers.contains_key(&peer) {
            return;
        }
        let (line, weak) = (self.add_line(&mut state, peer), Arc::downgrade(self));
        let done = move |dialled| {
            let Some(mesh) = weak.upgrade() else { return };
            match dialled {
                Dialled::Accepted(socket) => mesh.attach(peer, &line, socket, true),
                Dialled::Declined => line.hang_up(),
                Dialled::Failed(unreachable) => {
                    line.hang_up();
                    let error = unreachable.blaming(mesh.rank, peer, &mesh.board.describe(peer));
                    mesh.state().peers.entry(peer).or_default().unreachable = Some(error);
                }
            }
            mesh.board.ring();
        };
        let (pass, caller) = (
            self.id.pass("mesh", self.board.communicator(), peer),
            Caller { rank: self.rank as u16, stream: 0 },
        );
        let dial = Dial::start(
            &self.listener.reactor.handle,
            &seat.address().unwrap_or_default(),
            pass,
            caller,
            done,
        );
        state.peers.entry(peer).or_default().dial = Some(dial);
    }

    /// Whether the call to `peer` is over. It is an error if the peer could not be reached and is not known to be lost.
    pub fn has_reached(&self, peer: usize) -> Result<bool> {
        match self.state().peers.get(&peer).filter(|_| !self.board.seats[peer].is_lost()) {
            Some(Peer { unreachable: Some(error), .. }) => Err(error.clone()),
            Some(Peer { lines, .. }) => {
                Ok(lines.first().is_none_or(|line| line.is_open() || line.has_ended()))
            }
            None => Ok(true),
        }
    }

    pub fn post(self: &Arc<Self>, peer: usize, parcel: Parcel) {
        self.call(peer);
        self.state().peers.get(&peer).inspect(|peer| peer.send(&encode(&Message::Parcel(parcel))));
    }

    /// The next parcel from `peer`, and whether another could still come.
    pub fn collect(&self, peer: usize) -> (Option<Parcel>, bool) {
        let seat = &self.board.seats[peer];
        let (is_there, has_given_up) = (!seat.has_fallen_silent(), seat.standing().blames.is_some());
        match self.state().peers.get_mut(&peer) {
            Some(peer) => {
                let is_closing =
                    !has_given_up && seat.has_left() && peer.lines.iter().any(|line| line.is_open());
                (peer.parcels.pop_front(), is_there || is_closing)
            }
            None => (None, is_there),
        }
    }

    /// Asks `peer`, or else all that there are lines to, for its status. Says whether it was time to ask them all.
    pub fn ask(self: &Arc<Self>, peer: Option<usize>) -> bool {
        peer.inspect(|&peer| self.call(peer));
        let mut has_asked_all = true;
        for (_, asked) in
            self.state().peers.iter_mut().filter(|(rank, _)| peer.is_none_or(|peer| peer == **rank))
        {
            if asked.asked.is_some_and(|at| at.elapsed() < ASKING_INTERVAL) {
                has_asked_all = false;
            } else if !asked.owes_answer {
                asked.send(&encode(&Message::Question));
                (asked.asked, asked.owes_answer) = (Some(Stopwatch::start()), true);
            }
        }
        has_asked_all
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
        let peer =
            state.peers.get(&peer).filter(|known| known.owes_answer && !self.board.seats[peer].is_lost())?;
        peer.asked.map(|at| at.elapsed()).filter(|&silence| silence > wait_for::SILENCE)
    }

    /// Tells the peers of the failure and the standings on the board, unless they have been told.
    pub fn spread(&self) {
        let (mut state, mut standings) = (self.state(), self.standings());
        let mut news = Vec::new();
        if let Some(failure) = self.board.reported().filter(|_| !state.has_spread_failure) {
            news = encode(&Message::Failure((&failure).into()));
            state.has_spread_failure = true;
        }
        standings.retain(|&(rank, standing)| state.told.insert(rank, standing) != Some(standing));
        if !standings.is_empty() {
            news.extend(encode(&Message::Standings(standings)));
        }
        if !news.is_empty() {
            state.peers.values().for_each(|peer| peer.send(&news));
        }
    }

    /// Says goodbye, and waits up to `patience` for the other machines' kernels to have it.
    pub fn leave(&self, patience: Duration) {
        self.spread();
        let goodbye = Message::Goodbye(self.own_status(), self.standings());
        let lines: Vec<_> = self.state().peers.values().flat_map(|peer| peer.lines.clone()).collect();
        lines.iter().for_each(|line| line.send(&goodbye));
        let began = Stopwatch::start();
        while began.elapsed() < patience && !lines.iter().all(|line| !line.is_open() || line.is_delivered()) {
            std::thread::sleep(Duration::from_micros(100).max(began.elapsed() / 4));
        }
    }

    fn add_line(&self, state: &mut State, peer: usize) -> Arc<Line> {
        let line = Line::new(&self.listener.reactor.handle);
        // Later news goes to the lines that there are by then.
        self.board.reported().inspect(|failure| line.send(&Message::Failure(failure.into())));
        line.send(&match self.board.seats[self.rank].has_left() {
            true => Message::Goodbye(self.own_status(), self.standings()),
            false => Message::Standings(self.standings()),
        });
        state.peers.entry(peer).or_default().lines.push(line.clone());
        line
    }

    /// A caller that leaves before it has heard the verdict says nothing at all, and has not died.
    fn attach(self: &Arc<Self>, peer: usize, line: &Arc<Line>, socket: Socket, is_caller: bool) {
        let (weak, mut expects_goodbye) = (Arc::downgrade(self), is_caller);
        line.attach(socket, move |line, message| {
            expects_goodbye |= message.is_ok();
            weak.upgrade().filter(|_| expects_goodbye).inspect(|mesh| mesh.hear(peer, line, message));
        });
    }

    fn hear(&self, peer: usize, line: &Line, message: Result<Message, Errno>) {
        let board = &self.board;
        let note_status = |status| {
            let mut state = self.state();
            state.has_new_status = true;
            let known = state.peers.entry(peer).or_default();
            (known.status, known.owes_answer) = (status, false);
        };
        let fail = |error: Error| {
            board.report(self.rank, &board.describe(self.rank), &error);
            self.spread();
        };
        match message {
            Ok(Message::Question) => return line.send(&Message::Status(self.own_status())),
            Ok(Message::Status(status)) => return note_status(status),
            Ok(Message::Parcel(parcel)) => {
                self.state().peers.entry(peer).or_default().parcels.push_back(parcel)
            }
            Ok(Message::Failure(failure)) => fail(failure.into()),
            Ok(Message::Standings(standings)) if standings.is_empty() => return,
            Ok(Message::Standings(standings)) => self.note(&standings),
            Ok(Message::Goodbye(status, standings)) => {
                note_status(status);
                self.note(&standings);
                line.hang_up();
            }
            // A peer hangs up when it hears this rank's goodbye.
            Err(_) if board.seats[peer].has_left() || board.seats[self.rank].has_left() => {}
            Err(cause @ (Errno::BADMSG | Errno::MSGSIZE)) => {
                fail(segment::loss(peer, &board.describe(peer), cause))
            }
            Err(cause) => self.note_loss(peer, cause),
        }
        board.ring();
    }

    /// Tells all that `peer` has gone without a goodbye.
    pub fn note_loss(&self, peer: usize, cause: Errno) {
        self.note(&[(peer, Standing { loss: Some(cause.raw_os_error()), ..Standing::default() })]);
    }

    fn note(&self, standings: &[(usize, Standing)]) {
        standings.iter().for_each(|&(rank, standing)| self.board.mirror_standing(rank, standing));
        // News of clean leaves waits for the next tick, which passes it on in one batch.
        if standings.iter().any(|(_, standing)| !standing.has_left || standing.blames.is_some()) {
            self.spread();
        }
    }

    fn own_status(&self) -> Status {
        Status {
            calls: self.board.histories[self.rank].calls(),
            waits: self.board.bulletins[self.rank].waits(),
        }
    }

    /// Those of which there is something to tell.
    fn standings(&self) -> Vec<(usize, Standing)> {
        let all = (0..self.board.expected_ranks()).map(|rank| (rank, self.board.standing(rank)));
        all.filter(|&(_, standing)| standing != Standing::default()).collect()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }
}

impl Peer {
    fn send(&self, encoded: &[u8]) {
        self.lines.iter().find(|line| !line.has_ended()).inspect(|line| line.send_encoded(encoded));
    }
}
