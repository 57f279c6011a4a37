//! The link over TCP: the calling thread writes to and reads from its peers' sockets itself.

mod connection;
mod frame;
mod inbound;
mod outbound;
mod streams;

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;

use super::{Event, Link, MESSAGE_BYTES, Memory, Region, Write};
use connection::Connection;
use frame::Frame;
use inbound::{Fault, Regions};
use outbound::Outbound;
use streams::Streams;
use unisono_bootstrap::{Error, ErrorKind, Result, Session, Stopwatch};

/// With an awaited peer, the others are looked at in one poll of this many.
const SWEEP_EVERY: u32 = 16;
/// How often sockets are inspected. A broken one waits as long for the session, which may know the reason.
const INSPECTION: Duration = Duration::from_secs(1);

pub(super) struct Tcp {
    streams: Streams,
    connections: Vec<Connection>,
    /// By rank: its place among the connections.
    places: Box<[Option<u16>]>,
    /// The places of those with something to write or to report.
    busy: Vec<usize>,
    regions: Regions,
    registered: u32,
    polls: u32,
    inspected: Instant,
    /// Room for a sweep's lists: the sockets, and the place of each one's connection. Both are empty in between.
    polled: (Vec<PollFd<'static>>, Vec<usize>),
    session: Arc<Session>,
}

impl Tcp {
    pub fn open(session: &Arc<Session>, label: &str) -> Result<Self> {
        Ok(Self {
            streams: Streams::new(session, label)?,
            connections: Vec::new(),
            places: vec![None; session.ranks()].into(),
            busy: Vec::new(),
            regions: Vec::new(),
            registered: 0,
            polls: 0,
            inspected: Instant::now(),
            polled: Default::default(),
            session: session.clone(),
        })
    }

    #[inline]
    fn place(&mut self, peer: usize) -> usize {
        usize::from(*self.places[peer].get_or_insert_with(|| {
            self.connections.push(Connection::new(peer));
            self.connections.len() as u16 - 1
        }))
    }

    /// Has `push` queue `bytes` for `peer` on so many streams, and writes what can be written.
    #[inline]
    fn post(&mut self, peer: usize, bytes: usize, push: impl FnOnce(&mut Outbound, usize)) -> Result<()> {
        if peer >= self.places.len() || peer == self.session.rank() {
            return Err(Error::new(ErrorKind::InvalidArgument, format!("a link cannot send to rank {peer}")));
        }
        let place = self.place(peer);
        let connection = &mut self.connections[place];
        while connection.requested < Outbound::stripes_for(bytes, self.streams.most(peer)) {
            self.streams.request(peer, connection.requested);
            connection.requested += 1;
        }
        if connection.outbound.is_idle() && !self.busy.contains(&place) {
            self.busy.push(place);
        }
        let streams = connection.streams();
        push(&mut connection.outbound, streams);
        connection.flush();
        Ok(())
    }

    /// Takes over the streams that the reactor has made, and says whether there were any.
    #[inline]
    fn collect_streams(&mut self) -> Result<bool> {
        let arrivals = self.streams.collect();
        let any = !arrivals.is_empty();
        for (peer, stream, outcome) in arrivals {
            let place = self.place(peer);
            let connection = &mut self.connections[place];
            match outcome {
                Ok(socket) => _ = connection.sockets[stream].get_or_insert(socket),
                // One stream will do.
                Err(_) if stream > 0 || connection.sockets[0].is_some() => {}
                Err(_) if self.session.has_left(peer) => connection.abandon(),
                Err(unreachable) => {
                    return Err(self.session.fail(unreachable.blaming(
                        self.session.rank(),
                        peer,
                        &self.session.describe(peer),
                    )));
                }
            }
        }
        Ok(any)
    }

