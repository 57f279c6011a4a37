//! The binary interface of NCCL's network plugins, versions 8 to 12, behind one set of calls.

use std::cell::RefCell;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::{NonNull, null_mut};

use unisono_bootstrap::{Error, ErrorKind, Result, info};

use crate::cards::Card;

pub const VERSIONS: std::ops::RangeInclusive<u32> = 8..=12;

const PTR_HOST: c_int = 1;
const PTR_CUDA: c_int = 2;
const DEVICE_HOST: c_int = 0;
const LOG_WARN: c_int = 2;
const LOG_TRACE: c_int = 5;
/// `ncclNetCommConfig_t` holds only this.
const TRAFFIC_CLASS_UNDEFINED: c_int = -1;
/// What NCCL sends at most, and what `int` sizes can hold.
const LONGEST_TRANSFER: usize = 1 << 30;

/// Something of the plugin's: a context, a listener, a connection, a registration or a request.
pub type Object = *mut c_void;

/// What a listener's peer connects to. The plugin also keeps the state of that call in it.
pub type Handle = [u64; 16];

/// The place of each member in `ncclNet_vN_t`, after the name. Later versions only add to the end.
#[derive(Clone, Copy, Debug)]
#[allow(non_camel_case_types, reason = "messages give the names that plugins use")]
enum Member {
    init = 1,
    devices,
    getProperties,
    listen,
    connect,
    accept,
    regMr,
    deregMr = 9,
    isend,
    irecv,
    iflush,
    test,
    closeSend,
    closeRecv,
    closeListen,
    finalize = 20,
}

/// `ncclNetProperties_vN_t`. Version 8 has no `forceFlush`, and ends before the parts of a virtual device.
#[repr(C)]
struct Properties<const FLUSH: usize, const PARTS: usize> {
    name: *const c_char,
    pci_path: *const c_char,
    guid: u64,
    ptr_support: c_int,
    reg_is_global: c_int,
    force_flush: [c_int; FLUSH],
    speed: c_int,
    port: c_int,
    latency: f32,
    max_comms: c_int,
    max_recvs: c_int,
    net_device_type: c_int,
    net_device_version: c_int,
    part_count: c_int,
    parts: [c_int; PARTS],
    max_p2p_bytes: usize,
    rest: [u64; 4],
}

#[derive(Clone, Debug)]
pub struct Device {
    pub number: c_int,
    pub name: String,
    pub card: Card,
    pub serves_gpus: bool,
    /// Whether NCCL's own kernels must unpack what it receives.
    pub needs_offload: bool,
    pub most_connections: usize,
    pub longest_transfer: usize,
}

/// A plugin's table of functions. Its library is never unloaded.
#[derive(Clone, Copy)]
pub struct Api {
    table: NonNull<Object>,
    pub version: u32,
}

// SAFETY: the table is constant, and NCCL calls plugins from many threads too.
unsafe impl Send for Api {}
// SAFETY: as above.
unsafe impl Sync for Api {}

/// Calls a member with the signature that its arguments have.
macro_rules! call {
    ($api:expr, $member:ident($($argument:expr => $type:ty),*)) => {
        $api.run(Member::$member, |function| {
            std::mem::transmute::<Object, unsafe extern "C" fn($($type),*) -> c_int>(function)($($argument),*)
        })
    };
}

thread_local! {
    /// What the plugin has last warned of, which explains its next failure.
    static WARNING: RefCell<Option<String>> = const { RefCell::new(None) };
}

unsafe extern "C" {
    safe fn unisono_plugin_logger(lines: unsafe extern "C" fn(c_int, *const c_char)) -> Object;
}

/// Plugins also warn when a peer leaves in good order, so a warning is shown only with an error.
unsafe extern "C" fn log(level: c_int, line: *const c_char) {
    // SAFETY: the logger passes a string.
    let line = unsafe { text(line) }.unwrap_or_default();
    if level != LOG_TRACE {
        info!("network plugin: {line}");
    }
    if level == LOG_WARN {
        let _ = WARNING.try_with(|warning| warning.replace(Some(line)));
    }
}

extern "C" fn profile(
    _event: *mut Object,
    _kind: c_int,
    _parent: Object,
    _plugin: i64,
    _data: Object,
) -> c_int {
    0
}

/// All its unsafe methods have one contract: the objects are the plugin's, are open, and are in use by no other
/// thread, and bytes stay valid until their request is done or their connection is closed.
#[allow(clippy::undocumented_unsafe_blocks, reason = "each passes that contract on")]
impl Api {
    /// # Safety
    /// `table` is an `ncclNet_vN_t` of this version, and stays.
    pub unsafe fn new(table: NonNull<Object>, version: u32) -> Self {
        Self { table, version }
    }

