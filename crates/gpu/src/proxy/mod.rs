//! The proxy: the progress thread's task of carrying a rank's chunks to and from other machines, while its kernels run.
//!
//! Kernels leave what they send in an outbox, and find what they receive in an inbox. They also post each round's
//! signature and sizes, by which the proxy finds their program. So it needs no word from the host, and graphs replay.
//!
//! Each of a GPU's network cards is a *rail*. The channels are dealt out among those, and so are a transfer's pieces.

mod buffers;
mod channels;
pub mod offload;
mod ports;

use std::sync::Arc;

use unisono_bootstrap::{Result, Session};
use unisono_net::connection::Connections;
use unisono_net::link::Link;
use unisono_net::progress::{Served, Task};
use unisono_plan::Signature;
use unisono_plan::program::Program;

use crate::failure::Signals;
pub use buffers::ProxyBuffers;
use channels::{Channels, Programs};
use ports::Ports;

/// A kernel ends only when the links have all that it sends, and they deliver that when they are dropped.
pub struct Proxy {
    served: Served<Worker>,
    programs: Arc<Programs>,
}

impl Proxy {
    /// A control call. The buffers must have been made for the links, of which all ranks have as many.
    pub fn start(
        session: &Arc<Session>,
        links: Vec<Box<dyn Link>>,
        buffers: &Arc<ProxyBuffers>,
        signals: &Arc<Signals>,
    ) -> Result<Self> {
        let can_copy =
            !session.all_gather("payloads on cards", &(buffers.device_bytes() > 0))?.contains(&true);
        let (programs, lanes) = (Arc::<Programs>::default(), ports::LANE + 1 + buffers.channels);
        let eager_lanes = if can_copy { lanes } else { ports::LANE + 1 };
        // SAFETY: the worker holds the buffers for longer than the connections.
        let connect = |(rail, link)| unsafe {
            Connections::new(session, link, buffers.staging(rail), lanes, eager_lanes)
        };
        let worker = Worker {
            rails: links.into_iter().enumerate().map(connect).collect(),
            channels: Channels::new(session, buffers, &programs),
            ports: Ports::new(buffers),
            reported: Vec::new(),
            session: session.clone(),
            signals: signals.clone(),
        };
        Ok(Self { served: Served::new(worker)?, programs })
    }

    /// Must precede the launch of a call that runs the program.
    pub fn learn(&self, signature: &Signature, program: &Arc<Program>) {
        self.programs.add(signature, program);
    }

    /// Says that a kernel is about to need it.
    pub fn wake(&self) {
        self.served.wake();
    }
}

struct Worker {
    /// Before those that hold the buffers.
    rails: Vec<Connections>,
    channels: Channels,
    ports: Ports,
    /// The peers that the watcher has been told are awaited.
    reported: Vec<usize>,
    session: Arc<Session>,
    signals: Arc<Signals>,
}

impl Task for Worker {
    fn session(&self) -> &Session {
        &self.session
    }

    fn advance(&mut self, is_idle: bool) -> Result<bool> {
        let Self { rails, channels, ports, reported, signals, .. } = self;
        let mut has_moved = channels.advance(rails)? | ports.advance(rails)?;
        for connections in rails {
            has_moved |= connections.poll(None, |_| {})?;
        }
        if has_moved {
            reported.drain(..).for_each(|peer| signals.report_progress(peer));
        } else if is_idle && reported.is_empty() {
            for (peer, call) in channels.waits() {
                signals.report_wait(peer, call);
                reported.push(peer);
            }
        }
        Ok(has_moved)
    }
}
