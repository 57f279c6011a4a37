//! The key under which a process encrypts its TCP traffic.

use std::ffi::{CStr, c_char, c_int};

use unisono::internal::Key;

use crate::abi::{self, Header, Versioned};
use crate::status::{Status, enter, invalid_argument};

const MODE_NONE: c_int = 0;
const MODE_PSK: c_int = 1;
const SHORTEST_KEY: usize = 32;

/// `ncclEncryptionConfig_t`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Encryption {
    header: Header,
    mode: c_int,
    psk: *const c_char,
}

// SAFETY: it is `repr(C)`, and holds a header followed by an integer and a pointer.
unsafe impl Versioned for Encryption {
    const INITIALIZER: &str = "NCCL_ENCRYPTION_CONFIG_INITIALIZER";
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclSetEncryption(config: *const Encryption) -> Status {
    enter("ncclSetEncryption", || {
        let header = Header { size: 0, magic: 0, version: 0 };
        let mut wanted = Encryption { header, mode: MODE_NONE, psk: std::ptr::null() };
        if !config.is_null() {
            // SAFETY: the module's contract.
            wanted = unsafe { wanted.overlay(config) }?;
        }
        let Encryption { mode, psk, .. } = wanted;
        let text = match mode {
            MODE_NONE => None,
            MODE_PSK if psk.is_null() => return Err(abi::null("config.psk")),
            // SAFETY: the module's contract.
            MODE_PSK => Some(unsafe { CStr::from_ptr(psk) }.to_bytes()),
            _ => {
                return Err(invalid_argument(format!(
                    "{mode} is not a mode of encryption: they are 0 and 1"
                )));
            }
        };
        if let Some(bytes) = text.map(<[u8]>::len).filter(|&bytes| bytes < SHORTEST_KEY) {
            return Err(invalid_argument(format!(
                "the key has {bytes} bytes, but needs at least {SHORTEST_KEY}"
            )));
        }
        Key::choose(text.map(Key::new));
        Ok(())
    })
}
