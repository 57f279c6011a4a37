//! The rendezvous: from an id to a session, or to the same error on every rank.

use std::os::fd::AsFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::client::Client;
use super::configuration::Configuration;
use super::{maker, root};
use crate::control::mesh::Mesh;
use crate::health::timeout::{self, GRACE, PARTING, POLL_INTERVAL, SlowWait};
use crate::health::watcher::{Next, Watcher};
use crate::id::claim;
use crate::os::process::this_thread;
use crate::segment::entry::{Member, Record};
use crate::segment::local_socket::{LocalSocket, Visit};
use crate::segment::membership::Membership;
use crate::segment::{Segment, failure};
use crate::tcp::{Listener, Service, Site, check_interfaces};
use crate::{Error, ErrorKind, Join, MAX_RANKS, Result, Session, Stopwatch, lock, warn};

/// When a join that knows why ranks may be unable to come says so. They may only be late, so it is no error.
const EXPLAIN_AFTER: Duration = Duration::from_secs(5);

impl Session {
    /// Blocks until all ranks have joined. An error also raises the abort flag.
    ///
    /// After a failure one rank may stay for up to a second, to tell the ranks that are still on their way.
    pub fn join(join: Join) -> Result<Self> {
        let join = Join { id: join.id.with_current_key(), ..join };
        Arrival::new(&join).and_then(Arrival::run).inspect_err(|error| join.abort_flag.raise(error.clone()))
    }
}

