//! The root: the process named in a unique id, where the machines' hubs meet.
//!
//! The hubs of one join share a *room*. The root tells each what the others have said, and judges nothing but a
//! hub's disappearance. It holds nothing for an id under which nobody is joining.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use rustix::event::PollFd;
use serde::{Deserialize, Serialize};

use crate::rendezvous::configuration::Terms;
use crate::rendezvous::join::GRACE;
use crate::session::entry::{Card, Member};
use crate::session::segment::{self, Failure};
use crate::tcp::connection::{Line, encode};
use crate::tcp::handshake::Secret;
use crate::tcp::listener::Incoming;
use crate::tcp::reactor::{Handle, Task};
use crate::{lock, process};

/// News of seats waits this long for more, unless it completes the room.
const BATCHING: Duration = Duration::from_millis(100);

/// From a hub. `Enter` comes first, and no version may change it or `Failure`.
#[derive(Serialize, Deserialize)]
pub(crate) enum Word {
    Enter {
        /// Tells the id from others.
        topic: [u8; 32],
        /// Tells the machine from others.
        door: [u8; 32],
        ranks: usize,
        terms: Terms,
    },
    Seat(Card),
    Failure(Failure),
    Done,
}

/// To a hub. No version may change `Company` or `Failure`.
#[derive(Serialize, Deserialize)]
pub(crate) enum News {
    /// There are several machines. The terms are the first hub's.
    Company {
        key: u64,
        terms: Terms,
        root: (String, u32, u128),
    },
    Seat(Card),
    Failure(Failure),
}

pub(crate) struct Root {
    reactor: Handle,
    /// The lines of all hubs that are here.
    lines: Mutex<Vec<Arc<Line>>>,
    /// Those that a newcomer can still enter.
    rooms: Mutex<Vec<Arc<Mutex<Room>>>>,
}

struct Room {
    topic: [u8; 32],
    doors: Vec<[u8; 32]>,
    ranks: usize,
    seated: HashSet<usize>,
    failed: Option<Instant>,
    /// All news so far, encoded.
    log: Vec<u8>,
    /// Each with how much of the log it has been sent.
    hubs: Vec<(Weak<Line>, usize)>,
    told: Instant,
}

impl Root {
    pub fn new(reactor: Handle) -> Arc<Self> {
        let root = Arc::new(Self { reactor, lines: Mutex::default(), rooms: Mutex::default() });
        root.reactor.add(Housekeeper(Arc::downgrade(&root)));
        root
    }

    /// The name under which holders of `secret` find the root.
    pub fn service(secret: &Secret) -> [u8; 16] {
        crate::first_bytes(&blake3::derive_key("unisono root service", secret))
    }

    pub fn take(self: &Arc<Self>, call: Incoming) {
        let Some(socket) = call.accept() else { return };
        let (line, root) = (Line::new(&self.reactor), Arc::downgrade(self));
        lock(&self.lines).push(line.clone());
        let mut guest: Option<(Arc<Mutex<Room>>, usize, String)> = None;
        line.attach(socket, move |line, word: Result<Word, _>| {
            let Some(root) = root.upgrade() else { return };
            match (word, &guest) {
                (Ok(Word::Enter { topic, door, ranks, terms }), None) => {
                    let (rank, who) = (terms.rank, terms.who.clone());
                    guest = Some((root.enter(line, topic, door, ranks, terms), rank, who));
                }
                (Ok(Word::Seat(card)), Some((room, ..))) => lock(room).seat(card),
                (Ok(Word::Failure(failure)), Some((room, ..))) => lock(room).fail(failure),
                (Err(cause), Some((room, rank, who))) => {
                    lock(room).fail((&segment::loss(*rank, who, cause)).into())
                }
                _ => line.hang_up(),
            }
            if line.has_ended() {
                lock(&root.lines).retain(|other| !Arc::ptr_eq(other, line));
            }
        });
    }

