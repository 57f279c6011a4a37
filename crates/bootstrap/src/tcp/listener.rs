//! The listener: a process's listening port, which hands proven connections to the services behind it.

use std::collections::{HashMap, VecDeque};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::{Arc, Mutex, Once, Weak};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;

use super::handshake::{ANSWER_BYTES, Caller, Credentials, HELLO_BYTES, Hello, Secret, Verdict};
use super::port::{Hold, Port};
use super::reactor::{Handle, Task};
use super::socket::{SHORTAGE_PATIENCE, is_shortage};
use super::{Address, Dial, Dialled, Notice, Reactor, Site, Socket, interfaces};
use crate::health::timeout::GLANCE;
use crate::rendezvous::root::Root;
use crate::{Error, Key, Result, UniqueId, lock, process, warn};

/// Beyond this the oldest unproven connection is dropped. If that was a rank's, it calls again.
const MOST_STRANGERS: usize = 256;
const STRANGER_PATIENCE: Duration = Duration::from_secs(10);

/// Takes calls for as long as it is held.
pub struct Service {
    pass: Credentials,
    take: Box<dyn Fn(Incoming) + Send + Sync>,
    _hold: Option<Hold>,
}

/// A proven connection that awaits its verdict.
pub struct Incoming {
    pub caller: Caller,
    socket: Socket,
    hello: Hello,
    secret: Secret,
    key: Option<Key>,
}

impl Incoming {
    pub fn accept(self) -> Option<Socket> {
        self.answer(Verdict::Accepted)
    }

    pub fn decline(self) {
        self.answer(Verdict::Declined);
    }

    fn answer(self, verdict: Verdict) -> Option<Socket> {
        let (mut answer, mut cipher) = (self.hello.answer(&self.secret, verdict).to_vec(), None);
        if let Some(key) = self.key.filter(|_| verdict == Verdict::Accepted) {
            let (own, reply) = self.hello.accept_encryption(key, &self.secret).ok()?;
            answer.extend(reply);
            cipher = Some(own);
        }
        (self.socket.write(&answer) == Ok(answer.len())).then(|| self.socket.encrypted(cipher))
    }
}

/// Its port is open while a service is on offer, or ranks may still come for an id that this process has made.
pub struct Listener {
    pub address: Address,
    directory: Arc<Directory>,
    pub(crate) reactor: Arc<Reactor>,
}

struct Directory {
    site: Site,
    port: Arc<Port>,
    /// The secrets of the ids that this process makes follow from it.
    master_key: [u8; 32],
    issued: Mutex<Issued>,
    services: Mutex<Vec<Weak<Service>>>,
    root: Arc<Root>,
    /// The ports of the stated ids that this process has been the root of.
    stated: Mutex<Vec<Arc<Port>>>,
    /// Why a caller cannot be let in, and since when.
    shortage: Mutex<Option<(Errno, Instant)>>,
}

/// The ids that this process has made.
#[derive(Default)]
struct Issued {
    /// The process's key, as it was for the latest.
    key: Option<Key>,
    /// Those for which ranks may come from other machines, by family and branch.
    awaited: HashMap<([u8; 8], [u8; 12]), Hold>,
    takes_notices: bool,
}

impl Listener {
    /// This process's listener, opened if there is none.
    pub fn get() -> Result<Arc<Self>> {
        let mut current = lock(&process::current().listener);
        if let Some(listener) = current.upgrade() {
            return Ok(listener);
        }
        let reactor = Reactor::get()?;
        let port = Port::bind(0, &admitted(), &reactor.handle).map_err(cannot_listen)?;
        let address = Address { site: Site::here(), port: port.number, ips: port.ips.clone() };
        let (issued, services, stated, shortage) = Default::default();
        let root = Root::new(reactor.handle.clone());
        let directory = Arc::new(Directory {
            site: address.site,
            port: port.clone(),
            master_key: process::random()?,
            issued,
            services,
            root,
            stated,
            shortage,
        });
        reactor.handle.add(Porter::new(port, &directory));
        let listener = Arc::new(Self { address, directory, reactor });
        *current = Arc::downgrade(&listener);
        Ok(listener)
    }

