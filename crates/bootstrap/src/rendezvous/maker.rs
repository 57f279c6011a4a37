//! The process that makes ids, and so is their root. Its port is open while ranks may come from other machines.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use rustix::net::{self, AddressFamily, SendFlags, SocketAddrUnix, SocketType};

use super::root;
use crate::descriptors::SOCKET_FLAGS;
use crate::id::root_credentials;
use crate::os::process::{PerProcess, random};
use crate::tcp::port::Hold;
use crate::tcp::stream::Stream;
use crate::tcp::{Listener, Secret, Service, Site, Socket};
use crate::{Key, Result, UniqueId, first_bytes, info, lock};

/// An id may be used at any later time, so it is never dropped.
static MAKER: PerProcess<Mutex<Option<Arc<Maker>>>> = PerProcess::new();

/// A *notice* is an id's family and branch, whether a join under it needs the port, and a proof.
///
/// It goes to a Unix socket, since it must also reach a maker whose port is closed.
const NOTICE_BYTES: usize = 21;

/// An id's family and branch.
type Branch = ([u8; 8], [u8; 12]);

struct Maker {
    listener: Arc<Listener>,
    /// The ids' secrets follow from it, so none is kept.
    master_key: [u8; 32],
    /// The key, as it was for the latest id.
    key: Mutex<Option<Key>>,
    /// The ids for which ranks may come from other machines.
    awaited: Mutex<HashMap<Branch, Hold>>,
}

impl UniqueId {
    /// A fresh id with a random secret.
    ///
    /// Ranks on other machines meet at this process, which must live until they have joined. For that it opens a
    /// TCP port, if it can, and closes it again if all ranks turn out to be on its own machine.
    pub fn new() -> Result<Self> {
        let family = random()?;
        let issue = |maker: Arc<Maker>| {
            lock(&maker.awaited).insert((family, [0; 12]), maker.listener.hold()?);
            *lock(&maker.key) = Key::current();
            Ok(Self::assemble(maker.secret_of(family), family, 0).with_root(&maker.listener.address))
        };
        Maker::get().and_then(issue).or_else(|error| {
            info!("{error}; only ranks on this machine can use the id");
            Self::for_this_machine()
        })
    }
}

/// Acts as the root of a stated id, on the port that it states.
pub(super) fn offer_stated_root(id: &UniqueId) -> Result<Arc<Service>> {
    Maker::get()?.listener.offer_at(id.root(), id.root_credentials(), root::serve)
}

/// Tells the id's maker, if it is on this machine, whether a join needs its port.
///
/// A notice that is lost leaves the port as it was, and a join that needs the port asks again.
pub(super) fn notify(id: &UniqueId, is_needed: bool) {
    let root = id.root();
    if id.may_span() && root.site == Site::here() {
        let (secret, family, branch) = id.as_its_maker_knows_it();
        let body = [&family[..], &branch, &[is_needed.into()]].concat();
        let bytes = [&body[..], proof(&body, &secret).as_bytes()].concat();
        let _ = socket()
            .and_then(|socket| net::sendto(socket, &bytes, SendFlags::NOSIGNAL, &address(root.port)?));
    }
}

impl Maker {
    fn get() -> Result<Arc<Self>> {
        let mut kept = lock(MAKER.get());
        if let Some(maker) = &*kept {
            return Ok(maker.clone());
        }
        let (key, awaited) = Default::default();
        let maker = Arc::new(Self { listener: Listener::get()?, master_key: random()?, key, awaited });
        let own = maker.clone();
        let credentials = move |family| root_credentials(own.secret_of(family), family, *lock(&own.key));
        maker.listener.offer_by_family(credentials, root::serve);
        // Without notices the port stays open.
        if let Ok(socket) = socket()
            && address(maker.listener.address.port).and_then(|address| net::bind(&socket, &address)).is_ok()
        {
            maker.listener.reactor.handle.spawn(maker.clone().take_notices(socket));
        }
        Ok(kept.insert(maker).clone())
    }

    fn secret_of(&self, family: [u8; 8]) -> Secret {
        first_bytes(blake3::keyed_hash(&self.master_key, &family).as_bytes())
    }

    async fn take_notices(self: Arc<Self>, socket: Socket) {
        let Ok(stream) = Stream::new(&socket) else { return };
        loop {
            let mut bytes = [0; NOTICE_BYTES + 32];
            let _ = stream.read(&mut bytes).await;
            let (body, given) = bytes.split_at(NOTICE_BYTES);
            let (family, branch, is_needed) = (first_bytes(body), first_bytes(&body[8..]), body[20] != 0);
            if proof(body, &self.secret_of(family)) == *given {
                let mut awaited = lock(&self.awaited);
                if !is_needed {
                    awaited.remove(&(family, branch));
                } else if !awaited.contains_key(&(family, [0; 12])) {
                    awaited.extend(self.listener.hold().map(|hold| ((family, branch), hold)));
                }
            }
        }
    }
}

fn proof(body: &[u8], secret: &Secret) -> blake3::Hash {
    blake3::keyed_hash(&blake3::derive_key("unisono notice", secret), body)
}

fn socket() -> rustix::io::Result<Socket> {
    net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, SOCKET_FLAGS, None).map(Socket::new)
}

/// That of the process that has this TCP port.
fn address(port: u16) -> rustix::io::Result<SocketAddrUnix> {
    SocketAddrUnix::new_abstract_name(format!("unisono-port-{port}").as_bytes())
}
