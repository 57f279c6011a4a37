//! Asks the cost model how long a group would take.

use unisono_plan::{Direction, Signature};

use super::Call;
use super::check::{Checked, Checker};
use crate::{Collective, Communicator, DType, Result};

/// The microseconds that `calls` should take as one group on unregistered buffers. Nothing runs.
#[doc(hidden)]
pub fn estimate(communicator: &Communicator, calls: &[Call]) -> Result<f64> {
    let core = &communicator.core;
    let mut engine = core.engine()?;
    let mut predict = |signature| engine.executor.selector().predict(&signature).unwrap_or(0.0);
    let (mut microseconds, mut sent, mut received) = (0.0, 0u64, 0u64);
    for call in calls {
        match (Checker { core, call, streams: None }).check()? {
            Checked::Collective(call) => microseconds += predict(call.signature),
            Checked::Transfer(transfer) => {
                let total = if transfer.direction == Direction::Send { &mut sent } else { &mut received };
                *total = total.saturating_add(transfer.bytes);
            }
            Checked::Nothing => {}
        }
    }
    // Transfers have no plan. They run side by side, like an all-to-all that moves as much.
    if let count @ 1.. = sent.max(received).div_ceil(core.ranks as u64) {
        microseconds += predict(Signature::new(Collective::AllToAll, count, DType::U8));
    }
    Ok(microseconds)
}
