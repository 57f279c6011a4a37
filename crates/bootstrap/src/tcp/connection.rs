//! A line: control messages over a proven connection, each its length and then its JSON.

use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Socket;
use super::reactor::{Handle, Task};
use crate::lock;

pub(crate) const LONGEST_MESSAGE: usize = 64 << 20;
const INSPECTION: Duration = Duration::from_secs(2);

/// Any thread sends, and the reactor receives. Dropping it hangs up.
pub(crate) struct Line {
    state: Mutex<State>,
    reactor: Handle,
}

#[derive(Default)]
struct State {
    /// `None` while it is being dialled, and once it has ended.
    socket: Option<Arc<Socket>>,
    unsent: Vec<u8>,
    has_ended: bool,
}

impl Line {
    /// It keeps what is sent until it has a socket.
    pub fn new(reactor: &Handle) -> Arc<Self> {
        Arc::new(Self { state: Mutex::default(), reactor: reactor.clone() })
    }

    /// Has the reactor call `hear` with each message, and last with why the line ended, unless this end hung up.
    pub fn attach<M: DeserializeOwned>(
        self: &Arc<Self>,
        socket: Socket,
        mut hear: impl FnMut(&Arc<Self>, Result<M, Errno>) + Send + 'static,
    ) {
        let socket = Arc::new(socket);
        let mut state = lock(&self.state);
        state.socket = Some(socket.clone()).filter(|_| !state.has_ended);
        state.flush();
        drop(state);
        let hear = move |line: &Arc<Self>, bytes: Result<&[u8], Errno>| {
            let message = bytes.and_then(|bytes| serde_json::from_slice(bytes).map_err(|_| Errno::BADMSG));
            if message.is_err() {
                line.hang_up();
            }
            hear(line, message);
        };
        let (line, inspected) = (Arc::downgrade(self), Instant::now());
        self.reactor.add(Reader { line, socket, received: Vec::new(), inspected, hear: Box::new(hear) });
    }

    /// Never blocks. A message to a line that has ended is lost.
    pub fn send(&self, message: &impl Serialize) {
        self.send_encoded(&encode(message));
    }

    pub fn send_encoded(&self, messages: &[u8]) {
        let mut state = lock(&self.state);
        if !state.has_ended {
            state.unsent.extend(messages);
            state.flush();
            if state.socket.is_some() && !state.unsent.is_empty() {
                self.reactor.wake();
            }
        }
    }

    pub fn hang_up(&self) {
        *lock(&self.state) = State { has_ended: true, ..State::default() };
        self.reactor.wake();
    }

    pub fn is_open(&self) -> bool {
        lock(&self.state).socket.is_some()
    }

    pub fn has_ended(&self) -> bool {
        lock(&self.state).has_ended
    }

    /// Whether the other machine has all that was sent, or never will.
    pub fn is_delivered(&self) -> bool {
        let state = lock(&self.state);
        state.unsent.is_empty() && state.socket.as_ref().is_none_or(|socket| socket.is_delivered())
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        self.reactor.wake();
    }
}

impl State {
    fn flush(&mut self) {
        if let Some(socket) = self.socket.as_ref().filter(|_| !self.unsent.is_empty()) {
            // The reader reports a broken connection, after what arrived before.
            let sent = socket.write(&self.unsent).unwrap_or(self.unsent.len());
            self.unsent.drain(..sent);
        }
    }
}

pub(crate) fn encode(message: &impl Serialize) -> Vec<u8> {
    let text = serde_json::to_vec(message).expect("control messages are plain data");
    [&u32::try_from(text.len()).unwrap_or(u32::MAX).to_le_bytes()[..], &text].concat()
}

/// Takes the first message off `received`, if it is whole.
fn next_message<'a>(received: &mut &'a [u8]) -> Result<Option<&'a [u8]>, Errno> {
    let Some((length, rest)) = received.split_first_chunk() else { return Ok(None) };
    let length = u32::from_le_bytes(*length) as usize;
    if length > LONGEST_MESSAGE {
        return Err(Errno::MSGSIZE);
    }
    Ok(rest.split_at_checked(length).map(|(message, rest)| {
        *received = rest;
        message
    }))
}

type Hear = Box<dyn FnMut(&Arc<Line>, Result<&[u8], Errno>) + Send>;

struct Reader {
    line: Weak<Line>,
    socket: Arc<Socket>,
    received: Vec<u8>,
    inspected: Instant,
    hear: Hear,
}

impl Reader {
    fn read(&mut self, line: &Arc<Line>) -> Result<(), Errno> {
        let mut buffer = [0; 16 << 10];
        let bytes = self.socket.read(&mut buffer)?;
        self.received.extend(&buffer[..bytes]);
        while self.socket.has_unread() {
            let bytes = self.socket.read(&mut buffer)?;
            self.received.extend(&buffer[..bytes]);
        }
        let mut rest = &self.received[..];
        while let Some(message) = next_message(&mut rest)?.filter(|_| !line.has_ended()) {
            (self.hear)(line, Ok(message));
        }
        self.received.drain(..self.received.len() - rest.len());
        if self.inspected.elapsed() < INSPECTION {
            return Ok(());
        }
        self.inspected = Instant::now();
        if self.socket.is_cut() { Err(Errno::TIMEDOUT) } else { Ok(()) }
    }
}

impl Task for Reader {
    fn interests<'a>(&'a self, into: &mut Vec<PollFd<'a>>) -> Option<Instant> {
        let Some(line) = self.line.upgrade().filter(|line| !line.has_ended()) else {
            return Some(self.inspected);
        };
        let writes = if lock(&line.state).unsent.is_empty() { PollFlags::empty() } else { PollFlags::OUT };
        into.push(PollFd::new(&*self.socket, PollFlags::IN | writes));
        Some(self.inspected + INSPECTION)
    }

    fn advance(&mut self, _: &[bool], _: &Handle) -> bool {
        let Some(line) = self.line.upgrade().filter(|line| !line.has_ended()) else { return false };
        lock(&line.state).flush();
        if let Err(cause) = self.read(&line)
            && !line.has_ended()
        {
            (self.hear)(&line, Err(cause));
        }
        !line.has_ended()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_is_taken_only_when_whole_and_within_the_limit() {
        let stream = [encode(&"first"), encode(&2)].concat();
        for cut in 0..=stream.len() {
            let mut rest = &stream[..cut];
            let taken: Vec<_> = std::iter::from_fn(|| next_message(&mut rest).unwrap()).collect();
            let whole = [11, stream.len()].iter().filter(|&&end| end <= cut).count();
            assert_eq!(taken, [&b"\"first\""[..], b"2"][..whole]);
        }
        assert_eq!(next_message(&mut &[0xff; 4][..]), Err(Errno::MSGSIZE));
    }
}
