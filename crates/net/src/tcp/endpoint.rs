//! The endpoint: the connections that a process's links share. Whichever link is polled reads for all of them.

use std::collections::BTreeMap;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::{Duration, Instant};

use rustix::event::{Timespec, epoll};
use rustix::io::Errno;
use unisono_bootstrap::tcp::EventFd;
use unisono_bootstrap::{Error, Key, Result, Session, lock, random};

use super::connection::Connection;
use super::dial::{Dialler, Outcome};
use super::frame::{FAREWELL, Frame, MOST_STREAMS};
use super::mailbox::{Fault, Mailboxes};
use super::outbound::Origin;

const INSPECTION: Duration = Duration::from_secs(1);

/// What links must have in common to share an endpoint: the process, the key, and the rank's place among the
/// communicator's ranks in that process. So ranks that are threads do not take turns at one socket.
type Identity = (u128, Option<Key>, usize);

static ENDPOINTS: Mutex<Vec<(Identity, Weak<Endpoint>)>> = Mutex::new(Vec::new());

/// It lives as long as one of its links.
pub struct Endpoint {
    /// A random multiple of the number of streams.
    pub id: u64,
    pub dialler: Arc<Dialler>,
    /// Readable while a socket is, or the dialler has an outcome.
    pub epoll: Arc<OwnedFd>,
    state: Mutex<State>,
    /// How many threads wait for the state.
    waiters: AtomicUsize,
}

pub struct State {
    /// By the other endpoint.
    pub connections: BTreeMap<u64, Connection>,
    /// Those that have something to write.
    pub busy: Vec<u64>,
    pub mailboxes: Mailboxes,
    pub last_link: u32,
    /// For sleepers, who are far fewer than links.
    pub spare_doorbells: Vec<Arc<EventFd>>,
    inspected: Instant,
    epoll: Arc<OwnedFd>,
    dialler: Arc<Dialler>,
}

impl Endpoint {
    /// The one for this rank, opened if there is none.
    pub fn get(session: &Session) -> Result<Arc<Self>> {
        let (rank, members) = (session.rank(), session.members());
        let place = members[..rank].iter().filter(|member| member.process == members[rank].process).count();
        let identity = (members[rank].process, session.credentials("", rank).key, place);
        let mut endpoints = lock(&ENDPOINTS);
        endpoints.retain(|(_, endpoint)| endpoint.strong_count() > 0);
        if let Some(found) =
            endpoints.iter().find_map(|(known, endpoint)| (*known == identity).then(|| endpoint.upgrade())?)
        {
            return Ok(found);
        }
        let endpoint = Arc::new(Self::open()?);
        endpoints.push((identity, Arc::downgrade(&endpoint)));
        Ok(endpoint)
    }

    fn open() -> Result<Self> {
        let id = (u64::from_ne_bytes(random()?) >> 1).max(1).next_multiple_of(MOST_STREAMS as u64);
        let (dialler, failed) = (Dialler::new(id)?, |cause| Error::system("opening a TCP endpoint", cause));
        let epoll = Arc::new(epoll::create(epoll::CreateFlags::CLOEXEC).map_err(failed)?);
        epoll::add(&epoll, &dialler.doorbell, epoll::EventData::new_u64(0), epoll::EventFlags::IN)
            .map_err(failed)?;
        let state = State {
            connections: BTreeMap::new(),
            busy: Vec::new(),
            mailboxes: BTreeMap::new(),
            last_link: 0,
            spare_doorbells: Vec::new(),
            inspected: Instant::now(),
            epoll: epoll.clone(),
            dialler: dialler.clone(),
        };
        Ok(Self { id, dialler, epoll, state: Mutex::new(state), waiters: 0.into() })
    }

    /// Lets waiters go first, since a thread that polls without a pause would otherwise keep them out.
    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, State> {
        if self.waiters.load(Relaxed) == 0
            && let Ok(state) = self.state.try_lock()
        {
            return state;
        }
        if self.waiters.fetch_add(1, Relaxed) > 0 {
            std::thread::yield_now();
        }
        let state = lock(&self.state);
        self.waiters.fetch_sub(1, Relaxed);
        state
    }
}

impl State {
    /// The connection to `endpoint`, which need not have a stream yet.
    #[inline]
    pub fn connection(&mut self, endpoint: u64) -> (&mut Connection, &mut Mailboxes) {
        let open = || Connection::new(endpoint, self.epoll.clone());
        (self.connections.entry(endpoint).or_insert_with(open), &mut self.mailboxes)
    }

