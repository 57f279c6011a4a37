//! All of a link's traffic with one peer.

use std::time::Instant;

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;

use super::frame::MOST_STREAMS;
use super::inbound::{Fault, Inbound, Regions};
use super::outbound::Outbound;
use crate::link::Event;
use unisono_bootstrap::tcp::Socket;

pub(super) struct Connection {
    pub peer: usize,
    pub sockets: [Option<Socket>; MOST_STREAMS],
    /// How many streams this end has asked for.
    pub requested: usize,
    pub outbound: Outbound,
    inbound: Inbound,
    /// Whether nothing more can be written. What the peer sent before may still be read.
    is_deaf: bool,
    /// How and when it broke.
    pub breakage: Option<(Errno, Instant)>,
}

impl Connection {
    pub fn new(peer: usize) -> Self {
        let (sockets, outbound) = Default::default();
        Self {
            peer,
            sockets,
            requested: 0,
            outbound,
            inbound: Inbound::new(peer),
            is_deaf: false,
            breakage: None,
        }
    }

    /// How many streams a write can use.
    #[inline]
    pub fn streams(&self) -> usize {
        self.sockets.iter().take_while(|socket| socket.is_some()).count()
    }

    /// For a peer that has left without a farewell.
    pub fn abandon(&mut self) {
        (self.is_deaf, self.inbound.has_said_farewell) = (true, true);
    }

    /// Whether the peer's kernel has all that was sent, or never will.
    pub fn is_delivered(&self) -> bool {
        self.is_deaf || self.outbound.is_flushed() && self.sockets.iter().flatten().all(Socket::is_delivered)
    }

    /// Says whether anything left.
    #[inline]
    pub fn flush(&mut self) -> bool {
        let mut has_moved = false;
        for (stream, socket) in self.sockets.iter().enumerate().filter(|_| !self.inbound.has_said_farewell) {
            if let Some(socket) = socket.as_ref().filter(|_| self.outbound.is_waiting(stream)) {
                // Only reading can tell whether the peer has left in good order.
                let outcome = self.outbound.flush(stream, socket);
                self.is_deaf |= outcome.is_err();
                has_moved |= outcome == Ok(true);
            }
        }
        if self.inbound.has_said_farewell {
            self.outbound.discard();
        }
        has_moved
    }

    /// Says whether anything came.
    ///
    /// # Safety
    /// The regions must be writable.
    #[inline]
    pub unsafe fn receive(
        &mut self,
        regions: &Regions,
        each: &mut dyn FnMut(Event<'_>),
    ) -> Result<bool, Fault> {
        if self.breakage.is_some() {
            return Ok(false);
        }
        let sockets = &self.sockets;
        let read = |stream: usize, into: &mut [u8]| {
            sockets[stream].as_ref().map_or(Ok(0), |socket| socket.read(into))
        };
        // SAFETY: the caller's promise is passed on.
        let mut advance = |inbound: &mut Inbound| unsafe { inbound.advance(read, regions, each) };
        let mut outcome = advance(&mut self.inbound);
        let is_due = |inbound: &Inbound, stream: usize| {
            inbound.awaits(stream) && sockets[stream].as_ref().is_some_and(Socket::has_unread)
        };
        while outcome.is_ok() && (0..MOST_STREAMS).any(|stream| is_due(&self.inbound, stream)) {
            outcome = advance(&mut self.inbound).map(|_| true);
        }
        self.is_deaf |= self.inbound.has_said_farewell;
        match outcome {
            Err(Fault::Broken(cause)) => {
                self.note_breakage(cause);
                Ok(true)
            }
            outcome => outcome,
        }
    }

    /// Reads and forgets, so that a peer that is also leaving can get rid of its last bytes.
    pub fn drain(&mut self) {
        let mut bin = [0; 16 << 10];
        for socket in self.sockets.iter().flatten() {
            let mut reads = std::iter::repeat_with(|| socket.read(&mut bin));
            self.is_deaf |= reads.find(|read| !matches!(read, Ok(1..))) != Some(Ok(0));
        }
    }

    /// Looks for a cut, and for a stream that broke while the first did not.
    pub fn inspect(&mut self) {
        if self.inbound.has_said_farewell {
            return;
        }
        if self.sockets.iter().flatten().any(Socket::is_cut) {
            self.note_breakage(Errno::TIMEDOUT);
        } else if self.is_deaf && !self.outbound.is_flushed() {
            self.note_breakage(Errno::PIPE);
        }
    }

    /// What it waits for. The stripes of later writes must not end a sleep.
    #[inline]
    pub fn interests(&self) -> impl Iterator<Item = PollFd<'_>> {
        self.sockets.iter().enumerate().filter_map(|(stream, socket)| {
            let mut flags = PollFlags::empty();
            flags.set(PollFlags::IN, self.inbound.awaits(stream));
            flags.set(PollFlags::OUT, self.outbound.is_waiting(stream) && !self.is_deaf);
            socket
                .as_ref()
                .filter(|_| !flags.is_empty() && self.breakage.is_none())
                .map(|socket| PollFd::new(socket, flags))
        })
    }

    fn note_breakage(&mut self, cause: Errno) {
        self.is_deaf = true;
        self.breakage.get_or_insert((cause, Instant::now()));
    }
}
