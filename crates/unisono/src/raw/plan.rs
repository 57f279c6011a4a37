//! Names plans, for tools that measure or test each one.

use std::fmt;
use std::str::FromStr;

use unisono_plan::Variant;

use super::Call;
use super::check::{Checked, Checker};
use crate::engine::Executor;
use crate::{Collective, Communicator, Error, ErrorKind, Result, refuse};

/// One way to carry out a collective: an algorithm, a protocol and a route, written `two-shot/simple/push`.
///
/// Which plans exist may change between releases.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PlanName(pub(super) Variant);

impl PlanName {
    /// Whether its reductions keep the canonical order.
    pub fn is_canonical(self) -> bool {
        self.0.algorithm().is_canonical()
    }

    /// Whether ranks use each other's buffers in place, which between processes needs registration.
    pub fn is_direct(self) -> bool {
        self.0.route.is_direct()
    }

    /// The algorithm's name.
    pub fn algorithm(self) -> &'static str {
        self.0.algorithm().name
    }

    /// The protocol's name.
    pub fn protocol(self) -> &'static str {
        self.0.protocol.name()
    }

    /// For a tuning file's rules.
    #[doc(hidden)]
    pub fn variant(self) -> Variant {
        self.0
    }
}

impl fmt::Display for PlanName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

impl FromStr for PlanName {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Variant::from_str(text)
            .map(Self)
            .map_err(|cause| Error::new(ErrorKind::InvalidArgument, cause.to_string()))
    }
}

/// The plans that can run `collective` on this communicator, whatever the settings prefer.
pub fn plans(communicator: &Communicator, collective: Collective) -> Vec<PlanName> {
    let Ok(mut engine) = communicator.core.engine() else { return Vec::new() };
    engine.executor.selector().variants(collective).into_iter().map(PlanName).collect()
}

/// The plan that a collective would get, if every rank's buffers were registered as this rank's are.
pub fn plan_of(communicator: &Communicator, call: &Call) -> Result<PlanName> {
    let core = &communicator.core;
    core.check_process()?;
    let Checked::Collective(call) = Checker { core, call, streams: None }.check()? else {
        refuse!(InvalidArgument, "sends, receives and collectives of count 0 have no plan")
    };
    let windows = core.registrations();
    let is_registered =
        |address, bytes| bytes == 0 || windows.iter().any(|window| window.covers(address, bytes));
    let is_reachable = core.shares_plain_buffers
        || (is_registered(call.input, call.input_bytes) && is_registered(call.output, call.output_bytes));
    let mut engine = core.engine()?;
    engine.check_plan(&call)?;
    let is_reachable =
        is_reachable || matches!(&engine.executor, Executor::Gpu(gpu) if gpu.is_in_reach(&call));
    let Some(choice) = engine.executor.selector().choose(&call.signature) else {
        refuse!(Internal, "no plan can run {}; please report this bug", call.signature)
    };
    let direct = choice.direct_for(call.in_place).filter(|_| is_reachable || choice.fetches);
    Ok(PlanName(direct.unwrap_or(&choice.staged).plan.variant))
}
