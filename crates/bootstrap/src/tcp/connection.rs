//! A control connection: messages over a proven socket, each its length and then its bytes.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustix::io::{Errno, Result};
use tokio::sync::Notify;

use super::socket::Socket;
use super::stream::Stream;
use crate::lock;

const LONGEST_MESSAGE: usize = 64 << 20;

/// Any thread sends, and the reactor receives. Clones are one connection, which lasts until it is closed or breaks.
#[derive(Clone, Default)]
pub(crate) struct Connection(Arc<(Mutex<State>, Notify)>);

#[derive(Default)]
struct State {
    /// `None` while it is being dialled, and once it has ended.
    socket: Option<Arc<Socket>>,
    unsent: Vec<u8>,
    is_closed: bool,
}

impl Connection {
    /// On the reactor, which then calls `receive` with each message, and last with why the connection ended, unless
    /// this end closed it. An error from `receive` ends it. What has been sent so far now leaves.
    pub fn attach(
        &self,
        socket: Socket,
        mut receive: impl FnMut(&Self, Result<&[u8]>) -> Result<()> + Send + 'static,
    ) {
        let (socket, mut state) = (Arc::new(socket), self.state());
        state.socket = (!state.is_closed).then(|| socket.clone());
        state.flush();
        drop(state);
        let own = Attached(self.clone());
        tokio::spawn(async move {
            let Attached(connection) = &own;
            if let Err(cause) = connection.serve(&socket, &mut receive).await
                && !std::mem::replace(&mut connection.state().is_closed, true)
            {
                let _ = receive(connection, Err(cause));
            }
        });
    }

    /// Never blocks. A message to a connection that has ended is lost.
    pub fn send(&self, parts: &[&[u8]]) {
        let mut state = self.state();
        if !state.is_closed {
            append_message(&mut state.unsent, parts);
            if !state.flush() {
                self.0.1.notify_one();
            }
        }
    }

    /// What the other machine does not have yet may be lost.
    pub fn close(&self) {
        self.state().socket = None;
        self.close_when_delivered();
    }

    /// Nothing more is received, but the reactor keeps the socket until the other machine has all that was sent.
    pub fn close_when_delivered(&self) {
        self.state().is_closed = true;
        self.0.1.notify_one();
    }

    pub fn is_open(&self) -> bool {
        let state = self.state();
        state.socket.is_some() && !state.is_closed
    }

    pub fn is_closed(&self) -> bool {
        self.state().is_closed
    }

    /// Whether the other machine has all that was sent, or never will.
    pub fn is_delivered(&self) -> bool {
        let state = self.state();
        match &state.socket {
            Some(socket) => state.unsent.is_empty() && socket.is_delivered(),
            None => state.is_closed,
        }
    }

    async fn serve(
        &self,
        socket: &Socket,
        receive: &mut impl FnMut(&Self, Result<&[u8]>) -> Result<()>,
    ) -> Result<()> {
        let stream = Stream::new(socket)?;
        let reading = async {
            let (mut buffer, mut received) = (vec![0; 16 << 10], Vec::new());
            loop {
                let bytes = stream.read(&mut buffer).await?;
                received.extend_from_slice(&buffer[..bytes]);
                let mut rest = &received[..];
                while let Some(message) = next_message(&mut rest)? {
                    if !self.is_closed() {
                        receive(self, Ok(message))?;
                    }
                }
                received.drain(..received.len() - rest.len());
                if received.is_empty() {
                    received.shrink_to(buffer.len());
                }
            }
        };
        let writing = async {
            while !(self.is_closed() && self.is_delivered()) {
                if self.state().socket.is_some() && !self.state().unsent.is_empty() {
                    tokio::select! {
                        ready = stream.writable() => {
                            let mut ready = ready?;
                            if !self.state().flush() {
                                ready.clear_ready();
                            }
                        }
                        () = self.0.1.notified() => {}
                    }
                } else if self.is_closed() {
                    tokio::time::sleep(Duration::from_millis(5)).await;
                } else {
                    self.0.1.notified().await;
                }
            }
            Ok(())
        };
        tokio::select! {
            outcome = reading => outcome,
            outcome = writing => outcome,
            cause = stream.cut() => Err(cause),
        }
    }

    fn state(&self) -> std::sync::MutexGuard<'_, State> {
        lock(&self.0.0)
    }
}

impl PartialEq for Connection {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

/// Closes the connection when its task ends, also if that is because the reactor stops.
struct Attached(Connection);

impl Drop for Attached {
    fn drop(&mut self) {
        self.0.close();
    }
}

impl State {
    /// Says whether nothing is left.
    fn flush(&mut self) -> bool {
        while let Some(socket) = self.socket.as_ref().filter(|_| !self.unsent.is_empty()) {
            // The reader reports a broken connection, after what arrived before.
            match socket.write(&self.unsent).unwrap_or(self.unsent.len()) {
                0 => break,
                sent => self.unsent = self.unsent.split_off(sent),
            }
        }
        self.unsent.is_empty()
    }
}

pub(super) fn append_message(stream: &mut Vec<u8>, parts: &[&[u8]]) {
    let length = parts.iter().map(|part| part.len()).sum::<usize>();
    stream.extend(u32::try_from(length).unwrap_or(u32::MAX).to_le_bytes());
    parts.iter().for_each(|part| stream.extend_from_slice(part));
}

/// Takes the first message off `received`, if it is whole.
fn next_message<'a>(received: &mut &'a [u8]) -> Result<Option<&'a [u8]>> {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_is_taken_only_when_whole_and_within_the_limit() {
        let connection = Connection::default();
        connection.send(&[b"fir", b"st"]);
        connection.send(&[b"2"]);
        let stream = connection.state().unsent.clone();
        for cut in 0..=stream.len() {
            let mut rest = &stream[..cut];
            let taken: Vec<_> = std::iter::from_fn(|| next_message(&mut rest).unwrap()).collect();
            let whole = [9, stream.len()].iter().filter(|&&end| end <= cut).count();
            assert_eq!(taken, [&b"first"[..], b"2"][..whole]);
        }
        assert_eq!(next_message(&mut &[0xff; 4][..]), Err(Errno::MSGSIZE));
    }
}
