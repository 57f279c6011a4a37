//! The root: the process named in a unique id, where the machines' leaders meet.
//!
//! The leaders of one join share a *meeting*. The root collects their ranks' records and says who is missing. Once
//! it has all, it sends them to two leaders, and they go on down a tree. It holds nothing while nobody is joining.

use std::collections::{BTreeMap, HashSet};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use rustix::io::Errno;

use super::protocol::{Entrance, Reply, Request, encode};
use crate::control::mesh::subtrees;
use crate::health::timeout::{GRACE, Missing};
use crate::os::process::{PerProcess, identity, random};
use crate::segment::entry::{Member, Record};
use crate::segment::failure::{self, Failure};
use crate::tcp::Incoming;
use crate::tcp::connection::Connection;
use crate::{MAX_RANKS, lock};

/// How often the leaders are told who is missing.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);

/// Those that a newcomer may still be able to enter.
static MEETINGS: PerProcess<Mutex<Vec<Weak<Mutex<Meeting>>>>> = PerProcess::new();

struct Meeting {
    topic: [u8; 32],
    machines: HashSet<[u8; 32]>,
    ranks: usize,
    leaders: Vec<Leader>,
    records: BTreeMap<usize, Record>,
    root_rank: Option<usize>,
    failed: Option<Instant>,
    /// What each leader is told first, encoded.
    welcome: Vec<Vec<u8>>,
    /// Whether a leader or a record has come since the leaders were told who is missing.
    has_news: bool,
}

struct Leader {
    connection: Connection,
    rank: usize,
    who: String,
    has_records: bool,
    /// Whether the record of its rank is its own, so that other leaders can reach it.
    holds_its_rank: bool,
}

/// Serves one leader, on the reactor.
pub(super) fn serve(incoming: Incoming) {
    let Some(socket) = incoming.accept() else { return };
    let mut entered: Option<(Arc<Mutex<Meeting>>, usize)> = None;
    Connection::default().attach(socket, move |connection, message| {
        let request = match message {
            Ok(bytes) => Ok(serde_json::from_slice(bytes).map_err(|_| Errno::BADMSG)?),
            Err(cause) => Err(cause),
        };
        match (request, &entered) {
            (Ok(Request::Enter(entrance)), None) => entered = Some(enter(connection, entrance)),
            (Ok(Request::Record(record)), Some((meeting, place))) => lock(meeting).add(*place, record),
            (Ok(Request::Failure(failure)), Some((meeting, _))) => lock(meeting).fail(failure),
            (Err(cause), Some((meeting, place))) => {
                let mut meeting = lock(meeting);
                let Leader { rank, who, .. } = &meeting.leaders[*place];
                let loss = failure::loss(*rank, who, cause);
                meeting.fail((&loss).into());
            }
            _ => connection.close(),
        }
        Ok(())
    });
}

