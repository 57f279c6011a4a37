//! What a session needs once it spans machines: proven connections, the meeting, and the control mesh.
//!
//! Each machine keeps a board of its own. Its hub sends an *envoy* to the *root*, the process named in the unique
//! id, which passes seats between the hubs until every board shows every rank. After that the root plays no part:
//! each rank holds *lines* to a few others, the *mesh*, for control calls, failures and departures. One thread a
//! process, the *reactor*, serves all of these, and the *switchboard* is its one listening port.

mod address;
mod dial;
mod envoy;
mod handshake;
mod line;
mod mesh;
mod notice;
mod port;
mod reactor;
mod root;
mod socket;
mod switchboard;

pub(crate) use address::{Address, Site};
pub use address::{check_interfaces, interfaces};
pub(crate) use dial::{Dial, Dialled, Unreachable};
pub(crate) use envoy::Envoy;
pub(crate) use handshake::{Caller, Pass, Secret};
pub(crate) use mesh::{Mesh, Parcel};
pub(crate) use notice::Notice;
pub(crate) use reactor::{Bell, Reactor};
pub(crate) use root::Root;
pub(crate) use socket::{Socket, close_inherited};
pub(crate) use switchboard::{Service, Switchboard};
