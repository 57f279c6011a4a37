//! A process's control connections, which all its communicators share.
//!
//! A process connects to another at most once, and answers on the connection on which it was addressed.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::os::process::{PerProcess, random};
use crate::tcp::connection::Connection;
use crate::tcp::{
    Address, Caller, Credentials, Dial, Dialled, Incoming, Listener, Secret, Service, Socket, Unreachable,
};
use crate::{Key, Result, first_bytes, lock};

/// One for each key that is in use.
static ALL: PerProcess<Mutex<Vec<Weak<Multiplexer>>>> = PerProcess::new();

/// How to reach a multiplexer.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Contact {
    pub address: Address,
    /// Admits a connection, but only a communicator's token reaches a rank through that.
    secret: Secret,
}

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
    pub contact: Contact,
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
        let listener = Listener::get()?;
        let contact = Contact { address: listener.address.clone(), secret: random()? };
        let fresh = Arc::new_cyclic(|weak: &Weak<Self>| {
            let weak = weak.clone();
            let take = move |incoming| _ = weak.upgrade().inspect(|own| own.accept(incoming));
            let service = listener.offer(credentials(&contact, key), take);
            Self { contact, key, state: Mutex::default(), _service: service, listener }
        });
        all.push(Arc::downgrade(&fresh));
        Ok(fresh)
    }

    pub fn register(&self, token: [u8; 16], rank: usize, receiver: Weak<dyn Receiver>) {
        lock(&self.state).receivers.insert((token, rank), receiver);
    }

    pub fn unregister(&self, token: [u8; 16], rank: usize) {
        lock(&self.state).receivers.remove(&(token, rank));
    }

    /// The connection to `contact`, which may still be being dialled.
    pub fn connect(self: &Arc<Self>, contact: &Contact) -> Connection {
        let dial = || {
            let (connection, weak) = (Connection::default(), Arc::downgrade(self));
            let waiting = connection.clone();
            let done = move |dialled| match (weak.upgrade(), dialled) {
                (Some(own), Dialled::Accepted(socket)) => own.attach(&waiting, socket),
                (Some(own), Dialled::Failed(cause)) => own.end(&waiting, &Ending::Unreachable(cause)),
                (Some(own), Dialled::Declined) => own.end(&waiting, &Ending::Broken(Errno::CONNREFUSED)),
                (None, _) => {}
            };
            let credentials = credentials(contact, self.key);
            (connection, self.listener.dial(&contact.address, credentials, Caller::default(), done))
        };
        lock(&self.state).dialled.entry(contact.secret).or_insert_with(dial).0.clone()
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

fn credentials(contact: &Contact, key: Option<Key>) -> Credentials {
    let service = first_bytes(&blake3::derive_key("unisono control service", &contact.secret));
    Credentials { secret: Key::mix(key, contact.secret), family: [0; 8], service, key }
}