    /// Takes over what the dialler has made, and says whether there was anything.
    #[inline]
    pub fn collect(&mut self) -> bool {
        let outcomes = self.dialler.collect();
        let any = !outcomes.is_empty();
        for outcome in outcomes {
            match outcome {
                Outcome::Connected { endpoint, stream, socket } => {
                    let (connection, mailboxes) = self.connection(endpoint);
                    if connection.is_open(stream)
                        || stream == 0 && matches!(connection.end, Some((Some(_), _)))
                    {
                        // The other end has seen it break.
                        connection.finish(Some(Errno::CONNRESET), mailboxes);
                        self.connections.remove(&endpoint);
                    }
                    let (connection, mailboxes) = self.connection(endpoint);
                    connection
                        .attach(stream, socket)
                        .unwrap_or_else(|cause| connection.finish(Some(cause), mailboxes));
                    // Those that wait for it must now wait for room in it.
                    mailboxes
                        .values_mut()
                        .filter(|mailbox| mailbox.queued > 0)
                        .for_each(|mailbox| mailbox.wake());
                }
                Outcome::Failed { link, rank, unreachable } => {
                    let Some(mailbox) = self.mailboxes.get_mut(&link) else { continue };
                    let connection = self.connections.get(&mailbox.records[rank].endpoint);
                    if !connection.is_some_and(Connection::has_sockets) {
                        mailbox.faults.insert(rank, Fault::Unreachable(unreachable));
                        mailbox.wake();
                    }
                }
            }
        }
        any
    }

    /// Writes what `link` may write, and says whether anything left.
    #[inline]
    pub fn flush(&mut self, link: u32) -> bool {
        let mut has_moved = false;
        self.busy.retain(|endpoint| {
            let Some(connection) = self.connections.get_mut(endpoint) else { return false };
            has_moved |= connection.flush(link, &mut self.mailboxes);
            !connection.is_flushed()
        });
        has_moved
    }

    /// Reads from the endpoint that is `awaited`, or else from all that have something.
    #[inline]
    pub fn receive(&mut self, awaited: Option<u64>) {
        let only = || self.connections.keys().next().copied().filter(|_| self.connections.len() == 1);
        let has_one_stream =
            |endpoint: &u64| self.connections.get(endpoint).is_some_and(Connection::has_one_stream);
        if let Some(endpoint) = awaited.or_else(only).filter(has_one_stream) {
            return self.read(endpoint, 0);
        }
        let mut room = [MaybeUninit::uninit(); 64];
        let Ok((ready, _)) = epoll::wait(&self.epoll, &mut room, Some(&Timespec::default())) else { return };
        for token in ready.iter().map(|&epoll::Event { data, .. }| data.u64()) {
            let stream = token % MOST_STREAMS as u64;
            self.read(token - stream, stream as usize);
        }
    }

    #[inline]
    fn read(&mut self, endpoint: u64, stream: usize) {
        let Some(connection) = self.connections.get_mut(&endpoint) else { return };
        connection.receive(stream, &mut self.mailboxes);
        if connection.end.is_some() && !connection.has_sockets() {
            self.connections.remove(&endpoint);
            self.dialler.forget(endpoint);
        }
    }

    /// Now and then looks for cuts, and forgets connections that are of no more use.
    pub fn inspect(&mut self) {
        if self.inspected.elapsed() < INSPECTION {
            return;
        }
        self.inspected = Instant::now();
        self.connections.retain(|&endpoint, connection| {
            connection.inspect(&mut self.mailboxes);
            if connection.end.is_some() && !connection.has_sockets() {
                self.dialler.forget(endpoint);
            }
            connection.has_sockets() || !connection.is_flushed()
        });
    }

    pub fn cancel(&mut self, is_cancelled: impl Fn(Origin) -> bool) {
        for endpoint in &self.busy {
            self.connections
                .get_mut(endpoint)
                .into_iter()
                .for_each(|connection| connection.cancel(&is_cancelled));
        }
    }
}

impl Drop for State {
    fn drop(&mut self) {
        self.collect();
        let farewell = Frame { kind: FAREWELL, ..Frame::default() };
        for connection in self.connections.values_mut() {
            for stream in &mut connection.streams {
                stream.outbound.push(Origin::default(), &farewell, &[]);
            }
            connection.flush(0, &mut self.mailboxes);
            // Closing a socket that has unread bytes resets it.
            (0..MOST_STREAMS).for_each(|stream| _ = connection.receive(stream, &mut self.mailboxes));
        }
    }
}
