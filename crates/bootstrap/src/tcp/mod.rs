//! TCP connections between ranks, both ends of which have proved that they know the job's secret.
//!
//! A process has one [`Listener`], whose port leads to all its services, and one thread, the reactor, that serves it.

mod address;
pub(crate) mod connection;
mod dial;
mod encryption;
pub(crate) mod handshake;
pub(crate) mod listener;
mod notice;
mod port;
pub(crate) mod reactor;
pub(crate) mod socket;

pub use address::{Address, Site, admits, check_interfaces, interfaces};
pub use dial::{Dial, Dialled, Unreachable};
pub(crate) use handshake::Secret;
pub use handshake::{Caller, Credentials};
pub use listener::{Incoming, Listener, Service};
pub(crate) use notice::Notice;
pub use reactor::EventFd;
pub(crate) use reactor::Reactor;
pub use socket::Socket;
pub(crate) use socket::close_inherited;
