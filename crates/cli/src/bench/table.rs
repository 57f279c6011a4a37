//! Prints a benchmark's rows as they arrive. Every line that is no row begins with `#`.

use super::report::{Report, Row, Timing};
use crate::failure::Result;
use crate::output::say;
use crate::text::counted;

/// Remembers which columns were last announced.
#[derive(Default)]
pub struct Table {
    columns: String,
    compares: bool,
}

impl Table {
    pub fn heading(&mut self, report: &Report) -> Result<()> {
        self.compares = report.against.is_some();
        say(format_args!("# unisono {}: {}{}", report.unisono, report.job, report.conditions))?;
        say(format_args!("# {}", report.device))?;
        report.description.lines().try_for_each(|line| say(format_args!("# {line}")))?;
        report.against.iter().try_for_each(|library| say(format_args!("# against {library}")))
    }

    pub fn row(&mut self, row: &Row) -> Result<()> {
        let (columns, line) = if row.plans.is_empty() { self.timings(row) } else { plans(row) };
        let columns = format!("#\n# {}\n{columns}", row.series());
        if columns != self.columns {
            say(&columns)?;
            self.columns = columns;
        }
        say(line.trim_end())
    }

    pub fn summary(&self, report: &Report) -> Result<()> {
        say("#")?;
        let ratios: Vec<f64> =
            report.rows.iter().filter_map(|row| Some(row.against.as_ref()?.ratio)).collect();
        if let Some(worst) = ratios.iter().copied().reduce(f64::min) {
            let mean = (ratios.iter().map(|ratio| ratio.ln()).sum::<f64>() / ratios.len() as f64).exp();
            say(format_args!("# their time over ours: geometric mean {mean:.2}, least {worst:.2}"))?;
            let theirs = report.rows.iter().flat_map(Row::their_timings).map(|timing| timing.wrong);
            let wrong = counted(theirs.fold(0, u64::saturating_add), "wrong element");
            say(format_args!("# the other library had {wrong}"))?;
        }
        let wrong = report.rows.iter().map(Row::wrong).fold(0, u64::saturating_add);
        say(format_args!(
            "# {} in {}",
            counted(wrong, "wrong element"),
            counted(report.rows.len() as u64, "row")
        ))
    }

    fn timings(&self, row: &Row) -> (String, String) {
        let cells = |[time, algorithm, bus, wrong]: [&str; 4]| {
            format!(" {time:>10} {algorithm:>8} {bus:>8} {wrong:>6}")
        };
        let measured = |timing: Option<&Timing>| match timing {
            Some(timing) => {
                let [time, algorithm, bus] = [timing.time_us, timing.algorithm_gb_s, timing.bus_gb_s]
                    .map(|value| format!("{value:.2}"));
                cells([&time, &algorithm, &bus, &timing.wrong.to_string()])
            }
            None => cells(["-"; 4]),
        };
        let mut parts = vec![("out of place", Some(&row.out_of_place)), ("in place", row.in_place.as_ref())];
        if self.compares {
            parts[1] = ("the other library", row.against.as_ref().map(|against| &against.out_of_place));
        }
        let mut lines = [
            format!("#{:23}", ""),
            format!("#{:>11} {:>11}", "size", "count"),
            format!("#{:>11} {:>11}", "(B)", "(elements)"),
            format!("{:12} {:11}", row.bytes, row.count),
        ];
        for (name, timing) in parts {
            lines[0] += &format!("    {:-^32}", format!(" {name} "));
            lines[1] += &cells(["time", "algbw", "busbw", "wrong"]);
            lines[2] += &cells(["(us)", "(GB/s)", "(GB/s)", ""]);
            lines[3] += &measured(timing);
        }
        if self.compares {
            let ratio =
                row.against.as_ref().map_or("-".to_owned(), |against| format!("{:.2}", against.ratio));
            lines[1] += &format!(" {:>7}", "ratio");
            lines[3] += &format!(" {ratio:>7}");
        }
        let [groups, names, units, line] = lines;
        let plan = row.out_of_place.plan.as_deref().unwrap_or("-");
        (format!("{groups}\n{names}  plan\n{}", units.trim_end()), format!("{line}  {plan}"))
    }
}

/// A column for each plan, headed by the three parts of its name. A star marks the fastest.
fn plans(row: &Row) -> (String, String) {
    let best = row.plans.iter().map(|plan| plan.time_us).fold(f64::MAX, f64::min);
    let heading = |part: usize, [size, selected, ratio, wrong]: [&str; 4]| {
        let names =
            row.plans.iter().map(|plan| plan.plan.as_deref().and_then(|name| name.split('/').nth(part)));
        let names: String = names.map(|name| format!(" {:>9} ", name.unwrap_or_default())).collect();
        format!("#{size:>11} {selected:>10} {ratio:>6} {wrong:>6}{names}")
    };
    let columns = [
        heading(0, ["size", "selected", "over", "wrong"]) + " selected",
        heading(1, ["(B)", "(us)", "best", ""]) + " plan",
        heading(2, [""; 4]),
    ];
    let cell = |plan: &Timing| {
        let mark = if plan.wrong > 0 {
            '!'
        } else if plan.time_us == best {
            '*'
        } else {
            ' '
        };
        format!(" {:9.2}{mark}", plan.time_us)
    };
    let Timing { time_us, plan, .. } = &row.out_of_place;
    let (times, plan) = (row.plans.iter().map(cell).collect::<String>(), plan.as_deref().unwrap_or("-"));
    let line =
        format!("{:12} {time_us:10.2} {:6.2} {:6}{times} {plan}", row.bytes, time_us / best, row.wrong());
    (columns.join("\n"), line)
}
