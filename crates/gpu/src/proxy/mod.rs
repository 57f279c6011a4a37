//! The proxy: the progress thread's task of carrying a rank's chunks to and from other machines, while its kernels run.
//!
//! Kernels leave what they send in an outbox, and find what they receive in an inbox. They also post each round's
//! signature and sizes, by which the proxy finds their program. So it needs no word from the host, and graphs replay.

mod buffers;
mod channels;
pub mod offload;
mod pipes;

use std::sync::Arc;
use std::time::Duration;

use unisono_bootstrap::{Result, Session, Stopwatch};
use unisono_net::connection::Connections;
use unisono_net::link::Link;
use unisono_net::progress::{Served, Task};
use unisono_plan::Signature;
use unisono_plan::program::Program;

use crate::failure::Signals;
pub use buffers::ProxyBuffers;
use channels::{Channels, Programs};
use pipes::Pipes;

/// Dropping it delivers what kernels have sent.
pub struct Proxy {
    served: Served<Worker>,
    programs: Arc<Programs>,
}

impl Proxy {
    /// A control call. The buffers must have been made for the link.
    pub fn start(
        session: &Arc<Session>,
        link: Box<dyn Link>,
        buffers: &Arc<ProxyBuffers>,
        signals: &Arc<Signals>,
    ) -> Result<Self> {
        let can_copy =
            !session.all_gather("payloads on cards", &(buffers.device_bytes() > 0))?.contains(&true);
        let (pipes, programs) = (Pipes::new(buffers), Arc::<Programs>::default());
        let worker = Worker {
            // SAFETY: the worker holds the buffers for longer than the connections.
            connections: unsafe {
                Connections::new(session, link, buffers.staging(), pipes.lanes(), can_copy)
            },
            channels: Channels::new(session, buffers, &programs),
            pipes,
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

impl Drop for Proxy {
    fn drop(&mut self) {
        if let Some(mut worker) = self.served.withdraw()
            && let Err(cause) = worker.finish()
        {
            worker.session.fail(cause);
        }
    }
}

struct Worker {
    /// Before those that hold the buffers.
    connections: Connections,
    channels: Channels,
    pipes: Pipes,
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
        let Self { connections, channels, pipes, reported, signals, .. } = self;
        let has_moved = channels.advance(connections)?
            | pipes.advance(connections)?
            | connections.poll(None, |connection| pipes.note_news(connection))?;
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

impl Worker {
    /// A send's kernel ends once its last piece is in the outbox, which may be before the receiver has made room.
    fn finish(&mut self) -> Result<()> {
        let (began, mut warned) = (Stopwatch::start(), false);
        while !self.session.abort_flag().is_raised() {
            if self.advance(false)? {
                continue;
            }
            let Some(peer) = self.connections.unsent().find(|&peer| !self.session.has_left(peer)) else {
                break;
            };
            self.session.late(peer, &"the delivery of its last data", began.elapsed(), &mut warned)?;
            self.connections.sleep(Duration::from_millis(10))?;
        }
        Ok(())
    }
}
