//! A rank's way to other machines: its connections, and the staging that they use.
//!
//! Each channel has a lane, an inbox and an outbox. Transfers have the lane after those, and share a pool of pieces.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use unisono_bootstrap::{Result, Session, SharedMemory};
use unisono_net::connection::{Connections, Staging};
use unisono_net::link::{Link, Memory};

/// The most that a long transfer moves in one message, and how many such a rank can receive at once.
pub(crate) const PIECE: usize = 256 << 10;
pub(crate) const POOL: usize = 16;

/// An outbox is as large as this many inboxes. It holds what one phase sends.
const OUTBOX_AREAS: usize = 2;

pub(crate) struct Network {
    /// Declared before the memory, which the link uses until it is dropped.
    pub connections: RefCell<Connections>,
    pub memory: SharedMemory,
    pub channels: usize,
    area: usize,
    /// Grows whenever a poll finds something for a connection.
    pub news: Cell<u64>,
}

impl Network {
    /// A round delivers at most `area` bytes to a channel.
    pub fn new(
        session: &Arc<Session>,
        mut link: Box<dyn Link>,
        channels: usize,
        area: usize,
    ) -> Result<Self> {
        let mut memory = SharedMemory::create(POOL * PIECE + channels * (1 + OUTBOX_AREAS) * area)?;
        memory.close_fd();
        // SAFETY: the memory outlives the link.
        let connections = unsafe {
            let region = link.register(memory.address(), memory.len(), Memory::Host)?;
            Connections::new(
                session,
                link,
                Staging { address: memory.address().addr(), region },
                channels + 1,
                channels + 1,
            )
        };
        Ok(Self { connections: connections.into(), memory, channels, area, news: Cell::new(0) })
    }

    /// Where in the memory a slot of the inbox lies. The pool comes before all those.
    pub fn inbox(&self, channel: usize, offset: usize) -> usize {
        POOL * PIECE + channel * (1 + OUTBOX_AREAS) * self.area + offset
    }

    /// The same for a slot of so many `bytes` in the outbox.
    pub fn outbox(&self, channel: usize, offset: usize, bytes: usize) -> usize {
        assert!(offset + bytes <= OUTBOX_AREAS * self.area, "a phase sends no more than the outbox holds");
        self.inbox(channel, self.area + offset)
    }

    /// Serves the connections, and says whether anything moved.
    pub fn poll(&self, awaited: Option<usize>) -> Result<bool> {
        self.connections.borrow_mut().poll(awaited, |_| self.news.set(self.news.get() + 1))
    }
}
