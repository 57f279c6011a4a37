//! Says, of one communicator, which ranks were late, which never came, and why it failed.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use unisono::internal::trace::{Event, KernelEvent, Record};

use super::Communicator;
use super::read::RankTrace;
use crate::text::counted;

/// One collective, with the time at which each rank came to it.
#[derive(Default)]
struct Meeting {
    what: String,
    arrivals: BTreeMap<usize, u64>,
}

/// The collectives to which one rank came last.
#[derive(Default)]
struct Lateness<'a> {
    times: u64,
    total: Duration,
    worst: (Duration, &'a str),
}

pub fn lines(ranks: &Communicator) -> Vec<String> {
    let Some(first) = ranks.values().next() else { return vec![] };
    let mut lines = vec![format!(
        "Communicator {} of {}",
        first.communicator(),
        counted(first.header.ranks as u64, "rank")
    )];
    let calls = meetings(ranks, |event| match event {
        Event::Call { number: Some(number), what } => Some((*number, format!("call {number}, {what}"))),
        _ => None,
    });
    // A GPU comes to a collective when its kernel does, and a graph's replays are no calls at all.
    let kernels = meetings(ranks, |event| match event {
        Event::Kernel { mark: KernelEvent::Item { channel: 0, round, what }, .. } => {
            Some((*round, format!("a kernel's {what}")))
        }
        _ => None,
    });
    let lost: u64 = (ranks.values().flat_map(|rank| &rank.records))
        .map(|record| {
            if let Event::Kernel { mark: KernelEvent::Lost { marks }, .. } = record.event { marks } else { 0 }
        })
        .fold(0, u64::saturating_add);
    if lost > 0 {
        lines.push(format!("  kernels were faster than the file, which lacks {}", counted(lost, "mark")));
    }
    lines.extend(late(ranks, if kernels.is_empty() { &calls } else { &kernels }));
    lines.extend(
        ranks
            .values()
            .filter_map(|rank| absent(ranks, rank, &calls).or_else(|| absent(ranks, rank, &kernels))),
    );
    lines.extend(ranks.values().filter_map(unfinished));
    lines.extend(
        (0..first.header.ranks)
            .filter(|rank| !ranks.contains_key(rank))
            .map(|rank| format!("  rank {rank} has left no trace")),
    );

    let mut causes = BTreeSet::new();
    for (rank, Record { event, .. }) in
        ranks.iter().flat_map(|(rank, trace)| trace.records.iter().map(move |record| (rank, record)))
    {
        if let Event::Failure { cause } = event
            && causes.insert(cause.lines().next())
        {
            lines.push(format!("  rank {rank} failed: {}", cause.lines().next().unwrap_or_default()));
        }
    }
    // Names come from files, and must not reach a terminal as commands.
    let escape = |c: char| if c.is_control() { c.escape_default().to_string() } else { c.to_string() };
    lines.iter().map(|line| line.chars().map(escape).collect()).chain([String::new()]).collect()
}

/// `identify` gives the number that a collective has on all ranks, and its name.
fn meetings(ranks: &Communicator, identify: impl Fn(&Event) -> Option<(u64, String)>) -> Vec<Meeting> {
    let mut meetings = BTreeMap::<u64, Meeting>::new();
    for (&rank, trace) in ranks {
        for Record { time, event } in &trace.records {
            if let Some((number, what)) = identify(event) {
                let meeting = meetings.entry(number).or_insert(Meeting { what, ..Meeting::default() });
                meeting.arrivals.entry(rank).or_insert(*time);
            }
        }
    }
    meetings.into_values().collect()
}

/// The ranks that came last to any collective, the worst first. A rank is late by its distance from the first.
fn late(ranks: &Communicator, meetings: &[Meeting]) -> Vec<String> {
    let mut all = BTreeMap::<usize, Lateness>::new();
    for Meeting { what, arrivals } in meetings.iter().filter(|meeting| meeting.arrivals.len() > 1) {
        let (first, last) = (arrivals.values().min(), arrivals.iter().max_by_key(|&(_, time)| time));
        let Some((first, (&rank, last))) = first.zip(last) else { continue };
        let (delay, lateness) = (Duration::from_nanos(last - first), all.entry(rank).or_default());
        (lateness.times, lateness.total) = (lateness.times + 1, lateness.total.saturating_add(delay));
        lateness.worst = lateness.worst.max((delay, what));
    }
    let mut all: Vec<_> = all.into_iter().collect();
    all.sort_by_key(|(_, lateness)| std::cmp::Reverse(lateness.total));
    let line = |(rank, Lateness { times, total, worst: (delay, what) })| {
        let (who, count) = (ranks[&rank].who(), counted(meetings.len() as u64, "collective"));
        format!("  {who} was late by {total:.1?}: last in {times} of {count}, by up to {delay:.1?} at {what}")
    };
    all.into_iter().map(line).collect()
}

/// The first collective after the rank's last, if others came to one.
fn absent(ranks: &Communicator, rank: &RankTrace, meetings: &[Meeting]) -> Option<String> {
    let attended = meetings.iter().rposition(|meeting| meeting.arrivals.contains_key(&rank.header.rank));
    let Meeting { what, arrivals } = meetings.get(attended.map_or(0, |index| index + 1))?;
    let (first, came) = arrivals.iter().min_by_key(|&(_, time)| time)?;
    let records = &ranks[first].records;
    let end =
        records.iter().find(|record| matches!(record.event, Event::Failure { .. })).or(records.last())?;
    let waited = Duration::from_nanos(end.time.saturating_sub(*came));
    Some(format!("  {} never came to {what}, and was late by at least {waited:.1?}", rank.who()))
}

fn unfinished(rank: &RankTrace) -> Option<String> {
    let mut events = rank.records.iter().rev().map(|record| &record.event);
    if events.clone().any(|event| matches!(event, Event::Leave)) {
        return None;
    }
    let has_returned = events
        .clone()
        .take_while(|event| !matches!(event, Event::Call { .. }))
        .any(|event| matches!(event, Event::Return));
    let place =
        match events.find_map(|event| if let Event::Call { what, .. } = event { Some(what) } else { None }) {
            Some(what) => format!("{} {what}", if has_returned { "after" } else { "in" }),
            None => "before its first call".to_owned(),
        };
    Some(format!(
        "  the trace of {} ends {place}: it died, exited without destroying the communicator, or still runs",
        rank.who()
    ))
}
