//! The door: the abstract Unix socket at which the hub hands the board to those who know the secret.
//!
//! The hub sends a challenge; the visitor answers it and adds its own; the hub answers that and attaches the
//! board. The visitor hangs up once it is seated, which wakes the hub to count the seats. If it
//! cannot take the board, it says why instead, and the hub reports that for it.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, Shutdown, SocketAddrUnix, SocketType};

use crate::health::timeout::GLANCE;
use crate::os::descriptors::{self, SOCKET_FLAGS};
use crate::rendezvous::configuration::Terms;
use crate::session::segment::Board;
use crate::{Error, ErrorKind, Join, MAX_RANKS, Result, UniqueId, process};

/// Beyond this the oldest connection is dropped. If that was a rank's, it knocks again.
const MOST_VISITORS: usize = MAX_RANKS + 32;
const VISITOR_PROOF: &str = "unisono visitor proof";
const HUB_PROOF: &str = "unisono hub proof";

type Challenge = [u8; 32];

/// The hub's side.
pub(crate) struct Door {
    id: UniqueId,
    listener: OwnedFd,
    /// Oldest first, each with the challenge that it has yet to answer.
    visitors: Vec<(OwnedFd, Option<Challenge>)>,
    /// Given up when descriptors run out, so that the hub can still serve one visitor at a time.
    reserve: Option<OwnedFd>,
}

