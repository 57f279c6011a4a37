//! Checks the config that a single collective may carry. Its tuning fields are advice, and are not followed.

use std::ffi::c_void;

use unisono::Result;

use crate::abi::{Header, MAGIC, Versioned};
use crate::status::invalid_usage;

/// `ncclCollConfig_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct CallConfig {
    header: Header,
    tuning: [u64; 6],
    launch_event: *mut c_void,
}

// SAFETY: it is `repr(C)`, and holds a header followed by integers and a raw pointer.
unsafe impl Versioned for CallConfig {
    const INITIALIZER: &str = "NCCL_COLLCONFIG_INITIALIZER";
    const LEAST_SIZE: usize = size_of::<Header>();
}

/// # Safety
///
/// `config` is null or points to an `ncclCollConfig_t` of any release.
pub unsafe fn check(config: *const CallConfig) -> Result<()> {
    let header = Header { size: 0, magic: MAGIC, version: 0 };
    let defaults = CallConfig { header, tuning: [0; 6], launch_event: std::ptr::null_mut() };
    // SAFETY: the caller vouches for the struct.
    if config.is_null() || unsafe { defaults.overlay(config) }?.launch_event.is_null() {
        return Ok(());
    }
    Err(invalid_usage("unisono does not serve launchCompletionEvent: record an event on the stream instead"))
}