    pub fn name(self) -> String {
        unsafe { text(self.table.read().cast()) }.unwrap_or_default()
    }

    fn run(self, member: Member, call: impl FnOnce(Object) -> c_int) -> Result<()> {
        let function = unsafe { self.table.add(member as usize).read() };
        let cause = match (!function.is_null()).then(|| call(function)) {
            Some(0) => return Ok(()),
            None => "is missing".to_owned(),
            Some(code) => {
                let kinds = [
                    "CUDA error",
                    "system error",
                    "internal error",
                    "invalid argument",
                    "invalid usage",
                    "remote error",
                ];
                let kind = kinds.get((code as usize).wrapping_sub(1)).unwrap_or(&"unknown error");
                format!(
                    "failed ({kind}{})",
                    WARNING.take().map_or_else(String::new, |words| format!(": {words}"))
                )
            }
        };
        Err(Error::new(
            ErrorKind::System,
            format!("{member:?} of the network plugin {} {cause}", self.name()),
        ))
    }

    /// Whether it is initialised for each communicator, and not just once.
    pub fn has_contexts(self) -> bool {
        self.version >= 11
    }

    /// Gives a context, or null.
    pub unsafe fn init(self, communicator: u64) -> Result<Object> {
        let (mut context, mut config) = (null_mut(), TRAFFIC_CLASS_UNDEFINED);
        let (logger, profiler) = (unisono_plugin_logger(log), profile as Object);
        unsafe {
            match self.version {
                ..10 => call!(self, init(logger => Object)),
                10 => call!(self, init(logger => Object, profiler => Object)),
                _ => {
                    call!(self, init(&mut context => *mut Object, communicator => u64, &mut config => *mut c_int,
                    logger => Object, profiler => Object))
                }
            }
        }?;
        Ok(context)
    }

    pub unsafe fn finalize(self, context: Object) -> Result<()> {
        unsafe { call!(self, finalize(context => Object)) }
    }

    /// It must have been initialised.
    pub unsafe fn devices(self) -> Result<Vec<Device>> {
        let mut count = 0;
        unsafe { call!(self, devices(&mut count => *mut c_int)) }?;
        let describe = |number| match self.version {
            8 => unsafe { self.device::<0, 4>(number) },
            ..12 => unsafe { self.device::<1, 4>(number) },
            _ => unsafe { self.device::<1, 8>(number) },
        };
        (0..count).map(describe).collect()
    }

    unsafe fn device<const FLUSH: usize, const PARTS: usize>(self, number: c_int) -> Result<Device> {
        let mut found: Properties<FLUSH, PARTS> = unsafe { std::mem::zeroed() };
        unsafe { call!(self, getProperties(number => c_int, (&raw mut found).cast() => Object)) }?;
        let [name, path] = [found.name, found.pci_path].map(|pointer| unsafe { text(pointer) });
        let limit = |stated: usize, most: usize| if stated == 0 { most } else { stated.min(most) };
        Ok(Device {
            number,
            name: name.unwrap_or_default(),
            card: Card {
                device: path.and_then(unisono_pci::Device::behind),
                speed: found.speed.max(0) as u64,
            },
            serves_gpus: found.ptr_support & PTR_CUDA != 0,
            needs_offload: found.net_device_type != DEVICE_HOST,
            most_connections: limit(found.max_comms.max(0) as usize, usize::MAX),
            longest_transfer: limit(found.max_p2p_bytes, LONGEST_TRANSFER),
        })
    }

    pub unsafe fn listen(self, context: Object, device: c_int, handle: &mut Handle) -> Result<Object> {
        let mut listener = null_mut();
        unsafe {
            match self.version {
                ..11 => {
                    call!(self, listen(device => c_int, handle => *mut Handle, &mut listener => *mut Object))
                }
                _ => {
                    call!(self, listen(context => Object, device => c_int, handle => *mut Handle, &mut listener => *mut Object))
                }
            }
        }?;
        Ok(listener)
    }

    /// Gives null until the connection is made.
    pub unsafe fn connect(self, context: Object, device: c_int, handle: &mut Handle) -> Result<Object> {
        let (mut connection, mut offload, mut config) = (null_mut(), null_mut(), TRAFFIC_CLASS_UNDEFINED);
        unsafe {
            match self.version {
                ..10 => call!(self, connect(device => c_int, handle => *mut Handle,
                    &mut connection => *mut Object, &mut offload => *mut Object)),
                10 => call!(self, connect(device => c_int, &mut config => *mut c_int, handle => *mut Handle,
                    &mut connection => *mut Object, &mut offload => *mut Object)),
                _ => call!(self, connect(context => Object, device => c_int, handle => *mut Handle,
                    &mut connection => *mut Object, &mut offload => *mut Object)),
            }
        }?;
        Ok(connection)
    }

