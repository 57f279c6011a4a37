//! Works with whichever MPI the program has loaded: starts from its communicator, and notices one without a launcher.

use std::ffi::{c_int, c_void};
use std::sync::LazyLock;

use libloading::os::unix::Library;
use unisono::{Error, ErrorKind, Result, UniqueId};

use crate::invalid;

/// `MPI_BYTE` in MPICH's binary interface, which Intel's, Cray's and MVAPICH share.
const MPICH_BYTE: usize = 0x4c00_010d;

/// A handle is a pointer in Open MPI and an `int` in MPICH. Both travel in one register.
type Query = unsafe extern "C" fn(usize, *mut c_int) -> c_int;
type Broadcast = unsafe extern "C" fn(*mut c_void, c_int, usize, c_int, usize) -> c_int;
type Initialized = unsafe extern "C" fn(*mut c_int) -> c_int;

/// Fails once the program has started MPI under oshrun, where each PE would be an MPI job of its own.
///
/// A program may start MPI after OpenSHMEM, so the common collective calls ask again.
#[inline]
pub fn check_launcher() -> Result<()> {
    static INITIALIZED: LazyLock<Option<Initialized>> = LazyLock::new(|| {
        std::env::var("OSHRUN_PES").ok()?.trim().parse::<usize>().ok().filter(|&pes| pes > 1)?;
        // SAFETY: the signature is MPI's.
        unsafe { Library::this().get(b"MPI_Initialized") }.ok().map(|symbol| *symbol)
    });
    let mut has_started = 0;
    // SAFETY: MPI allows this call at any time, on any thread.
    INITIALIZED.inspect(|initialized| _ = unsafe { initialized(&mut has_started) });
    let message =
        "the program also calls MPI, which under oshrun sees jobs of one rank; start it with mpirun";
    if has_started == 0 { Ok(()) } else { Err(Error::new(ErrorKind::InvalidUsage, message)) }
}

/// An id that all of the communicator's ranks share, this one's rank, and their count.
///
/// # Safety
/// `communicator` points to a live `MPI_Comm`.
pub unsafe fn launch(communicator: *const c_void) -> Result<(UniqueId, usize, usize)> {
    let program = Library::this();
    let missing =
        |_| invalid("the program has loaded neither Open MPI nor an MPICH; start from a unique id instead");
    let succeed = |name, status| match status {
        0 => Ok(()),
        _ => Err(invalid(format!("{name} failed with code {status}"))),
    };
    if communicator.is_null() {
        return Err(invalid("the pointer to the MPI communicator is null"));
    }
    // SAFETY: the signatures are MPI's, and each family's handle is read with its own size.
    unsafe {
        let (communicator, byte) = match program.get::<*mut c_void>(b"ompi_mpi_byte") {
            Ok(byte) => (communicator.cast::<usize>().read(), byte.into_raw() as usize),
            Err(_) => {
                program.get::<*mut c_void>(b"MPIR_Dup_fn").map_err(missing)?;
                (communicator.cast::<u32>().read() as usize, MPICH_BYTE)
            }
        };
        let (mut rank, mut ranks, mut id) = (0, 0, [0; 128]);
        for (name, answer) in [("MPI_Comm_rank", &mut rank), ("MPI_Comm_size", &mut ranks)] {
            succeed(name, program.get::<Query>(name.as_bytes()).map_err(missing)?(communicator, answer))?;
        }
        if rank == 0 {
            id = UniqueId::new()?.to_bytes();
        }
        let broadcast = program.get::<Broadcast>(b"MPI_Bcast").map_err(missing)?;
        succeed("MPI_Bcast", broadcast(id.as_mut_ptr().cast(), id.len() as c_int, byte, 0, communicator))?;
        Ok((UniqueId::from_bytes(&id)?, rank as usize, ranks as usize))
    }
}
