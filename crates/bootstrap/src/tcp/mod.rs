//! TCP connections between ranks, both ends of which have proved that they know the job's secret.
//!
//! A process has one [`Listener`], whose port leads to all its services, and one thread, the reactor, that serves it.

pub(crate) mod address;
pub(crate) mod connection;
pub(crate) mod dial;
mod encryption;
pub(crate) mod handshake;
pub(crate) mod key;
pub(crate) mod listener;
pub(crate) mod port;
pub(crate) mod reactor;
pub(crate) mod socket;
pub(crate) mod stream;

pub use address::{Address, Site, admits, check_interfaces, interfaces};
pub use dial::{Dial, Dialled, Unreachable};
pub use handshake::{Caller, Credentials};
pub(crate) use key::Secret;
pub use listener::{Incoming, Listener, Service};
pub use reactor::EventFd;
pub use socket::Socket;
