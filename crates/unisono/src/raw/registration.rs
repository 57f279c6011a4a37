//! Lets peers use a buffer in place, at the wish of its owner alone.

use std::fmt;
use std::sync::{Arc, Weak};

use crate::communicator::Core;
use crate::engine::Executor;
use crate::{Communicator, Result, refuse};

/// A buffer that one rank has registered by itself. Dropping it ends that, and waits for no peer.
///
/// A call works in place if all ranks have registered its buffers, and is staged otherwise. The buffer may be freed
/// first: whatever then gets its address is staged.
#[must_use = "dropping it ends the registration"]
pub struct Registration {
    core: Weak<Core>,
    number: Option<u64>,
}

impl Registration {
    /// Registers a range. Peers make no call, and one that does not answer within 2 s leaves the range staged.
    pub fn new(communicator: &Communicator, address: *const u8, bytes: usize) -> Result<Self> {
        if address.addr().checked_add(bytes).is_none() {
            refuse!(InvalidArgument, "register: {bytes} bytes at {address:p} overflow the address space");
        }
        let number = match &mut communicator.core.engine()?.executor {
            Executor::Gpu(executor) => executor.register_alone(address as u64, bytes as u64),
            _ => None,
        };
        Ok(Self { core: Arc::downgrade(&communicator.core), number })
    }

    /// Whether the peers took it. They take CUDA's virtual memory, if it was allocated for sharing.
    pub fn is_mapped(&self) -> bool {
        self.number.is_some()
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if let Some(number) = self.number
            && let Some(core) = self.core.upgrade()
            && let Ok(mut engine) = core.engine()
            && let Executor::Gpu(executor) = &mut engine.executor
        {
            executor.deregister_alone(number);
        }
    }
}

impl fmt::Debug for Registration {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Registration").field(&self.number).finish()
    }
}
