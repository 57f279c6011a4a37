//! The name of a plan: an algorithm, the protocol that carries its data, and the route that it takes.

use std::{fmt, str::FromStr};

use crate::{ALGORITHMS, Algorithm, Plan, Scope, Shape, Topology, builder::Builder};

/// How a reader knows that data has arrived.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u8)]
pub enum Protocol {
    /// A flag in every 8 bytes.
    LL,
    /// A flag in every line.
    LL128,
    /// A counter, released after a chunk.
    Simple,
}

impl Protocol {
    /// Every protocol.
    pub const ALL: [Self; 3] = [Self::LL, Self::LL128, Self::Simple];

    /// What settings and tables call it.
    pub fn name(self) -> &'static str {
        ["ll", "ll128", "simple"][self as usize]
    }
}

/// Where data lies on its way between two ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Route {
    /// In the receiver's slots. Every link can do this.
    Push,
    /// In the sender's slots, which the receiver loads.
    Pull,
    /// Nowhere: ranks load their peers' inputs.
    Read,
    /// Nowhere: ranks store into their peers' outputs.
    Write,
}

impl Route {
    /// Every route.
    pub const ALL: [Self; 4] = [Self::Push, Self::Pull, Self::Read, Self::Write];

    /// Whether ranks use their peers' buffers in place.
    pub fn is_direct(self) -> bool {
        matches!(self, Self::Read | Self::Write)
    }
}

/// One way to carry out a collective, written like `two-shot/simple/push`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Variant {
    /// An index into [`ALGORITHMS`].
    algorithm: u8,
    /// Carries the data that passes through slots.
    pub protocol: Protocol,
    /// Where data lies on its way.
    pub route: Route,
}

impl Variant {
    /// Every variant of every algorithm in the registry.
    pub fn all() -> impl Iterator<Item = Self> + Clone {
        (0..ALGORITHMS.len() as u8)
            .flat_map(|algorithm| Protocol::ALL.map(|protocol| (algorithm, protocol)))
            .flat_map(|(algorithm, protocol)| Route::ALL.map(|route| Self { algorithm, protocol, route }))
            .filter(|variant| match variant.algorithm().scope {
                Scope::Everywhere => !variant.route.is_direct() || variant.protocol == Protocol::Simple,
                _ if variant.writes_within_machines() => true,
                _ if variant.route != Route::Push => false,
                _ if variant.algorithm().is_two_level() => variant.protocol != Protocol::LL,
                _ => variant.protocol == Protocol::Simple,
            })
    }

    /// The algorithm's entry in the registry.
    pub fn algorithm(self) -> &'static Algorithm {
        &ALGORITHMS[usize::from(self.algorithm)]
    }

    /// The rank's plan, if this variant serves the shape on the topology. A network can only push.
    pub fn plan(self, shape: Shape, topology: &Topology, rank: usize) -> Option<Plan> {
        assert_eq!(shape.ranks, topology.ranks(), "a shape and its topology have the same ranks");
        if topology.machines() > 1 && self.route != Route::Push && !self.writes_within_machines() {
            return None;
        }
        (self.algorithm().plan)(Builder::new(self, shape, topology.clone(), rank))
    }

    /// The variant with another route, which the registry may not have.
    pub(crate) fn by(self, route: Route) -> Self {
        Self { route, ..self }
    }

    fn writes_within_machines(self) -> bool {
        self.algorithm().is_two_level() && (self.protocol, self.route) == (Protocol::Simple, Route::Write)
    }

    /// A byte that is never 0, for signatures.
    pub fn code(self) -> u8 {
        const { assert!(ALGORITHMS.len() * 12 < 256, "a variant's code no longer fits a byte") };
        1 + (self.algorithm * 3 + self.protocol as u8) * 4 + self.route as u8
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self.name())
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(["push", "pull", "read", "write"][*self as usize])
    }
}

impl fmt::Display for Variant {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&format!("{}/{}/{}", self.algorithm(), self.protocol, self.route))
    }
}

impl FromStr for Protocol {
    type Err = UnknownName;

    fn from_str(text: &str) -> Result<Self, UnknownName> {
        find_named("protocol", text, Self::ALL.into_iter())
    }
}

impl FromStr for Variant {
    type Err = UnknownName;

    fn from_str(text: &str) -> Result<Self, UnknownName> {
        find_named("plan", text, Self::all())
    }
}

/// Text that names nothing of the kind that was wanted.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{text:?} is no {kind}; choose from {choices}")]
pub struct UnknownName {
    kind: &'static str,
    text: String,
    choices: String,
}

/// Compares letters and digits alone, so `AllReduce`, `all_reduce` and `all-reduce` are one name.
pub(crate) fn find_named<T: fmt::Display>(
    kind: &'static str,
    text: &str,
    choices: impl Iterator<Item = T> + Clone,
) -> Result<T, UnknownName> {
    let plain = |name: &str| name.to_lowercase().replace(|c: char| c.is_whitespace() || "-_".contains(c), "");
    choices.clone().find(|choice| plain(&choice.to_string()) == plain(text)).ok_or_else(|| UnknownName {
        kind,
        text: text.to_owned(),
        choices: choices.map(|choice| choice.to_string()).collect::<Vec<_>>().join(", "),
    })
}
