//! The local socket, at which a machine's leader hands descriptors to the ranks that know the secret.
//!
//! The leader sends a challenge; the visitor answers it and adds its own; the leader answers that and attaches the
//! descriptors. The visitor hangs up once it has used them, which wakes the leader. If it cannot take them, it says
//! why instead, and the leader reports that for it.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{self, RecvFlags, Shutdown};

use super::header::Header;
use crate::health::timeout::POLL_INTERVAL;
use crate::os::descriptors::{self, SOCKET_FLAGS};
use crate::os::process;
use crate::os::unix::{abstract_address, credentials, readable, socket};
use crate::{Error, ErrorKind, Result, UniqueId};

/// Beyond this the oldest connection is dropped. If that was a rank's, it comes again.
pub(crate) const MOST_VISITORS: usize = 288;
const VISITOR_PROOF: &str = "unisono visitor proof";
const LEADER_PROOF: &str = "unisono hub proof";

type Challenge = [u8; 32];

/// The leader's side.
pub(crate) struct LocalSocket {
    id: UniqueId,
    listener: OwnedFd,
    /// Oldest first, each with the challenge that it has yet to answer.
    visitors: Vec<(OwnedFd, Option<Challenge>)>,
    /// Given up when descriptors run out, so that the leader can still serve one visitor at a time.
    reserve: Option<OwnedFd>,
}

impl LocalSocket {
    /// Opens the socket of this name, unless another rank already has.
    pub fn open(id: UniqueId, name: [u8; 32]) -> Result<Option<Self>> {
        let listener = socket()?;
        match net::bind(&listener, &abstract_address(name)?).and_then(|()| net::listen(&listener, 1024)) {
            Ok(()) => Ok(Some(Self { id, listener, visitors: Vec::new(), reserve: None })),
            Err(Errno::ADDRINUSE) => Ok(None),
            Err(cause) => Err(Error::system("listening for the other ranks", cause)),
        }
    }

    pub fn reserve_a_descriptor(&mut self) -> Result<()> {
        socket().map(|socket| self.reserve = Some(socket))
    }

    pub fn give_up_the_reserve(&mut self) {
        self.reserve = None;
    }

    /// Waits up to `timeout` for something to happen here or on `also`, and deals with all that has here.
    pub fn serve(
        &mut self,
        segment: &Header,
        offered: &[BorrowedFd<'_>],
        also: Option<BorrowedFd<'_>>,
        timeout: Duration,
    ) -> Result<()> {
        let sockets = self.visitors.iter().map(|(socket, _)| socket).chain([&self.listener]);
        let mut ready = readable(sockets.map(AsFd::as_fd).chain(also), timeout)?.into_iter();
        self.visitors.retain_mut(|(socket, challenge)| {
            if ready.next() == Some(false) {
                return true;
            }
            let Some(challenge) = challenge.take() else {
                take_failure(socket, segment);
                return false;
            };
            admit(&self.id, socket, &challenge, offered)
        });
        if ready.next() == Some(true) { self.accept() } else { Ok(()) }
    }

    fn accept(&mut self) -> Result<()> {
        // Bounded, so that a stream of strangers cannot keep the leader from those that it has challenged.
        for _ in 0..32 {
            let socket = match net::accept_with(&self.listener, SOCKET_FLAGS) {
                Ok(socket) => socket,
                Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED) => break,
                Err(Errno::MFILE | Errno::NFILE) if self.reserve.take().is_some() => continue,
                Err(Errno::MFILE | Errno::NFILE) if !self.visitors.is_empty() => {
                    // A rank soon speaks and leaves of its own accord.
                    if !readable(self.visitors.iter().map(|(socket, _)| socket.as_fd()), POLL_INTERVAL)?
                        .contains(&true)
                    {
                        self.visitors.remove(0);
                    }
                    break;
                }
                Err(cause) => return Err(Error::system("accepting another rank", cause)),
            };
            let challenge = process::random()?;
            if may_hold(&self.id, &socket) && descriptors::send(&socket, &challenge, &[]).is_ok() {
                if self.visitors.len() == MOST_VISITORS {
                    self.visitors.remove(0);
                }
                self.visitors.push((socket, Some(challenge)));
            }
        }
        Ok(())
    }
}

