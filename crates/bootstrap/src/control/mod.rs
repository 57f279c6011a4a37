//! Control messages between machines: failures, departures and the values of control calls.

pub(crate) mod contact;
pub(crate) mod mesh;
pub(crate) mod multiplexer;
pub(crate) mod runs;