impl Door {
    /// Opens the door of the rank's machine, unless another rank already has.
    pub fn open(join: &Join) -> Result<Option<Self>> {
        let (id, listener) = (join.id, socket()?);
        match net::bind(&listener, &address(join)?).and_then(|()| net::listen(&listener, 1024)) {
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

    /// Waits up to `patience` for something to happen here or on `also`, and deals with all that has here.
    pub fn serve(&mut self, board: &Board, also: Option<BorrowedFd<'_>>, patience: Duration) -> Result<()> {
        let sockets = self.visitors.iter().map(|(socket, _)| socket).chain([&self.listener]);
        let mut ready = readable(sockets.map(AsFd::as_fd).chain(also), patience)?.into_iter();
        self.visitors.retain_mut(|(socket, challenge)| {
            if ready.next() == Some(false) {
                return true;
            }
            let Some(challenge) = challenge.take() else {
                hear_out(socket, board);
                return false;
            };
            admit(&self.id, socket, &challenge, board)
        });
        if ready.next() == Some(true) { self.accept() } else { Ok(()) }
    }

    fn accept(&mut self) -> Result<()> {
        // Bounded, so that a stream of strangers cannot keep the hub from those that it has challenged.
        for _ in 0..32 {
            let socket = match net::accept_with(&self.listener, SOCKET_FLAGS) {
                Ok(socket) => socket,
                Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED) => break,
                Err(Errno::MFILE | Errno::NFILE) if self.reserve.take().is_some() => continue,
                Err(Errno::MFILE | Errno::NFILE) if !self.visitors.is_empty() => {
                    // A rank soon speaks and leaves of its own accord.
                    if !readable(self.visitors.iter().map(|(socket, _)| socket.as_fd()), GLANCE)?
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

/// Sends the board if the visitor has answered `challenge`.
fn admit(id: &UniqueId, socket: &OwnedFd, challenge: &Challenge, board: &Board) -> bool {
    let mut answer = [0; 64];
    rustix::io::read(socket, &mut answer) == Ok(64)
        && blake3::Hash::from(id.digest(VISITOR_PROOF, challenge)) == answer[..32]
        && descriptors::send(socket, &id.digest(HUB_PROOF, &answer[32..]), &board.descriptors()).is_ok()
}

/// Reports the failure of an admitted visitor, if it has sent one rather than hung up.
fn hear_out(socket: &OwnedFd, board: &Board) {
    let mut bytes = [0; 2048];
    if let Ok(length) = rustix::io::read(socket, &mut bytes)
        && let Ok((rank, who, cause)) = serde_json::from_slice::<(usize, String, String)>(&bytes[..length])
    {
        board.report(rank, &who, &Error::new(ErrorKind::System, cause));
    }
}

/// The visitor's side. Dropping it hangs up.
pub(crate) struct Visit(OwnedFd);

impl Visit {
    /// Fetches the board, if a hub is there and stays to the end. Waits for as long as `go_on` succeeds,
    /// which is told the hub's process id, or 0 for a process in another namespace.
    pub fn knock(
        join: &Join,
        visitor: &Terms,
        mut go_on: impl FnMut(u32) -> Result<()>,
    ) -> Result<Option<(Self, Arc<Board>)>> {
        let visit = Self(socket()?);
        let (id, socket) = (&join.id, &visit.0);
        match net::connect(socket, &address(join)?) {
            Ok(()) if may_hold(id, socket) => {}
            Ok(()) | Err(Errno::CONNREFUSED | Errno::NOENT | Errno::AGAIN | Errno::INTR) => return Ok(None),
            Err(cause) => return Err(Error::system("connecting to the other ranks", cause)),
        }
        let hub = credentials(socket).map_or(0, |hub| hub.pid as u32);
        let mut await_message = || -> Result<()> {
            while readable([socket.as_fd()], GLANCE)? == [false] {
                go_on(hub)?;
            }
            Ok(())
        };

        await_message()?;
        let mut challenge = Challenge::default();
        let own_challenge: Challenge = process::random()?;
        if rustix::io::read(socket, &mut challenge) != Ok(challenge.len()) {
            return Ok(None);
        }
        let answer = [id.digest(VISITOR_PROOF, &challenge), own_challenge];
        if descriptors::send(socket, answer.as_flattened(), &[]).is_err() {
            return Ok(None);
        }

        await_message()?;
        let expected = blake3::Hash::from(id.digest(HUB_PROOF, &own_challenge));
        let board = Board::adopt(|| {
            let mut proof = [0; 32];
            match descriptors::receive(socket, &mut proof, Board::DESCRIPTORS, RecvFlags::empty()) {
                Ok((_, descriptors)) if expected == proof => Ok(descriptors),
                Ok(_) | Err(Errno::CONNRESET | Errno::AGAIN) => Ok(Vec::new()),
                Err(cause) => Err(Error::system("receiving shared memory from another rank", cause)),
            }
        });
        if let Err(cause) = &board {
            let complaint = serde_json::json!([visitor.rank, visitor.who, cause.to_string()]).to_string();
            let _ = descriptors::send(socket, complaint.as_bytes(), &[]);
        }
        Ok(board?.map(|board| (visit, board)))
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        // Closing would not do if a forked child held a copy.
        let _ = net::shutdown(&self.0, Shutdown::Both);
    }
}

/// Knowing the secret of a named id proves little, so its holders must also be the same user.
fn may_hold(id: &UniqueId, peer: &OwnedFd) -> bool {
    !id.is_named() || credentials(peer).is_some_and(|peer| peer.uid == rustix::process::geteuid().as_raw())
}

/// Through libc, since rustix cannot represent the process id 0 of a peer in another namespace.
pub(crate) fn credentials(socket: &OwnedFd) -> Option<libc::ucred> {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut length = size_of_val(&peer) as libc::socklen_t;
    let socket = std::os::fd::AsRawFd::as_raw_fd(socket);
    // SAFETY: `peer` is writable for `length` bytes.
    let status = unsafe {
        libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut peer).cast(), &mut length)
    };
    (status == 0).then_some(peer)
}

pub(crate) fn readable<'a>(
    sockets: impl IntoIterator<Item = BorrowedFd<'a>>,
    patience: Duration,
) -> Result<Vec<bool>> {
    let mut polled: Vec<_> =
        sockets.into_iter().map(|socket| PollFd::from_borrowed_fd(socket, PollFlags::IN)).collect();
    match poll(&mut polled, patience.try_into().ok().as_ref()) {
        Ok(_) | Err(Errno::INTR) => Ok(polled.iter().map(|socket| !socket.revents().is_empty()).collect()),
        Err(cause) => Err(Error::system("waiting for the other ranks", cause)),
    }
}

pub(crate) fn socket() -> Result<OwnedFd> {
    net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SOCKET_FLAGS, None)
        .map_err(|cause| Error::system("creating a socket", cause))
}

fn address(join: &Join) -> Result<SocketAddrUnix> {
    abstract_address(join.door_name())
}

pub(crate) fn abstract_address(name: [u8; 32]) -> Result<SocketAddrUnix> {
    let digest = blake3::Hash::from(name).to_hex();
    SocketAddrUnix::new_abstract_name(format!("unisono-{}", &digest[..32]).as_bytes())
        .map_err(|cause| Error::system("naming a socket", cause))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Session;

    #[test]
    fn a_hub_that_does_not_answer_is_named() {
        let join =
            Join { timeout: Some(Duration::from_millis(200)), ..Join::new(UniqueId::new().unwrap(), 1, 2) };
        let _unattended = Door::open(&join).unwrap().unwrap();
        let error = Session::join(join).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Timeout);
        assert!(error.to_string().contains(&format!("pid {})", std::process::id())), "{error}");
    }

    #[test]
    fn junk_and_silence_get_nothing_and_hold_up_nobody() {
        let id = UniqueId::new().unwrap();
        let timeout = Some(Duration::from_secs(20));
        let join = move |rank| Session::join(Join { timeout, ..Join::new(id, rank, 2) });
        let hub = std::thread::spawn(move || join(0));
        let connect = || loop {
            let socket = socket().unwrap();
            if net::connect(&socket, &address(&Join::new(id, 0, 2)).unwrap()).is_ok() {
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
        assert_eq!(join(1).unwrap().members(), hub.join().unwrap().unwrap().members());
    }
}
