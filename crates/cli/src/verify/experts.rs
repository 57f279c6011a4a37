//! The stage that checks dispatch and combine.

use unisono::experts::trial::{Case, Trial, cases};
use unisono::experts::{Experts, MOST_RANKS};
use unisono::{Communicator, Device, Stream};

use super::Scope;
use super::trial::blame;
use crate::failure::Result;
use crate::job::Rank;

pub const DESCRIPTION: &str = "experts";

/// The cases in scope, grouped by their shapes.
pub fn draw(scope: &Scope, ranks: usize) -> Vec<Vec<Case>> {
    // They need kernels and a heap of their own, which a quick run makes only if it is asked to.
    if ranks > MOST_RANKS || (scope.quick && scope.only.is_none()) {
        return Vec::new();
    }
    let mut layers = cases(ranks, scope.seed, scope.quick);
    layers.iter_mut().for_each(|layer| layer.retain(|case| scope.admits(&case.to_string())));
    layers.retain(|layer| !layer.is_empty());
    layers
}

/// Runs the cases of one shape, and describes what is wrong.
pub fn check(rank: &Rank, communicator: &Communicator, layer: &[Case]) -> Result<Vec<String>> {
    let host = Stream::new(Device::Host)?;
    let (stream, mut wrong) = (rank.streams().first().unwrap_or(&host), Vec::new());
    rank.settle()?;
    let experts = Experts::new(communicator, layer[0].shape)?;
    for &case in layer {
        let mut trial = Trial::new(communicator, &experts, case)?;
        let graph = rank.job.graph.then(|| rank.capture(|| trial.run(stream))).transpose()?;
        // A second replay can differ from a first.
        for _ in 0..if rank.job.graph { 2 } else { 1 } {
            rank.settle()?;
            let queued = graph.as_ref().map_or_else(|| trial.run(stream), |graph| graph.launch(stream));
            queued.and_then(|()| stream.synchronize()).map_err(blame(case))?;
            rank.settle()?;
            wrong.extend(trial.check()?);
        }
    }
    drop(experts);
    rank.settle().map(|()| wrong)
}
