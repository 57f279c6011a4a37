//! A plugin's objects, each of which is closed when it is dropped: a context, a listener, and a one-way connection.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ffi::c_int;
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};

use unisono_bootstrap::{Error, ErrorKind, Result, SharedMemory};

use super::abi::{Api, Device, Handle, Object};

/// Those of the whole process.
static CONNECTIONS: AtomicUsize = AtomicUsize::new(0);

/// One link's use of one device.
pub struct Context {
    pub api: Api,
    pub device: &'static Device,
    object: Object,
    connector: Connector,
}

/// A thread that only listens and connects, as NCCL has one for each communicator.
///
/// AWS's plugin gives each thread that does so one endpoint, and ends all of it when a connection is closed with
/// requests on their way. Links that shared such a thread would end each other.
struct Connector(Option<(mpsc::Sender<Job>, JoinHandle<()>)>);

type Job = Box<dyn FnOnce() + Send>;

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

impl Connector {
    fn start() -> Result<Self> {
        let (jobs, queue) = mpsc::channel::<Job>();
        let thread = thread::Builder::new().name("unisono-plugin".into()).spawn(move || {
            unisono_bootstrap::leave_signals_to_the_program();
            queue.into_iter().for_each(|job| job());
        });
        Ok(Self(Some((
            jobs,
            thread.map_err(|cause| Error::system("starting a thread for the network plugin", cause))?,
        ))))
    }

    /// Waits while the thread calls the plugin with its context and the handle.
    fn call(
        context: &Context,
        handle: &mut Handle,
        function: unsafe fn(Api, Object, c_int, &mut Handle) -> Result<Object>,
    ) -> Result<Object> {
        let (api, device, (answer, answered)) = (context.api, context.device.number, mpsc::sync_channel(1));
        let [object, handle] = [context.object, std::ptr::from_mut(handle).cast()].map(AtomicPtr::new);
        let job = move || {
            // SAFETY: the context is open, and the caller leaves the handle alone until the answer.
            let made =
                unsafe { function(api, object.into_inner(), device, &mut *handle.into_inner().cast()) };
            let _ = answer.send(made.map(AtomicPtr::new));
        };
        let _ = context.connector.0.as_ref().map(|(jobs, _)| jobs.send(Box::new(job)));
        answered.recv().expect("the thread lasts as long as the context").map(AtomicPtr::into_inner)
    }
}

impl Drop for Connector {
    fn drop(&mut self) {
        if let Some((jobs, thread)) = self.0.take() {
            drop(jobs);
            let _ = thread.join();
        }
    }
}

impl Context {
    pub fn new(api: Api, device: &'static Device, communicator: u64) -> Result<Arc<Self>> {
        let connector = Connector::start()?;
        // SAFETY: such a plugin is initialised for each communicator.
        let object = if api.has_contexts() { unsafe { api.init(communicator) }? } else { null_mut() };
        Ok(Arc::new(Self { api, device, object, connector }))
    }

    pub fn listen(self: &Arc<Self>) -> Result<(Listener, Handle)> {
        self.check_room()?;
        let mut handle = Handle::default();
        let object = Connector::call(self, &mut handle, Api::listen)?;
        Ok((Listener { object, context: self.clone() }, handle))
    }

    /// It is called with the same handle until it gives the connection.
    pub fn connect(self: &Arc<Self>, handle: &mut Handle) -> Result<Option<Connection>> {
        self.check_room()?;
        Ok(self.adopt(Connector::call(self, handle, Api::connect)?, true))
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
