//! A process's control connections, which all its communicators share.
//!
//! A process connects to another at most once, and answers on the connection on which it was addressed. A connection
//! outlives the communicator that first needed it, so it proves a secret of the process, which a [`Contact`] gives to the
//! holders of an id. It is always encrypted, since one communicator's ranks must not learn another's token.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::contact::Contact;
use crate::os::process::{PerProcess, random};
use crate::tcp::connection::Connection;
use crate::tcp::{
    Caller, Credentials, Dial, Dialled, Incoming, Listener, Secret, Service, Socket, Unreachable,
};
use crate::{Key, Result, UniqueId, first_bytes, lock};

/// One for each key that is in use.
static ALL: PerProcess<Mutex<Vec<Weak<Multiplexer>>>> = PerProcess::new();

/// What precedes each message. Without a message it says that the sender has hung up, or is not there.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Envelope {
    /// Known only to the communicator's ranks.
    pub token: [u8; 16],
    pub from: usize,
    pub to: usize,
}

/// Why a connection is no more.
pub(crate) enum Ending {
    Broken(Errno),
    Unreachable(Unreachable),
}

/// One rank of one communicator. The reactor calls it.
pub(crate) trait Receiver: Send + Sync {
    fn receive(&self, connection: &Connection, from: usize, message: &[u8]);

    /// Told of every connection, whether it has used it or not.
    fn lose(&self, connection: &Connection, ending: &Ending);
}

pub(crate) struct Multiplexer {
    /// Admits a connection, but only a communicator's token reaches a rank through that.
    secret: Secret,
    key: Option<Key>,
    state: Mutex<State>,
    _service: Arc<Service>,
    pub listener: Arc<Listener>,
}

#[derive(Default)]
struct State {
    dialled: HashMap<Secret, (Connection, Dial)>,
    accepted: Vec<Connection>,
    /// By token and rank.
    receivers: HashMap<([u8; 16], usize), Weak<dyn Receiver>>,
}

impl Envelope {
    pub fn send(&self, connection: &Connection, message: &[u8]) {
        connection.send(&[&crate::wire::encode(self), message]);
    }
}

impl Multiplexer {
    /// This process's for `key`, which lives as long as someone holds it.
    pub fn get(key: Option<Key>) -> Result<Arc<Self>> {
        let mut all = lock(ALL.get());
        all.retain(|known| known.strong_count() > 0);
        if let Some(known) = all.iter().filter_map(Weak::upgrade).find(|known| known.key == key) {
            return Ok(known);
        }
        let (listener, secret) = (Listener::get()?, random()?);
        let fresh = Arc::new_cyclic(|weak: &Weak<Self>| {
            let weak = weak.clone();
            let take = move |incoming| _ = weak.upgrade().inspect(|own| own.accept(incoming));
            let service = listener.offer(credentials(secret, key), take);
            Self { secret, key, state: Mutex::default(), _service: service, listener }
        });
        all.push(Arc::downgrade(&fresh));
        Ok(fresh)
    }

    /// How the holders of `id` reach it.
    pub fn contact(&self, id: &UniqueId) -> Result<Contact> {
        Contact::new(self.listener.address.clone(), self.secret, id)
    }

    pub fn register(&self, token: [u8; 16], rank: usize, receiver: Weak<dyn Receiver>) {
        lock(&self.state).receivers.insert((token, rank), receiver);
    }

    pub fn unregister(&self, token: [u8; 16], rank: usize) {
        lock(&self.state).receivers.remove(&(token, rank));
    }

    /// The connection to `contact`, which may still be being dialled.
    pub fn connect(self: &Arc<Self>, contact: &Contact, id: &UniqueId) -> Connection {
        // A damaged contact is refused like any stranger.
        let secret = contact.secret(id).unwrap_or_default();
        let dial = || {
            let (connection, weak) = (Connection::default(), Arc::downgrade(self));
            let waiting = connection.clone();
            let done = move |dialled| match (weak.upgrade(), dialled) {
                (Some(own), Dialled::Accepted(socket)) => own.attach(&waiting, socket),
                (Some(own), Dialled::Failed(cause)) => own.end(&waiting, &Ending::Unreachable(cause)),
                (Some(own), Dialled::Declined) => own.end(&waiting, &Ending::Broken(Errno::CONNREFUSED)),
                (None, _) => {}
            };
            let credentials = credentials(secret, self.key);
            (connection, self.listener.dial(&contact.address, credentials, Caller::default(), done))
        };
        lock(&self.state).dialled.entry(secret).or_insert_with(dial).0.clone()
    }

