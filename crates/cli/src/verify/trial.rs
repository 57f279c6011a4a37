//! A rank's part in `verify`: runs the cases in batches, and reports those that went wrong.

use std::cell::Cell;
use std::fmt::Display;
use std::thread::sleep;
use std::time::Duration;

use fastrand::Rng;
use unisono::{Communicator, Config, DType, Device, Error};

use super::case::{Case, Grouped};
use super::chain::{self, Chain};
use super::layout::{Group, Layout, PerArena, Script, arena_bytes, footprint};
use super::neighbours::{self, Neighbours};
use super::programme::{Manner, Programme};
use super::{Event, Scope, experts};
use crate::exercise::Operation;
use crate::failure::{Context, Failure, Result};
use crate::job::{Rank, now};

const BATCH_BYTES: usize = 8 << 20;
/// A launch blocks once the driver's queue is full, and can then hold up the other threads of its context.
/// So the threads that queue wait for each other after this many groups. Their streams do not.
const LONGEST_LEAD: usize = 200;
/// Out of step, a job with graphs replays this many groups, then makes as many eagerly, and so on.
const GROUPS_IN_TURN: usize = 25;

struct Trial<'a> {
    rank: &'a Rank,
    arenas: PerArena<*mut u8>,
    before: PerArena<Vec<u8>>,
    after: PerArena<Vec<u8>>,
    pauses: Rng,
    failures: &'a Cell<u64>,
}

pub fn work(rank: &mut Rank, scope: &Scope) -> Result<()> {
    let busy = neighbours::make_room(rank)?;
    let communicator = rank.join(&Config::new())?;
    let stages = Programme::new(&communicator, scope, rank.job.registered).stages(busy);
    let chains = Chain::draw_all(scope, rank.job.ranks, rank.job.registered);
    let fp8 = unisono::internal::native_dtype(rank.device, DType::F8E4M3)?;
    let norms = Programme::new(&communicator, scope, false).norms(fp8, rank.job.registered);
    let scripted: [(_, Vec<&dyn Script>); 2] = [
        (chain::DESCRIPTION, chains.iter().map(|chain| chain as _).collect()),
        ("all-reduce with a norm", norms.iter().map(|norm| norm as _).collect()),
    ];
    let scripts = || scripted.iter().flat_map(|(_, scripts)| scripts);
    let sample = Programme::new(&communicator, scope, false).sample();
    let splits = if scope.admits("split") { &SPLITS[..] } else { &[] };
    let layers = experts::draw(scope, rank.job.ranks);
    let cases = stages.iter().map(|stage| stage.cases.len()).sum::<usize>()
        + scripts().count()
        + layers.iter().map(Vec::len).sum::<usize>()
        + splits.len() * sample.len();
    if rank.number == 0 {
        rank.tell(Event::Started { description: communicator.description(), cases: cases as u64 })?;
        if busy < 2 {
            crate::output::complain(
                "busy neighbours are left out, since so many ranks on a GPU leave no room for them",
            );
        }
    }

    // A part of the communicator draws other sizes, which are at most twice the largest of this sample.
    let for_splits = 2 * sample.len() * sample.iter().map(footprint).max().unwrap_or(0);
    let all_batches = stages.iter().flat_map(|stage| batches(&stage.cases, stage.manner));
    let bytes = all_batches
        .map(arena_bytes)
        .chain(scripts().map(|script| script.bytes()))
        .fold(for_splits, usize::max);
    rank.settle()?;
    let arenas = [rank.allocate(bytes)?, rank.allocate(bytes)?];

    let (mut registered, mut pictures, failures) = (false, Default::default(), Cell::new(0));
    // SAFETY: the arena was allocated above with this size.
    let register = |rank: &mut Rank, communicator: &Communicator| unsafe {
        rank.register(communicator, arenas[1], bytes)
    };
    for stage in &stages {
        if stage.manner != Manner::Unregistered && !std::mem::replace(&mut registered, true) {
            register(rank, &communicator)?;
        }
        let count = if stage.manner == Manner::BusyNeighbours { busy } else { 1 };
        let neighbours = Neighbours::join(rank, &communicator, count).context(&stage.name)?;
        neighbours.0[1..].iter().try_for_each(|neighbour| register(rank, neighbour))?;
        let mut trial = Trial::new(rank, arenas, pictures, &failures);
        trial.announce(Event::Checking { stage: stage.name.clone() })?;
        for batch in batches(&stage.cases, stage.manner) {
            match stage.manner {
                Manner::Barriers => trial.barriers(&communicator, batch),
                Manner::BusyNeighbours => trial.busy_neighbours(&neighbours, batch),
                manner => trial.batch(&communicator, batch, manner == Manner::OutOfStep),
            }
            .context(&stage.name)?;
            trial.announce(Event::Checked { cases: batch.len() as u64 })?;
        }
        trial.announce(Event::StageOver)?;
        pictures = (trial.before, trial.after);
    }
    for (stage, scripts) in scripted.iter().filter(|(_, scripts)| !scripts.is_empty()) {
        if !std::mem::replace(&mut registered, true) {
            register(rank, &communicator)?;
        }
        let mut trial = Trial::new(rank, arenas, pictures, &failures);
        trial.announce(Event::Checking { stage: stage.to_string() })?;
        for script in scripts {
            trial.script(&communicator, *script)?;
            trial.announce(Event::Checked { cases: 1 })?;
        }
        trial.announce(Event::StageOver)?;
        pictures = (trial.before, trial.after);
    }
    if !layers.is_empty() {
        let trial = Trial::new(rank, arenas, Default::default(), &failures);
        trial.announce(Event::Checking { stage: experts::DESCRIPTION.into() })?;
        for layer in &layers {
            experts::check(rank, &communicator, layer)?
                .into_iter()
                .try_for_each(|wrong| trial.complain(wrong))?;
            trial.announce(Event::Checked { cases: layer.len() as u64 })?;
        }
        trial.announce(Event::StageOver)?;
    }
    if !splits.is_empty() {
        let mut trial = Trial::new(rank, arenas, pictures, &failures);
        trial.announce(Event::Checking { stage: "split".into() })?;
        for split in splits {
            trial.split(&communicator, scope, *split, bytes).context("split")?;
            trial.announce(Event::Checked { cases: sample.len() as u64 })?;
        }
        trial.announce(Event::StageOver)?;
    }
    rank.tell(Event::Over { failures: rank.meeting.total(failures.get())? })
}

