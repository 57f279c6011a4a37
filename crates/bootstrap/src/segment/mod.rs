//! The control segment: the shared memory through which a session's ranks on one machine see each other.
//!
//! Failures and control calls travel through it alone, so no rank depends on another to relay them. Pages that are
//! never touched cost nothing, so a rank on another machine takes only its entry and its record.

pub(crate) mod entry;
pub(crate) mod failure;
pub(crate) mod header;
mod journal;
pub(crate) mod local_socket;
pub(crate) mod membership;

use std::collections::HashMap;
use std::ops::Deref;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU64};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use entry::{ELSEWHERE, Entry, RankState, Record};
use header::Header;
use journal::Journal;

use crate::health::history::History;
use crate::health::timeout::{LISTED, Missing};
use crate::health::wait_for::WaitRecord;
use crate::os::process::{PerProcess, random};
use crate::os::text::Text;
use crate::{Error, ErrorKind, MAX_RANKS, Result, SharedMemory, lock, now, wire};

/// Any version can map this much of any other's segment.
const LEAST_BYTES: usize = 4 << 20;
pub(crate) const CHUNK_BYTES: usize = 4092;
/// Room for a rank's record, which is posted again when it gets a contact.
const RECORD_BYTES: usize = 1024;
/// How often a rank's state can change.
const CHANGES: usize = 5;
const BYTES_PER_RANK: usize = size_of::<Slot>() + size_of::<Entry>() + (1 + CHANGES) * 4 + RECORD_BYTES;

/// For this long after a failure has passed from one wait to another, waits look often for the next step.
const HURRY_FOR: Duration = Duration::from_secs(1);

static MAPPED: PerProcess<Mutex<HashMap<u64, Weak<Segment>>>> = PerProcess::new();

/// What only a rank of this machine has.
#[repr(C)]
pub(crate) struct Slot {
    pub history: History,
    /// The last barrier that it has reached.
    pub round: AtomicU64,
    pub waits: WaitRecord,
    /// By the round's parity, since a rank can be one round ahead of a reader and no more.
    pub chunks: [Text<CHUNK_BYTES>; 2],
}

/// A process's mapping, which its ranks share. After the header come arrays with room for `capacity` ranks: the
/// slots, the entries, the two journals and the records.
pub(crate) struct Segment {
    memory: SharedMemory,
    capacity: usize,
    /// Kept until the join is over, since any rank may have to take a dead leader's place.
    pub descriptor: Mutex<Option<Arc<OwnedFd>>>,
    /// The socket pair of a control call that is passing descriptors.
    pub relay: Mutex<Weak<[OwnedFd; 2]>>,
}

impl Segment {
    pub fn create(ranks: usize) -> Result<Arc<Self>> {
        let bytes = size_of::<Header>() + BYTES_PER_RANK * if ranks <= MAX_RANKS { ranks } else { 0 };
        let segment = Self::new(SharedMemory::create(bytes.max(LEAST_BYTES))?);
        segment.initialise(u64::from_ne_bytes(random()?));
        Ok(segment.shared(&mut lock(MAPPED.get())))
    }

    /// The segment whose descriptor `receive` yields, if it yields one.
    ///
    /// Threads take turns, so that hundreds of them do not hold duplicates at once.
    pub fn adopt(receive: impl FnOnce() -> Result<Option<OwnedFd>>) -> Result<Option<Arc<Self>>> {
        let mut mapped = lock(MAPPED.get());
        let Some(fd) = receive()? else { return Ok(None) };
        let bytes = rustix::fs::fstat(&fd).map_or(0, |status| status.st_size as usize);
        Ok(Some(Self::new(SharedMemory::map(fd, bytes.max(LEAST_BYTES))?).shared(&mut mapped)))
    }

    fn new(mut memory: SharedMemory) -> Self {
        let capacity = (memory.len() - size_of::<Header>()) / BYTES_PER_RANK;
        let descriptor = Mutex::new(memory.take_fd().map(Arc::new));
        Self { memory, capacity, descriptor, relay: Mutex::default() }
    }

