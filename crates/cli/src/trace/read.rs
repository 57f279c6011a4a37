//! Reads a directory of trace files, and names those that it must skip.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use serde_json::Value;
use unisono::MAX_RANKS;
use unisono::internal::trace::{FORMAT, Header, Record, VERSION};

use super::Communicator;
use crate::failure::{Context, Result};
use crate::output::complain;

pub const TIMELINE: &str = "timeline.json";

/// Far more than any header or record, and little enough to spare a large foreign or damaged file a full reading.
const MOST_LINE_BYTES: u64 = 1 << 20;

pub struct RankTrace {
    pub header: Header,
    /// In the order of their times.
    pub records: Vec<Record>,
}

impl RankTrace {
    /// "rank 2 (host, pid 77)".
    pub fn who(&self) -> String {
        format!("rank {} ({}, pid {})", self.header.rank, self.header.host, self.header.pid)
    }

    pub fn communicator(&self) -> String {
        let Header { name, communicator, .. } = &self.header;
        name.as_ref().map_or_else(|| communicator.clone(), |name| format!("{name:?} ({communicator})"))
    }
}

/// The communicators, in the order in which they were first used.
pub fn directory(directory: &Path, output: &Path) -> Result<Vec<Communicator>> {
    let entries =
        fs::read_dir(directory).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<_> = entries.context(format!("cannot read {directory:?}"))?;
    paths.sort();
    let mut communicators = BTreeMap::<_, Communicator>::new();
    for path in paths.iter().filter(|&path| path != output && !path.ends_with(TIMELINE)) {
        let added = file(path).and_then(|trace| {
            let ranks =
                communicators.entry((trace.header.communicator.clone(), trace.header.ranks)).or_default();
            if ranks.contains_key(&trace.header.rank) {
                return Err(format!("it is a second trace of rank {}", trace.header.rank));
            }
            ranks.insert(trace.header.rank, trace);
            Ok(())
        });
        added.unwrap_or_else(|reason| complain(format_args!("skipped {path:?}: {reason}")));
    }
    let mut communicators: Vec<_> = communicators.into_values().collect();
    align(&mut communicators);
    communicators
        .sort_by_key(|ranks| ranks.values().filter_map(|rank| Some(rank.records.first()?.time)).min());
    Ok(communicators)
}

/// Puts all times on one clock. A header relates those of one communicator, and shared processes relate communicators.
fn align(communicators: &mut [Communicator]) {
    let process = |header: &Header| (header.host.clone(), header.pid);
    let mut shifts = BTreeMap::new();
    let mut pending: Vec<_> = communicators.iter_mut().collect();
    while !pending.is_empty() {
        let known = |RankTrace { header, .. }: &RankTrace| {
            shifts.get(&process(header)).map(|shift: &i64| shift.saturating_sub(header.clock_offset))
        };
        let related = pending
            .iter()
            .enumerate()
            .find_map(|(index, ranks)| Some((index, ranks.values().find_map(known)?)));
        let (index, common) = related.unwrap_or_default();
        for RankTrace { header, records } in pending.swap_remove(index).values_mut() {
            let shift = common.saturating_add(header.clock_offset);
            shifts.entry(process(header)).or_insert(shift);
            records.iter_mut().for_each(|record| record.time = record.time.saturating_add_signed(shift));
        }
    }
}

fn file(path: &Path) -> Result<RankTrace, String> {
    if !path.is_file() {
        return Err("it is not a file".to_owned());
    }
    let mut reader = BufReader::new(File::open(path).map_err(|cause| cause.to_string())?);
    let mut next_line = || {
        let mut line = Vec::new();
        let read = reader.by_ref().take(MOST_LINE_BYTES).read_until(b'\n', &mut line);
        read.map(|_| line).map_err(|cause| cause.to_string())
    };
    let header = header(&next_line()?)?;
    let mut records = Vec::<Record>::new();
    for number in 2u64.. {
        let line = next_line()?;
        if line.is_empty() {
            break;
        }
        if line.len() as u64 == MOST_LINE_BYTES {
            return Err(format!("line {number} is damaged: it is longer than 1 MiB"));
        }
        if !line.trim_ascii().is_empty() {
            records.push(
                serde_json::from_slice(&line)
                    .map_err(|_| format!("line {number} is truncated or damaged"))?,
            );
        }
    }
    // Kernels' marks reach the file a little after the calls that follow them.
    records.sort_by_key(|record| record.time);
    Ok(RankTrace { header, records })
}

fn header(line: &[u8]) -> Result<Header, String> {
    let value = serde_json::from_slice::<Value>(line).ok().filter(|value| value["format"] == FORMAT);
    let value = value.ok_or("it does not begin with the header of a trace")?;
    if value["version"] != VERSION {
        return Err(format!("its format has version {}, and this unisono reads {VERSION}", value["version"]));
    }
    let header = serde_json::from_value::<Header>(value).ok();
    header
        .filter(|header| header.rank < header.ranks && header.ranks <= MAX_RANKS)
        .ok_or("its header is damaged".into())
}
