//! The key of `UNISONO_SECRET`, which is mixed into the secret of every id and never travels with one.

use std::convert::Infallible;
use std::fmt;
use std::str::FromStr;

use crate::first_bytes;
use crate::tcp::Secret;

/// A digest of the variable's text.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Key([u8; 32]);

impl Key {
    pub(crate) fn from_env() -> Option<Self> {
        let text = std::env::var_os("UNISONO_SECRET")?;
        Some(text.to_string_lossy().trim()).filter(|text| !text.is_empty())?.parse().ok()
    }

    /// What ranks prove to each other in the place of `secret`.
    pub(crate) fn mix(key: Option<Self>, secret: Secret) -> Secret {
        key.map_or(secret, |key| first_bytes(blake3::keyed_hash(&key.0, &secret).as_bytes()))
    }
}

impl FromStr for Key {
    type Err = Infallible;

    fn from_str(text: &str) -> Result<Self, Infallible> {
        Ok(Self(blake3::derive_key("unisono key", text.as_bytes())))
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Key")
    }
}
