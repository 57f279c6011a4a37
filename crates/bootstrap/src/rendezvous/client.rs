//! The bootstrap client: a leader's connection to the root, through which a join spans machines.

use std::collections::HashSet;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use rustix::io::Errno;

use super::configuration::Configuration;
use super::maker;
use super::protocol::{Entrance, Reply, Request, encode};
use crate::control::mesh::Mesh;
use crate::health::timeout::{PARTING, POLL_INTERVAL};
use crate::segment::Segment;
use crate::segment::failure::{self, Failure};
use crate::tcp::connection::Connection;
use crate::tcp::reactor::Reactor;
use crate::tcp::socket::SHORTAGE_TIMEOUT;
use crate::tcp::{Caller, Dial, Dialled, EventFd, Site, dial};
use crate::{Error, ErrorKind, Join, Result, Stopwatch, lock};

/// Where all ranks may well be on this machine, the leader waits this long for them before it tries the network.
const HEAD_START: Duration = Duration::from_millis(25);

pub(super) struct Client {
    shared: Arc<Shared>,
    /// Whether the join cannot succeed without the root.
    is_needed: bool,
    began: Stopwatch,
    /// When to connect, counted from `began`.
    due: Duration,
    attempt: Option<Attempt>,
}

struct Attempt {
    connection: Connection,
    /// Rung when the reactor has news for the leader.
    wake: Arc<EventFd>,
    /// The ranks whose records the root has been sent.
    sent: HashSet<usize>,
    has_sent_failure: bool,
    _dial: Dial,
    _reactor: Arc<Reactor>,
}

/// The part that the reactor uses.
struct Shared {
    join: Join,
    configuration: Configuration,
    segment: Arc<Segment>,
    mesh: Mutex<Weak<Mesh>>,
    /// Once there is company: what to call the root's process, and what tells it from others.
    root: Mutex<Option<(String, u128)>>,
    root_rank: Mutex<Option<usize>>,
    unreachable: Mutex<Option<Error>>,
}

impl Client {
    /// `None` if the id leads to no root.
    pub fn new(join: &Join, configuration: &Configuration, segment: &Arc<Segment>) -> Option<Self> {
        has_root(join).then(|| {
            let is_needed = join.id.root().is_elsewhere();
            let is_expected = is_needed || join.network.host.is_some() || join.known.is_some();
            let (join, configuration, segment) = (join.clone(), configuration.clone(), segment.clone());
            let (mesh, root, root_rank, unreachable) = Default::default();
            Self {
                shared: Arc::new(Shared { join, configuration, segment, mesh, root, root_rank, unreachable }),
                is_needed,
                began: Stopwatch::start(),
                due: if is_expected { Duration::ZERO } else { HEAD_START },
                attempt: None,
            }
        })
    }

    /// Tells the root what is new in the segment. Gives how soon to call again, unless it is [woken](Self::wake).
    pub fn sync(&mut self) -> Result<Duration> {
        let Shared { join: Join { id, ranks, .. }, segment, .. } = &*self.shared.clone();
        let rest = self.due.saturating_sub(self.began.elapsed());
        if self.attempt.is_none() && !rest.is_zero() && segment.failure(*ranks).is_none() {
            return Ok(rest);
        }
        self.report().or_else(|error| {
            (self.attempt, self.due) = (None, self.began.elapsed() + POLL_INTERVAL);
            // Even where the root is here, missing ranks may be elsewhere, so only a brief shortage is borne.
            let is_starved = error.kind() == ErrorKind::System && self.began.elapsed() >= SHORTAGE_TIMEOUT;
            if error.kind() == ErrorKind::Remote && id.root().site == Site::here() {
                segment.trouble.write(
                    b"\n  the process that made the unique id does not answer; if it was a rank, its own output may say why",
                );
            }
            let has_wrong_key = error.kind() == ErrorKind::InvalidUsage;
            let may_be_early = error.kind() == ErrorKind::Remote && id.may_find_port_closed();
            if self.is_needed && !may_be_early || is_starved || has_wrong_key { Err(error) } else { Ok(POLL_INTERVAL) }
        })
    }

