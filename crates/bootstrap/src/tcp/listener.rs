//! A process's listening port, which hands proven connections to the services behind it.

use std::collections::VecDeque;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::{Arc, Mutex, Once, OnceLock, Weak};
use std::time::Duration;

use rustix::io::Errno;
use tokio::task::AbortHandle;
use tokio::time::{sleep, timeout};

use super::address::{Address, Site, interfaces};
use super::dial::{Dial, Dialled};
use super::handshake::{ANSWER_BYTES, Caller, Credentials, HELLO_BYTES, Hello, Verdict};
use super::port::{Hold, Port};
use super::reactor::Reactor;
use super::socket::{SHORTAGE_TIMEOUT, Socket, is_shortage};
use super::stream::Stream;
use crate::os::process::{PerProcess, random};
use crate::{Error, Result, Stopwatch, lock, warn};

/// Beyond this the oldest unproven connection is dropped. If that was a rank's, it calls again.
const MOST_STRANGERS: usize = 256;
/// Long enough for an outage, and the kernel's next try after it.
const STRANGER_TIMEOUT: Duration = Duration::from_secs(60);
const RETRY_INTERVAL: Duration = Duration::from_millis(40);

static CURRENT: PerProcess<Mutex<Weak<Listener>>> = PerProcess::new();

/// Takes calls for as long as it is held.
pub struct Service {
    credentials: Credentials,
    take: Box<dyn Fn(Incoming) + Send + Sync>,
    _hold: Option<Hold>,
}

/// A proven connection that awaits its verdict.
pub struct Incoming {
    /// Who it says that it is.
    pub caller: Caller,
    socket: Socket,
    hello: Hello,
    credentials: Credentials,
}

impl Incoming {
    /// `None` if the caller has gone.
    pub fn accept(self) -> Option<Socket> {
        self.answer(Verdict::Accepted)
    }

    /// Tells the caller that there is another connection for the purpose.
    pub fn decline(self) {
        self.answer(Verdict::Declined);
    }

    fn answer(self, verdict: Verdict) -> Option<Socket> {
        let Credentials { secret, key, .. } = self.credentials;
        let (mut answer, mut cipher) = (self.hello.answer(&secret, verdict).to_vec(), None);
        if let Some(key) = key.filter(|_| verdict == Verdict::Accepted) {
            let (own, reply) = self.hello.accept_encryption(key, &secret).ok()?;
            answer.extend(reply);
            cipher = Some(own);
        }
        (self.socket.write(&answer) == Ok(answer.len())).then(|| self.socket.encrypted(cipher))
    }
}

/// Its port is open while a service is on offer, or something else holds it.
pub struct Listener {
    /// Where others call it.
    pub address: Address,
    port: Arc<Port>,
    /// The ports that users have stated, and on which this process has listened.
    stated: Mutex<Vec<Arc<Port>>>,
    directory: Arc<Directory>,
    pub(crate) reactor: Arc<Reactor>,
}

#[derive(Default)]
struct Directory {
    site: Site,
    services: Mutex<Vec<Weak<Service>>>,
    by_family: OnceLock<Box<dyn Fn([u8; 8]) -> Service + Send + Sync>>,
    /// Why a caller cannot be let in, and since when.
    shortage: Mutex<Option<(Errno, Stopwatch)>>,
}

impl Listener {
    /// This process's listener, opened if there is none.
    pub fn get() -> Result<Arc<Self>> {
        let mut current = lock(CURRENT.get());
        if let Some(listener) = current.upgrade() {
            return Ok(listener);
        }
        let (reactor, port) = (Reactor::get()?, Port::bind(0, &admitted()).map_err(cannot_listen)?);
        let address = Address { site: Site::here(), port: port.number, ips: port.ips.clone() };
        let directory = Arc::new(Directory { site: address.site, ..Directory::default() });
        let listener = Arc::new(Self { address, port, stated: Mutex::default(), directory, reactor });
        listener.serve(&listener.port);
        *current = Arc::downgrade(&listener);
        Ok(listener)
    }

    /// Fails if a caller of this process has been kept waiting for want of descriptors or memory, within
    /// the time that a rank has `waited`.
    pub fn check(waited: Duration) -> Result<()> {
        let current = lock(CURRENT.get()).upgrade();
        let shortage = current.and_then(|listener| *lock(&listener.directory.shortage));
        let shortage = shortage.filter(|&(_, since)| since.elapsed().min(waited) > SHORTAGE_TIMEOUT);
        shortage.map_or(Ok(()), |(cause, _)| Err(Error::system("taking a call from another machine", cause)))
    }

    /// Runs `take` on the reactor for each caller that holds the `credentials`.
    pub fn offer(
        &self,
        credentials: Credentials,
        take: impl Fn(Incoming) + Send + Sync + 'static,
    ) -> Arc<Service> {
        // The callers' error then says which addresses refused them.
        let hold = self.hold().inspect_err(|error| warn!("{error}"));
        self.list(Service { credentials, take: Box::new(take), _hold: hold.ok() })
    }

    /// Calls a service of the process at `address`, and runs `done` on the reactor.
    pub fn dial(
        &self,
        address: &Address,
        credentials: Credentials,
        caller: Caller,
        done: impl FnOnce(Dialled) + Send + 'static,
    ) -> Dial {
        Dial::start(&self.reactor, address, credentials, caller, done)
    }

    pub(crate) fn hold(&self) -> Result<Hold> {
        self.port.hold().map_err(cannot_listen)
    }

    /// Offers a service for every family, for good, without holding the port.
    pub(crate) fn offer_by_family(
        &self,
        credentials: impl Fn([u8; 8]) -> Credentials + Send + Sync + 'static,
        take: fn(Incoming),
    ) {
        let service =
            move |family| Service { credentials: credentials(family), take: Box::new(take), _hold: None };
        let _ = self.directory.by_family.set(Box::new(service));
    }

