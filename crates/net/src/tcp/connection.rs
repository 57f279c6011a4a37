//! The streams between two endpoints, which carry the traffic of all their links.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::epoll;
use rustix::io::{Errno, Result};
use rustix::net::sockopt;
use unisono_bootstrap::tcp::Socket;

use super::frame::MOST_STREAMS;
use super::inbound::Inbound;
use super::mailbox::{Delivery, Mailboxes};
use super::outbound::{Origin, Outbound};

/// How long a stream must look cut. The session judges cuts, and sooner. After an outage that it survives, the
/// kernel may pause as long again before it retransmits.
const CUT_TIMEOUT: Duration = Duration::from_secs(30);
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(5);
/// How long the other streams are read after one has broken and they have fallen silent.
const TRAILING: Duration = Duration::from_secs(5);
/// A stream that keeps bringing more must leave time for the others.
const MOST_READS: usize = 4;

pub struct Connection {
    /// The other endpoint.
    endpoint: u64,
    pub streams: [Stream; MOST_STREAMS],
    /// How many streams this end has asked for.
    pub requested: usize,
    /// Set once nothing more is written: why, unless there was a farewell, and when the last bytes came.
    pub end: Option<(Option<Errno>, Instant)>,
    epoll: Arc<OwnedFd>,
}

#[derive(Default)]
pub struct Stream {
    open: Option<(Arc<Socket>, Inbound)>,
    pub outbound: Outbound,
    /// Only reading can tell whether the peer has left in good order, so this waits for the next inspection.
    write_error: Option<Errno>,
    looks_cut_since: Option<Instant>,
}

impl Stream {
    #[inline]
    pub fn socket(&self) -> Option<&Arc<Socket>> {
        self.open.as_ref().map(|(socket, _)| socket).filter(|_| self.write_error.is_none())
    }

    /// Whether the other kernel holds the first `bytes` that were written, or never will.
    pub fn has_delivered(&self, bytes: u64) -> bool {
        self.socket().is_none_or(|socket| {
            socket.unacknowledged() as u64 <= self.outbound.written.saturating_sub(bytes)
        })
    }
}

impl Connection {
    pub fn new(endpoint: u64, epoll: Arc<OwnedFd>) -> Self {
        Self { endpoint, streams: Default::default(), requested: 0, end: None, epoll }
    }

    /// The descriptor of `epoll` then gives the sum of the other endpoint and the stream's number.
    pub fn attach(&mut self, stream: usize, socket: Socket) -> Result<()> {
        // A socket without these options still works.
        let _ = sockopt::set_tcp_keepidle(&socket, 3 * KEEPALIVE_INTERVAL);
        let _ = sockopt::set_tcp_keepintvl(&socket, KEEPALIVE_INTERVAL);
        let _ = sockopt::set_tcp_keepcnt(&socket, CUT_TIMEOUT.div_duration_f32(KEEPALIVE_INTERVAL) as u32);
        let token = epoll::EventData::new_u64(self.endpoint + stream as u64);
        epoll::add(&self.epoll, &socket, token, epoll::EventFlags::IN)?;
        self.streams[stream].open = Some((Arc::new(socket), Inbound::new()));
        Ok(())
    }

    pub fn is_open(&self, stream: usize) -> bool {
        self.streams[stream].open.is_some()
    }

    pub fn has_sockets(&self) -> bool {
        (0..MOST_STREAMS).any(|stream| self.is_open(stream))
    }

    #[inline]
    pub fn has_one_stream(&self) -> bool {
        (0..MOST_STREAMS).all(|stream| self.is_open(stream) == (stream == 0))
    }

    /// How many streams a write can use.
    #[inline]
    pub fn width(&self) -> usize {
        self.streams.iter().take_while(|stream| stream.open.is_some()).count()
    }

    #[inline]
    pub fn is_flushed(&self) -> bool {
        self.streams.iter().all(|stream| stream.outbound.is_empty())
    }

    pub fn cancel(&mut self, is_cancelled: impl Fn(Origin) -> bool) {
        self.streams.iter_mut().for_each(|stream| stream.outbound.cancel(&is_cancelled));
    }

