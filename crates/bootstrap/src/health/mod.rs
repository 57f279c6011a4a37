//! Whether ranks live, and what they wait for.

pub(crate) mod abort_flag;
pub(crate) mod history;
pub mod interruption;
pub(crate) mod liveness;
pub(crate) mod timeout;
pub(crate) mod wait_for;
pub(crate) mod watcher;
