//! The load-and-store half of NCCL's device interface.
//!
//! Its device functions are compiled into the program from NVIDIA's headers. What they need from a library is the
//! structures that they read, in the layout of the program's release, and peers' memory at the addresses that they compute.

pub mod communicator;
pub mod requirements;
pub mod window;

use unisono::{Communicator, Device, internal};

/// Kernels reach peers by loads and stores alone, so all must be on this machine.
pub fn is_served(communicator: &Communicator) -> bool {
    matches!(communicator.device(), Device::Cuda(_)) && internal::session(communicator).machines() == 1
}

/// Writes a field of a structure that is held as bytes.
fn put(structure: &mut [u8], offset: usize, field: &[u8]) {
    structure[offset..][..field.len()].copy_from_slice(field);
}
