//! Reaches a service by trying its process's addresses side by side, until one proves to be the right one.

use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;

use super::encryption::{OPENING_BYTES, Opening};
use super::handshake::{ANSWER_BYTES, Caller, Challenge, Credentials, Hello, Verdict};
use super::reactor::{Handle, Task};
use super::socket::{CUT_AFTER, SHORTAGE_PATIENCE, is_shortage};
use super::{Address, Site, Socket};
use crate::{Error, ErrorKind, process};

/// The head start that each address has over the next.
const STAGGER: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
/// How long a machine that answers may deny having the service.
const REFUSAL_PATIENCE: Duration = Duration::from_secs(1);

/// How a dial has ended.
pub enum Dialled {
    Accepted(Socket),
    Declined,
    Failed(Unreachable),
}

/// Each address that was tried, with what came of it.
pub struct Unreachable(Vec<(SocketAddr, Errno)>);

impl Unreachable {
    /// The error of `caller`, who wanted `peer`, described as `whom`.
    pub fn blaming(&self, caller: usize, peer: usize, whom: &str) -> Error {
        let error = self.error(caller, whom);
        if error.kind() == ErrorKind::Remote { error.blaming(peer) } else { error }
    }

    /// The error of `caller`, who wanted `whom`.
    pub fn error(&self, caller: usize, whom: &str) -> Error {
        if let Some(&(_, cause)) = self.0.iter().find(|(_, cause)| is_shortage(*cause)) {
            return Error::system(&format!("connecting rank {caller} to {whom}"), cause);
        }
        if let [(address, Errno::KEYREJECTED)] = self.0[..] {
            let message = format!(
                "rank {caller} was refused by {whom}, at {address}: their key for encryption differs, or only one \
                 has one; give every process of the job the same UNISONO_SECRET or ncclSetEncryption key, and the \
                 same release of unisono"
            );
            return Error::new(ErrorKind::InvalidUsage, message);
        }
        let tried: Vec<_> = self.0.iter().map(|(address, cause)| format!("{address} ({cause})")).collect();
        let tried = if tried.is_empty() {
            "nothing, since it gave no usable address".into()
        } else {
            tried.join(", ")
        };
        let advice = match self.0.iter().any(|&(_, cause)| cause == Errno::CONNREFUSED) {
            true => "it has ended or given up, or a firewall rejects the port",
            false if self.0.is_empty() => {
                "make NCCL_SOCKET_IFNAME on its machine admit an interface that leads here"
            }
            false => "check the network, the firewalls and NCCL_SOCKET_IFNAME",
        };
        Error::new(
            ErrorKind::Remote,
            format!("rank {caller} cannot reach {whom}: it tried {tried}; {advice}"),
        )
    }
}

