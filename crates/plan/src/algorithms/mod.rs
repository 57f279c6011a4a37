//! The registry of algorithms.

mod one_shot;
mod ring;
mod two_shot;

use std::{fmt, str::FromStr};

use crate::{Plan, UnknownName, builder::Builder, variant::find_named};

/// Every algorithm. Selection, the checker's tests, `verify` and `bench` walk this list.
pub static ALGORITHMS: &[Algorithm] = &[one_shot::ALGORITHM, two_shot::ALGORITHM, ring::ALGORITHM];

/// An entry of the registry.
#[derive(Debug)]
pub struct Algorithm {
    /// What settings and tables call it.
    pub name: &'static str,
    /// One sentence for the manual.
    pub idea: &'static str,
    /// Whether its reductions keep the canonical order.
    pub canonical: bool,
    /// `None` for a collective or a route that it does not serve.
    pub(crate) plan: fn(Builder) -> Option<Plan>,
}

impl PartialEq for Algorithm {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl fmt::Display for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self.name)
    }
}

impl FromStr for &'static Algorithm {
    type Err = UnknownName;

    fn from_str(text: &str) -> Result<Self, UnknownName> {
        find_named("algorithm", text, ALGORITHMS.iter())
    }
}
