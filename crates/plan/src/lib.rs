//! The step language, the algorithms, their selection and their checker.
//!
//! A [`Plan`] says what one rank does with one chunk of a message, and a [`Geometry`] says how a
//! message of some size is cut into channels and chunks. Neither knows what will run it. A plan is
//! lowered once to a [`program::Program`], which is what runs.
#![forbid(unsafe_code)]

mod algorithms;
mod builder;
mod call;
pub mod checker;
mod collective;
mod cost;
mod crossing;
mod geometry;
mod group;
mod link;
mod pattern;
pub mod program;
mod selection;
mod step;
mod topology;
mod variant;

pub use algorithms::{ALGORITHMS, Algorithm, Order, Scope};
pub use call::{Call, Direction, NormSignature, Signature, Transfer};
pub use collective::{Collective, Shape};
pub use cost::{Costs, Machine, Network, Switches};
pub use geometry::{Area, Geometry};
pub use group::{Share, with_shares};
pub use link::{Link, LinkKind};
pub use selection::{Candidate, Choice, Chosen, Hint, Objection, Policy, Rule, Selector};
pub use step::{NetworkReduction, Operand, Phase, Place, Plan, Step};
pub use topology::Topology;
pub use variant::{Protocol, Route, UnknownName, Variant};