/// A dial in progress. Dropping it gives up.
pub struct Dial(#[expect(dead_code, reason = "the task watches its count")] Arc<()>);

impl Dial {
    /// Runs `done` on the reactor. A process that is there but silent, as a stopped one is, is waited for.
    pub(crate) fn start(
        reactor: &Handle,
        address: &Address,
        pass: Credentials,
        caller: Caller,
        done: impl FnOnce(Dialled) + Send + 'static,
    ) -> Self {
        let wanted = Arc::new(());
        let dialler = Dialler::new(address, pass, caller);
        reactor.add(DialTask { dialler, wanted: Arc::downgrade(&wanted), done: Some(Box::new(done)) });
        Self(wanted)
    }

    /// Dials on this thread. It can do with one descriptor, if the likeliest address is the right one.
    pub(crate) fn until(deadline: Instant, address: &Address, pass: Credentials) -> Option<Socket> {
        let mut dialler = Dialler::new(address, pass, Caller::default());
        while Instant::now() < deadline {
            match dialler.step() {
                Some(Dialled::Accepted(socket)) => return Some(socket),
                Some(_) => return None,
                None => std::thread::sleep(Duration::from_millis(1)),
            }
        }
        None
    }
}

struct DialTask {
    dialler: Dialler,
    wanted: Weak<()>,
    done: Option<Box<dyn FnOnce(Dialled) + Send>>,
}

struct Dialler {
    attempts: Vec<Attempt>,
    site: Site,
    pass: Credentials,
    caller: Caller,
    began: Instant,
    /// When it last ran.
    looked: Instant,
}

struct Attempt {
    address: SocketAddr,
    /// When to call, if there is no call.
    due: Instant,
    call: Option<Handshake>,
    /// Of the last call.
    outcome: Errno,
}

struct Handshake {
    socket: Socket,
    /// The challenge, or once the hello is sent the answer.
    received: Vec<u8>,
    hello: Option<Hello>,
    opening: Option<Opening>,
}

impl Handshake {
    /// The length of the message that it waits for.
    fn awaited(&self) -> usize {
        let is_accepted = self.received.first() == Some(&(Verdict::Accepted as u8));
        match self.hello {
            None => size_of::<Challenge>(),
            Some(_) if is_accepted && self.opening.is_some() => ANSWER_BYTES + OPENING_BYTES,
            Some(_) => ANSWER_BYTES,
        }
    }

    fn into_socket(self) -> Result<Socket, Errno> {
        let cipher = self.opening.map(|opening| opening.finish(&self.received[ANSWER_BYTES..]));
        Ok(self.socket.encrypted(cipher.transpose()?))
    }
}

impl Dialler {
    fn new(address: &Address, pass: Credentials, caller: Caller) -> Self {
        let began = Instant::now();
        let attempt = |(index, address)| Attempt {
            address,
            due: began + STAGGER * index as u32,
            call: None,
            outcome: Errno::TIMEDOUT,
        };
        let attempts = address.candidates().into_iter().enumerate().map(attempt).collect();
        Self { attempts, site: address.site, pass, caller, began, looked: began }
    }

    /// Takes each attempt as far as it goes without waiting.
    fn step(&mut self) -> Option<Dialled> {
        let (mut ending, now) = (None, Instant::now());
        self.looked = now;
        for index in 0..self.attempts.len() {
            if ending.is_none() && self.may_go_on(index) {
                ending = self.pursue(index).unwrap_or_else(|outcome| {
                    let due = now + (self.began.elapsed() / 2).clamp(STAGGER / 10, LONGEST_PAUSE);
                    self.attempts[index] = Attempt { due, call: None, outcome, ..self.attempts[index] };
                    None
                });
            }
        }
        if ending.is_none() && self.is_hopeless() {
            let tried = self.attempts.iter().map(|attempt| (attempt.address, attempt.outcome));
            ending = Some(Dialled::Failed(Unreachable(tried.collect())));
        }
        ending
    }

    /// Only one call at a time goes as far as its hello, so that the service accepts no other.
    fn may_go_on(&self, index: usize) -> bool {
        let has_spoken = |attempt: &Attempt| attempt.call.as_ref().is_some_and(|call| call.hello.is_some());
        self.attempts.iter().position(has_spoken).is_none_or(|speaker| speaker == index)
    }

    fn pursue(&mut self, index: usize) -> Result<Option<Dialled>, Errno> {
        let attempt = &mut self.attempts[index];
        let Some(call) = &mut attempt.call else {
            if attempt.due <= Instant::now() {
                let socket = Socket::connect(attempt.address)?;
                attempt.call = Some(Handshake { socket, received: Vec::new(), hello: None, opening: None });
            }
            return Ok(None);
        };
        let mut buffer = [0; ANSWER_BYTES + OPENING_BYTES];
        let bytes = call.socket.read(&mut buffer[..call.awaited() - call.received.len()])?;
        call.received.extend(&buffer[..bytes]);
        match &call.hello {
            _ if call.received.len() < call.awaited() => Ok(None),
            None => {
                let challenge = std::mem::take(&mut call.received).try_into().expect("it has that length");
                let own_challenge = process::random().map_err(|_| Errno::AGAIN)?;
                let mut hello = Hello::new(&self.pass, self.site, self.caller, challenge, own_challenge);
                call.opening = hello.open_encryption(&self.pass)?;
                let is_sent = call.socket.write(&hello.bytes[..hello.length()])? == hello.length();
                call.hello = Some(hello);
                if is_sent { Ok(None) } else { Err(Errno::AGAIN) }
            }
            Some(hello) => match hello.verdict(&self.pass.secret, &crate::first_bytes(&call.received)) {
                Verdict::Accepted => {
                    attempt.call.take().map(|call| call.into_socket().map(Dialled::Accepted)).transpose()
                }
                Verdict::Declined => Ok(Some(Dialled::Declined)),
                Verdict::Unknown => Err(Errno::CONNREFUSED),
                Verdict::WrongKey => {
                    Ok(Some(Dialled::Failed(Unreachable(vec![(attempt.address, Errno::KEYREJECTED)]))))
                }
            },
        }
    }

    fn is_hopeless(&self) -> bool {
        let mut calls = self.attempts.iter().filter_map(|attempt| attempt.call.as_ref()).peekable();
        let is_settled =
            |attempt: &Attempt| attempt.outcome == Errno::CONNREFUSED || is_shortage(attempt.outcome);
        // A reset comes from a port that is flooded, and is worth another call.
        let is_refused = calls.peek().is_none()
            && self.attempts.iter().any(is_settled)
            && self.attempts.iter().all(|attempt| attempt.outcome != Errno::CONNRESET);
        let patience = match is_refused {
            true if self.attempts.iter().any(|attempt| is_shortage(attempt.outcome)) => SHORTAGE_PATIENCE,
            true => REFUSAL_PATIENCE,
            false => CUT_AFTER,
        };
        self.attempts.is_empty()
            || self.began.elapsed() > patience
                && calls.all(|call| !call.socket.is_connected() || call.socket.is_cut())
    }
}

impl Task for DialTask {
    fn interests<'a>(&'a self, into: &mut Vec<PollFd<'a>>) -> Option<Instant> {
        let Dialler { attempts, began, looked, .. } = &self.dialler;
        let is_over = self.wanted.strong_count() == 0 || attempts.is_empty();
        let mut deadline = if is_over { *began } else { *looked + LONGEST_PAUSE };
        for (_, attempt) in attempts.iter().enumerate().filter(|&(index, _)| self.dialler.may_go_on(index)) {
            match &attempt.call {
                Some(call) => into.push(PollFd::new(&call.socket, PollFlags::IN)),
                None => deadline = deadline.min(attempt.due),
            }
        }
        Some(deadline)
    }

    fn advance(&mut self, _: &[bool], _: &Handle) -> bool {
        if self.wanted.strong_count() == 0 {
            return false;
        }
        let ending = self.dialler.step();
        ending.map(|ending| self.done.take().map(|done| done(ending))).is_none()
    }
}
