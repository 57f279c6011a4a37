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

impl Interface {
    /// Whether a peer's death or abort fails only the calls that need that peer.
    ///
    /// Not so in OpenSHMEM, where a wait does not say which PE is to end it, and every PE's last call needs them all.
    pub(crate) fn lets_peers_leave(self) -> bool {
        self == Self::Nccl
    }
}