/// One rank on its way in.
struct Arrival<'a> {
    join: &'a Join,
    member: Member,
    configuration: Configuration,
    began: Stopwatch,
    watcher: Arc<Watcher>,
    /// Held by the leader.
    socket: Option<LocalSocket>,

    /// Held by the leader, if the id can span machines.
    client: Option<Client>,
    membership: Option<Membership>,
    /// Made once another machine has been heard of, with a root for the children whose ids name this rank.
    mesh: Option<(Arc<Mesh>, Arc<Service>)>,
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
        let configuration = Configuration::new(join, who);
        let watcher = Watcher::get().inspect_err(|error| tell_next_leader(join, &configuration, error))?;
        Ok(Self {
            join,
            member,
            configuration,
            began: Stopwatch::start(),
            watcher,
            socket: None,

            client: None,
            membership: None,
            mesh: None,
            stated_root,
        })
    }

    fn run(mut self) -> Result<Session> {
        let (visit, segment) = self.find_segment()?;
        // Only the frozen part of another version's segment may be touched, so it is not kept on offer.
        let leader = Configuration::posted(&segment);
        if let Some(leader) = &leader {
            self.configuration.compare_version(leader).inspect_err(|error| self.report(&segment, error))?;
        }
        let entered = self.enter(&segment, leader).and_then(|()| self.open_port(&segment));
        drop(visit);
        let weak = Arc::downgrade(&segment);
        self.join.abort_flag.on_raise(Box::new(move || _ = weak.upgrade().inspect(|segment| segment.ring())));
        match entered.and_then(|()| self.await_the_others(&segment)) {
            Ok(()) => {
                let membership = self.membership.expect("`enter` has succeeded");
                lock(&segment.descriptor).take();

                let session = Session::new(self.join, segment, membership, self.mesh);
                // Until the mesh stands, failures still travel by way of the client.
                session.call_neighbours().map(|()| session)
            }
            Err(error) => {
                self.report(&segment, &error);
                let is_starved = error.kind() == ErrorKind::System;
                if self.client.take_if(|client| is_starved && client.is_stranded()).is_some() {
                    self.socket.iter_mut().for_each(LocalSocket::give_up_the_reserve);
                    Client::stand_in(self.join, &self.configuration, &error);
                }
                self.keep_on_offer(segment);
                Err(error)
            }
        }
    }

    /// Fetches the segment from the leader, or becomes the leader.
    fn find_segment(&mut self) -> Result<(Option<Visit>, Arc<Segment>)> {
        let Join { rank, timeout, .. } = *self.join;
        let (began, mut warned, mut parting) = (self.began, false, None);
        let mut go_on = |leader: u32| {
            if self.join.abort_flag.is_raised()
                && parting.get_or_insert_with(Instant::now).elapsed() > PARTING
            {
                return self.join.abort_flag.check();
            }
            let wait = SlowWait { rank, what: &"initialisation", waited: began.elapsed(), timeout };
            // A leader that has not answered has not told its rank, but the kernel knows its process.
            let process = if leader == 0 { String::new() } else { format!(", pid {leader}") };
            wait.judge(
                || format!("an answer from the first rank to arrive ({}{process})", self.member.host),
                || !std::mem::replace(&mut warned, true),
            )
        };
        let mut pause = Duration::from_micros(50);
        loop {
            match fetch_segment(self.join, &self.configuration, &mut go_on)? {
                Some((visit, segment)) if !self.is_retrying(&segment) => return Ok((Some(visit), segment)),
                Some(_) => {}
                None => {
                    if let Some(socket) = LocalSocket::open(self.join.id, self.join.socket_name())? {
                        return self.host(socket).map(|segment| (None, segment));
                    }
                }
            }
            go_on(0)?;
            std::thread::sleep(pause);
            pause = POLL_INTERVAL.min(pause * 2);
        }
    }

    fn host(&mut self, mut socket: LocalSocket) -> Result<Arc<Segment>> {
        let segment = Segment::create(self.join.ranks)
            .and_then(|segment| socket.reserve_a_descriptor().map(|()| segment));
        // Without a segment the local socket closes here, so that another rank can open it.
        self.socket = segment.is_ok().then_some(socket);
        self.client =
            segment.as_ref().ok().and_then(|segment| Client::new(self.join, &self.configuration, segment));
        if let (Ok(segment), Some(obstacle)) = (&segment, obstacle(self.join)) {
            segment.trouble.write(format!("\n  {obstacle}").as_bytes());
        }
        segment.inspect_err(|error| tell_next_leader(self.join, &self.configuration, error))
    }

    /// Whether `segment` belongs to a failed join that this rank has already come out of.
    fn is_retrying(&self, segment: &Segment) -> bool {
        let (Some(failure), Some(record)) = (segment.reported(), segment.record(self.join.rank)) else {
            return false;
        };
        // After invalid usage, another thread with this rank's number is more likely one more duplicate.
        record.member.process == self.member.process
            && (failure.kind() != ErrorKind::InvalidUsage
                || segment.entries()[self.join.rank].holder() == this_thread())
    }

    fn record(&self, segment: &Segment) -> Record {
        let contact = self.mesh.as_ref().map(|(mesh, _)| mesh.contact.clone());
        Record { rank: self.join.rank, member: self.member.clone(), home: segment.key(), contact }
    }

    fn enter(&mut self, segment: &Arc<Segment>, leader: Option<Configuration>) -> Result<()> {
        let Join { rank, ranks, .. } = *self.join;
        let agreed = self.join.check_numbers().and_then(|()| {
            segment.expected.fetch_max(ranks as u32, Relaxed);
            match leader {
                _ if self.join.id.is_contested() => Err(claim::conflict(rank, &self.configuration.who)),
                Some(leader) => self.configuration.compare_settings(&leader),
                None if self.socket.is_some() => self.configuration.post(segment),
                // The leader failed before it could post its configuration, and has reported why.
                None => Ok(()),
            }
        });
        // An earlier failure is the better explanation of a disagreement with the leader.
        let agreed = agreed.map_err(|error| match error.kind() {
            ErrorKind::InvalidUsage => segment.reported().unwrap_or(error),
            _ => error,
        });
        // The report comes before the entry, or the leader could count this rank and start. The entry is taken even
        // so, to show that this rank need not be waited for.
        let agreed =
            self.join.abort_flag.check().and(agreed).inspect_err(|error| self.report(segment, error));
        self.membership = Membership::take(segment, &self.record(segment), &self.watcher);
        agreed?;
        if self.membership.is_some() {
            return Ok(());
        }
        Err(segment
            .reported()
            .unwrap_or_else(|| failure::duplicate(rank, &segment.describe(rank), &self.configuration.who)))
    }

    /// Lets other machines call this rank, if there are any.
    fn open_port(&mut self, segment: &Arc<Segment>) -> Result<()> {
        if let Some(Err(_)) = self.stated_root {
            self.stated_root = offer_stated_root(self.join);
        }
        if self.mesh.is_none() && segment.spans_machines() {
            check_interfaces().map_err(|error| error.blaming(self.join.rank))?;
            let wake = self.client.as_ref().and_then(Client::wake).map_or_else(Weak::new, Arc::downgrade);
            let mesh = Mesh::new(self.join.id, segment, self.join.rank, wake)?;
            let root = mesh.multiplexer.listener.offer(self.join.id.root_credentials(), root::serve);
            self.client.iter().for_each(|client| client.use_mesh(&mesh));
            self.mesh = Some((mesh, root));
            segment.post(&self.record(segment));
        }
        Ok(())
    }

    fn await_the_others(&mut self, segment: &Arc<Segment>) -> Result<()> {
        let Join { rank, ranks, timeout, .. } = *self.join;
        let mut has_explained = false;
        loop {
            let rings = segment.rings();
            self.open_port(segment)?;
            let pause = self.client.as_mut().map_or(Ok(POLL_INTERVAL), Client::sync)?;
            // Read before the failure, since a rank reports before it takes its entry.
            let has_all = self.socket.is_some() && segment.is_complete(ranks);
            let failure = segment.failure(ranks);
            if segment.started.load(Acquire) != 0 {
                return Ok(());
            }
            self.join.abort_flag.check()?;
            failure.map_or(Ok(()), Err)?;
            Listener::check(self.began.elapsed())?;
            // The local socket closes first, so that a rank that joins again under this id finds a new segment.
            let is_complete = has_all && self.client.as_ref().is_none_or(Client::has_sent_records);
            if is_complete && self.socket.take().is_some() {
                if !segment.spans_machines() {
                    maker::notify(&self.join.id, false);
                }
                segment.started.store(1, Release);
                segment.ring();
                return Ok(());
            }
            let whom = || match segment.missing(ranks) {
                missing if missing.count > 0 => {
                    format!("{} to join", missing.list(|rank| format!("rank {rank}")))
                }
                _ => Configuration::posted(segment).map_or_else(String::new, |leader| leader.who),
            };
            if !has_explained && self.began.elapsed() > EXPLAIN_AFTER {
                let (trouble, speaks) =
                    (self.trouble(segment), self.socket.is_some() || self.stated_root.is_some());
                if speaks && !trouble.is_empty() {
                    warn!("rank {rank} is waiting for {}{trouble}", whom());
                    has_explained = true;
                }
            }
            SlowWait { rank, what: &"initialisation", waited: self.began.elapsed(), timeout }
                .judge_and_explain(
                    whom,
                    |_| self.trouble(segment),
                    || segment.warned.fetch_max(1, Relaxed) == 0,
                )
                .map_err(|error| {
                    segment.missing(ranks).first.into_iter().take(1).fold(error, Error::blaming)
                })?;
            match &mut self.socket {
                Some(socket) => serve(socket, self.client.as_ref(), segment, pause)?,
                None => segment.sleep(rings, timeout::nap(segment.locals().since(0).len())),
            }
        }
    }

    /// Why other machines may be missing, as lines for the end of a message.
    fn trouble(&self, segment: &Segment) -> String {
        match &self.stated_root {
            Some(Err(error)) => format!("\n  only ranks on this machine can join: {}", error.message()),
            _ => segment.trouble.read(),
        }
    }

    fn report(&self, segment: &Segment, error: &Error) {
        segment.report(self.join.rank, &self.configuration.who, error);
    }

    /// Keeps the failed segment on offer until all ranks have seen it or the grace is over.
    fn keep_on_offer(self, segment: Arc<Segment>) {
        let Self { join, watcher, socket, mut client, membership, mesh, .. } = self;
        drop((membership, mesh));
        let began = Instant::now();
        let is_needed = move |segment: &Segment| {
            let expected = (segment.expected.load(Relaxed) as usize).min(MAX_RANKS);
            began.elapsed() < GRACE && (expected == 0 || segment.missing(expected).count > 0)
        };
        // If the leader has died, a survivor takes its place.
        let leader_died = || segment.locals().since(0).any(|rank| segment.entries()[rank].has_died());
        let take_over = || {
            (is_needed(&segment) && leader_died())
                .then(|| LocalSocket::open(join.id, join.socket_name()).ok()?)?
        };
        let Some(mut socket) = socket.or_else(take_over) else { return };
        // Says whether the other machines are yet to be told, unless the offer is over.
        let mut serve = move |timeout: Duration| {
            let tells_others = is_needed(&segment) || segment.spans_machines();
            client.take_if(|client| !tells_others || client.sync().is_err());
            let is_under_way = client.as_ref().is_some_and(Client::is_under_way) && began.elapsed() < PARTING;
            ((is_needed(&segment) || is_under_way)
                && serve(&mut socket, client.as_ref(), &segment, timeout).is_ok())
            .then_some(is_under_way)
        };
        // Waiting here keeps the process, and with it the local socket, alive. An abort may not wait for more ranks.
        loop {
            let is_aborted = join.abort_flag.is_raised();
            match serve(if is_aborted { Duration::from_millis(1) } else { POLL_INTERVAL }) {
                None => return,
                Some(false) if is_aborted => break,
                Some(_) => {}
            }
        }
        let keep_running = watcher.clone();
        watcher.add(move |_| {
            let _ = &keep_running;
            serve(Duration::ZERO).map_or(Next::Never, |_| Next::Tick)
        });
    }
}