    /// Gives null until the connection is made.
    pub unsafe fn accept(self, listener: Object) -> Result<Object> {
        let (mut connection, mut offload) = (null_mut(), null_mut());
        unsafe {
            call!(self, accept(listener => Object, &mut connection => *mut Object, &mut offload => *mut Object))
        }?;
        Ok(connection)
    }

    pub unsafe fn register(
        self,
        connection: Object,
        address: *mut u8,
        bytes: usize,
        is_gpu: bool,
    ) -> Result<Object> {
        let (mut registration, kind) = (null_mut(), if is_gpu { PTR_CUDA } else { PTR_HOST });
        unsafe {
            call!(self, regMr(connection => Object, address => *mut u8, bytes => usize, kind => c_int,
                &mut registration => *mut Object))
        }?;
        Ok(registration)
    }

    pub unsafe fn deregister(self, connection: Object, registration: Object) -> Result<()> {
        unsafe { call!(self, deregMr(connection => Object, registration => Object)) }
    }

    /// Gives the request, or null if it must be tried again.
    pub unsafe fn send(
        self,
        connection: Object,
        address: *mut u8,
        bytes: usize,
        registration: Object,
    ) -> Result<Object> {
        let mut request = null_mut();
        unsafe {
            match self.version {
                8 => {
                    call!(self, isend(connection => Object, address => *mut u8, bytes as c_int => c_int, 0 => c_int,
                    registration => Object, &mut request => *mut Object))
                }
                9 => call!(self, isend(connection => Object, address => *mut u8, bytes => usize, 0 => c_int,
                    registration => Object, &mut request => *mut Object)),
                _ => call!(self, isend(connection => Object, address => *mut u8, bytes => usize, 0 => c_int,
                    registration => Object, null_mut() => Object, &mut request => *mut Object)),
            }
        }?;
        Ok(request)
    }

    /// Gives the request, or null if it must be tried again.
    pub unsafe fn receive(
        self,
        connection: Object,
        mut address: *mut u8,
        mut bytes: usize,
        mut registration: Object,
    ) -> Result<Object> {
        let (mut request, mut profiled, mut tag, mut narrow) = (null_mut(), null_mut(), 0, bytes as c_int);
        let size: Object = if self.version == 8 { (&raw mut narrow).cast() } else { (&raw mut bytes).cast() };
        unsafe {
            match self.version {
                ..10 => {
                    call!(self, irecv(connection => Object, 1 => c_int, &mut address => *mut *mut u8, size => Object,
                    &mut tag => *mut c_int, &mut registration => *mut Object, &mut request => *mut Object))
                }
                _ => {
                    call!(self, irecv(connection => Object, 1 => c_int, &mut address => *mut *mut u8, size => Object,
                    &mut tag => *mut c_int, &mut registration => *mut Object, &mut profiled => *mut Object,
                    &mut request => *mut Object))
                }
            }
        }?;
        Ok(request)
    }

    /// Gives the request, or null if the GPU needs no flush to see the bytes.
    pub unsafe fn flush(
        self,
        connection: Object,
        mut address: *mut u8,
        bytes: usize,
        mut registration: Object,
    ) -> Result<Object> {
        let (mut request, mut bytes) = (null_mut(), bytes as c_int);
        unsafe {
            call!(self, iflush(connection => Object, 1 => c_int, &mut address => *mut *mut u8, &mut bytes => *mut c_int,
                &mut registration => *mut Object, &mut request => *mut Object))
        }?;
        Ok(request)
    }

    /// Gives the length once the request is done, which also ends it.
    pub unsafe fn test(self, request: Object) -> Result<Option<usize>> {
        // Some plugins fill in as many sizes as a grouped receive can have.
        let (mut is_done, mut sizes) = (0, [0; 64]);
        unsafe {
            call!(self, test(request => Object, &mut is_done => *mut c_int, sizes.as_mut_ptr() => *mut c_int))
        }?;
        Ok((is_done != 0).then_some(sizes[0] as usize))
    }

    pub unsafe fn close_sender(self, connection: Object) -> Result<()> {
        unsafe { call!(self, closeSend(connection => Object)) }
    }

    pub unsafe fn close_receiver(self, connection: Object) -> Result<()> {
        unsafe { call!(self, closeRecv(connection => Object)) }
    }

    pub unsafe fn close_listener(self, listener: Object) -> Result<()> {
        unsafe { call!(self, closeListen(listener => Object)) }
    }
}

/// # Safety
/// The pointer is null or a C string.
unsafe fn text(pointer: *const c_char) -> Option<String> {
    // SAFETY: the caller's promise.
    (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into_owned())
}
