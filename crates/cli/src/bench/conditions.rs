//! What surrounds the timed calls: their group or norm, idle communicators and a limit on blocks.

use std::fmt;
use std::num::NonZeroU32;

use serde::{Deserialize, Serialize};

use crate::text::counted;

/// The same for every row, and for both libraries. A saved document that lacks one had its default.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(default)]
pub struct Conditions {
    /// The calls that are made and timed as one.
    pub group: NonZeroU32,
    /// The communicators that are made and used once before the timing.
    pub idle: u32,
    pub max_blocks: Option<u32>,
    /// The length of a row, if each call ends in a norm.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rms_norm: Option<usize>,
}

impl Conditions {
    pub fn calls_in_group(&self) -> usize {
        self.group.get() as usize
    }
}

impl Default for Conditions {
    fn default() -> Self {
        Self { group: NonZeroU32::MIN, idle: 0, max_blocks: None, rms_norm: None }
    }
}

/// Continues a job's description with whatever is not the default.
impl fmt::Display for Conditions {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.calls_in_group() > 1 {
            write!(f, ", groups of {} calls", self.group)?;
        }
        if let Some(row_len) = self.rms_norm {
            write!(f, ", with a residual and an RMSNorm of rows of {row_len}")?;
        }
        if self.idle > 0 {
            write!(f, ", {}", counted(self.idle.into(), "idle communicator"))?;
        }
        self.max_blocks
            .iter()
            .try_for_each(|&blocks| write!(f, ", at most {}", counted(blocks.into(), "block")))
    }
}
