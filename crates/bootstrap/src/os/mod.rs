//! What the library needs of the operating system, in forms that survive a fork, a stop and closed streams.

pub mod cgroup;
pub(crate) mod clock;
pub mod descriptors;
pub(crate) mod memory;
pub(crate) mod process;
pub mod standard;
pub(crate) mod text;
pub(crate) mod unix;
