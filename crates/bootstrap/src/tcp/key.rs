//! The key of `ncclSetEncryption` or `UNISONO_SECRET`, which never travels.
//!
//! It is mixed into the secret of every id, and connections are encrypted under it.

use std::convert::Infallible;
use std::fmt;
use std::str::FromStr;
use std::sync::Mutex;

use crate::{first_bytes, lock};

/// What the ends of a connection prove to each other.
pub(crate) type Secret = [u8; 16];

/// The key that the program has set.
static CHOSEN: Mutex<Option<Key>> = Mutex::new(None);

/// A digest of the user's text.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Key([u8; 32]);

impl Key {
    /// The key for these bytes.
    pub fn new(text: &[u8]) -> Self {
        Self(blake3::derive_key("unisono encryption key", text))
    }

    /// Sets the key of the ids and communicators that the process makes from now on, in place of `UNISONO_SECRET`.
    pub fn choose(key: Option<Self>) {
        *lock(&CHOSEN) = key;
    }

    pub(crate) fn current() -> Option<Self> {
        lock(&CHOSEN).or_else(Self::from_env)
    }

    /// The pre-shared key of a connection whose ends have proved `secret`.
    pub(crate) fn for_noise(self, secret: &Secret) -> [u8; 32] {
        blake3::keyed_hash(&self.0, secret).into()
    }

    fn from_env() -> Option<Self> {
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
        Ok(Self::new(text.as_bytes()))
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Key")
    }
}
