//! The safe interface: typed operands, and the calls that take them.

mod collectives;
mod norm;
mod operands;
mod parts;
mod targets;

pub use collectives::Collectives;
pub use norm::RmsNorm;
pub use operands::{InPlace, Input, Operator, Slice, SliceMut};
pub use targets::{Group, OnStream};
