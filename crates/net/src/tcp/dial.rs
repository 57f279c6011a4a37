//! Makes an endpoint's streams on first use, on the reactor, and leaves them for a link's thread to collect.
//!
//! A call proves the secret of the communicator that first needs the stream. Either end may dial. If both do at once,
//! the lower endpoint's call stands, so that a pair shares each stream and acknowledgements travel with data.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};
use unisono_bootstrap::tcp::{
    Address, Caller, Credentials, Dial, Dialled, EventFd, Incoming, Listener, Socket, Unreachable,
};
use unisono_bootstrap::{Result, Session, lock};

use super::frame::MOST_STREAMS;

/// Where a rank's link is found.
#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    pub address: Address,
    pub endpoint: u64,
    pub link: u32,
}

impl Record {
    pub fn credentials(&self, session: &Session, rank: usize) -> Credentials {
        session.credentials(&format!("link {} of {}", self.link, self.endpoint), rank)
    }
}

pub enum Outcome {
    Connected {
        endpoint: u64,
        stream: usize,
        socket: Socket,
    },
    /// A link's call for the first stream to a rank has failed.
    Failed {
        link: u32,
        rank: usize,
        unreachable: Unreachable,
    },
}

pub struct Dialler {
    endpoint: u64,
    pub listener: Arc<Listener>,
    /// Readable while there are outcomes.
    pub doorbell: EventFd,
    has_outcomes: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The streams that exist or are being made, by the other endpoint and their number.
    begun: BTreeMap<(u64, usize), Option<Dial>>,
    outcomes: Vec<Outcome>,
}

impl Dialler {
    pub fn new(endpoint: u64) -> Result<Arc<Self>> {
        let (listener, doorbell) = (Listener::get()?, EventFd::new()?);
        Ok(Arc::new(Self {
            endpoint,
            listener,
            doorbell,
            has_outcomes: false.into(),
            state: Mutex::default(),
        }))
    }

    /// Answers a call that is known to come from `endpoint`.
    pub fn take(&self, call: Incoming, endpoint: u64) {
        let (stream, mut state) = (usize::from(call.caller.stream), lock(&self.state));
        if stream >= MOST_STREAMS || self.endpoint < endpoint && state.begun.contains_key(&(endpoint, stream))
        {
            call.decline();
        } else if let Some(socket) = call.accept() {
            state.begun.insert((endpoint, stream), None);
            self.leave(&mut state, Outcome::Connected { endpoint, stream, socket });
        }
    }

    /// Begins to make a stream to `rank` for `link`, unless it exists or is being made.
    pub fn request(
        self: &Arc<Self>,
        session: &Session,
        link: u32,
        (rank, record): (usize, &Record),
        stream: usize,
    ) {
        let (endpoint, weak) = (record.endpoint, Arc::downgrade(self));
        let done = move |dialled| {
            let Some(this) = weak.upgrade() else { return };
            let mut state = lock(&this.state);
            let Some(entry @ Some(_)) = state.begun.get_mut(&(endpoint, stream)) else { return };
            *entry = None;
            match dialled {
                Dialled::Accepted(socket) => {
                    this.leave(&mut state, Outcome::Connected { endpoint, stream, socket })
                }
                // One stream will do.
                _ if stream > 0 => {}
                // A link that still lacks the stream asks again.
                Dialled::Declined => _ = state.begun.remove(&(endpoint, stream)),
                Dialled::Failed(unreachable) => {
                    state.begun.remove(&(endpoint, stream));
                    this.leave(&mut state, Outcome::Failed { link, rank, unreachable });
                }
            }
        };
        lock(&self.state).begun.entry((endpoint, stream)).or_insert_with(|| {
            let caller = Caller { rank: session.rank() as u16, stream: stream as u16 };
            Some(self.listener.dial(&record.address, record.credentials(session, rank), caller, done))
        });
    }

    /// The streams to `endpoint` have been closed, and may be made again.
    pub fn forget(&self, endpoint: u64) {
        let mut state = lock(&self.state);
        (0..MOST_STREAMS).for_each(|stream| _ = state.begun.remove(&(endpoint, stream)));
    }

    #[inline]
    pub fn collect(&self) -> Vec<Outcome> {
        if !self.has_outcomes.load(Ordering::Relaxed) {
            return Vec::new();
        }
        let mut state = lock(&self.state);
        self.has_outcomes.store(false, Ordering::Relaxed);
        self.doorbell.silence();
        std::mem::take(&mut state.outcomes)
    }

    fn leave(&self, state: &mut State, outcome: Outcome) {
        state.outcomes.push(outcome);
        self.has_outcomes.store(true, Ordering::Relaxed);
        self.doorbell.ring();
    }
}
