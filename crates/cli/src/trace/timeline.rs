//! Writes all ranks' records as one file in the Trace Event Format, which Perfetto opens.
//!
//! Each rank of each communicator is a "process". Its first track has the calls, and each further one a kernel's team.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use serde_json::{Value, json};
use unisono::internal::trace::{Event, KernelEvent, Record};

use super::Communicator;
use super::read::RankTrace;

const CALLS: u32 = 0;

/// The depths of a team's spans.
const KERNEL: usize = 0;
const ITEM: usize = 1;
const PHASE: usize = 2;

struct Timeline {
    file: BufWriter<File>,
    /// The first and the last time of any rank.
    span: (u64, u64),
    pid: usize,
    /// By track: the spans that have begun, each with its start, outermost first.
    open: BTreeMap<u32, Vec<(u64, String)>>,
}

pub fn write(communicators: &[Communicator], path: &Path) -> io::Result<()> {
    let ranks = || communicators.iter().flat_map(BTreeMap::values);
    let times = || ranks().flat_map(|rank| &rank.records).map(|record| record.time);
    let span = (times().min().unwrap_or(0), times().max().unwrap_or(0));
    let mut timeline =
        Timeline { file: BufWriter::new(File::create(path)?), span, pid: 0, open: BTreeMap::new() };
    // Every event ends with a comma, so the list ends with one more.
    writeln!(timeline.file, r#"{{"displayTimeUnit":"ns","traceEvents":["#)?;
    ranks().try_for_each(|rank| timeline.add_rank(rank))?;
    writeln!(
        timeline.file,
        r#"{{"ph":"M","name":"process_sort_index","pid":1,"args":{{"sort_index":0}}}}]}}"#
    )?;
    timeline.file.flush()
}

impl Timeline {
    fn add_rank(&mut self, rank: &RankTrace) -> io::Result<()> {
        self.pid += 1;
        let name = format!("{} of {} on {}", rank.who(), rank.communicator(), rank.header.device);
        self.emit(CALLS, json!({"ph": "M", "name": "process_name", "args": {"name": name}}))?;
        rank.records.iter().try_for_each(|record| self.add_record(record))?;
        for track in self.open.keys().copied().collect::<Vec<_>>() {
            let name = track.checked_sub(1).map_or("calls".to_owned(), |team| format!("team {team}"));
            self.emit(track, json!({"ph": "M", "name": "thread_name", "args": {"name": name}}))?;
            self.open
                .entry(track)
                .or_default()
                .iter_mut()
                .for_each(|(_, name)| name.push_str(" (never ended)"));
            self.close(track, 0, self.span.1)?;
        }
        self.open.clear();
        Ok(())
    }

    fn add_record(&mut self, &Record { time, ref event }: &Record) -> io::Result<()> {
        match event {
            Event::Call { number, what } => {
                let name = number.map_or_else(|| what.clone(), |number| format!("#{number} {what}"));
                match self.open.entry(CALLS).or_default().last_mut() {
                    Some((start, group)) if *start == time => *group += &format!(" + {name}"),
                    _ => self.begin(CALLS, 0, time, name)?,
                }
                Ok(())
            }
            Event::Return => self.close(CALLS, 0, time),
            Event::Failure { cause } => {
                self.close(CALLS, 0, time)?;
                self.point(CALLS, time, "failure", json!({"cause": cause}))
            }
            Event::Leave => self.point(CALLS, time, "destroyed", json!({})),
            Event::Kernel { block, mark } => self.add_mark(u32::from(*block) + 1, time, mark),
        }
    }

    fn add_mark(&mut self, track: u32, time: u64, mark: &KernelEvent) -> io::Result<()> {
        match mark {
            KernelEvent::Launch => self.begin(track, KERNEL, time, "kernel".to_owned()),
            KernelEvent::Item { channel, what, .. } => {
                self.begin(track, ITEM, time, format!("{what} on channel {channel}"))
            }
            KernelEvent::Phase { phase } => self.begin(track, PHASE, time, format!("phase {phase}")),
            KernelEvent::Wait => self.close(track, PHASE, time),
            KernelEvent::End => self.close(track, KERNEL, time),
            KernelEvent::Abort => self.point(track, time, "abort", json!({})),
            KernelEvent::Lost { marks } => self.point(track, time, "marks lost", json!({"marks": marks})),
            KernelEvent::Piece { channel, peer, bytes, sends } => {
                self.close(track, ITEM, time)?;
                let name = format!("{} rank {peer}", if *sends { "sent to" } else { "received from" });
                self.point(track, time, &name, json!({"channel": channel, "peer": peer, "bytes": bytes}))
            }
        }
    }

    fn begin(&mut self, track: u32, depth: usize, time: u64, name: String) -> io::Result<()> {
        self.close(track, depth, time)?;
        self.open.entry(track).or_default().push((time, name));
        Ok(())
    }

    /// Ends the track's spans of this depth and deeper.
    fn close(&mut self, track: u32, depth: usize, time: u64) -> io::Result<()> {
        let open = self.open.entry(track).or_default();
        open.split_off(depth.min(open.len())).into_iter().try_for_each(|(start, name)| {
            let [start, length] = [start - self.span.0, time - start].map(microseconds);
            self.emit(track, json!({"ph": "X", "name": name, "ts": start, "dur": length}))
        })
    }

    fn point(&mut self, track: u32, time: u64, name: &str, details: Value) -> io::Result<()> {
        self.emit(track, json!({"ph": "i", "s": "t", "name": name, "ts": microseconds(time - self.span.0), "args": details}))
    }

    fn emit(&mut self, track: u32, mut event: Value) -> io::Result<()> {
        // Perfetto takes thread ids to be unique among all processes.
        (event["pid"], event["tid"]) = (self.pid.into(), (1000 * self.pid + track as usize).into());
        writeln!(self.file, "{event},")
    }
}

fn microseconds(nanoseconds: u64) -> f64 {
    nanoseconds as f64 / 1000.0
}
