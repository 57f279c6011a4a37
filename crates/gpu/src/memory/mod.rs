//! The memory that ranks share: each one's arena, and the buffers that peers can use in place.

mod arena;
pub mod heap;
mod links;
mod multicast;
mod probe;
mod registered;
mod stream_flags;
mod strided;
mod ways;
mod windows;

pub use arena::Arena;
pub use links::{Connector, Links, local_arenas};
pub use multicast::Switch;
pub use registered::Registry;
pub use stream_flags::StreamFlags;
pub use strided::StridedMapping;
pub use ways::Ways;
pub use windows::{View, Windows};
