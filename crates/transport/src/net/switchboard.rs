//! The switchboard: a process's listening port, which hands proven connections to the services behind it.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;

use super::handshake::{ANSWER_BYTES, Caller, HELLO_BYTES, Hello, Pass, Secret, Verdict};
use super::reactor::{Handle, Task};
use super::root::Root;
use super::socket::{SHORTAGE_PATIENCE, is_shortage};
use super::{Address, Reactor, Site, Socket};
use crate::patience::GLANCE;
use crate::{Error, Result, UniqueId, lock, process};

/// Beyond this the oldest unproven connection is dropped. If that was a rank's, it calls again.
const MOST_STRANGERS: usize = 256;
const STRANGER_PATIENCE: Duration = Duration::from_secs(10);

/// Takes calls for as long as it is held.
pub(crate) struct Service {
    pass: Pass,
    take: Box<dyn Fn(Call) + Send + Sync>,
}

/// A proven connection that awaits its verdict.
pub(crate) struct Call {
    pub caller: Caller,
    socket: Socket,
    hello: Hello,
    secret: Secret,
}

impl Call {
    pub fn accept(self) -> Option<Socket> {
        self.answer(Verdict::Accepted)
    }

    pub fn decline(self) {
        self.answer(Verdict::Declined);
    }

    fn answer(self, verdict: Verdict) -> Option<Socket> {
        let sent = self.socket.write(&self.hello.answer(&self.secret, verdict));
        (sent == Ok(ANSWER_BYTES)).then_some(self.socket)
    }
}

/// The port is open as long as someone holds this.
pub(crate) struct Switchboard {
    pub address: Address,
    directory: Arc<Directory>,
    pub reactor: Arc<Reactor>,
}

struct Directory {
    site: Site,
    /// The secrets of the ids that this process makes follow from it, so that an unused id costs nothing.
    master_key: [u8; 32],
    services: Mutex<Vec<Weak<Service>>>,
    root: Arc<Root>,
    /// The stated ids that this process is the root of, by port.
    stated: Mutex<Vec<(u16, Arc<Service>)>>,
    /// Why a caller cannot be let in, and since when.
    shortage: Mutex<Option<(Errno, Instant)>>,
}

impl Switchboard {
    /// This process's switchboard, opened if there is none.
    pub fn get() -> Result<Arc<Self>> {
        let mut current = lock(&process::current().switchboard);
        if let Some(switchboard) = current.upgrade() {
            return Ok(switchboard);
        }
        let (listener, port) =
            Socket::listen(0).map_err(|cause| Error::system("listening for other machines", cause))?;
        let (address, reactor) = (Address::own(port), Reactor::get()?);
        let (services, stated, shortage) = Default::default();
        let root = Root::new(reactor.handle.clone());
        let directory = Arc::new(Directory {
            site: address.site,
            master_key: process::random()?,
            services,
            root,
            stated,
            shortage,
        });
        reactor.handle.add(Porter::new(listener, &directory, Some(address.ips.clone())));
        let switchboard = Arc::new(Self { address, directory, reactor });
        *current = Arc::downgrade(&switchboard);
        Ok(switchboard)
    }

    /// The switchboard of a process that is the root of an id, which may be used at any later time.
    pub fn get_for_good() -> Result<&'static Self> {
        let kept = &process::current().kept_switchboard;
        let switchboard = Self::get()?;
        Ok(kept.get_or_init(|| switchboard))
    }

    /// Fails if a caller of this process has been kept waiting for want of descriptors or memory, within
    /// the time that a rank has `waited`.
    pub fn check(waited: Duration) -> Result<()> {
        let current = lock(&process::current().switchboard).upgrade();
        let shortage = current.and_then(|switchboard| *lock(&switchboard.directory.shortage));
        let shortage = shortage.filter(|&(_, since)| since.elapsed().min(waited) > SHORTAGE_PATIENCE);
        shortage.map_or(Ok(()), |(cause, _)| Err(Error::system("taking a call from another machine", cause)))
    }

    /// The secret of the id of `family`, if this process makes it.
    pub fn secret_of(&self, family: [u8; 8]) -> Secret {
        self.directory.secret_of(family)
    }

    /// Runs `take` on the reactor for each caller that holds `pass`.
    pub fn offer(&self, pass: Pass, take: impl Fn(Call) + Send + Sync + 'static) -> Arc<Service> {
        let service = Arc::new(Service { pass, take: Box::new(take) });
        let mut services = lock(&self.directory.services);
        services.retain(|known| known.strong_count() > 0);
        services.push(Arc::downgrade(&service));
        service
    }

    /// Acts as the root for `id` and all that derive from it.
    pub fn offer_root(&self, id: &UniqueId) -> Arc<Service> {
        let root = self.directory.root.clone();
        self.offer(id.root_pass(), move |call| root.take(call))
    }

    /// Like [`offer_root`](Self::offer_root), for good and on the port that the id states.
    pub fn open_stated_port(&self, id: &UniqueId) -> Result<()> {
        let (port, mut stated) = (id.root().port, lock(&self.directory.stated));
        if stated.iter().all(|&(open, _)| open != port) {
            let failed =
                |cause| Error::system(&format!("listening for other machines on port {port}"), cause);
            let (listener, _) = Socket::listen(port).map_err(failed)?;
            self.reactor.handle.add(Porter::new(listener, &self.directory, None));
        }
        if stated
            .iter()
            .all(|(open, service)| (*open, service.pass.service) != (port, id.root_pass().service))
        {
            stated.push((port, self.offer_root(id)));
        }
        Ok(())
    }
}