    fn enter(
        &self,
        line: &Arc<Line>,
        topic: [u8; 32],
        door: [u8; 32],
        ranks: usize,
        terms: Terms,
    ) -> Arc<Mutex<Room>> {
        let mut rooms = lock(&self.rooms);
        // A machine has one hub at a time, so a second from it belongs to a later join under the same id.
        rooms.retain(|room| {
            let room = lock(room);
            room.is_open() && !(room.topic == topic && room.doors.contains(&door))
        });
        let found = rooms.iter().find(|room| lock(room).topic == topic).cloned();
        let shared = found.unwrap_or_else(|| {
            let Member { host, pid, process, .. } = Member::this_process();
            let key = process::random().map_or(0, u64::from_ne_bytes);
            let log = encode(&News::Company { key, terms, root: (host, pid, process) });
            let (doors, seated, hubs) = Default::default();
            let room = Room { topic, doors, ranks, seated, failed: None, log, hubs, told: Instant::now() };
            rooms.push(Arc::new(Mutex::new(room)));
            rooms[rooms.len() - 1].clone()
        });
        let mut room = lock(&shared);
        room.doors.push(door);
        room.hubs.push((Arc::downgrade(line), 0));
        room.tell();
        drop(room);
        shared
    }
}

impl Room {
    fn is_complete(&self) -> bool {
        self.seated.len() >= self.ranks.max(1)
    }

    fn is_open(&self) -> bool {
        let is_occupied = self.hubs.iter().any(|(line, _)| line.strong_count() > 0);
        self.failed.map_or(is_occupied && !self.is_complete(), |at| at.elapsed() < GRACE)
    }

    fn seat(&mut self, card: Card) {
        self.seated.insert(card.rank);
        self.log.extend(encode(&News::Seat(card)));
        self.tell();
    }

    fn fail(&mut self, failure: Failure) {
        if self.failed.is_none() {
            self.failed = Some(Instant::now());
            // The terms of a hub that has failed may be incomplete, and would draw a misleading complaint.
            let place = if self.doors.len() == 1 { 0 } else { self.log.len() };
            self.log.splice(place..place, encode(&News::Failure(failure)));
            self.tell();
        }
    }

    /// When seats that wait for more must be told.
    fn due(&self) -> Option<Instant> {
        let is_behind = self.doors.len() > 1 && self.hubs.iter().any(|&(_, sent)| sent < self.log.len());
        is_behind.then_some(self.told + BATCHING)
    }

    /// A hub that is alone hears nothing, and may well find all ranks on its own machine.
    fn tell(&mut self) {
        let Some(due) = self.due() else { return };
        let tells_all = self.is_complete() || self.failed.is_some() || due <= Instant::now();
        for (line, sent) in self.hubs.iter_mut().filter(|(_, sent)| tells_all || *sent == 0) {
            line.upgrade().inspect(|line| line.send_encoded(&self.log[*sent..]));
            *sent = self.log.len();
        }
        if tells_all {
            self.told = Instant::now();
        }
    }
}

/// Sends batches when they are due, and forgets rooms that nobody can enter.
struct Housekeeper(Weak<Root>);

impl Task for Housekeeper {
    fn interests<'a>(&'a self, _: &mut Vec<PollFd<'a>>) -> Option<Instant> {
        let Some(root) = self.0.upgrade() else { return Some(Instant::now()) };
        let due = |room: &Room| match room.is_open() {
            true => room.due().or(room.failed.map(|at| at + GRACE)),
            false => Some(room.told),
        };
        lock(&root.rooms).iter().filter_map(|room| due(&lock(room))).min()
    }

    fn advance(&mut self, _: &[bool], _: &Handle) -> bool {
        let Some(root) = self.0.upgrade() else { return false };
        lock(&root.rooms).retain(|room| {
            let mut room = lock(room);
            room.tell();
            room.is_open()
        });
        true
    }
}
