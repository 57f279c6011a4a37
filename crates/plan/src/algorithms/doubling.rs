//! Recursive doubling: at each level of a butterfly, partners exchange all that they have.
//!
//! It costs `log2(members)` hops, rounded up, which is the least for so few connections. Each hop moves the
//! whole message. With no message it is a barrier.

use super::{Algorithm, Order, Scope};
use crate::{
    Collective::{AllReduce, Barrier},
    pattern::{Pattern, butterfly},
};

pub const FLAT: Algorithm = Algorithm {
    name: "doubling",
    idea: "Partners at distances 1, 2, 4 and so on exchange all that they have.",
    order: Order::Canonical,
    scope: Scope::Network,
    plan: |b| PATTERN.flat(b),
};

pub const TWO_LEVEL: Algorithm = Algorithm {
    name: "two-level-doubling",
    idea: "Recursive doubling between the machines.",
    order: Order::ByMachine,
    plan: |b| PATTERN.two_level(b),
    ..FLAT
};

const PATTERN: Pattern = Pattern {
    serves: &[AllReduce, Barrier],
    shares: |_| 1,
    // It is for small messages, where more lanes would only send more of them.
    most_lanes: 1,
    collect: |flow, lane| butterfly::collect(flow, lane, 0),
    spread: |_, _| {},
};