    /// Writes what `link` may write, and says whether anything left.
    #[inline]
    pub fn flush(&mut self, link: u32, mailboxes: &mut Mailboxes) -> bool {
        let mut has_moved = false;
        for Stream { open, outbound, write_error, .. } in &mut self.streams {
            let Some((socket, _)) = open.as_ref().filter(|_| !outbound.is_empty() && write_error.is_none())
            else {
                continue;
            };
            let has_left =
                |origin: Origin| _ = mailboxes.get_mut(&origin.link).map(|mailbox| mailbox.note_sent(origin));
            let outcome = outbound.flush(link, |slices| socket.write_vectored(slices), has_left);
            has_moved |= outcome == Ok(true);
            *write_error = outcome.err();
            let Some(next) = outbound.next_link().filter(|&next| next != link) else { continue };
            match mailboxes.get_mut(&next).filter(|mailbox| !mailbox.abort_flag.is_raised()) {
                Some(mailbox) => mailbox.wake(),
                None => outbound.cancel(|origin| origin.link == next),
            }
        }
        has_moved
    }

    /// Says whether anything happened.
    #[inline]
    pub fn receive(&mut self, stream: usize, mailboxes: &mut Mailboxes) -> bool {
        let Some((socket, inbound)) = &mut self.streams[stream].open else { return false };
        let mut delivery = Delivery { mailboxes, endpoint: self.endpoint };
        let (mut has_moved, mut reads) = (false, 0);
        let cause = loop {
            let (bytes, is_drained) = match inbound.advance(|into| socket.read_vectored(into), &mut delivery)
            {
                Ok(_) if inbound.has_said_farewell => break None,
                Ok(outcome) => outcome,
                Err(cause) => break Some(cause),
            };
            (has_moved, reads) = (has_moved || bytes > 0, reads + 1);
            if (is_drained || reads >= MOST_READS) && !socket.has_unread() {
                if let Some((_, last)) = self.end.as_mut().filter(|_| has_moved) {
                    *last = Instant::now();
                }
                return has_moved;
            }
        };
        self.close(stream);
        self.finish(cause, mailboxes);
        if cause == Some(Errno::BADMSG) {
            (0..MOST_STREAMS).for_each(|stream| self.close(stream));
        }
        true
    }

    /// Stops writing. What the peer sent before may still be read.
    #[cold]
    pub fn finish(&mut self, cause: Option<Errno>, mailboxes: &mut Mailboxes) {
        let cause = self.end.get_or_insert((cause, Instant::now())).0;
        self.streams.iter_mut().for_each(|stream| stream.outbound = Outbound::default());
        mailboxes.values_mut().for_each(|mailbox| mailbox.note_end(self.endpoint, cause));
    }

    /// Looks for a cut, and closes what is left of a broken connection.
    pub fn inspect(&mut self, mailboxes: &mut Mailboxes) {
        let now = Instant::now();
        for index in 0..MOST_STREAMS {
            if self.receive(index, mailboxes) {
                continue;
            }
            let stream = &mut self.streams[index];
            let looks_cut = stream.socket().is_some_and(|socket| socket.is_cut());
            stream.looks_cut_since = looks_cut.then(|| stream.looks_cut_since.unwrap_or(now));
            let is_cut = stream.looks_cut_since.is_some_and(|since| now - since > CUT_TIMEOUT);
            if let Some(cause) = stream.write_error.take().or(is_cut.then_some(Errno::TIMEDOUT)) {
                self.close(index);
                self.finish(Some(cause), mailboxes);
            }
        }
        if matches!(self.end, Some((Some(_), last)) if now - last > TRAILING) {
            (0..MOST_STREAMS).for_each(|stream| self.close(stream));
        }
    }

    fn close(&mut self, stream: usize) {
        // A sleeper may keep the socket open for a while.
        self.streams[stream].open.take().map(|(socket, _)| epoll::delete(&self.epoll, &socket));
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        (0..MOST_STREAMS).for_each(|stream| self.close(stream));
    }
}
