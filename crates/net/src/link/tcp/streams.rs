//! Makes a link's streams on first use, on the reactor, and leaves them for the link's thread to collect.
//!
//! Either end may dial. If both do at once, the lower rank's call stands, so that a pair shares each stream and
//! acknowledgements travel with data.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use super::frame::MOST_STREAMS;
use unisono_bootstrap::tcp::{
    Address, Caller, Credentials, Dial, Dialled, EventFd, Listener, Service, Socket, Unreachable,
};
use unisono_bootstrap::{Result, Session, lock};

/// A peer, one of its streams, and what came of making it.
pub(super) type Arrival = (usize, usize, Result<Socket, Unreachable>);

pub(super) struct Streams {
    rank: usize,
    /// By rank.
    services: Vec<(Address, Credentials)>,
    pub hall: Arc<Hall>,
    _service: Arc<Service>,
    listener: Arc<Listener>,
}

/// What the reactor and the link's thread share.
pub(super) struct Hall {
    /// Rung for each arrival.
    pub bell: EventFd,
    has_arrivals: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The streams that exist or are being made, by peer and number.
    begun: HashMap<(usize, usize), Option<Dial>>,
    arrivals: Vec<Arrival>,
}

impl Streams {
    /// A control call.
    pub fn new(session: &Session, label: &str) -> Result<Self> {
        let (rank, ranks, listener) = (session.rank(), session.ranks(), Listener::get()?);
        let hall =
            Arc::new(Hall { bell: EventFd::new()?, has_arrivals: false.into(), state: Mutex::default() });
        // Links of one label are told apart by a number that each rank draws.
        let pass = |rank, number: u64| session.credentials(&format!("link {number}"), rank);
        let (number, weak) = (u64::from_ne_bytes(unisono_bootstrap::random()?), Arc::downgrade(&hall));
        let service = listener.offer(pass(rank, number), move |call| {
            let (peer, stream) = (usize::from(call.caller.rank), usize::from(call.caller.stream));
            let Some(hall) = weak.upgrade().filter(|_| peer < ranks && stream < MOST_STREAMS) else { return };
            let mut state = lock(&hall.state);
            if rank < peer && state.begun.contains_key(&(peer, stream)) {
                call.decline();
            } else if let Some(socket) = call.accept() {
                state.begun.insert((peer, stream), None);
                hall.leave(&mut state, (peer, stream, Ok(socket)));
            }
        });
        let all =
            session.all_gather(&format!("TCP link for {label}"), &(listener.address.clone(), number))?;
        let services =
            all.into_iter().enumerate().map(|(rank, (address, number))| (address, pass(rank, number)));
        Ok(Self { rank, services: services.collect(), hall, _service: service, listener })
    }

    /// How many streams are worth having. Over loopback, more only add system calls.
    pub fn most(&self, peer: usize) -> usize {
        if self.services[peer].0.site == self.services[self.rank].0.site { 1 } else { MOST_STREAMS }
    }

    /// Begins to make a stream, unless that has been done.
    pub fn request(&self, peer: usize, stream: usize) {
        lock(&self.hall.state).begun.entry((peer, stream)).or_insert_with(|| {
            let ((address, pass), weak) = (&self.services[peer], Arc::downgrade(&self.hall));
            let done = move |dialled| {
                let outcome = match dialled {
                    Dialled::Accepted(socket) => Ok(socket),
                    Dialled::Declined => return,
                    Dialled::Failed(unreachable) => Err(unreachable),
                };
                weak.upgrade().inspect(|hall| hall.leave(&mut lock(&hall.state), (peer, stream, outcome)));
            };
            let caller = Caller { rank: self.rank as u16, stream: stream as u16 };
            Some(self.listener.dial(address, *pass, caller, done))
        });
    }

    #[inline]
    pub fn collect(&self) -> Vec<Arrival> {
        if !self.hall.has_arrivals.load(Ordering::Relaxed) {
            return Vec::new();
        }
        let mut state = lock(&self.hall.state);
        self.hall.has_arrivals.store(false, Ordering::Relaxed);
        self.hall.bell.silence();
        std::mem::take(&mut state.arrivals)
    }
}

impl Hall {
    fn leave(&self, state: &mut State, arrival: Arrival) {
        state.arrivals.push(arrival);
        self.has_arrivals.store(true, Ordering::Relaxed);
        self.bell.ring();
    }
}