    /// The listener of a process that is the root of an id, which may be used at any later time.
    pub fn get_for_good() -> Result<&'static Self> {
        let kept = &process::current().kept_listener;
        let listener = Self::get()?;
        Ok(kept.get_or_init(|| listener))
    }

    /// Fails if a caller of this process has been kept waiting for want of descriptors or memory, within
    /// the time that a rank has `waited`.
    pub fn check(waited: Duration) -> Result<()> {
        let current = lock(&process::current().listener).upgrade();
        let shortage = current.and_then(|listener| *lock(&listener.directory.shortage));
        let shortage = shortage.filter(|&(_, since)| since.elapsed().min(waited) > SHORTAGE_PATIENCE);
        shortage.map_or(Ok(()), |(cause, _)| Err(Error::system("taking a call from another machine", cause)))
    }

    /// Gives the secret of a new id, and opens the port until a [`Notice`] says that no rank will come.
    pub fn issue(&self, family: [u8; 8]) -> Result<Secret> {
        let (directory, mut issued) = (&self.directory, lock(&self.directory.issued));
        issued.awaited.insert((family, [0; 12]), directory.port.hold().map_err(cannot_listen)?);
        issued.key = Key::current();
        if !issued.takes_notices
            && let Ok(socket) = Notice::listen(self.address.port)
        {
            self.reactor.handle.add(NoticeReader { socket, directory: directory.clone() });
            issued.takes_notices = true;
        }
        Ok(directory.secret_of(family))
    }

    /// Runs `take` on the reactor for each caller that holds `pass`.
    pub fn offer(&self, pass: Credentials, take: impl Fn(Incoming) + Send + Sync + 'static) -> Arc<Service> {
        // The callers' error then says which addresses refused them.
        let hold = self.directory.port.hold().inspect_err(|&cause| warn!("{}", cannot_listen(cause)));
        self.list(Service { pass, take: Box::new(take), _hold: hold.ok() })
    }

    /// Calls a service of the process at `address`, and runs `done` on the reactor.
    pub fn dial(
        &self,
        address: &Address,
        credentials: Credentials,
        caller: Caller,
        done: impl FnOnce(Dialled) + Send + 'static,
    ) -> Dial {
        Dial::start(&self.reactor.handle, address, credentials, caller, done)
    }

    /// Acts as the root for `id` and all that derive from it.
    pub fn offer_root(&self, id: &UniqueId) -> Arc<Service> {
        let root = self.directory.root.clone();
        self.offer(id.root_pass(), move |call| root.take(call))
    }

    /// Like [`offer_root`](Self::offer_root), on the port that the id states.
    pub fn offer_stated_root(&self, id: &UniqueId) -> Result<Arc<Service>> {
        let (Address { port: number, mut ips, .. }, mut stated) = (id.root(), lock(&self.directory.stated));
        let failed = |cause| Error::system(&format!("listening for other machines on port {number}"), cause);
        // Others may know a host's name by another of its addresses, but `localhost` leads nowhere else.
        if !ips.iter().all(|&ip| ip == Ipv4Addr::LOCALHOST || ip == Ipv6Addr::LOCALHOST) {
            ips.extend(admitted());
        }
        ips.retain(|ip| !ip.is_unspecified());
        let port = match stated.iter().find(|port| port.number == number) {
            Some(port) => port.clone(),
            None => {
                let port = Port::bind(number, &ips, &self.reactor.handle).map_err(failed)?;
                self.reactor.handle.add(Porter::new(port.clone(), &self.directory));
                stated.push(port.clone());
                port
            }
        };
        let (root, hold) = (self.directory.root.clone(), port.hold().map_err(failed)?);
        let take = Box::new(move |call| root.take(call));
        Ok(self.list(Service { pass: id.root_pass(), take, _hold: Some(hold) }))
    }

    fn list(&self, service: Service) -> Arc<Service> {
        let (service, mut services) = (Arc::new(service), lock(&self.directory.services));
        services.retain(|known| known.strong_count() > 0);
        services.push(Arc::downgrade(&service));
        service
    }
}

fn admitted() -> Vec<IpAddr> {
    interfaces().into_iter().map(|(_, ip)| ip).collect()
}

fn cannot_listen(cause: Errno) -> Error {
    Error::system("listening for other machines", cause)
}

impl Directory {
    fn secret_of(&self, family: [u8; 8]) -> Secret {
        crate::first_bytes(blake3::keyed_hash(&self.master_key, &family).as_bytes())
    }

