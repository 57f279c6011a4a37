//! The results of a benchmark, which are also its JSON document.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use serde::{Deserialize, Serialize};
use unisono::raw::PlanName;
use unisono::{Collective, DType, Op};

use super::conditions::Conditions;
use crate::exercise::{Exercise, Operation};
use crate::failure::{Context, Failure, Result};
use crate::job::Job;
use crate::text::Named;

const VERSION: u64 = 1;
const MOST_BYTES: u64 = 64 << 20;

#[derive(Debug, Serialize, Deserialize)]
pub struct Report {
    /// Of this document's layout.
    version: u64,
    /// The version of the library.
    pub unisono: String,
    pub job: Job,
    #[serde(flatten)]
    pub conditions: Conditions,
    /// The product name of rank 0's GPU or CPU.
    pub device: String,
    /// The links between the ranks, and how they wait.
    pub description: String,
    /// The library that it was compared with.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub against: Option<String>,
    pub rows: Vec<Row>,
}

/// One size of one collective.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Row {
    pub collective: Named<Operation>,
    #[serde(rename = "type")]
    pub dtype: Named<DType>,
    pub op: Option<Named<Op>>,
    pub root: Option<usize>,
    /// In a rank's largest buffer of one call.
    pub bytes: u64,
    /// The elements in one part.
    pub count: u64,
    pub out_of_place: Timing,
    pub in_place: Option<Timing>,
    /// Every plan, out of place.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub plans: Vec<Timing>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub against: Option<Against>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Timing {
    pub plan: Option<String>,
    /// Of a call, or of a whole group.
    pub time_us: f64,
    /// The size of all its calls over the time.
    pub algorithm_gb_s: f64,
    /// What each rank's link must carry, over the time.
    pub bus_gb_s: f64,
    /// Elements, over all ranks.
    pub wrong: u64,
}

/// The other library on the same work.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Against {
    pub out_of_place: Timing,
    pub in_place: Option<Timing>,
    /// Its time over ours, out of place.
    pub ratio: f64,
}

impl Report {
    pub fn new(job: Job, conditions: Conditions) -> Self {
        let (device, description, against, rows) = Default::default();
        Self {
            version: VERSION,
            unisono: env!("CARGO_PKG_VERSION").into(),
            job,
            conditions,
            device,
            description,
            against,
            rows,
        }
    }

    /// Reads a saved document.
    pub fn read(path: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u64,
        }

        let name = path.display();
        let text = File::open(path).and_then(|file| io::read_to_string(file.take(MOST_BYTES)));
        let text = text.context(format!("cannot read {name}"))?;
        if text.len() as u64 == MOST_BYTES {
            return Err(Failure::Run(format!("{name} is too large: the limit is {} MiB", MOST_BYTES >> 20)));
        }
        let text = text.trim_start_matches('\u{feff}');
        let damaged = format!("{name} is damaged, or is not what `unisono bench --json` printed");
        let Versioned { version } = serde_json::from_str(text).context(&damaged)?;
        if version > VERSION {
            return Err(Failure::Run(format!(
                "{name} has version {version}, and this unisono reads version {VERSION}: use a newer one"
            )));
        }
        let report: Self = serde_json::from_str(text).context(&damaged)?;
        let is_sound = |timing: &Timing| timing.time_us > 0.0 && timing.bus_gb_s >= 0.0;
        match report.rows.iter().position(|row| !row.timings().chain(row.their_timings()).all(is_sound)) {
            Some(row) => Err(format!("row {} has a time or a bandwidth that is not positive", row + 1)),
            None if report.rows.is_empty() => Err("it has no rows".to_owned()),
            None => Ok(report),
        }
        .context(&damaged)
    }
}

impl Row {
    pub fn new(exercise: &Exercise, out_of_place: Timing) -> Self {
        Self {
            collective: Named(exercise.operation),
            dtype: Named(exercise.dtype),
            op: exercise.operation.reduces().then_some(Named(exercise.op)),
            root: exercise.operation.has_root().then_some(exercise.root),
            bytes: exercise.bytes() as u64,
            count: exercise.count as u64,
            out_of_place,
            in_place: None,
            plans: Vec::new(),
            against: None,
        }
    }

    /// What the rows of one sweep over sizes have in common.
    pub fn series(&self) -> String {
        let dtype = (self.collective.0 != Operation::BARRIER).then(|| format!(" {}", self.dtype));
        let op = self.op.map(|op| format!(" {op}"));
        format!("{}{}{}", self.collective, dtype.unwrap_or_default(), op.unwrap_or_default())
    }

    pub fn is_same_work(&self, other: &Self) -> bool {
        let work = |row: &Self| (row.collective, row.dtype, row.op, row.count);
        work(self) == work(other)
    }

    /// This library's wrong elements.
    pub fn wrong(&self) -> u64 {
        self.timings().map(|timing| timing.wrong).fold(0, u64::saturating_add)
    }

    pub fn their_timings(&self) -> impl Iterator<Item = &Timing> {
        self.against.iter().flat_map(|against| [&against.out_of_place].into_iter().chain(&against.in_place))
    }

    fn timings(&self) -> impl Iterator<Item = &Timing> {
        [&self.out_of_place].into_iter().chain(&self.in_place).chain(&self.plans)
    }
}

impl Timing {
    pub fn new(exercise: &Exercise, calls: usize, plan: Option<PlanName>, time_us: f64, wrong: u64) -> Self {
        let from_peers = (exercise.ranks - 1) as f64 / exercise.ranks as f64;
        let bus_share = match exercise.operation.collective() {
            Some(Collective::AllReduce) => 2.0 * from_peers,
            Some(Collective::Reduce | Collective::Broadcast) | None => 1.0,
            Some(_) => from_peers,
        };
        let algorithm_gb_s = (calls * exercise.bytes()) as f64 / time_us / 1e3;
        let plan = plan.map(|plan| plan.to_string());
        Self { plan, time_us, algorithm_gb_s, bus_gb_s: algorithm_gb_s * bus_share, wrong }
    }
}

impl Against {
    pub fn new(ours: &Row, theirs: &Row) -> Self {
        let ratio = theirs.out_of_place.time_us / ours.out_of_place.time_us;
        Self { out_of_place: theirs.out_of_place.clone(), in_place: theirs.in_place.clone(), ratio }
    }
}