    /// Tells the root of a failure that no client can carry. That takes one descriptor, and no thread or segment.
    pub fn stand_in(join: &Join, configuration: &Configuration, error: &Error) {
        if has_root(join) {
            let failure = Request::Failure(Failure::of(join.rank, &configuration.who, error));
            let messages = [entrance(join, configuration), encode(&failure), encode(&Request::Done)];
            dial::deliver(&join.id.root(), join.id.root_credentials(), &messages, PARTING);
        }
    }

    /// The leader's mesh, which passes the job's records on.
    pub fn use_mesh(&self, mesh: &Arc<Mesh>) {
        *lock(&self.shared.mesh) = Arc::downgrade(mesh);
    }

    /// Whether it has yet to reach the root.
    pub fn is_stranded(&self) -> bool {
        self.attempt.as_ref().is_none_or(|attempt| !attempt.connection.is_open())
    }

    pub fn wake(&self) -> Option<&Arc<EventFd>> {
        self.attempt.as_ref().map(|attempt| &attempt.wake)
    }

    /// Whether the root has been sent all that it needs of this machine's ranks.
    pub fn has_sent_records(&self) -> bool {
        let (segment, sent) =
            (&self.shared.segment, self.attempt.as_ref().map_or(0, |attempt| attempt.sent.len()));
        !segment.spans_machines() || sent == segment.locals().since(0).len()
    }

    /// Whether the root still lacks something that it could be told.
    pub fn is_under_way(&self) -> bool {
        self.attempt.as_ref().is_some_and(|attempt| !attempt.connection.is_delivered())
    }

    fn report(&mut self) -> Result<Duration> {
        let attempt = match &mut self.attempt {
            Some(attempt) => attempt,
            none => none.insert(self.shared.connect()?),
        };
        let Shared { join, segment, unreachable, .. } = &*self.shared;
        attempt.wake.silence();
        lock(unreachable).take().map_or(Ok(()), Err)?;
        let unsent = segment.locals().since(0).filter(|rank| !attempt.sent.contains(rank));
        let records: Vec<_> = unsent.filter_map(|rank| segment.record(rank)).collect();
        // A rank reports before it takes its entry, so no record gets ahead of the failure that goes with it.
        let failure = segment.failure(join.ranks);
        failure.iter().for_each(|failure| attempt.send_failure(failure));
        let mut pause = POLL_INTERVAL;
        for record in records {
            if record.contact.is_some() || failure.is_some() {
                attempt.sent.insert(record.rank);
                attempt.connection.send(&[&encode(&Request::Record(record))]);
            } else if segment.spans_machines() {
                // The rank has been woken to open its port, and cannot wake the leader in turn.
                pause = Duration::from_millis(1);
            }
        }
        Ok(pause)
    }
}

fn has_root(join: &Join) -> bool {
    join.id.may_span() && join.ranks > 1
}

fn entrance(join: &Join, configuration: &Configuration) -> Vec<u8> {
    encode(&Request::Enter(Entrance {
        topic: join.id.digest("unisono topic", &[]),
        machine: join.id.digest("unisono machine", &[&Site::here().0[..], &join.socket_name()].concat()),
        ranks: join.ranks,
        configuration: configuration.clone(),
        has_records: join.known.is_some(),
    }))
}

impl Drop for Client {
    fn drop(&mut self) {
        let Some(attempt) = &mut self.attempt else { return };
        self.shared.segment.reported().inspect(|failure| attempt.send_failure(failure));
        attempt.connection.send(&[&encode(&Request::Done)]);
    }
}

impl Attempt {
    fn send_failure(&mut self, failure: &Error) {
        if !std::mem::replace(&mut self.has_sent_failure, true) {
            self.connection.send(&[&encode(&Request::Failure(failure.into()))]);
        }
    }
}

impl Drop for Attempt {
    fn drop(&mut self) {
        // If a packet with `Done` were lost and never sent again, the root would take this rank for dead.
        self.connection.close_when_delivered();
    }
}

