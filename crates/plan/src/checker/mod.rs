//! Runs all ranks' plans on symbols, and finds what could go wrong in any real run.
//!
//! Plans run in lockstep, which shows that they cannot deadlock. A rule then stands in for every other
//! schedule: two accesses to one cell, one of them a write, must be ordered by waits. A flag orders the
//! cell that carries it and nothing else. Between calls each rank's caller overwrites its buffers, so a
//! rank that returns before its peers are done with them is caught too.
//!
//! Time and memory grow with the steps of all ranks together.

mod memory;
mod precedence;
mod round;
mod script;
mod value;

use std::collections::HashMap;

use precedence::Precedence;
use round::{Area, Round};
use script::Script;

use crate::{Plan, Shape, Topology};

/// What the checker found, and where.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{kind:?} in call {call}, on rank {rank}: {detail}")]
pub struct Flaw {
    /// The kind of fault.
    pub kind: FlawKind,
    /// An index into the calls that were checked.
    pub call: usize,
    /// The rank that would meet it.
    pub rank: usize,
    /// What it is about.
    pub detail: String,
}

/// The ways in which a plan can be wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FlawKind {
    /// An output lacks some rank's data.
    LostContribution,
    /// An output holds some data twice, or data that is not meant for it.
    DoubleContribution,
    /// An algorithm that promises the canonical order combines in another.
    WrongOrder,
    /// A rank waits for something that no earlier phase provides.
    Deadlock,
    /// A cell may be read before it is written.
    EarlyRead,
    /// A cell may be written while its old content is still needed.
    EarlyOverwrite,
    /// A network link is asked for more than a delivery into the receiver's slots.
    OutOfReach,
    /// Across machines, a peer is signalled but does not wait.
    Unheard,
    /// The plan breaks a rule of the step language.
    Malformed,
}

type Finding = (FlawKind, String);

/// One round of one collective, on all ranks.
#[derive(Clone)]
pub struct Trial {
    script: Script,
    in_place: Vec<bool>,
    /// The first plan that breaks a rule of form, with its rank.
    refused: Option<(usize, Finding)>,
}

impl Trial {
    /// Asks for each rank's plan in turn, and keeps none. `in_place` says whether a rank's input and output share
    /// a buffer.
    ///
    /// # Panics
    /// If there are no ranks, or over 65,536.
    pub fn new(
        shape: Shape,
        topology: &Topology,
        mut plan_of: impl FnMut(usize) -> Plan,
        in_place: impl Fn(usize) -> bool,
    ) -> Self {
        assert!((1..=1 << u16::BITS).contains(&shape.ranks), "the checker takes 1 to 65,536 ranks");
        let mut script = Script::new(shape, topology.clone(), plan_of(0));
        let refused = (0..shape.ranks).find_map(|rank| Some((rank, script.add(rank, &plan_of(rank)).err()?)));
        Self { script, in_place: (0..shape.ranks).map(in_place).collect(), refused }
    }
}

/// How the executor reuses staging.
#[derive(Clone, Copy, Debug)]
pub struct Reuse {
    /// Rounds this far apart share an area.
    pub depth: usize,
    /// A round begins once every rank has finished the round this far before it. Across machines, only data for a
    /// peer waits, and only for that peer.
    pub lead: usize,
}

impl Reuse {
    /// The least that an executor offers.
    pub const DOUBLE_BUFFERED: Self = Self { depth: 2, lead: 2 };
}

/// Checks calls that follow each other with nothing in between.
pub fn check(trials: &[Trial], reuse: Reuse) -> Result<(), Flaw> {
    let ranks = trials.first().map_or(0, |trial| trial.script.shape.ranks);
    let mut order = Precedence::new(ranks, reuse);
    let mut areas = HashMap::<_, Area>::new();
    for (call, Trial { script, in_place, refused }) in trials.iter().enumerate() {
        if let Some((rank, (kind, detail))) = refused.clone() {
            return Err(Flaw { kind, call, rank, detail });
        }
        let area = (script.outline.variant.protocol, call % reuse.depth);
        let area = areas.entry(area).or_insert_with(|| vec![Vec::new(); ranks]);
        let mut round = Round::new(script, in_place, &mut order, area);
        if let Err((kind, detail)) = round.run() {
            return Err(Flaw { kind, call, rank: order.now.rank as usize, detail });
        }
        if call + reuse.depth < trials.len() {
            round.leave_area();
        }
    }
    Ok(())
}
