//! `unisono plan`: shows how a call would run on a cluster of any size, without running it.

mod cluster;
mod picture;

use std::sync::Mutex;

use unisono::internal::Settings;
use unisono::{Collective, DType};
use unisono_plan::checker::{Reuse, Trial, check};
use unisono_plan::{Candidate, Objection, Plan, Policy, Selector, Shape, Signature, Topology, Variant};

use crate::failure::{Failure, Result};
use crate::output::say;
use crate::text::{self, counted, parse_size};

const MOST_BYTES: usize = 1 << 40;
/// The phases and operands, of all ranks together, that the checker is given. They take about a gigabyte.
const MOST_CHECKED: usize = 30_000_000;

#[derive(clap::Args, Debug)]
pub struct Arguments {
    /// Such as all-reduce, broadcast or all-to-all
    collective: Collective,
    #[command(flatten)]
    cluster: cluster::Arguments,
    /// The size of a rank's largest buffer, up to 1T
    #[arg(short, long, default_value = "1M", value_parser = parse_size)]
    size: usize,
    /// The element type
    #[arg(short = 'd', long = "type", value_name = "TYPE", default_value = "float32")]
    dtype: DType,
    /// Check and draw this plan in place of the chosen one
    #[arg(long, value_name = "NAME")]
    plan: Option<Variant>,
    /// The rank whose steps are listed
    #[arg(long, default_value_t = 0)]
    rank: usize,
}

pub fn main(arguments: Arguments) -> Result<()> {
    static REMARK: Mutex<Option<String>> = Mutex::new(None);
    let machine = arguments.cluster.machine()?;
    let (topology, cluster) = (machine.topology.clone(), cluster::describe(&machine));
    let has_links = machine.costs.link.is_some();
    let shape = Shape { collective: arguments.collective, ranks: topology.ranks(), root: 0 };
    let signature = arguments.signature(shape)?;
    let settings = Settings::from_env().map_err(|cause| Failure::Usage(cause.to_string()))?;
    let (algorithm, protocol) = (settings.algorithm, settings.protocol);
    let policy =
        Policy { any_order: settings.reproducible == Some(false), algorithm, protocol, ..Policy::default() };
    let mut selector = Selector::new(machine, policy, arguments.rank);
    selector.set_log(|remark| *REMARK.lock().expect("one thread") = Some(remark));

    let mut candidates = selector.candidates(&signature);
    candidates.sort_by(|a, b| a.microseconds.total_cmp(&b.microseconds));
    let unserved =
        || Failure::Run(format!("no plan for {signature} fits the staging of {} ranks", shape.ranks));
    let chosen = selector.choose(&signature).ok_or_else(unserved)?.staged.plan.variant;
    let shown = arguments.plan.unwrap_or(chosen);
    if candidates.iter().all(|candidate| candidate.variant != shown) {
        let names: Vec<_> = candidates.iter().map(|candidate| candidate.variant.to_string()).collect();
        let (collective, names) = (shape.collective, names.join(", "));
        return Err(Failure::Usage(format!("{shown} cannot run {collective} here; choose from {names}")));
    }

    say(format_args!("{signature} on {cluster}\n"))?;
    table(&candidates, chosen, has_links)?;
    say(format_args!("\nChosen: {chosen}"))?;
    if let Some(remark) = REMARK.lock().expect("one thread").take() {
        say(format_args!("Note: {remark}"))?;
    }
    let plan_of = |rank| shown.plan(shape, &topology, rank).expect("a candidate serves every rank");
    say(format_args!("Checker: {}\n", verdict(shape, &topology, plan_of)?))?;
    say(picture::messages(&topology, arguments.rank, plan_of))?;
    say(picture::steps(arguments.rank, &plan_of(arguments.rank)))
}

impl Arguments {
    fn signature(&self, shape: Shape) -> Result<Signature> {
        let (dtype, parts) = (self.dtype, shape.most_parts().max(1));
        if self.rank >= shape.ranks {
            return Err(Failure::Usage(format!("--rank must be under the rank count, {}", shape.ranks)));
        }
        if !(1..=MOST_BYTES).contains(&self.size) {
            return Err(Failure::Usage(format!(
                "--size must be from 1 B to {}",
                text::size(MOST_BYTES as f64)
            )));
        }
        let count = if shape.collective == Collective::Barrier {
            0
        } else {
            self.size.div_ceil(parts * dtype.size())
        };
        Ok(Signature::new(shape.collective, count as u64, dtype))
    }
}

fn table(candidates: &[Candidate], chosen: Variant, has_links: bool) -> Result<()> {
    let on_link = |text: &str| if has_links { format!(" {text:>13}") } else { String::new() };
    say(format_args!(
        "  {:32} {:>14} {:>7} {:>6} {:>13} {:>14}{}",
        "plan",
        "predicted us",
        "rounds",
        "hops",
        "remote peers",
        "bytes per host",
        on_link("busiest link")
    ))?;
    candidates.iter().try_for_each(|candidate| {
        let Candidate { variant, microseconds, rounds, hops, remote_peers, .. } = candidate;
        let (mark, bytes) = (if *variant == chosen { '*' } else { ' ' }, text::size(candidate.network_bytes));
        let objection = match candidate.objection {
            None => "",
            Some(Objection::Unreachable) => "  needs threads or registered buffers",
            Some(Objection::NotNamed) => "  only when named",
            Some(Objection::Order) => "  not the canonical order",
            Some(Objection::Connections) => "  too many connections",
            Some(Objection::Pulls) => "  loads over the link",
            Some(Objection::Traffic) => "  too much traffic",
        };
        let link = on_link(&text::size(candidate.link_bytes));
        say(format_args!("{mark} {variant:32} {microseconds:14.1} {rounds:7} {hops:6} {remote_peers:13} {bytes:>14}{link}{objection}"))
    })
}

/// Checks one round on all ranks, half of them in place.
fn verdict(shape: Shape, topology: &Topology, plan_of: impl Fn(usize) -> Plan) -> Result<String> {
    let (first, last) = (plan_of(0), plan_of(shape.ranks - 1));
    let steps = last.phases.iter().flat_map(|phase| &phase.steps);
    let length =
        last.phases.len() + steps.map(|step| step.sources.len() + step.destinations.len()).sum::<usize>();
    let (variant, ranks) = (first.variant, counted(shape.ranks as u64, "rank"));
    if shape.ranks * (length + first.slots + shape.most_parts()) > MOST_CHECKED {
        return Ok(format!("not run, since {variant} on {ranks} is past its limit; try fewer ranks"));
    }
    let trial = Trial::new(shape, topology, plan_of, |rank| first.allows_in_place && rank % 2 == 1);
    check(&[trial], Reuse::DOUBLE_BUFFERED).map_err(|flaw| {
        Failure::Run(format!("{variant} fails the checker: {flaw}; please report this bug"))
    })?;
    let order = match (shape.collective.reduces(), variant.algorithm().is_canonical_on(topology)) {
        (false, _) => "",
        (true, true) => ", in the canonical order",
        (true, false) => ", in an order of its own",
    };
    Ok(format!("{variant} is sound on {ranks}: no deadlock, no race, and each contribution once{order}"))
}
