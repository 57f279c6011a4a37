//! How ranks that hold one id find each other.
//!
//! The first rank to arrive on a machine is its *leader*. It creates the control segment and hands it to the others.
//! If ranks stay missing, it connects to the *root*, the process that the id names, and sends it their records.

mod client;
mod configuration;
mod join;
mod maker;
mod protocol;
mod root;