    #[inline]
    fn receive(&mut self, place: usize, each: &mut dyn FnMut(Event<'_>)) -> Result<bool> {
        // SAFETY: the user keeps regions valid while they are registered.
        let outcome = unsafe { self.connections[place].receive(&self.regions, each) };
        outcome.map_err(|fault| self.failure(self.connections[place].peer, fault))
    }

    /// Reads from all connections that have something.
    fn sweep(&mut self, each: &mut dyn FnMut(Event<'_>)) -> Result<bool> {
        if self.inspected.elapsed() >= INSPECTION / 4 {
            self.inspect()?;
        }
        if self.connections.len() == 1 {
            return self.receive(0, each);
        }
        let (mut polled, mut places): (Vec<PollFd<'_>>, _) = std::mem::take(&mut self.polled);
        for (place, connection) in self.connections.iter().enumerate() {
            polled.extend(connection.interests());
            places.resize(polled.len(), place);
        }
        wait(&mut polled, Duration::ZERO)?;
        let mut is_ready = polled.iter().map(|socket| !(socket.revents() - PollFlags::OUT).is_empty());
        places.retain(|_| is_ready.next() == Some(true));
        places.dedup();
        // Collecting an emptied list keeps its room, and ends its borrows.
        let polled = polled.into_iter().map_while(|_| None).collect();
        let has_moved =
            places.drain(..).try_fold(false, |any, place| self.receive(place, each).map(|moved| any | moved));
        self.polled = (polled, places);
        has_moved
    }

    fn inspect(&mut self) -> Result<()> {
        self.inspected = Instant::now();
        for connection in &mut self.connections {
            connection.inspect();
            // It is for a wait that needs a peer that has left to fail.
            if connection.breakage.is_some() && self.session.has_left(connection.peer) {
                connection.abandon();
            }
        }
        let mut broken = (self.connections.iter())
            .filter_map(|connection| Some((connection.peer, connection.breakage?)))
            .filter(|&(peer, _)| !self.session.has_left(peer));
        let overdue = broken.find(|(_, (_, since))| since.elapsed() > INSPECTION);
        overdue.map_or(Ok(()), |(peer, (cause, _))| Err(self.failure(peer, Fault::Broken(cause))))
    }

    #[cold]
    fn failure(&self, peer: usize, fault: Fault) -> Error {
        let (who, rank) = (self.session.describe(peer), self.session.rank());
        let remote = |message: String| Error::new(ErrorKind::Remote, message).blaming(peer);
        self.session.fail(match fault {
            Fault::Broken(cause @ (Errno::CONNRESET | Errno::PIPE)) => {
                remote(format!("the connection between rank {rank} and {who} broke: {cause}"))
            }
            Fault::Broken(cause) => self.session.lost_connection(peer, cause),
            Fault::Garbled => self.session.lost_connection(peer, Errno::BADMSG),
            Fault::OutOfRange { offset, bytes } => remote(format!(
                "{who} wrote {bytes} bytes at offset {offset}, outside the memory that rank {rank} has registered"
            )),
        })
    }

    /// Waits until the peers' kernels hold all that was sent, since closing a socket can discard the rest.
    fn deliver(&mut self) -> Result<()> {
        self.collect_streams()?;
        for connection in
            self.connections.iter_mut().filter(|connection| connection.streams() + connection.requested > 0)
        {
            connection.outbound.push(Frame::Farewell, &[]);
        }
        let (began, mut warned) = (Stopwatch::start(), false);
        loop {
            self.collect_streams()?;
            for connection in &mut self.connections {
                connection.flush();
                connection.drain();
            }
            let is_needed = |connection: &&Connection| {
                !connection.is_delivered() && !self.session.has_left(connection.peer)
            };
            let Some(connection) = self.connections.iter().find(is_needed) else { return Ok(()) };
            self.session.late(
                connection.peer,
                &"the delivery of its last data",
                began.elapsed(),
                &mut warned,
            )?;
            std::thread::sleep(
                (began.elapsed() / 8).clamp(Duration::from_micros(50), Duration::from_millis(10)),
            );
        }
    }
}

impl Link for Tcp {
    fn name(&self) -> String {
        "TCP".to_owned()
    }

    fn serves(&self, memory: Memory) -> bool {
        memory == Memory::Host
    }

    unsafe fn register(&mut self, address: *mut u8, bytes: usize, memory: Memory) -> Result<Region> {
        if !self.serves(memory) {
            return Err(Error::new(ErrorKind::InvalidArgument, "TCP cannot reach a GPU's memory"));
        }
        self.registered = self.registered.wrapping_add(1);
        let region = Region { key: self.registered.into(), base: 0, bytes: bytes as u64 };
        self.regions.push((region, address.expose_provenance()));
        Ok(region)
    }

    fn deregister(&mut self, region: Region) {
        self.regions.retain(|(known, _)| known.key != region.key);
    }

    unsafe fn write(&mut self, peer: usize, write: &Write<'_>) -> Result<()> {
        let length = write.checked_length()? as usize;
        // SAFETY: the caller's promise is the one that the queue asks for.
        self.post(peer, length, |outbound, streams| unsafe { outbound.push_write(write, streams) })
    }

    fn send(&mut self, peer: usize, message: &[u8]) -> Result<()> {
        if message.len() > MESSAGE_BYTES {
            let problem = format!("a message of {} bytes is longer than {MESSAGE_BYTES}", message.len());
            return Err(Error::new(ErrorKind::InvalidArgument, problem));
        }
        self.post(peer, 0, |outbound, _| outbound.push(Frame::Message { bytes: message.len() }, message))
    }

    fn is_flushed(&self) -> bool {
        self.busy.iter().all(|&place| self.connections[place].outbound.is_flushed())
    }

    fn poll(&mut self, awaited: Option<usize>, each: &mut dyn FnMut(Event<'_>)) -> Result<bool> {
        let mut has_moved = self.collect_streams()?;
        self.busy.retain(|&place| {
            let connection = &mut self.connections[place];
            has_moved |= connection.flush();
            while let Some(word) = connection.outbound.next_sent() {
                each(Event::Sent { peer: connection.peer, word });
                has_moved = true;
            }
            !connection.outbound.is_idle()
        });
        self.polls = self.polls.wrapping_add(1);
        let place = awaited
            .and_then(|peer| *self.places.get(peer)?)
            .filter(|_| !self.polls.is_multiple_of(SWEEP_EVERY));
        let has_received = match place {
            Some(place) => self.receive(place.into(), each),
            None => self.sweep(each),
        };
        Ok(has_moved | has_received?)
    }

    fn sleep(&mut self, also: Option<BorrowedFd<'_>>, at_most: Duration) -> Result<()> {
        // Whatever ends the sleep, the next poll must look at it.
        self.polls = SWEEP_EVERY - 1;
        if self.busy.iter().any(|&place| self.connections[place].outbound.has_sent()) {
            return Ok(());
        }
        let mut polled: Vec<_> = self.connections.iter().flat_map(Connection::interests).collect();
        polled.push(PollFd::new(&self.streams.hall.bell, PollFlags::IN));
        polled.extend(also.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)));
        wait(&mut polled, at_most.min(INSPECTION))
    }
}

impl Drop for Tcp {
    fn drop(&mut self) {
        if !(self.session.is_inherited() || self.session.abort_flag().is_raised() || std::thread::panicking())
        {
            // A failure has raised the abort flag, and there is nobody else to tell.
            let _ = self.deliver();
        }
    }
}

fn wait(polled: &mut [PollFd<'_>], at_most: Duration) -> Result<()> {
    match poll(polled, at_most.try_into().ok().as_ref()) {
        Ok(_) | Err(Errno::INTR) => Ok(()),
        Err(cause) => Err(Error::system("waiting for the network", cause)),
    }
}
