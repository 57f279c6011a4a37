//! The part of the control segment that is the same size for any job.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

use rustix::thread::futex;

use super::failure::Failure;
use crate::health::timeout::LISTED;
use crate::os::text::Text;
use crate::{Error, ErrorKind};

pub(crate) const CONFIGURATION_BYTES: usize = 32 << 10;
const NOBODY: u64 = u64::MAX;

/// The kinds that a failure can have on the ranks to which it spreads.
const SPREAD_KINDS: [ErrorKind; 3] = [ErrorKind::Remote, ErrorKind::InvalidUsage, ErrorKind::Timeout];

/// All atomics, and valid when zeroed. The fields up to `configuration` may never change: through them ranks of
/// different versions tell each other so.
#[repr(C, align(128))]
pub(crate) struct Header {
    /// Tells segments apart.
    key: AtomicU64,
    /// A futex, bumped after each change that a sleeping rank may be waiting for.
    doorbell: AtomicU32,
    reports_taken: AtomicU32,
    /// One more than the index of the first complete report.
    first_report: AtomicU32,
    /// Several, so that a rank that dies while writing one silences nobody.
    reports: [Report; 8],
    /// The leader's, written before any other rank has the segment.
    pub configuration: Text<CONFIGURATION_BYTES>,
    /// The highest rank count that any rank has given.
    pub expected: AtomicU32,
    /// Tells communicators apart, and is the same on all their machines.
    pub communicator: AtomicU64,
    /// Set once another machine has been heard of, after `communicator`. Each rank then opens a port.
    pub spanning: AtomicU32,
    /// A line for the message of a slow join: why other machines may be missing.
    pub trouble: Text<1024>,
    /// One more than the number of ranks that the root has said to be missing, and the first of those.
    pub missing: (AtomicU32, [AtomicU32; LISTED]),
    /// Set once all ranks have joined and the local socket is closed.
    pub started: AtomicU32,
    /// How often ranks have arrived at a barrier, all counted together.
    pub arrivals: AtomicU64,
    /// One more than the last round (joining is round 0) whose slowness some rank has logged.
    pub warned: AtomicU64,
    /// How many ranks have copied the batch of descriptors now on offer.
    pub copies: AtomicU32,
    /// When a rank was last seen to give up because another had left.
    pub chain_grew: AtomicU64,
    /// How much is in use of the segment's two journals, and of its room for records.
    pub locals_length: AtomicU32,
    pub changes_length: AtomicU32,
    pub records_length: AtomicU32,
}

#[repr(C)]
struct Report {
    blamed: AtomicU64,
    /// An index into `SPREAD_KINDS`.
    kind: AtomicU32,
    message: Text<8192>,
}

impl Header {
    pub fn initialise(&self, key: u64) {
        self.key.store(key, Relaxed);
        self.communicator.store(key, Relaxed);
        // Every join then takes the doorbell through its wrap-around.
        self.doorbell.store(u32::MAX, Relaxed);
    }

    pub fn key(&self) -> u64 {
        self.key.load(Relaxed)
    }

    /// The same on all ranks, new at each join, and no secret.
    pub fn communicator(&self) -> u64 {
        self.communicator.load(Relaxed)
    }

    pub fn spans_machines(&self) -> bool {
        self.spanning.load(Acquire) != 0
    }

    /// Wakes every sleeping rank.
    pub fn ring(&self) {
        self.doorbell.fetch_add(1, Release);
        let _ = futex::wake(&self.doorbell, futex::Flags::empty(), i32::MAX as u32);
    }

    /// Read this before looking for a change, and pass it to [`sleep`](Self::sleep).
    pub fn rings(&self) -> u32 {
        self.doorbell.load(Acquire)
    }

    pub fn sleep(&self, rings: u32, at_most: Duration) {
        let _ = futex::wait(&self.doorbell, futex::Flags::empty(), rings, at_most.try_into().ok().as_ref());
    }

    /// Tells all ranks that `rank`, described as `who`, has failed, unless a failure is already known.
    pub fn report(&self, rank: usize, who: &str, cause: &Error) {
        if self.first_report.load(Acquire) != 0 {
            return;
        }
        let index = self.reports_taken.fetch_add(1, Relaxed);
        let Some(report) = self.reports.get(index as usize) else { return };
        let Failure { kind, blamed, message } = Failure::of(rank, who, cause);
        report.kind.store(SPREAD_KINDS.iter().position(|&known| known == kind).unwrap_or(0) as u32, Relaxed);
        report.blamed.store(blamed.map_or(NOBODY, |rank| rank as u64), Relaxed);
        report.message.write(message.as_bytes());
        let _ = self.first_report.compare_exchange(0, index + 1, AcqRel, Acquire);
        self.ring();
    }

    /// The first failure that any rank has reported.
    pub fn reported(&self) -> Option<Error> {
        let report = self.reports.get(self.first_report.load(Acquire).checked_sub(1)? as usize)?;
        let kind = SPREAD_KINDS.get(report.kind.load(Relaxed) as usize).copied();
        let error = Error::new(kind.unwrap_or(ErrorKind::Remote), report.message.read());
        Some(match report.blamed.load(Relaxed) {
            NOBODY => error,
            rank => error.blaming(rank as usize),
        })
    }
}