    fn shared(self, mapped: &mut HashMap<u64, Weak<Self>>) -> Arc<Self> {
        mapped.retain(|_, known| known.strong_count() > 0);
        let known = mapped.entry(self.key()).or_default();
        let segment = known.upgrade().unwrap_or_else(|| Arc::new(self));
        *known = Arc::downgrade(&segment);
        segment
    }

    /// The array with `each` elements for a rank, which follows `skipped` bytes for a rank of other arrays.
    ///
    /// # Safety
    /// `T` is made of atomic integers, which any bits and any concurrent access suit. `skipped` is a multiple of
    /// its alignment, and with the elements is at most `BYTES_PER_RANK`.
    #[inline]
    unsafe fn array<T>(&self, skipped: usize, each: usize) -> &[T] {
        let start = self.memory.address().wrapping_add(size_of::<Header>() + skipped * self.capacity);
        // SAFETY: the caller's promise, and the mapping lives as long as `self`.
        unsafe { std::slice::from_raw_parts(start.cast(), each * self.capacity) }
    }

    #[inline]
    pub fn slot(&self, rank: usize) -> &Slot {
        // SAFETY: the first array.
        unsafe { &self.array(0, 1)[rank] }
    }

    #[inline]
    pub fn entries(&self) -> &[Entry] {
        // SAFETY: the second array.
        unsafe { self.array(size_of::<Slot>(), 1) }
    }

