//! A plugin's objects, each of which is closed when it is dropped: a context, a listener, and a one-way connection.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use unisono_bootstrap::{Error, ErrorKind, Result, SharedMemory};

use super::abi::{Api, Device, Handle, Object};

/// Those of the whole process.
static CONNECTIONS: AtomicUsize = AtomicUsize::new(0);

/// One link's use of one device.
pub struct Context {
    pub api: Api,
    pub device: &'static Device,
    object: Object,
}

/// Memory that can be registered, and a part of it.
#[derive(Clone, Copy)]
pub struct Buffer {
    /// Tells the memory from the link's other.
    pub key: u64,
    pub address: *mut u8,
    pub extent: usize,
    pub is_gpu: bool,
    pub offset: usize,
    pub bytes: usize,
}

/// Equal buffers that a connection's transfers take in turn.
pub struct Slots {
    memory: SharedMemory,
    bytes: usize,
}

pub struct Listener {
    object: Object,
    context: Arc<Context>,
}

/// Dropping it ends its requests.
pub struct Connection {
    object: Object,
    is_sender: bool,
    /// By the buffer's key.
    registrations: BTreeMap<u64, Object>,
    context: Arc<Context>,
}

/// It is valid while its connection is, and until a test has found it done.
#[derive(Clone, Copy)]
pub struct Request(NonNull<std::ffi::c_void>);

// SAFETY: a plugin's objects may be used by any one thread at a time, and a context by several.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    pub fn new(api: Api, device: &'static Device, communicator: u64) -> Result<Arc<Self>> {
        // SAFETY: such a plugin is initialised for each communicator.
        let object = if api.has_contexts() { unsafe { api.init(communicator) }? } else { null_mut() };
        Ok(Arc::new(Self { api, device, object }))
    }

    pub fn listen(self: &Arc<Self>) -> Result<(Listener, Handle)> {
        self.check_room()?;
        let mut handle = Handle::default();
        // SAFETY: the context is open.
        let object = unsafe { self.api.listen(self.object, self.device.number, &mut handle) }?;
        Ok((Listener { object, context: self.clone() }, handle))
    }

    /// It is called with the same handle until it gives the connection.
    pub fn connect(self: &Arc<Self>, handle: &mut Handle) -> Result<Option<Connection>> {
        self.check_room()?;
        // SAFETY: the context is open.
        Ok(self.adopt(unsafe { self.api.connect(self.object, self.device.number, handle) }?, true))
    }

    fn adopt(self: &Arc<Self>, object: Object, is_sender: bool) -> Option<Connection> {
        (!object.is_null()).then(|| {
            CONNECTIONS.fetch_add(1, Relaxed);
            Connection { object, is_sender, registrations: BTreeMap::new(), context: self.clone() }
        })
    }

    fn check_room(&self) -> Result<()> {
        let most = self.device.most_connections;
        if CONNECTIONS.load(Relaxed) < most {
            return Ok(());
        }
        let message = format!(
            "the network plugin {} allows only {most} connections; use fewer communicators",
            self.api.name()
        );
        Err(Error::new(ErrorKind::System, message))
    }
}

impl Buffer {
    pub fn part(self, offset: usize, bytes: usize) -> Self {
        assert!(offset <= self.extent && bytes <= self.extent - offset, "a part lies in its memory");
        Self { offset, bytes, ..self }
    }

    pub fn start(&self) -> *mut u8 {
        self.address.wrapping_add(self.offset)
    }
}

impl Slots {
    /// The most transfers that a connection has on its way. With a flush for each, that is the 32 that plugins allow.
    pub const COUNT: usize = 16;

    pub fn new(bytes: usize) -> Result<Self> {
        // Unlike private pages, these stay where the card has them when the process forks.
        let mut memory = SharedMemory::create(Self::COUNT * bytes)?;
        memory.close_fd();
        Ok(Self { memory, bytes })
    }

    /// That of the transfer with this number.
    pub fn slot(&self, number: u64) -> Buffer {
        let (address, extent, offset) =
            (self.memory.address(), self.memory.len(), number as usize % Self::COUNT * self.bytes);
        Buffer { key: 0, address, extent, is_gpu: false, offset, bytes: self.bytes }
    }
}

impl Listener {
    /// It is called until it gives the connection.
    pub fn accept(&self) -> Result<Option<Connection>> {
        // SAFETY: the listener is open.
        Ok(self.context.adopt(unsafe { self.context.api.accept(self.object) }?, false))
    }
}

/// All its unsafe methods have one contract: a buffer's memory stays until it is deregistered or the connection is
/// dropped, its part is left alone until the request is done, and a request is this connection's.
#[allow(clippy::undocumented_unsafe_blocks, reason = "each passes that contract on")]
impl Connection {
    pub unsafe fn register(&mut self, buffer: &Buffer) -> Result<Object> {
        let register = || unsafe {
            self.context.api.register(self.object, buffer.address, buffer.extent, buffer.is_gpu)
        };
        Ok(match self.registrations.entry(buffer.key) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(new) => *new.insert(register()?),
        })
    }

    /// No request may still use the memory.
    pub unsafe fn deregister(&mut self, key: u64) {
        self.registrations
            .remove(&key)
            .map(|registration| unsafe { self.context.api.deregister(self.object, registration) });
    }

    /// Sends or receives, as the connection does. `None` if it must be tried again.
    pub unsafe fn transfer(&mut self, buffer: &Buffer) -> Result<Option<Request>> {
        let start = if self.is_sender { Api::send } else { Api::receive };
        let request = unsafe {
            start(self.context.api, self.object, buffer.start(), buffer.bytes, self.register(buffer)?)
        };
        Ok(NonNull::new(request?).map(Request))
    }

    /// Makes received bytes visible to the GPU. `None` if they are already.
    pub unsafe fn flush(&mut self, buffer: &Buffer) -> Result<Option<Request>> {
        let request = unsafe {
            self.context.api.flush(self.object, buffer.start(), buffer.bytes, self.register(buffer)?)
        };
        Ok(NonNull::new(request?).map(Request))
    }

    /// Gives the length once the request is done.
    pub unsafe fn test(&mut self, request: Request) -> Result<Option<usize>> {
        unsafe { self.context.api.test(request.0.as_ptr()) }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let (api, close) =
            (self.context.api, if self.is_sender { Api::close_sender } else { Api::close_receiver });
        // SAFETY: they are open, and are not used again. NCCL too closes them in this order when it aborts.
        unsafe {
            self.registrations
                .values()
                .for_each(|&registration| _ = api.deregister(self.object, registration));
            let _ = close(api, self.object);
        }
        CONNECTIONS.fetch_sub(1, Relaxed);
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // SAFETY: it is open, and is not used again.
        let _ = unsafe { self.context.api.close_listener(self.object) };
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: all that was made in it has been closed.
        let _ = self.api.has_contexts().then(|| unsafe { self.api.finalize(self.object) });
    }
}
