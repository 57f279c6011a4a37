//! What identifies this machine and this process.

use rustix::io::retry_on_intr;
use rustix::rand::{GetRandomFlags, getrandom};

use crate::{Error, Result, log};

/// Equal for processes under one running kernel, also in different containers.
pub(crate) fn machine() -> [u8; 16] {
    static MACHINE: std::sync::OnceLock<[u8; 16]> = std::sync::OnceLock::new();
    *MACHINE.get_or_init(|| {
        let boot = std::fs::read("/proc/sys/kernel/random/boot_id");
        let hash = blake3::hash(&boot.unwrap_or_else(|_| log::host_name().into_bytes()));
        std::array::from_fn(|index| hash.as_bytes()[index])
    })
}

pub(crate) fn random<const BYTES: usize>() -> Result<[u8; BYTES]> {
    // The kernel serves up to 256 bytes whole.
    const { assert!(BYTES <= 256) };
    let mut bytes = [0; BYTES];
    retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))
        .map_err(|cause| Error::system("drawing random bytes", cause))?;
    Ok(bytes)
}
