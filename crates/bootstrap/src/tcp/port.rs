//! A TCP port on chosen addresses, which listens only while something holds it open.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::{Arc, Mutex};

use rustix::io::{Errno, Result};
use tokio::sync::watch;

use super::socket::Socket;
use crate::lock;

/// It keeps its number while it is closed, since ids that name it may be used again.
pub(crate) struct Port {
    pub number: u16,
    /// Those of the wanted addresses that this machine has.
    pub ips: Vec<IpAddr>,
    pub sockets: Vec<Arc<Socket>>,
    /// Changes whenever it opens or closes.
    pub is_open: watch::Sender<bool>,
    holds: Mutex<usize>,
}

/// Keeps a port open.
pub(crate) struct Hold(Arc<Port>);

impl Port {
    /// Binds loopback and `ips`, and leaves the port closed. Number 0 takes a free one.
    pub fn bind(number: u16, ips: &[IpAddr]) -> Result<Arc<Self>> {
        let loopback = [IpAddr::from(Ipv4Addr::LOCALHOST), Ipv6Addr::LOCALHOST.into()];
        let bind = |number| {
            let (mut bound, mut sockets) = (Vec::new(), Vec::new());
            for &ip in loopback.iter().chain(ips) {
                if bound.contains(&ip) || ip == loopback[1] && !bound.is_empty() && !ips.contains(&ip) {
                    continue;
                }
                match Socket::bind((ip, number).into()) {
                    Ok(socket) => sockets.push(Arc::new(socket)),
                    Err(Errno::ADDRNOTAVAIL | Errno::AFNOSUPPORT | Errno::INVAL) => continue,
                    Err(cause) => return Err(cause),
                }
                bound.push(ip);
            }
            if sockets.is_empty() {
                return Err(Errno::ADDRNOTAVAIL);
            }
            bound.retain(|ip| ips.contains(ip));
            Ok(Arc::new(Self {
                number,
                ips: bound,
                sockets,
                holds: Mutex::new(0),
                is_open: watch::Sender::new(false),
            }))
        };
        if number != 0 {
            return bind(number);
        }
        // Another process may take the free number first, or have it on an IPv6 address.
        let mut attempts = (0..16).map(|_| free_number().and_then(bind));
        attempts.find(|outcome| !matches!(outcome, Err(Errno::ADDRINUSE))).unwrap_or(Err(Errno::ADDRINUSE))
    }

    pub fn hold(self: &Arc<Self>) -> Result<Hold> {
        let mut holds = lock(&self.holds);
        if *holds == 0 {
            let opened = self.sockets.iter().try_for_each(|socket| socket.set_listening(true));
            opened.inspect_err(|_| self.close())?;
            self.is_open.send_replace(true);
        }
        *holds += 1;
        Ok(Hold(self.clone()))
    }

    fn close(&self) {
        self.sockets.iter().for_each(|socket| _ = socket.set_listening(false));
        self.is_open.send_replace(false);
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let mut holds = lock(&self.0.holds);
        *holds -= 1;
        if *holds == 0 {
            self.0.close();
        }
    }
}

fn free_number() -> Result<u16> {
    let probe = Socket::bind((Ipv4Addr::UNSPECIFIED, 0).into())?;
    Ok(probe.local_address()?.port())
}
