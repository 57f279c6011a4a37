//! The datagram by which a join tells an id's maker on the same machine whether its port is needed.
//!
//! It goes to a Unix socket, since it must also reach a maker whose port is closed.

use rustix::io::Result;
use rustix::net::{self, AddressFamily, SendFlags, SocketAddrUnix, SocketType};

use super::{Secret, Socket};
use crate::first_bytes;
use crate::os::descriptors::SOCKET_FLAGS;

const BODY_BYTES: usize = 21;
const BYTES: usize = BODY_BYTES + 32;

pub(crate) struct Notice {
    pub family: [u8; 8],
    pub branch: [u8; 12],
    pub is_needed: bool,
}

impl Notice {
    /// The socket at which the process that has TCP port `port` receives.
    pub(crate) fn listen(port: u16) -> Result<Socket> {
        let socket = socket()?;
        net::bind(&socket, &address(port)?).map(|()| socket)
    }

    /// One that is lost leaves the port as it was, and a join that needs the port asks again.
    pub fn send(&self, port: u16, secret: &Secret) {
        let body = [&self.family[..], &self.branch, &[self.is_needed.into()]].concat();
        let bytes = [&body[..], proof(&body, secret).as_bytes()].concat();
        let _ = socket().and_then(|socket| net::sendto(socket, &bytes, SendFlags::NOSIGNAL, &address(port)?));
    }

    /// The next one, if its sender holds the id.
    pub(crate) fn receive(socket: &Socket, secret_of: impl Fn([u8; 8]) -> Secret) -> Option<Self> {
        let mut bytes = [0; BYTES];
        socket.read(&mut bytes).ok()?;
        let (body, given) = bytes.split_at(BODY_BYTES);
        let (family, branch) = (first_bytes(body), first_bytes(&body[8..]));
        (proof(body, &secret_of(family)) == *given).then_some(Self {
            family,
            branch,
            is_needed: body[20] != 0,
        })
    }
}

fn proof(body: &[u8], secret: &Secret) -> blake3::Hash {
    blake3::keyed_hash(&blake3::derive_key("unisono notice", secret), body)
}

fn socket() -> Result<Socket> {
    net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, SOCKET_FLAGS, None).map(Socket::new)
}

fn address(port: u16) -> Result<SocketAddrUnix> {
    SocketAddrUnix::new_abstract_name(format!("unisono-port-{port}").as_bytes())
}