impl Shared {
    fn connect(self: &Arc<Self>) -> Result<Attempt> {
        let (id, root) = (&self.join.id, self.join.id.root());
        maker::notify(id, true);
        let (reactor, wake, connection) = (Reactor::get()?, Arc::new(EventFd::new()?), Connection::default());
        connection.send(&[&entrance(&self.join, &self.configuration)]);
        let is_far = root.site != Site::here();
        if is_far {
            self.segment
                .trouble
                .write(format!("\n  there is no answer from the meeting point, {root}").as_bytes());
        }
        let (weak, leader, waiting) = (Arc::downgrade(self), Arc::downgrade(&wake), connection.clone());
        let done = move |dialled| {
            let Some((own, wake)) = weak.upgrade().zip(leader.upgrade()) else { return };
            match dialled {
                Dialled::Accepted(socket) => {
                    is_far.then(|| own.segment.trouble.write(&[]));
                    waiting.attach(socket, move |_, message| {
                        let reply = match message {
                            Ok(bytes) => Ok(serde_json::from_slice(bytes).map_err(|_| Errno::BADMSG)?),
                            Err(cause) => Err(cause),
                        };
                        let (own, wake) = weak.upgrade().zip(leader.upgrade()).ok_or(Errno::SHUTDOWN)?;
                        if let Err(error) = own.receive(reply) {
                            own.segment.report(own.join.rank, &own.configuration.who, &error);
                        }
                        wake.ring();
                        Ok(())
                    });
                }
                Dialled::Failed(cause) => {
                    *lock(&own.unreachable) =
                        Some(cause.error(own.join.rank, "the process that made the unique id"));
                }
                Dialled::Declined => {}
            }
            wake.ring();
        };
        let dial = Dial::start(&reactor, &root, id.root_credentials(), Caller::default(), done);
        Ok(Attempt {
            connection,
            wake,
            sent: HashSet::new(),
            has_sent_failure: false,
            _dial: dial,
            _reactor: reactor,
        })
    }

    fn receive(&self, reply: Result<Reply, Errno>) -> Result<()> {
        let Self { join, segment, configuration: own, .. } = self;
        match reply {
            Ok(Reply::Company { .. }) if join.id.lacks_key() => {
                let message = format!(
                    "{} cannot join ranks on other machines without UNISONO_SECRET, since anyone who reaches {} \
                     could take a rank; set it to the same random text for every rank",
                    own.who,
                    join.id.root()
                );
                Err(Error::new(ErrorKind::InvalidUsage, message))
            }
            Ok(Reply::Company { key, configuration, root: (host, pid, process) }) => {
                *lock(&self.root) = Some((format!("{host}, pid {pid}"), process));
                segment.communicator.store(key, Relaxed);
                own.compare_version(&configuration).and_then(|()| own.compare_settings(&configuration))?;
                segment.spanning.store(1, Release);
                segment.ring();
                Ok(())
            }
            Ok(Reply::Progress(missing, root_rank)) => {
                segment.note_missing(&missing);
                *lock(&self.root_rank) = root_rank;
                Ok(())
            }
            Ok(Reply::Complete(records, leaders)) => match (&join.known, lock(&self.mesh).upgrade()) {
                (Some(known), _) => segment.mirror(&known.0, known.0[join.rank].home),
                (None, mesh) => mesh.map_or(Ok(()), |mesh| mesh.take_records(records, &leaders)),
            },
            Ok(Reply::Failure(failure)) => Err(failure.into()),
            Err(_) if segment.is_complete(join.ranks) => Ok(()),
            Err(cause) => self.lose_root(cause),
        }
    }

    fn lose_root(&self, cause: Errno) -> Result<()> {
        let Some((name, process)) = lock(&self.root).clone() else {
            let message =
                format!("rank {} lost the process that made the unique id: {cause}", self.join.rank);
            *lock(&self.unreachable) = Some(Error::new(ErrorKind::Remote, message));
            return Ok(());
        };
        let is_root =
            |&rank: &usize| self.segment.record(rank).is_some_and(|record| record.member.process == process);
        Err(match self.segment.locals().since(0).find(is_root).or(*lock(&self.root_rank)) {
            Some(rank) => failure::loss(rank, &format!("rank {rank} ({name})"), cause),
            None => Error::new(
                ErrorKind::Remote,
                format!(
                    "the process that made the unique id ({name}) was lost before all ranks had joined: {cause}"
                ),
            ),
        })
    }
}