/// A failure is not final: the ranks of one machine do without the port, and it may become free.
fn offer_stated_root(join: &Join) -> Option<Result<Arc<Service>>> {
    (join.id.is_stated() && join.rank == 0 && join.ranks > 1).then(|| maker::offer_stated_root(&join.id))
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

fn serve(
    socket: &mut LocalSocket,
    client: Option<&Client>,
    segment: &Segment,
    timeout: Duration,
) -> Result<()> {
    let (descriptor, wake) = (lock(&segment.descriptor).clone(), client.and_then(Client::wake));
    // A rank of any version expects three.
    let offered = descriptor.as_ref().map_or(Vec::new(), |descriptor| vec![descriptor.as_fd(); 3]);
    socket.serve(segment, &offered, wake.map(AsFd::as_fd), timeout.min(POLL_INTERVAL))
}

/// The leader's segment, if there is a leader and it stays to the end.
fn fetch_segment(
    join: &Join,
    own: &Configuration,
    go_on: impl FnMut(u32) -> Result<()>,
) -> Result<Option<(Visit, Arc<Segment>)>> {
    let Some(visit) = Visit::begin(&join.id, join.socket_name(), go_on)? else { return Ok(None) };
    let segment = Segment::adopt(|| Ok(visit.receive(1)?.into_iter().next()));
    let segment = segment.inspect_err(|cause| visit.complain(own.rank, &own.who, cause))?;
    Ok(segment.map(|segment| (visit, segment)))
}

/// For a rank that has no segment of its own on which to report `error`.
fn tell_next_leader(join: &Join, configuration: &Configuration, error: &Error) {
    Client::stand_in(join, configuration, error);
    let deadline = Instant::now() + GRACE;
    let go_on = || if Instant::now() < deadline { join.abort_flag.check() } else { Err(error.clone()) };
    while join.ranks > 1 && go_on().is_ok() {
        match fetch_segment(join, configuration, |_| go_on()) {
            Ok(Some((_, segment))) => return segment.report(join.rank, &configuration.who, error),
            Ok(None) => std::thread::sleep(POLL_INTERVAL),
            Err(_) => return,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::UniqueId;
    use crate::os::descriptors;
    use crate::os::unix::{abstract_address, readable, socket};
    use crate::rendezvous::configuration::VERSION;
    use crate::segment::local_socket::MOST_VISITORS;
    use rustix::net::{self, RecvFlags};

    #[test]
    fn a_leader_that_does_not_answer_is_named() {
        let join =
            Join { timeout: Some(Duration::from_millis(200)), ..Join::new(UniqueId::new().unwrap(), 1, 2) };
        let _unattended = LocalSocket::open(join.id, join.socket_name()).unwrap().unwrap();
        let error = Session::join(join).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Timeout);
        assert!(error.to_string().contains(&format!("pid {})", std::process::id())), "{error}");
    }

    #[test]
    fn junk_and_silence_get_nothing_and_hold_up_nobody() {
        let id = UniqueId::new().unwrap();
        let timeout = Some(Duration::from_secs(20));
        let join = move |rank| Session::join(Join { timeout, ..Join::new(id, rank, 2) });
        let leader = std::thread::spawn(move || join(0));
        let connect = || loop {
            let socket = socket().unwrap();
            if net::connect(&socket, &abstract_address(Join::new(id, 0, 2).socket_name()).unwrap()).is_ok() {
                break socket;
            }
            std::thread::sleep(Duration::from_millis(1));
        };
        let _silent: Vec<_> = (0..MOST_VISITORS + 8).map(|_| connect()).collect();
        for junk in [&b"GET / HTTP/1.1\r\n\r\n"[..], &[7; 64], &[7; 5000]] {
            let stranger = connect();
            let next_message = || {
                assert_eq!(readable([stranger.as_fd()], Duration::from_secs(20)).unwrap(), [true]);
                let (bytes, descriptors) =
                    descriptors::receive(&stranger, &mut [0; 64], 0, RecvFlags::empty()).unwrap();
                (bytes, descriptors.len())
            };
            assert_eq!(next_message(), (32, 0));
            descriptors::send(&stranger, junk, &[]).unwrap();
            assert_eq!(next_message(), (0, 0));
        }
        assert_eq!(join(1).unwrap().members(), leader.join().unwrap().unwrap().members());
    }

    #[test]
    fn another_version_is_named_on_both_sides() {
        let id = UniqueId::new().unwrap();
        let timeout = Some(Duration::from_secs(20));
        let join = |rank| Join { timeout, ..Join::new(id, rank, 2) };
        let segment = Segment::create(2).unwrap();
        let mut older = Configuration::new(&join(0), "rank 0".into());
        older.version = "0.0.1".into();
        older.post(&segment).unwrap();
        let mut socket = LocalSocket::open(id, join(0).socket_name()).unwrap().unwrap();
        let visitor = join(1);
        let visitor = std::thread::spawn(|| Session::join(visitor));
        while !visitor.is_finished() {
            serve(&mut socket, None, &segment, Duration::from_millis(5)).unwrap();
        }
        for error in [visitor.join().unwrap().unwrap_err(), segment.reported().unwrap()] {
            assert_eq!((error.kind(), error.rank()), (ErrorKind::InvalidUsage, Some(1)));
            assert!(error.to_string().contains("0.0.1") && error.to_string().contains(VERSION), "{error}");
        }
    }
}