impl Directory {
    fn secret_of(&self, family: [u8; 8]) -> Secret {
        crate::first_bytes(blake3::keyed_hash(&self.master_key, &family).as_bytes())
    }

    fn connect(&self, socket: Socket, hello: Hello) {
        let services: Vec<_> = lock(&self.services).iter().filter_map(Weak::upgrade).collect();
        let service = services.iter().find(|service| service.pass.service == hello.service());
        let secret = service.map_or_else(|| self.secret_of(hello.family()), |service| service.pass.secret);
        let is_known = service.is_some() || hello.service() == Root::service(&secret);
        if !(is_known && hello.is_proven(&secret) && [self.site, Site::UNKNOWN].contains(&hello.site())) {
            let _ = socket.write(&[Verdict::Unknown as u8; ANSWER_BYTES]);
            return;
        }
        let call = Call { caller: hello.caller(), socket, hello, secret };
        match service {
            Some(service) => (service.take)(call),
            None => self.root.take(call),
        }
    }
}

/// Challenges those who connect to one port.
struct Porter {
    listener: Socket,
    directory: Weak<Directory>,
    /// The addresses, beside loopback, at which calls are taken. `None` is all.
    admitted: Option<Vec<IpAddr>>,
    /// Oldest first.
    strangers: VecDeque<Stranger>,
    /// Set while descriptors have run out, since the port then stays readable.
    resting_until: Option<Instant>,
}

struct Stranger {
    socket: Socket,
    hello: Hello,
    received: usize,
    arrived: Instant,
}

impl Porter {
    fn new(listener: Socket, directory: &Arc<Directory>, admitted: Option<Vec<IpAddr>>) -> Self {
        let directory = Arc::downgrade(directory);
        Self { listener, directory, admitted, strangers: VecDeque::new(), resting_until: None }
    }

    fn accept(&mut self, directory: &Directory) {
        // Bounded, so that a stream of strangers cannot keep the reactor from those that it has challenged.
        for turn in 0..32 {
            match self.listener.accept() {
                Ok(socket) => {
                    *lock(&directory.shortage) = None;
                    let stranger = self.challenge(socket);
                    self.strangers.extend(stranger);
                    if self.strangers.len() > MOST_STRANGERS {
                        self.strangers.pop_front();
                    }
                }
                // The kernel looks for a descriptor before it looks for a caller, so only the first turn tells.
                Err(cause) if is_shortage(cause) && turn == 0 => {
                    if self.strangers.is_empty() {
                        lock(&directory.shortage).get_or_insert((cause, Instant::now()));
                    }
                    self.strangers.retain(|stranger| stranger.arrived.elapsed() < SHORTAGE_PATIENCE);
                    self.resting_until = Some(Instant::now() + GLANCE);
                    return;
                }
                Err(_) => return,
            }
        }
    }

    fn challenge(&self, socket: Socket) -> Option<Stranger> {
        let own = socket.local_address().ok()?.ip().to_canonical();
        let challenge = process::random().ok()?;
        let is_admitted = own.is_loopback() || self.admitted.as_ref().is_none_or(|ips| ips.contains(&own));
        (is_admitted && socket.write(&challenge) == Ok(challenge.len())).then(|| Stranger {
            socket,
            hello: Hello { bytes: [0; HELLO_BYTES], challenge },
            received: 0,
            arrived: Instant::now(),
        })
    }
}

impl Task for Porter {
    fn interests<'a>(&'a self, into: &mut Vec<PollFd<'a>>) -> Option<Instant> {
        into.extend(self.strangers.iter().map(|stranger| PollFd::new(&stranger.socket, PollFlags::IN)));
        into.extend(self.resting_until.is_none().then(|| PollFd::new(&self.listener, PollFlags::IN)));
        if self.directory.strong_count() == 0 {
            return Some(Instant::now());
        }
        self.resting_until.or(self.strangers.front().map(|stranger| stranger.arrived + STRANGER_PATIENCE))
    }

    fn advance(&mut self, ready: &[bool], _: &Handle) -> bool {
        let Some(directory) = self.directory.upgrade() else { return false };
        let (now, is_called) =
            (Instant::now(), self.resting_until.take().is_none() && ready.last() == Some(&true));
        for (mut stranger, &is_ready) in std::mem::take(&mut self.strangers).into_iter().zip(ready) {
            if is_ready {
                let Ok(bytes) = stranger.socket.read(&mut stranger.hello.bytes[stranger.received..]) else {
                    continue;
                };
                stranger.received += bytes;
            }
            if stranger.received == HELLO_BYTES {
                directory.connect(stranger.socket, stranger.hello);
            } else if Hello::may_start_with(&stranger.hello.bytes[..stranger.received])
                && now < stranger.arrived + STRANGER_PATIENCE
            {
                self.strangers.push_back(stranger);
            }
        }
        if is_called {
            self.accept(&directory);
        }
        true
    }
}
