//! Reads `ncclConfig_t`, and combines it with the environment into a communicator's settings.

use std::ffi::{CStr, c_char, c_int};

use unisono::internal::{Interface, Settings};
use unisono::{AbortHandle, Config, Result};

use crate::abi::{Header, MAGIC, Versioned};
use crate::status::invalid_argument;
use crate::{environment, hints};

const UNSET: c_int = c_int::MIN;

/// `ncclConfig_t`, up to the last field that means something here.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct RawConfig {
    header: Header,
    blocking: c_int,
    cluster_size: c_int,
    min_blocks: c_int,
    max_blocks: c_int,
    network: *const c_char,
    split_share: c_int,
    traffic_class: c_int,
    name: *const c_char,
}

// SAFETY: it is `repr(C)`, and holds a header followed by integers and raw pointers.
unsafe impl Versioned for RawConfig {
    const INITIALIZER: &str = "NCCL_CONFIG_INITIALIZER";
    const LEAST_SIZE: usize = size_of::<Header>() + size_of::<c_int>();
}

const DEFAULTS: RawConfig = RawConfig {
    header: Header { size: 0, magic: MAGIC, version: 0 },
    blocking: UNSET,
    cluster_size: UNSET,
    min_blocks: UNSET,
    max_blocks: UNSET,
    network: std::ptr::null(),
    split_share: UNSET,
    traffic_class: UNSET,
    name: std::ptr::null(),
};

/// What a config said.
#[derive(Clone)]
pub struct Options {
    pub blocking: bool,
    min_blocks: Option<u32>,
    max_blocks: Option<u32>,
    name: Option<String>,
}

impl Default for Options {
    fn default() -> Self {
        Self { blocking: true, min_blocks: None, max_blocks: None, name: None }
    }
}

impl Options {
    /// Gives `None` for a null config.
    ///
    /// # Safety
    ///
    /// `config` is null or points to an `ncclConfig_t` of any release.
    pub unsafe fn read(config: *const RawConfig) -> Result<Option<Self>> {
        if config.is_null() {
            return Ok(None);
        }
        // SAFETY: the caller vouches for the struct.
        let config = unsafe { DEFAULTS.overlay(config) }?;
        let blocking = field("blocking", config.blocking, 0, 1)? != Some(0);
        field("cgaClusterSize", config.cluster_size, 0, c_int::MAX)?;
        field("splitShare", config.split_share, 0, 1)?;
        let min_blocks = field("minCTAs", config.min_blocks, 1, c_int::MAX)?;
        let max_blocks =
            field("maxCTAs", config.max_blocks, min_blocks.map_or(1, u32::cast_signed), c_int::MAX)?;
        // SAFETY: a name that is set is a C string.
        let name =
            (!config.name.is_null()).then(|| unsafe { CStr::from_ptr(config.name) }.to_string_lossy().into());
        Ok(Some(Self { blocking, min_blocks, max_blocks, name }))
    }

    /// The environment overrides the config, our own setting overrides NCCL's, and the upper limit overrides the lower.
    pub fn to_config(&self, abort: &AbortHandle) -> Config {
        let limits = |names: [&'static str; 2]| names.into_iter().filter_map(environment::positive);
        let own = Settings::from_env().ok().and_then(|settings| settings.max_blocks);
        let most = own.or(limits(["NCCL_MAX_CTAS", "NCCL_MAX_NCHANNELS"]).min()).or(self.max_blocks);
        let least = limits(["NCCL_MIN_CTAS", "NCCL_MIN_NCHANNELS"]).max().or(self.min_blocks);
        let mut config = Config::default()
            .interface(Interface::Nccl)
            .abort_handle(abort.clone())
            .hints(hints::from_environment());
        if let Some(most) = most {
            config = config.max_blocks(most);
        }
        if let Some(least) = least {
            config = config.min_blocks(least.min(most.unwrap_or(least)));
        }
        if let Some(name) = &self.name {
            config = config.name(name);
        }
        config
    }
}

fn field(name: &str, value: c_int, least: c_int, most: c_int) -> Result<Option<u32>> {
    if value == UNSET {
        return Ok(None);
    }
    if (least..=most).contains(&value) {
        return Ok(Some(value.cast_unsigned()));
    }
    let range = if most == c_int::MAX { format!("at least {least}") } else { format!("{least} or {most}") };
    Err(invalid_argument(format!("the config's {name} is {value}, but must be {range}")))
}
