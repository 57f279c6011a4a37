//! `unisono tune`: times every plan, and writes the winners as rules for selection.

use std::path::PathBuf;

use unisono::Collective;
use unisono::internal::{Identity, Rule, Tuning};
use unisono::raw::PlanName;

use crate::bench::{Plans, Progress, Row, Sweep, follow, sizes};
use crate::exercise::Operation;
use crate::failure::{Context, Failure, Result};
use crate::job::{Job, JobArguments};
use crate::output::{progress_bar, say};
use crate::text::{Named, counted, parse_size};

/// A plan takes over only when it wins by more than measurements vary.
const MARGIN: f64 = 1.05;

#[derive(clap::Args, Debug)]
pub struct Arguments {
    /// The file to write, for UNISONO_TUNING to name [default: the one that selection reads unasked]
    #[arg(long, value_name = "FILE.toml")]
    output: Option<PathBuf>,
    /// The largest size to measure; larger messages are left to the cost model
    #[arg(short = 'e', long, value_name = "SIZE", default_value = "16M", value_parser = parse_size)]
    max_bytes: usize,
    /// How many times larger each size is than the one before
    #[arg(short = 'f', long, default_value_t = 4.0)]
    factor: f64,
    #[command(flatten)]
    job: JobArguments,
}

pub fn main(arguments: Arguments) -> Result<()> {
    // Staged plans take the same time on any buffers, so registered ones serve for both kinds of rule.
    let job = Job { registered: true, ..arguments.job.resolve()? };
    if job.hosts.is_some() {
        return Err(Failure::Usage("tuning is for the ranks of one machine: leave out --hosts".into()));
    }
    let collectives = Collective::ALL.iter().map(|&collective| Named(Operation::Collective(collective)));
    let sweep = Sweep {
        operations: collectives.collect(),
        plans: Plans::All,
        untuned: true,
        ..Sweep::plain(sizes(arguments.max_bytes.min(256), arguments.max_bytes, arguments.factor)?)
    };
    say(format_args!("Tuning {job}"))?;

    let bar = progress_bar(sweep.exercises(job.ranks).len() as u64);
    let (mut identity, mut rows) = (None, Vec::new());
    let outcome = follow(&job, &sweep, None, |progress| {
        match progress {
            Progress::Started(about) => identity = about.identity,
            Progress::Row(row) if row.wrong() > 0 => {
                let (series, bytes) = (row.series(), row.bytes);
                return Err(Failure::Run(format!(
                    "{series} of {bytes} bytes gave wrong data: run `unisono verify`"
                )));
            }
            Progress::Row(row) => {
                bar.set_message(row.collective.to_string());
                bar.inc(1);
                rows.push(*row);
            }
        }
        Ok(())
    });
    bar.finish_and_clear();
    outcome?;

    let (device, Named(placement)) = identity.expect("this library says what it runs on");
    let identity = Identity { device, ranks: job.ranks, placement };
    let path = arguments.output.clone().or_else(|| identity.default_path());
    let path = path.ok_or_else(|| Failure::Usage("HOME is not set: name a file with --output".into()))?;
    let mut rules = Vec::new();
    for rows in rows.chunk_by(|a, b| a.collective == b.collective) {
        rules.extend(rules_for(rows, false)?.into_iter().chain(rules_for(rows, true)?));
    }
    let summary = format!("{} for {identity}", counted(rules.len() as u64, "rule"));
    Tuning { identity, rules }.save(&path)?;
    say(format_args!("Wrote {summary} to {}", path.display()))?;
    match arguments.output {
        Some(_) => say("Set UNISONO_TUNING to that file on every rank to use it."),
        None => say("Jobs of this kind use it from now on, unless UNISONO_TUNING is off."),
    }
}

/// The rules for one collective, from its rows in order of size.
fn rules_for(rows: &[Row], reachable: bool) -> Result<Vec<Rule>> {
    let mut rules: Vec<Rule> = Vec::new();
    for (index, row) in rows.iter().enumerate() {
        let collective = row.collective.0.collective().expect("only collectives have plans");
        let mut candidates = Vec::new();
        for timing in &row.plans {
            let plan: PlanName =
                timing.plan.as_deref().unwrap_or_default().parse().context("unknown plan")?;
            // Selection would pass over a winner that changes the bits of a float reduction.
            if (reachable || !plan.is_direct()) && (plan.is_canonical() || !collective.reduces()) {
                let reigns = rules
                    .last()
                    .map_or(timing.plan == row.out_of_place.plan, |rule| rule.variant == plan.variant());
                candidates.push((timing.time_us / if reigns { MARGIN } else { 1.0 }, plan.variant()));
            }
        }
        let Some(&(_, variant)) = candidates.iter().min_by(|a, b| a.0.total_cmp(&b.0)) else { continue };
        let part_bytes = |row: &Row| (row.count * row.dtype.0.size() as u64) as f64;
        let next = rows.get(index + 1).unwrap_or(row);
        let up_to_bytes = (part_bytes(row) * part_bytes(next)).sqrt().round() as u64;
        match rules.last_mut() {
            Some(rule) if rule.variant == variant => rule.up_to_bytes = up_to_bytes,
            _ => rules.push(Rule { collective, reachable, up_to_bytes, variant }),
        }
    }
    Ok(rules)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const PLANS: [&str; 4] =
        ["one-shot/ll/push", "two-shot/simple/push", "two-shot/simple/read", "ring/simple/push"];

    fn row(count: u64, times: [f64; 4]) -> Row {
        let timing = |index: usize| json!({"plan": PLANS[index], "time_us": times[index], "algorithm_gb_s": 1, "bus_gb_s": 1, "wrong": 0});
        let row = json!({"collective": "all-reduce", "type": "float32", "bytes": count * 4, "count": count,
            "out_of_place": timing(0), "plans": ([0, 1, 2, 3].map(timing))});
        serde_json::from_value(row).unwrap()
    }

    #[test]
    fn clear_winners_that_keep_the_bits_become_rules() {
        let rows =
            [row(16, [1.0, 2.0, 3.0, 0.1]), row(64, [2.0, 1.98, 3.0, 0.1]), row(256, [9.0, 4.0, 3.0, 0.1])];
        for (reachable, last) in [(false, PLANS[1]), (true, PLANS[2])] {
            let rules = rules_for(&rows, reachable).unwrap();
            let found: Vec<_> =
                rules.iter().map(|rule| (rule.up_to_bytes, rule.variant.to_string())).collect();
            assert_eq!(found, [(512, PLANS[0].to_owned()), (1024, last.to_owned())]);
        }
    }
}
