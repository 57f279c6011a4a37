//! How ranks that hold one id find each other.

pub(crate) mod client;
pub(crate) mod configuration;
pub(crate) mod join;
pub(crate) mod local_socket;
pub(crate) mod root;