    /// Like [`offer`](Self::offer), at an address that the user has stated.
    pub(crate) fn offer_at(
        &self,
        address: Address,
        credentials: Credentials,
        take: fn(Incoming),
    ) -> Result<Arc<Service>> {
        let (Address { port: number, mut ips, .. }, mut stated) = (address, lock(&self.stated));
        let failed = |cause| Error::system(&format!("listening for other machines on port {number}"), cause);
        // Others may know a host's name by another of its addresses, but `localhost` leads nowhere else.
        if !ips.iter().all(|&ip| ip == Ipv4Addr::LOCALHOST || ip == Ipv6Addr::LOCALHOST) {
            ips.extend(admitted());
        }
        ips.retain(|ip| !ip.is_unspecified());
        let port = match stated.iter().find(|port| port.number == number) {
            Some(port) => port.clone(),
            None => {
                let port = Port::bind(number, &ips).map_err(failed)?;
                self.serve(&port);
                stated.push(port.clone());
                port
            }
        };
        Ok(self.list(Service {
            credentials,
            take: Box::new(take),
            _hold: Some(port.hold().map_err(failed)?),
        }))
    }

    fn list(&self, service: Service) -> Arc<Service> {
        let (service, mut services) = (Arc::new(service), lock(&self.directory.services));
        services.retain(|known| known.strong_count() > 0);
        services.push(Arc::downgrade(&service));
        service
    }

    /// Has the reactor take calls on `port` whenever that is open.
    fn serve(&self, port: &Port) {
        for socket in &port.sockets {
            let (socket, directory, mut is_open) =
                (socket.clone(), self.directory.clone(), port.is_open.subscribe());
            self.reactor.handle.spawn(async move {
                while is_open.wait_for(|&is_open| is_open).await.is_ok() {
                    tokio::select! {
                        _ = directory.accept(&socket) => sleep(RETRY_INTERVAL).await,
                        _ = is_open.changed() => {}
                    }
                }
            });
        }
    }
}

fn admitted() -> Vec<IpAddr> {
    interfaces().into_iter().map(|(_, ip)| ip).collect()
}

fn cannot_listen(cause: Errno) -> Error {
    Error::system("listening for other machines", cause)
}

impl Directory {
    async fn accept(self: &Arc<Self>, listening: &Socket) -> Result<(), Errno> {
        let stream = Stream::new(listening)?;
        // Oldest first.
        let mut strangers: VecDeque<(AbortHandle, Stopwatch)> = VecDeque::new();
        loop {
            let mut ready = stream.readable().await?;
            strangers.retain(|(stranger, _)| !stranger.is_finished());
            match listening.accept() {
                Ok(socket) => {
                    let handshake = tokio::spawn(timeout(STRANGER_TIMEOUT, self.clone().challenge(socket)));
                    strangers.push_back((handshake.abort_handle(), Stopwatch::start()));
                    if strangers.len() > MOST_STRANGERS {
                        strangers.pop_front().inspect(|(oldest, _)| oldest.abort());
                    }
                    // A stream of strangers must not keep the reactor from those that it has challenged.
                    tokio::task::yield_now().await;
                }
                // The kernel looks for a descriptor before it looks for a caller.
                Err(cause) if is_shortage(cause) && listening.is_readable() => {
                    if strangers.is_empty() {
                        lock(&self.shortage).get_or_insert((cause, Stopwatch::start()));
                    }
                    let slow = strangers.iter().filter(|(_, arrived)| arrived.elapsed() > SHORTAGE_TIMEOUT);
                    slow.for_each(|(stranger, _)| stranger.abort());
                    sleep(RETRY_INTERVAL).await;
                    continue;
                }
                Err(_) if listening.is_readable() => sleep(RETRY_INTERVAL).await,
                Err(_) => ready.clear_ready(),
            }
            *lock(&self.shortage) = None;
        }
    }

    async fn challenge(self: Arc<Self>, socket: Socket) -> Option<()> {
        let mut hello = Hello { bytes: [0; HELLO_BYTES], challenge: random().ok()? };
        socket.write(&hello.challenge).ok()?;
        let (stream, mut received) = (Stream::new(&socket).ok()?, 0);
        while received < hello.length() {
            received += stream.read(&mut hello.bytes[received..]).await.ok()?;
            Hello::may_start_with(&hello.bytes[..received]).then_some(())?;
        }
        drop(stream);
        self.connect(socket, hello);
        Some(())
    }

    fn connect(&self, socket: Socket, hello: Hello) {
        let mut services: Vec<_> = lock(&self.services).iter().filter_map(Weak::upgrade).collect();
        services.extend(self.by_family.get().map(|service| Arc::new(service(hello.family()))));
        services.retain(|service| service.credentials.service == hello.service());
        if services.is_empty() || ![self.site, Site::UNKNOWN].contains(&hello.site()) {
            let _ = socket.write(&[Verdict::Unknown as u8; ANSWER_BYTES]);
        } else if let Some(service) =
            services.iter().find(|service| hello.is_proven(&service.credentials.secret))
        {
            (service.take)(Incoming {
                caller: hello.caller(),
                socket,
                hello,
                credentials: service.credentials,
            });
        } else {
            // It has proved nothing, so it may neither end the join nor fill the log.
            static WARNED: Once = Once::new();
            WARNED.call_once(|| {
                warn!("a rank with another UNISONO_SECRET or ncclSetEncryption key was refused; give all the same")
            });
            let _ = socket.write(&[Verdict::WrongKey as u8; ANSWER_BYTES]);
        }
    }
}