    fn accept(self: &Arc<Self>, incoming: Incoming) {
        if let Some(socket) = incoming.accept() {
            let connection = Connection::default();
            self.attach(&connection, socket);
            lock(&self.state).accepted.push(connection);
        }
    }

    fn attach(self: &Arc<Self>, connection: &Connection, socket: Socket) {
        let weak = Arc::downgrade(self);
        connection.attach(socket, move |connection, message| {
            let own = weak.upgrade().ok_or(Errno::SHUTDOWN)?;
            let message = message.inspect_err(|&cause| own.end(connection, &Ending::Broken(cause)))?;
            own.deliver(connection, message)
        });
    }

    pub(super) fn deliver(&self, connection: &Connection, bytes: &[u8]) -> Result<(), Errno> {
        let (Envelope { token, from, to }, message) =
            postcard::take_from_bytes(bytes).map_err(|_| Errno::BADMSG)?;
        let receiver = lock(&self.state).receivers.get(&(token, to)).and_then(Weak::upgrade);
        match receiver {
            Some(receiver) => receiver.receive(connection, from, message),
            None if message.is_empty() => {}
            None => Envelope { token, from: to, to: from }.send(connection, &[]),
        }
        Ok(())
    }

    fn end(&self, connection: &Connection, ending: &Ending) {
        connection.close();
        let mut state = lock(&self.state);
        state.dialled.retain(|_, (other, _)| other != connection);
        state.accepted.retain(|other| other != connection);
        let receivers: Vec<_> = state.receivers.values().filter_map(Weak::upgrade).collect();
        drop(state);
        receivers.iter().for_each(|receiver| receiver.lose(connection, ending));
    }
}

impl Drop for Multiplexer {
    fn drop(&mut self) {
        let state = lock(&self.state);
        state.dialled.values().map(|(dialled, _)| dialled).chain(&state.accepted).for_each(Connection::close);
    }
}

fn credentials(secret: Secret, key: Option<Key>) -> Credentials {
    let service = first_bytes(&blake3::derive_key("unisono control service", &secret));
    let (secret, key) = (Key::mix(key, secret), key.or_else(|| Some(Key::new(&secret))));
    Credentials { secret, family: [0; 8], service, key }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::{TcpListener, TcpStream};
    use std::sync::mpsc::{Sender, channel};

    use super::*;

    /// Passes on each message, and `None` for the end of a connection.
    impl Receiver for Sender<Option<Vec<u8>>> {
        fn receive(&self, _: &Connection, _: usize, message: &[u8]) {
            let _ = self.send(Some(message.to_vec()));
        }

        fn lose(&self, _: &Connection, ending: &Ending) {
            let _ = matches!(ending, Ending::Unreachable(_)).then(|| self.send(None));
        }
    }

    #[test]
    fn without_a_key_what_travels_admits_nobody_who_lacks_the_id() {
        let [id, other] = [(); 2].map(|()| UniqueId::for_this_machine().unwrap());
        let (own, (sender, received)) = (Multiplexer::get(None).unwrap(), channel::<Option<Vec<u8>>>());
        let (envelope, sender) = (Envelope { token: random().unwrap(), from: 1, to: 0 }, Arc::new(sender));
        own.register(envelope.token, 0, Arc::downgrade(&sender) as _);
        let mut contact = own.contact(&id).unwrap();
        envelope.send(&own.connect(&contact, &other), b"from a bystander");
        assert_eq!(received.recv().unwrap(), None);

        let tap = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = std::mem::replace(&mut contact.address.port, tap.local_addr().unwrap().port());
        let connection = own.connect(&contact, &id.derive(b"child"));
        envelope.send(&connection, b"from a rank");
        let (caller, callee) = (tap.accept().unwrap().0, TcpStream::connect(("127.0.0.1", port)).unwrap());
        let (mut seen, mut byte) = (crate::wire::encode(&contact), [0]);
        std::thread::scope(|scope| {
            scope.spawn(|| std::io::copy(&mut &callee, &mut &caller));
            scope.spawn(|| {
                while (&caller).read_exact(&mut byte).and_then(|()| (&callee).write_all(&byte)).is_ok() {
                    seen.extend(byte);
                }
                callee.shutdown(std::net::Shutdown::Both)
            });
            let message = received.recv();
            connection.close();
            assert_eq!(message.unwrap().unwrap(), b"from a rank");
        });
        assert!(seen.windows(16).all(|bytes| bytes != own.secret && bytes != envelope.token));
    }
}
