//! Any library with NCCL's C interface, as a subject of the benchmark.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;

use libloading::Library;
use unisono::internal::open_gpu;
use unisono::{Collective, DType, Error, ErrorKind, Op};
use unisono_gpu::driver::Guard;

use super::subject::{About, Caller, Member, Subject};
use crate::exercise::{Buffers, Exercise, Operation, Transfer};
use crate::failure::{Context, Failure, Result};
use crate::job::Rank;

type Handle = *mut c_void;
type Reducing = unsafe extern "C" fn(*mut u8, *mut u8, usize, c_int, c_int, Handle, Handle) -> c_int;
type RootedReducing =
    unsafe extern "C" fn(*mut u8, *mut u8, usize, c_int, c_int, c_int, Handle, Handle) -> c_int;
type Moving = unsafe extern "C" fn(*mut u8, *mut u8, usize, c_int, Handle, Handle) -> c_int;
type RootedMoving = Reducing;
type Transferring = unsafe extern "C" fn(*mut u8, usize, c_int, c_int, Handle, Handle) -> c_int;
type Plain = unsafe extern "C" fn() -> c_int;

const SYMMETRIC_WINDOW: c_int = 1;

/// The 128 bytes of a unique id, as words that a meeting can pass on.
#[derive(Clone, Copy)]
#[repr(C)]
struct Id([i64; 16]);

/// One rank's communicator in the other library.
pub struct Foreign {
    path: String,
    /// Never unloaded, since its threads may outlive its communicators.
    library: &'static Library,
    communicator: Handle,
    windows: Vec<Handle>,
    /// Such a library works on the calling thread's current GPU.
    _current: Option<Guard>,
}

/// Calls a function of the library that returns a result code.
macro_rules! call {
    ($self:ident, $name:literal, $($argument:expr => $type:ty),*) => {
        $self.function::<unsafe extern "C" fn($($type),*) -> c_int>($name)
            .and_then(|function| Ok($self.check($name, function($($argument),*))?))
    };
}

impl Foreign {
    pub fn join(rank: &Rank, path: &str) -> Result<Self> {
        // SAFETY: the user has named this library as one to run.
        let library = Box::leak(Box::new(unsafe { Library::new(path) }.context("cannot load it")?));
        let current = open_gpu(rank.device)?.map(|gpu| gpu.enter()).transpose()?;
        let mut this = Self {
            path: path.into(),
            library,
            communicator: null_mut(),
            windows: Vec::new(),
            _current: current,
        };
        let (mut id, mut communicator) = (Id([i64::MIN; 16]), null_mut());
        let (number, ranks) = (rank.number as c_int, rank.job.ranks as c_int);
        // SAFETY: these are the functions' signatures in nccl.h, and the outputs are live.
        unsafe {
            if number == 0 {
                call!(this, "ncclGetUniqueId", &mut id => *mut Id)?;
            }
            let id = Id(rank.meeting.greatest(id.0)?);
            call!(this, "ncclCommInitRank", &mut communicator => *mut Handle, ranks => c_int, id => Id, number => c_int)?;
        }
        this.communicator = communicator;
        Ok(this)
    }

    /// # Safety
    /// `F` must be the function's type.
    unsafe fn function<F: Copy>(&self, name: &str) -> Result<F> {
        // SAFETY: the caller knows the type, and the library stays loaded.
        let function = unsafe { self.library.get::<F>(name.as_bytes()) };
        function.map(|function| *function).map_err(|_| Failure::Run(format!("the library has no {name}")))
    }

    fn check(&self, name: &str, code: c_int) -> Result<(), Error> {
        if code == 0 {
            return Ok(());
        }
        // SAFETY: this is the function's signature, and it gives a C string or null.
        let cause = unsafe {
            let last_error =
                self.function::<unsafe extern "C" fn(Handle) -> *const c_char>("ncclGetLastError");
            let text =
                last_error.ok().map(|last_error| last_error(null_mut())).filter(|text| !text.is_null());
            text.map(|text| CStr::from_ptr(text).to_string_lossy()).unwrap_or_default()
        };
        Err(Error::new(ErrorKind::Remote, format!("{name} returned {code}. {cause}").trim_end()))
    }

    /// Makes the calls in one group.
    fn group<'a>(&'a self, callers: Vec<Caller<'a>>) -> Result<Caller<'a>> {
        // SAFETY: these are the functions' signatures.
        unsafe {
            let (start, end) =
                (self.function::<Plain>("ncclGroupStart")?, self.function::<Plain>("ncclGroupEnd")?);
            Ok(Box::new(move || {
                self.check("ncclGroupStart", start())?;
                callers.iter().try_for_each(|call| call())?;
                self.check("ncclGroupEnd", end())
            }))
        }
    }

