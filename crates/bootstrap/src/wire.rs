//! The form in which values travel between ranks of one version: postcard's.

use serde::Serialize;
use serde::de::DeserializeOwned;

/// For the library's own messages.
pub(crate) fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("control messages are plain data")
}

/// The value that `bytes` hold, if they hold just that.
pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    postcard::take_from_bytes(bytes).ok().and_then(|(value, rest)| rest.is_empty().then_some(value))
}
