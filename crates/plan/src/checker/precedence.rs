//! Says whether one access must come before another in every real run.
//!
//! It must if a chain of waits leads from the one to the other. The search for a chain goes backwards from the
//! later access, and stops as soon as it has the answer. Nearly always that is after the phase's own waits.

use std::collections::VecDeque;

use super::{Reuse, script::Script};
use crate::{Protocol, Route};

/// A rank at a time in the lockstep run.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Moment {
    pub rank: u32,
    pub time: u32,
}

/// The time between phases. The network's reductions come in between.
const PHASE: u32 = 2;

pub(super) struct Precedence<'a> {
    /// The calls so far, each with the time at which its inputs are filled.
    calls: Vec<(&'a Script, u32)>,
    reuse: Reuse,
    /// The executor shows every rank that all have come this far.
    settled: u32,
    /// The later access.
    pub now: Moment,
    /// By rank: how far the search has found it to have come.
    known: Vec<u32>,
    /// The ranks that it has found anything about.
    found: Vec<u32>,
    /// Moments whose waits are still to be followed, each with the time down to which its rank's are.
    pending: VecDeque<(Moment, u32)>,
}

impl<'a> Precedence<'a> {
    pub fn new(ranks: usize, reuse: Reuse) -> Self {
        let (calls, now, found, pending) = Default::default();
        Self { calls, reuse, settled: 0, now, known: vec![0; ranks], found, pending }
    }

    pub fn begin_call(&mut self, script: &'a Script) {
        let call = self.calls.len();
        let start = PHASE + call.checked_sub(1).map_or(0, |last| self.end_of(last));
        self.calls.push((script, start));
        if script.outline.variant.route.is_direct() && !script.crosses_network() {
            self.settled = start;
        } else if let Some(earlier) = call.checked_sub(self.reuse.lead).filter(|_| !script.crosses_network())
        {
            self.settled = self.settled.max(self.end_of(earlier));
        }
    }

    /// When the current call's inputs are filled.
    pub fn start(&self) -> u32 {
        self.calls[self.calls.len() - 1].1
    }

    /// When the current call's phase runs. After the last phase, the call has returned.
    pub fn time_of(&self, phase: usize) -> u32 {
        self.start() + PHASE * (phase as u32 + 1)
    }

    fn end_of(&self, call: usize) -> u32 {
        let (script, start) = self.calls[call];
        start + PHASE * (script.phases() as u32 + 1)
    }

    /// Makes this the later access.
    #[inline]
    pub fn go_to(&mut self, rank: usize, time: u32) {
        self.now = Moment { rank: rank as u32, time };
        while let Some(rank) = self.found.pop() {
            self.known[rank as usize] = 0;
        }
        self.pending.clear();
    }

    #[inline]
    pub fn is_past(&mut self, earlier: Moment) -> bool {
        if earlier.rank == self.now.rank {
            return earlier.time < self.now.time;
        }
        earlier.time <= self.settled
            || earlier.time <= self.known[earlier.rank as usize]
            || self.search(earlier)
    }

    fn search(&mut self, earlier: Moment) -> bool {
        self.learn(self.now.rank, self.now.time / PHASE * PHASE);
        while self.known[earlier.rank as usize] < earlier.time {
            let Some((moment, floor)) = self.pending.pop_front() else { return false };
            self.follow_waits(moment);
            if moment.time - PHASE > floor.max(self.settled) {
                self.pending.push_back((Moment { time: moment.time - PHASE, ..moment }, floor));
            }
        }
        true
    }

    fn follow_waits(&mut self, Moment { rank, time }: Moment) {
        let call = self.calls.partition_point(|&(_, start)| start <= time) - 1;
        let (script, start) = self.calls[call];
        let phase =
            (((time - start) / PHASE) as usize).checked_sub(1).filter(|&phase| phase < script.phases());
        let Some(turn) = phase.map(|phase| script.turn(rank as usize, phase)) else { return };
        let variant = script.outline.variant;
        // A flag orders the cell that carries it and nothing else.
        if variant.protocol == Protocol::Simple {
            turn.waits.iter().for_each(|&peer| self.learn(peer.into(), time - PHASE));
        }
        // A direct call begins with the addresses of the machine's buffers.
        if variant.route.is_direct() && script.crosses_network() && phase == Some(0) {
            let machine = script.topology.machine_of(rank as usize);
            script.topology.members(machine).iter().for_each(|&peer| self.learn(peer as u32, start));
        }
        // Data lands in a peer's slots only once that peer is done with them.
        let pushes = variant.route == Route::Push || script.crosses_network();
        if let Some(earlier) = call.checked_sub(self.reuse.lead).filter(|_| pushes) {
            turn.signals.iter().for_each(|&peer| self.learn(peer.into(), self.end_of(earlier)));
        }
    }

    #[inline]
    fn learn(&mut self, rank: u32, time: u32) {
        let known = &mut self.known[rank as usize];
        if time > *known {
            if *known == 0 {
                self.found.push(rank);
            }
            self.pending.push_back((Moment { rank, time }, std::mem::replace(known, time)));
        }
    }
}