/// Gives a rank's colour and key.
type Split = fn(rank: usize) -> (Option<u32>, i64);

/// Odd and even ranks, in reverse; then all but rank 1, with keys that tie.
const SPLITS: [Split; 2] =
    [|rank| (Some(rank as u32 % 2), -(rank as i64)), |rank| ((rank != 1).then_some(7), 0)];

fn batches(cases: &[Case], manner: Manner) -> impl Iterator<Item = &[Case]> {
    let mut bytes = 0;
    cases.chunk_by(move |last, next| {
        bytes += footprint(last);
        let is_inseparable =
            matches!(manner, Manner::OutOfStep | Manner::BusyNeighbours) || next.grouped == Grouped::Yes;
        let fits = is_inseparable || bytes + footprint(next) <= BATCH_BYTES;
        if !fits {
            bytes = 0;
        }
        fits
    })
}

impl<'a> Trial<'a> {
    fn new(
        rank: &'a Rank,
        arenas: PerArena<*mut u8>,
        pictures: (PerArena<Vec<u8>>, PerArena<Vec<u8>>),
        failures: &'a Cell<u64>,
    ) -> Self {
        Self {
            rank,
            arenas,
            before: pictures.0,
            after: pictures.1,
            pauses: Rng::with_seed(rank.number as u64),
            failures,
        }
    }

    fn announce(&self, event: Event) -> Result<()> {
        if self.rank.number == 0 { self.rank.tell(event) } else { Ok(()) }
    }

    fn complain(&self, failure: String) -> Result<()> {
        self.failures.set(self.failures.get() + 1);
        self.rank.tell(Event::Wrong(failure))
    }

    /// Runs cases back to back.
    fn batch(&mut self, communicator: &Communicator, cases: &[Case], out_of_step: bool) -> Result<()> {
        let rank = self.rank;
        let layout = Layout::new(cases, communicator.rank());
        layout.draw(&mut self.before);
        let groups = layout.groups(self.arenas);
        let turn_length = if out_of_step { GROUPS_IN_TURN } else { LONGEST_LEAD };
        let mut turns = Vec::new();
        for (turn, groups) in groups.chunks(turn_length).enumerate() {
            let captured = rank.job.graph && !(out_of_step && turn % 2 == 1);
            let queue = || groups.iter().try_for_each(|group| submit(rank, communicator, group));
            turns.push((groups, captured.then(|| rank.capture(queue)).transpose()?));
        }

        let mut pauses = self.pauses.fork();
        let run = || {
            for (turn, (groups, graph)) in turns.iter().enumerate() {
                if turn > 0
                    && (turn * turn_length).is_multiple_of(LONGEST_LEAD)
                    && rank.device != Device::Host
                {
                    rank.meeting.wait()?;
                }
                match graph {
                    Some(graph) => rank.replay(graph)?,
                    None => groups.iter().try_for_each(|group| {
                        if out_of_step && pauses.u8(..40) == 0 {
                            sleep(Duration::from_micros(pauses.u64(..1000)));
                        }
                        submit(rank, communicator, group)
                    })?,
                }
            }
            Ok(communicator.finish()?)
        };
        self.run_and_check(run, |before, after| layout.check(before, after))
    }

    fn busy_neighbours(&mut self, neighbours: &Neighbours, cases: &[Case]) -> Result<()> {
        let (rank, layout) = (self.rank, Layout::new(cases, self.rank.number));
        layout.draw(&mut self.before);
        let groups = layout.groups(self.arenas);
        let graphs = neighbours.capture(rank, &groups)?;
        self.run_and_check(
            || neighbours.run(rank, &groups, &graphs),
            |before, after| layout.check(before, after),
        )
    }