/// Gives the meeting, and the leader's place in it.
fn enter(connection: &Connection, entrance: Entrance) -> (Arc<Mutex<Meeting>>, usize) {
    let Entrance { topic, machine, ranks, configuration, has_records } = entrance;
    let (rank, who) = (configuration.rank, configuration.who.clone());
    let mut meetings = lock(MEETINGS.get());
    // A machine has one leader at a time, so a second from it belongs to a later join under the same id.
    let is_current = |meeting: &Meeting| {
        meeting.is_open() && !(meeting.topic == topic && meeting.machines.contains(&machine))
    };
    meetings.retain(|meeting| meeting.upgrade().is_some_and(|meeting| is_current(&lock(&meeting))));
    let found = meetings.iter().filter_map(Weak::upgrade).find(|meeting| lock(meeting).topic == topic);
    let shared = found.unwrap_or_else(|| {
        let Member { host, pid, process, .. } = Member::this_process();
        let key = random().map_or(0, u64::from_ne_bytes);
        let welcome = vec![encode(&Reply::Company { key, configuration, root: (host, pid, process) })];
        let (machines, leaders, records, root_rank, failed, has_news) = Default::default();
        let ranks = ranks.clamp(1, MAX_RANKS);
        let meeting =
            Meeting { topic, machines, ranks, leaders, records, root_rank, failed, welcome, has_news };
        let meeting = Arc::new(Mutex::new(meeting));
        meetings.push(Arc::downgrade(&meeting));
        tokio::spawn(report_progress(meeting.clone()));
        meeting
    });
    let mut meeting = lock(&shared);
    let place = meeting.leaders.len();
    meeting.machines.insert(machine);
    meeting.leaders.push(Leader {
        connection: connection.clone(),
        rank,
        who,
        has_records,
        holds_its_rank: false,
    });
    meeting.has_news = true;
    // A leader that is alone hears nothing, and may well find all ranks on its own machine.
    for leader in meeting.leaders.iter().skip(if place == 1 { 0 } else { place.max(1) }) {
        meeting.welcome.iter().for_each(|message| leader.connection.send(&[message]));
    }
    drop(meeting);
    (shared, place)
}

/// Also keeps a meeting that has failed, for those who come late.
async fn report_progress(meeting: Arc<Mutex<Meeting>>) {
    while lock(&meeting).is_open() {
        tokio::time::sleep(PROGRESS_INTERVAL).await;
        lock(&meeting).tell_progress();
    }
}

impl Meeting {
    fn is_open(&self) -> bool {
        let is_attended = || self.leaders.iter().any(|leader| !leader.connection.is_closed());
        self.failed
            .map_or_else(|| self.records.len() < self.ranks && is_attended(), |at| at.elapsed() < GRACE)
    }

    fn add(&mut self, place: usize, record: Record) {
        let rank = record.rank;
        if let Some(first) = self.records.get(&rank) {
            let duplicate =
                failure::duplicate(rank, &first.member.describe(rank), &record.member.describe(rank));
            return self.fail((&duplicate).into());
        }
        if rank >= self.ranks {
            return;
        }
        self.leaders[place].holds_its_rank |= self.leaders[place].rank == rank;
        self.root_rank = self.root_rank.or((record.member.process == identity()).then_some(rank));
        self.records.insert(rank, record);
        self.has_news = true;
        if self.records.len() == self.ranks {
            self.tell_progress();
            if self.failed.is_none() {
                self.complete();
            }
        }
    }

    fn complete(&self) {
        let leaders = self.leaders.iter().filter(|leader| leader.holds_its_rank);
        let (informed, lacking): (Vec<_>, Vec<_>) = leaders.partition(|leader| leader.has_records);
        let complete = encode(&Reply::Complete(Vec::new(), Vec::new()));
        informed.iter().for_each(|leader| leader.connection.send(&[&complete]));
        for (first, rest) in subtrees(&lacking) {
            let (records, rest) = (self.records.values().cloned(), rest.iter().map(|leader| leader.rank));
            first.connection.send(&[&encode(&Reply::Complete(records.collect(), rest.collect()))]);
        }
    }

    fn fail(&mut self, failure: Failure) {
        if self.failed.is_none() {
            self.failed = Some(Instant::now());
            let failure = encode(&Reply::Failure(failure));
            self.tell_all(&failure);
            // The configuration of a leader that has failed may be incomplete, and would draw a misleading complaint.
            self.welcome.insert(usize::from(self.leaders.len() > 1), failure);
        }
    }

    fn tell_progress(&mut self) {
        if std::mem::take(&mut self.has_news) {
            let missing = Missing::of((0..self.ranks).filter(|rank| !self.records.contains_key(rank)));
            self.tell_all(&encode(&Reply::Progress(missing, self.root_rank)));
        }
    }

    fn tell_all(&self, message: &[u8]) {
        if self.leaders.len() > 1 {
            self.leaders.iter().for_each(|leader| leader.connection.send(&[message]));
        }
    }
}