    /// The ranks of this machine, in the order of their arrival.
    pub fn locals(&self) -> Journal<'_> {
        // SAFETY: the third array.
        let cells = unsafe { self.array(size_of::<Slot>() + size_of::<Entry>(), 1) };
        Journal { length: &self.locals_length, cells }
    }

    /// A rank for each change to its state.
    fn changes(&self) -> Journal<'_> {
        // SAFETY: the fourth array.
        let cells = unsafe { self.array(size_of::<Slot>() + size_of::<Entry>() + 4, CHANGES) };
        Journal { length: &self.changes_length, cells }
    }

    /// Each is its length in two bytes, and then its encoding.
    fn records(&self) -> &[AtomicU8] {
        // SAFETY: the last array.
        unsafe { self.array(BYTES_PER_RANK - RECORD_BYTES, RECORD_BYTES) }
    }

    /// For whoever has claimed the entry.
    pub fn post(&self, record: &Record) {
        let encoded = wire::encode(record);
        let bytes = [&(encoded.len() as u16).to_le_bytes()[..], &encoded].concat();
        let place = self.records_length.fetch_add(bytes.len() as u32, Relaxed);
        self.records()
            .iter()
            .skip(place as usize)
            .zip(bytes)
            .for_each(|(cell, byte)| cell.store(byte, Relaxed));
        self.entries()[record.rank].record.store(place + 1, Release);
    }

    pub fn record(&self, rank: usize) -> Option<Record> {
        let place = self.entries().get(rank)?.record.load(Acquire).checked_sub(1)?;
        let mut bytes = self.records().get(place as usize..)?.iter().map(|cell| cell.load(Relaxed));
        let length = u16::from_le_bytes([bytes.next()?, bytes.next()?]);
        wire::decode(&Vec::from_iter(bytes.take(length.into())))
    }

    /// Enters the ranks of other machines. Those of this one have the `home` in their records.
    pub fn mirror(&self, records: &[Record], home: u64) -> Result<()> {
        records.iter().try_for_each(|record| match self.entries().get(record.rank) {
            Some(entry) if record.home == home && entry.is_local() => Ok(()),
            Some(entry) if record.home != home && entry.claim(ELSEWHERE) => {
                self.post(record);
                Ok(())
            }
            _ => {
                let who = record.member.describe(record.rank);
                let message =
                    format!("{who} is not where its peers know it to be; leave UNISONO_HOST_ID as it was");
                Err(Error::new(ErrorKind::InvalidUsage, message).blaming(record.rank))
            }
        })
    }

    pub fn is_complete(&self, ranks: usize) -> bool {
        self.entries().iter().take(ranks).all(Entry::has_joined)
    }

    /// Those of the first `ranks` ranks that have joined neither here nor, as far as is known, elsewhere.
    pub fn missing(&self, ranks: usize) -> Missing {
        let is_absent = |&rank: &usize| self.entries().get(rank).is_some_and(|entry| !entry.has_joined());
        let Some(told) = self.missing.0.load(Acquire).checked_sub(1).filter(|_| !self.is_complete(ranks))
        else {
            return Missing::of((0..ranks.min(MAX_RANKS)).filter(is_absent));
        };
        let listed = self.missing.1.iter().take(told as usize).map(|rank| rank.load(Relaxed) as usize);
        let listed = Missing::of(listed.filter(is_absent));
        Missing { count: listed.count + (told as usize).saturating_sub(LISTED), ..listed }
    }

    pub fn note_missing(&self, missing: &Missing) {
        self.missing.1.iter().zip(&missing.first).for_each(|(cell, &rank)| cell.store(rank as u32, Relaxed));
        self.missing.0.store(missing.count.min(MAX_RANKS) as u32 + 1, Release);
    }

    /// Among these, some more than once, are all ranks that have gone or given up.
    pub fn suspects(&self) -> impl Iterator<Item = usize> {
        self.locals().since(0).chain(self.changes().since(0))
    }

    /// The first reported failure, or else a death among the first `ranks` ranks.
    pub fn failure(&self, ranks: usize) -> Option<Error> {
        // Deaths are read first: a rank that reports a failure and then exits is known by its report.
        let dead = self.suspects().find(|&rank| rank < ranks && self.entries()[rank].has_died());
        let loss =
            |rank: usize| Some(failure::loss(rank, &self.describe(rank), self.entries()[rank].loss()?));
        self.reported().or_else(|| dead.and_then(loss))
    }

    /// The lost among the first `ranks` ranks.
    pub fn lost(&self, ranks: usize) -> Vec<usize> {
        (0..ranks).filter(|&rank| self.entries()[rank].is_lost()).collect()
    }

    pub fn state(&self, rank: usize) -> RankState {
        let (entry, mut state) = (&self.entries()[rank], self.entries()[rank].state());
        if entry.is_local() && (state.has_left || state.loss.is_some() || state.blames.is_some()) {
            state.collectives = self.slot(rank).history.last_collective();
        }
        state
    }

    /// The states that have changed after the first `known` changes, and how many changes there have been.
    pub fn states_since(&self, known: usize) -> (Vec<(usize, RankState)>, usize) {
        let changed: Vec<_> = self.changes().since(known).map(|rank| (rank, self.state(rank))).collect();
        let count = known + changed.len();
        (changed, count)
    }

    /// Adds to the state of `rank`, and says whether that has changed.
    pub fn update(&self, rank: usize, news: RankState) -> bool {
        let entry = &self.entries()[rank];
        if news.blames.is_some_and(|blamed| blamed != rank) && entry.state().blames.is_none() {
            self.chain_grew.store(now(), Relaxed);
        }
        entry.merge(rank, news).then(|| self.changes().push(rank)).is_some()
    }

    /// Notes what has been heard of `rank`, unless it is on this machine and so known at first hand.
    pub fn mirror_state(&self, rank: usize, news: RankState) {
        if self.entries().get(rank).is_some_and(|entry| !entry.is_local()) {
            self.update(rank, news);
        }
    }

    /// Makes a change of each death on this machine, of which the kernel has only marked the liveness word.
    pub fn note_deaths(&self) {
        let dead = RankState { loss: Some(libc::ECONNRESET), ..RankState::default() };
        for rank in self.locals().since(0) {
            if self.entries()[rank].has_died() && self.update(rank, dead) {
                self.ring();
            }
        }
    }

    /// Whether a failure is passing from wait to wait.
    pub fn is_hurried(&self) -> bool {
        let grew = self.chain_grew.load(Relaxed);
        grew != 0 && Duration::from_nanos(now().abs_diff(grew)) < HURRY_FOR
    }

    pub fn describe(&self, rank: usize) -> String {
        self.record(rank).map_or_else(|| format!("rank {rank}"), |record| record.member.describe(rank))
    }
}

impl Deref for Segment {
    type Target = Header;

    #[inline]
    fn deref(&self) -> &Header {
        // SAFETY: the mapping is page-aligned, large enough and lives as long as `self`, and a `Header` is made
        // of atomic integers, which any bits and any concurrent access suit.
        unsafe { &*self.memory.address().cast() }
    }
}