    fn script(&mut self, communicator: &Communicator, script: &dyn Script) -> Result<()> {
        let rank = self.rank;
        script.fill(rank.number, &mut self.before);
        let calls = script.calls(rank.number, self.arenas);
        // SAFETY: the arenas are large enough for every script, and last as long as the rank.
        let queue = || unsafe { rank.submit(communicator, &calls) }.map_err(blame(script.description()));
        let graph = rank.job.graph.then(|| rank.capture(queue)).transpose()?;
        let run = || graph.as_ref().map_or_else(|| Ok(queue()?), |graph| rank.replay(graph));
        self.run_and_check(run, |before, after| {
            script.check(rank.number, before, after).into_iter().collect()
        })
    }

    /// Copies the pictures to the arenas, runs calls on them, and reports what `check` finds in a copy of the result.
    ///
    /// With graphs it does so twice, since a second replay can differ from a first.
    fn run_and_check(
        &mut self,
        mut run: impl FnMut() -> Result<()>,
        check: impl Fn(&PerArena<Vec<u8>>, &PerArena<Vec<u8>>) -> Vec<String>,
    ) -> Result<()> {
        let rank = self.rank;
        for _ in 0..if rank.job.graph { 2 } else { 1 } {
            for (arena, picture) in self.arenas.into_iter().zip(&self.before) {
                // SAFETY: the arenas are large enough for every picture.
                unsafe { rank.copy(arena, picture.as_ptr(), picture.len()) }?;
            }
            rank.meeting.wait()?;
            run()?;
            rank.settle()?;
            for ((arena, picture), before) in self.arenas.into_iter().zip(&mut self.after).zip(&self.before) {
                picture.resize(before.len(), 0);
                // SAFETY: as above, and the picture has just got this length.
                unsafe { rank.copy(picture.as_mut_ptr(), arena, before.len()) }?;
            }
            for failure in check(&self.before, &self.after) {
                self.complain(failure)?;
            }
        }
        Ok(())
    }

    /// A barrier moves no data. It is wrong if some rank left it before another had come.
    fn barriers(&mut self, communicator: &Communicator, cases: &[Case]) -> Result<()> {
        let rank = self.rank;
        for (index, case) in cases.iter().enumerate() {
            debug_assert_eq!(case.exercise.operation, Operation::BARRIER);
            let groups = Layout::new(&[*case], rank.number).groups(self.arenas);
            let queue = || submit(rank, communicator, &groups[0]);
            let graph = rank.job.graph.then(|| rank.capture(queue)).transpose()?;
            // Every rank's `before` precedes every rank's `after`, so no skew between clocks can fail a barrier.
            let before = now();
            rank.settle()?;
            let after = now();
            if index % rank.job.ranks == rank.number {
                sleep(Duration::from_millis(3));
            }
            let came = rank.clock(after);
            graph.as_ref().map_or_else(|| Ok(queue()?), |graph| rank.replay(graph))?;
            rank.synchronize()?;
            let left = rank.clock(before);
            if left < rank.meeting.greatest([came])?[0] {
                let number = rank.number;
                self.complain(format!("{case}\n      rank {number} left before all ranks had come"))?;
            }
        }
        Ok(())
    }

    fn split(&mut self, whole: &Communicator, scope: &Scope, split: Split, arena: usize) -> Result<()> {
        let (rank, (colour, key)) = (self.rank, split(self.rank.number));
        rank.settle()?;
        let part = whole.split(colour, key)?;
        rank.settle()?;
        let mut members: Vec<_> = (0..whole.ranks()).filter(|&peer| split(peer).0 == colour).collect();
        members.sort_by_key(|&peer| split(peer).1);
        let place = members.iter().position(|&peer| peer == rank.number).filter(|_| colour.is_some());
        let expected = place.map(|place| (place, members.len()));
        let found = part.as_ref().map(|part| (part.rank(), part.ranks()));
        if found != expected {
            return Err(Failure::Run(format!("the new rank and rank count are {found:?}, not {expected:?}")));
        }
        match &part {
            Some(part) => {
                let cases = Programme::new(part, scope, false).sample();
                assert!(arena_bytes(&cases) <= arena, "the arenas have room for a sample");
                self.batch(part, &cases, false)?;
            }
            // A rank that is left out still attends the batch's meetings.
            None => self.batch(whole, &[], false)?,
        }
        rank.settle()?;
        drop(part);
        rank.settle()
    }
}

fn submit(rank: &Rank, communicator: &Communicator, (case, calls): &Group) -> Result<(), Error> {
    // SAFETY: the layout keeps every buffer within the arenas, which last as long as the rank.
    unsafe { rank.submit(communicator, calls) }.map_err(blame(case))
}

/// Puts the description of what was running before an error.
pub(super) fn blame(case: impl Display) -> impl FnOnce(Error) -> Error {
    move |error| Error::new(error.kind(), format!("{case}: {error}"))
}