    /// # Safety
    /// As for [`Subject::caller`].
    unsafe fn transfers(&self, transfers: Vec<Transfer>, dtype: c_int, stream: Handle) -> Result<Caller<'_>> {
        let caller = |Transfer { sends, peer, address, count }| -> Result<Caller<'_>> {
            let name = if sends { "ncclSend" } else { "ncclRecv" };
            // SAFETY: this is both functions' signature, and our caller vouches for the buffers.
            unsafe {
                let function = self.function::<Transferring>(name)?;
                Ok(Box::new(move || {
                    self.check(
                        name,
                        function(address, count, dtype, peer as c_int, self.communicator, stream),
                    )
                }))
            }
        };
        self.group(transfers.into_iter().map(caller).collect::<Result<_>>()?)
    }

    /// The call of one exercise.
    ///
    /// # Safety
    /// As for [`Subject::caller`].
    unsafe fn single<'a>(
        &'a self,
        rank: &'a Rank,
        exercise: &Exercise,
        buffers: Buffers,
    ) -> Result<Option<Caller<'a>>> {
        let (Some(dtype), Some(op)) = (dtype_code(exercise.dtype), op_code(exercise.op)) else {
            return Ok(None);
        };
        let (Buffers { input, output }, count, root) = (buffers, exercise.count, exercise.root as c_int);
        let (communicator, stream) = (self.communicator, rank.stream().as_ptr());
        macro_rules! bind {
            ($type:ty, $name:literal $(, $argument:expr)*) => {
                self.function::<$type>($name).ok().map(|function| -> Caller<'a> {
                    Box::new(move || {
                        self.check($name, function(input, output, count, dtype, $($argument,)* communicator, stream))
                    })
                })
            };
        }
        // SAFETY: these are the functions' signatures, and our caller vouches for the buffers.
        Ok(unsafe {
            match exercise.operation {
                Operation::Collective(Collective::AllReduce) => bind!(Reducing, "ncclAllReduce", op),
                Operation::Collective(Collective::ReduceScatter) => bind!(Reducing, "ncclReduceScatter", op),
                Operation::Collective(Collective::Reduce) => bind!(RootedReducing, "ncclReduce", op, root),
                Operation::Collective(Collective::Broadcast) => bind!(RootedMoving, "ncclBroadcast", root),
                Operation::Collective(Collective::Gather) => bind!(RootedMoving, "ncclGather", root),
                Operation::Collective(Collective::Scatter) => bind!(RootedMoving, "ncclScatter", root),
                Operation::Collective(Collective::AllGather) => bind!(Moving, "ncclAllGather"),
                // NCCL's all-to-all does not work in place.
                Operation::Collective(Collective::AllToAll) if input != output => {
                    bind!(Moving, "ncclAlltoAll")
                }
                Operation::Collective(_) => None,
                _ => Some(self.transfers(exercise.transfers(rank.number, buffers), dtype, stream)?),
            }
        })
    }
}

impl Subject for Foreign {
    fn about(&self) -> About {
        let mut version = 0;
        // SAFETY: this is the function's signature, and the output is live.
        let known = unsafe { call!(self, "ncclGetVersion", &mut version => *mut c_int) }.is_ok();
        let version = format!(", version {}.{}.{}", version / 10_000, version / 100 % 100, version % 100);
        let blocks = std::env::var("NCCL_MAX_CTAS").map(|blocks| format!(", NCCL_MAX_CTAS={blocks}"));
        let description =
            format!("{}{}{}", self.path, if known { &version } else { "" }, blocks.unwrap_or_default());
        About { description, identity: None }
    }

    fn allocate(&mut self, rank: &mut Rank, bytes: usize) -> Result<*mut u8> {
        if !rank.job.registered {
            return rank.allocate(bytes);
        }
        let (mut address, mut window) = (null_mut(), null_mut());
        // SAFETY: these are the functions' signatures, and the outputs are live.
        unsafe {
            call!(self, "ncclMemAlloc", &mut address => *mut *mut u8, bytes => usize)?;
            rank.settle()?;
            call!(self, "ncclCommWindowRegister", self.communicator => Handle, address => *mut u8, bytes => usize,
                &mut window => *mut Handle, SYMMETRIC_WINDOW => c_int)?;
        }
        self.windows.push(window);
        rank.settle().map(|()| address)
    }

    unsafe fn caller<'a>(&'a self, rank: &'a Rank, group: &[Member]) -> Result<Option<Caller<'a>>> {
        // SAFETY: our caller vouches for the buffers.
        let callers =
            group.iter().map(|(exercise, buffers)| unsafe { self.single(rank, exercise, *buffers) });
        match callers.collect::<Result<Option<Vec<_>>>>()? {
            Some(callers) if callers.len() > 1 => self.group(callers).map(Some),
            callers => Ok(callers.and_then(|mut callers| callers.pop())),
        }
    }

    fn finish(&mut self) -> Result<()> {
        // SAFETY: these are the functions' signatures, and the handles are live and not used again.
        unsafe {
            for window in std::mem::take(&mut self.windows).into_iter().filter(|window| !window.is_null()) {
                call!(self, "ncclCommWindowDeregister", self.communicator => Handle, window => Handle)?;
            }
            call!(self, "ncclCommDestroy", self.communicator => Handle)
        }
    }
}

fn dtype_code(dtype: DType) -> Option<c_int> {
    use DType::*;
    let in_order = [I8, U8, I32, U32, I64, U64, F16, F32, F64, BF16, F8E4M3, F8E5M2];
    in_order.iter().position(|&known| known == dtype.with_fp8(false)).map(|code| code as c_int)
}

fn op_code(op: Op) -> Option<c_int> {
    let in_order = [Op::Sum, Op::Product, Op::Max, Op::Min, Op::Average];
    in_order.iter().position(|&known| known == op).map(|code| code as c_int)
}
