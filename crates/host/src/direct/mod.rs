//! Direct access: using the buffers of peers on this machine in place.

pub(crate) mod fetch;
pub(crate) mod memory;
pub(crate) mod visits;
pub(crate) mod windows;