    fn connect(&self, socket: Socket, hello: Hello) {
        let mut services: Vec<_> = lock(&self.services).iter().filter_map(Weak::upgrade).collect();
        services.retain(|service| service.pass.service == hello.service());
        let service = services.iter().find(|service| hello.is_proven(&service.pass.secret));
        let issued = self.secret_of(hello.family());
        let key = service.map_or_else(|| lock(&self.issued).key, |found| found.pass.key);
        let secret = service.map_or_else(|| Key::mix(key, issued), |found| found.pass.secret);
        let is_known = !services.is_empty() || hello.service() == Root::service(&issued);
        if !(is_known && [self.site, Site::UNKNOWN].contains(&hello.site())) {
            let _ = socket.write(&[Verdict::Unknown as u8; ANSWER_BYTES]);
            return;
        }
        if !hello.is_proven(&secret) {
            // It has proved nothing, so it may neither end the join nor fill the log.
            static WARNED: Once = Once::new();
            WARNED.call_once(|| {
                warn!("a rank with another UNISONO_SECRET or ncclSetEncryption key was refused; give all the same")
            });
            let _ = socket.write(&[Verdict::WrongKey as u8; ANSWER_BYTES]);
            return;
        }
        let call = Incoming { caller: hello.caller(), socket, hello, secret, key };
        match service {
            Some(service) => (service.take)(call),
            None => self.root.take(call),
        }
    }
}

/// Opens and closes the port for the ids that this process has made.
struct NoticeReader {
    socket: Socket,
    directory: Arc<Directory>,
}

impl Task for NoticeReader {
    fn interests<'a>(&'a self, into: &mut Vec<PollFd<'a>>) -> Option<Instant> {
        into.push(PollFd::new(&self.socket, PollFlags::IN));
        None
    }

    fn advance(&mut self, _: &[bool], _: &Handle) -> bool {
        let directory = &self.directory;
        while let Some(notice) = Notice::receive(&self.socket, |family| directory.secret_of(family)) {
            let (Notice { family, branch, is_needed }, awaited) =
                (notice, &mut lock(&directory.issued).awaited);
            if !is_needed {
                awaited.remove(&(family, branch));
            } else if !awaited.contains_key(&(family, [0; 12])) {
                awaited.extend(directory.port.hold().map(|hold| ((family, branch), hold)));
            }
        }
        true
    }
}

/// Challenges those who connect to one port.
struct Porter {
    port: Arc<Port>,
    directory: Weak<Directory>,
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
    fn new(port: Arc<Port>, directory: &Arc<Directory>) -> Self {
        Self { port, directory: Arc::downgrade(directory), strangers: VecDeque::new(), resting_until: None }
    }

    fn accept(&mut self, listener: &Socket, directory: &Directory) {
        // Bounded, so that a stream of strangers cannot keep the reactor from those that it has challenged.
        for turn in 0..32 {
            match listener.accept() {
                Ok(socket) => {
                    *lock(&directory.shortage) = None;
                    let stranger = Self::challenge(socket);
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

    fn challenge(socket: Socket) -> Option<Stranger> {
        let challenge = process::random().ok()?;
        (socket.write(&challenge) == Ok(challenge.len())).then(|| Stranger {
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
        if self.resting_until.is_none() && self.port.is_open() {
            into.extend(self.port.sockets.iter().map(|listener| PollFd::new(listener, PollFlags::IN)));
        }
        if self.directory.strong_count() == 0 {
            return Some(Instant::now());
        }
        self.resting_until.or(self.strangers.front().map(|stranger| stranger.arrived + STRANGER_PATIENCE))
    }

    fn advance(&mut self, ready: &[bool], _: &Handle) -> bool {
        let Some(directory) = self.directory.upgrade() else { return false };
        let (now, port, called) = (Instant::now(), self.port.clone(), &ready[self.strangers.len()..]);
        self.resting_until = None;
        for (mut stranger, &is_ready) in std::mem::take(&mut self.strangers).into_iter().zip(ready) {
            if is_ready {
                let Ok(bytes) = stranger.socket.read(&mut stranger.hello.bytes[stranger.received..]) else {
                    continue;
                };
                stranger.received += bytes;
            }
            if stranger.received >= stranger.hello.length() {
                directory.connect(stranger.socket, stranger.hello);
            } else if Hello::may_start_with(&stranger.hello.bytes[..stranger.received])
                && now < stranger.arrived + STRANGER_PATIENCE
            {
                self.strangers.push_back(stranger);
            }
        }
        for (listener, _) in
            port.sockets.iter().zip(called).filter(|(_, is_called)| **is_called && port.is_open())
        {
            self.accept(listener, &directory);
        }
        true
    }
}
