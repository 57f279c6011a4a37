//! Messages that carry descriptors over a Unix socket.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::{Errno, Result};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, SocketFlags, recvmsg, sendmsg,
};

/// No socket of this crate blocks, since every wait must notice an abort flag.
pub const SOCKET_FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// The most descriptors in one message.
pub(crate) const MOST: usize = 32;

const SPACE: usize = rustix::cmsg_space!(ScmRights(MOST));

/// Sends one message. A peer that has gone is an error, and raises no signal.
pub fn send(socket: impl AsFd, bytes: &[u8], descriptors: &[BorrowedFd<'_>]) -> Result<()> {
    let mut space = [MaybeUninit::uninit(); SPACE];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !descriptors.is_empty() && !control.push(SendAncillaryMessage::ScmRights(descriptors)) {
        return Err(Errno::MSGSIZE);
    }
    sendmsg(socket, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL).map(drop)
}

/// The next message's length and the `count` descriptors that came with it, or nothing after a hang-up.
///
/// With `RecvFlags::PEEK` they are copies, and the message stays.
pub fn receive(
    socket: impl AsFd,
    bytes: &mut [u8],
    count: usize,
    flags: RecvFlags,
) -> Result<(usize, Vec<OwnedFd>)> {
    let mut space = [MaybeUninit::uninit(); SPACE];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let message =
        recvmsg(socket, &mut [IoSliceMut::new(bytes)], &mut control, flags | RecvFlags::CMSG_CLOEXEC)?;
    let mut descriptors = Vec::new();
    for part in control.drain() {
        if let RecvAncillaryMessage::ScmRights(received) = part {
            descriptors.extend(received);
        }
    }
    // Descriptors that do not fit in the table are dropped, under gVisor without even a flag.
    if message.bytes > 0 && descriptors.len() < count {
        return Err(Errno::MFILE);
    }
    Ok((message.bytes, descriptors))
}