/// Sends the descriptors if the visitor has answered `challenge`.
fn admit(id: &UniqueId, socket: &OwnedFd, challenge: &Challenge, offered: &[BorrowedFd<'_>]) -> bool {
    let mut answer = [0; 64];
    rustix::io::read(socket, &mut answer) == Ok(64)
        && blake3::Hash::from(id.digest(VISITOR_PROOF, challenge)) == answer[..32]
        && descriptors::send(socket, &id.digest(LEADER_PROOF, &answer[32..]), offered).is_ok()
}

/// Reports the failure of an admitted visitor, if it has sent one rather than hung up.
fn take_failure(socket: &OwnedFd, segment: &Header) {
    let mut bytes = [0; 2048];
    if let Ok(length) = rustix::io::read(socket, &mut bytes)
        && let Ok((rank, who, cause)) = serde_json::from_slice::<(usize, String, String)>(&bytes[..length])
    {
        segment.report(rank, &who, &Error::new(ErrorKind::System, cause));
    }
}

/// The visitor's side. Dropping it hangs up.
pub(crate) struct Visit {
    socket: OwnedFd,
    /// What the leader must answer.
    proof: blake3::Hash,
}

impl Visit {
    /// Goes as far as the leader's answer, if there is a leader. Waits for as long as `go_on` succeeds, which is told
    /// the leader's process id, or 0 for a process in another namespace.
    pub fn begin(
        id: &UniqueId,
        name: [u8; 32],
        mut go_on: impl FnMut(u32) -> Result<()>,
    ) -> Result<Option<Self>> {
        let own_challenge: Challenge = process::random()?;
        let visit = Self { socket: socket()?, proof: id.digest(LEADER_PROOF, &own_challenge).into() };
        let socket = &visit.socket;
        match net::connect(socket, &abstract_address(name)?) {
            Ok(()) if may_hold(id, socket) => {}
            Ok(()) | Err(Errno::CONNREFUSED | Errno::NOENT | Errno::AGAIN | Errno::INTR) => return Ok(None),
            Err(cause) => return Err(Error::system("connecting to the other ranks", cause)),
        }
        let leader = credentials(socket).map_or(0, |leader| leader.pid as u32);
        let mut await_message = || -> Result<()> {
            while readable([socket.as_fd()], POLL_INTERVAL)? == [false] {
                go_on(leader)?;
            }
            Ok(())
        };

        await_message()?;
        let mut challenge = Challenge::default();
        if rustix::io::read(socket, &mut challenge) != Ok(challenge.len()) {
            return Ok(None);
        }
        let answer = [id.digest(VISITOR_PROOF, &challenge), own_challenge];
        if descriptors::send(socket, answer.as_flattened(), &[]).is_err() {
            return Ok(None);
        }

        await_message()?;
        Ok(Some(visit))
    }

    /// The `count` descriptors on offer, or none if the leader has gone.
    pub fn receive(&self, count: usize) -> Result<Vec<OwnedFd>> {
        let mut proof = [0; 32];
        match descriptors::receive(&self.socket, &mut proof, count, RecvFlags::empty()) {
            Ok((_, descriptors)) if self.proof == proof => Ok(descriptors),
            Ok(_) | Err(Errno::CONNRESET | Errno::AGAIN) => Ok(Vec::new()),
            Err(cause) => Err(Error::system("receiving shared memory from another rank", cause)),
        }
    }

    /// Has the leader report that `rank`, described as `who`, has failed.
    pub fn complain(&self, rank: usize, who: &str, cause: &Error) {
        let complaint = serde_json::json!([rank, who, cause.to_string()]).to_string();
        let _ = descriptors::send(&self.socket, complaint.as_bytes(), &[]);
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        // Closing would not do if a forked child held a copy.
        let _ = net::shutdown(&self.socket, Shutdown::Both);
    }
}

/// Knowing the secret of a named id proves little, so its holders must also be the same user.
fn may_hold(id: &UniqueId, peer: &OwnedFd) -> bool {
    !id.is_named() || credentials(peer).is_some_and(|peer| peer.uid == rustix::process::geteuid().as_raw())
}
