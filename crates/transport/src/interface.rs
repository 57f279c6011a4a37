//! The interface through which a program uses a communicator, which decides what counts as a failure.

/// Who makes a communicator's calls.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Interface {
    /// The Rust and Python APIs.
    #[default]
    Native,
    /// NCCL's and RCCL's.
    Nccl,
    /// OpenSHMEM's, NVSHMEM's and rocSHMEM's.
    OpenShmem,
}
