//! Abstract Unix sockets, which leave no file behind.

use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketType};

use super::descriptors::SOCKET_FLAGS;
use crate::{Error, Result};

/// Through libc, since rustix cannot represent the process id 0 of a peer in another namespace.
pub(crate) fn credentials(socket: &OwnedFd) -> Option<libc::ucred> {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut length = size_of_val(&peer) as libc::socklen_t;
    let socket = socket.as_raw_fd();
    // SAFETY: `peer` is writable for `length` bytes.
    let status = unsafe {
        libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut peer).cast(), &mut length)
    };
    (status == 0).then_some(peer)
}

pub(crate) fn readable<'a>(
    sockets: impl IntoIterator<Item = BorrowedFd<'a>>,
    timeout: Duration,
) -> Result<Vec<bool>> {
    let mut polled: Vec<_> =
        sockets.into_iter().map(|socket| PollFd::from_borrowed_fd(socket, PollFlags::IN)).collect();
    match poll(&mut polled, timeout.try_into().ok().as_ref()) {
        Ok(_) | Err(Errno::INTR) => Ok(polled.iter().map(|socket| !socket.revents().is_empty()).collect()),
        Err(cause) => Err(Error::system("waiting for the other ranks", cause)),
    }
}

pub(crate) fn socket() -> Result<OwnedFd> {
    net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SOCKET_FLAGS, None)
        .map_err(|cause| Error::system("creating a socket", cause))
}

pub(crate) fn abstract_address(name: [u8; 32]) -> Result<SocketAddrUnix> {
    let digest = blake3::Hash::from(name).to_hex();
    SocketAddrUnix::new_abstract_name(format!("unisono-{}", &digest[..32]).as_bytes())
        .map_err(|cause| Error::system("naming a socket", cause))
}
