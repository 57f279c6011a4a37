//! Moves data between machines: links over TCP or a fabric, and one-sided requests over them.

pub mod connection;
pub mod link;
pub mod progress;
pub mod remote;

pub use link::open::open_link;
