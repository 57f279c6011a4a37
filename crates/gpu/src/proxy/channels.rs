//! Takes each channel's rounds across the network, phase by phase, in turns with its kernel.
//!
//! A rank greets only its *neighbours*: those that its plan names, and the ranks before and after it. If any two ranks
//! disagree on a call then two that follow each other do, whatever plans they have picked. Nothing is written to a
//! peer before its greeting has shown that it is in the same round of the same call.

use std::collections::{HashMap, VecDeque};
use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use unisono_plan::{Geometry, Selector, Signature};
use unisono_transport::{Result, Session};

use super::border::Border;
use super::crossings::{Crossings, Parcel, parcels};
use super::wire::{Greeting, Load, Wire};
use crate::layout::{FIRST_ROUND, Gate, PHASE_BITS};
use crate::monitor::calls_differ;
use crate::rank_set::{self, members};

/// What crosses in each phase of a plan.
type Schedule = Arc<[(Crossings, Vec<Parcel>)]>;

pub struct Channels {
    session: Arc<Session>,
    border: Arc<Border>,
    selector: Selector,
    /// By the address of the plan, which the selector keeps.
    schedules: HashMap<usize, Schedule>,
    channels: Vec<Channel>,
}

struct Channel {
    /// That of the round in progress, or else of the next.
    number: u64,
    round: Option<Round>,
    /// By peer: its greetings that have not been heard, and its signals that no phase has used.
    greetings: Vec<VecDeque<Greeting>>,
    signals: Vec<u32>,
    /// The writes that still read the outbox.
    unsent: usize,
}

/// Sets of ranks are bits.
struct Round {
    signature: [u64; 2],
    phases: Schedule,
    geometry: Geometry,
    /// Where the round's chunk begins in each part, and its greatest length.
    chunk: (u64, u64),
    /// The planes of a partial result.
    planes: u64,
    unheard: u64,
    phase: usize,
    /// Once the kernel has been let into the phase: the peers that it has yet to signal.
    unsignalled: Option<u64>,
}

impl Channels {
    pub fn new(session: &Arc<Session>, border: &Arc<Border>, selector: Selector) -> Self {
        let channel = |_| Channel {
            number: FIRST_ROUND,
            round: None,
            greetings: vec![VecDeque::new(); session.ranks()],
            signals: vec![0; session.ranks()],
            unsent: 0,
        };
        let channels = (0..border.channels).map(channel).collect();
        Self {
            session: session.clone(),
            border: border.clone(),
            selector,
            schedules: HashMap::new(),
            channels,
        }
    }

    pub fn note_greeting(&mut self, channel: usize, peer: usize, greeting: Greeting) {
        self.channels[channel].greetings[peer].push_back(greeting);
    }

    pub fn note_signal(&mut self, channel: usize, peer: usize) {
        self.channels[channel].signals[peer] += 1;
    }

    pub fn note_sent(&mut self, channel: usize) {
        self.channels[channel].unsent -= 1;
    }

    /// Gives each peer that holds up a round, with the round's number and signature.
    pub fn each_wait(&self, mut each: impl FnMut(usize, u64, [u64; 2])) {
        for channel in &self.channels {
            let Some(round) = &channel.round else { continue };
            let silent =
                round.unsignalled.map_or_else(|| channel.silent(&round.phases[round.phase].0), |_| 0);
            members(round.unheard | silent).for_each(|peer| each(peer, channel.number, round.signature));
        }
    }

    /// Says whether any channel has moved.
    pub fn advance(&mut self, wire: &mut Wire) -> Result<bool> {
        let mut any = false;
        for index in 0..self.channels.len() {
            let round = match self.channels[index].round.take() {
                None => self.begin(index, wire)?.inspect(|_| any = true),
                running => running,
            };
            let Some(mut round) = round else { continue };
            any |= self.hear(index, &mut round)?;
            let channel = &mut self.channels[index];
            while round.phase < round.phases.len() && channel.step(index, &mut round, &self.border, wire)? {
                any = true;
            }
            if round.phase < round.phases.len() {
                channel.round = Some(round);
            } else {
                channel.number += 1;
            }
        }
        Ok(any)
    }

    /// Greets the neighbours, if the kernel has begun the next round.
    fn begin(&mut self, index: usize, wire: &mut Wire) -> Result<Option<Round>> {
        let (number, far) = (self.channels[index].number, self.border.far);
        let gate = |field| self.border.gate(index, field);
        if gate(offset_of!(Gate, begun)).load(Acquire) != number {
            return Ok(None);
        }
        let words = [0, 8].map(|word| gate(offset_of!(Gate, signature) + word).load(Relaxed));
        let signature = Signature::from_words(words).expect("the kernel was given a signature");
        let chosen = &self.selector.choose(&signature).expect("the rank's own selector chose a plan").staged;
        let phases = self.schedules.entry(Arc::as_ptr(&chosen.plan).addr()).or_insert_with(|| {
            let loads = chosen.plan.phases.iter().map(|phase| parcels(phase, far).collect());
            Crossings::of(&chosen.plan, far).zip(loads).collect()
        });

        let own = 1u64 << self.session.rank();
        let neighbours = phases
            .iter()
            .fold(far & (own << 1 | own >> 1), |set, (phase, _)| set | phase.waits | phase.signals);
        let greeting = Greeting {
            round: number,
            signature: words,
            scalar: gate(offset_of!(Gate, scalar)).load(Relaxed),
        };
        members(neighbours).try_for_each(|peer| wire.greet(peer, index, greeting))?;

        let geometry = chosen.geometry;
        let within = gate(offset_of!(Gate, earlier_rounds)).load(Relaxed) * geometry.chunk;
        Ok(Some(Round {
            signature: words,
            phases: phases.clone(),
            geometry,
            chunk: (
                index as u64 * geometry.span + within,
                geometry.span.saturating_sub(within).min(geometry.chunk),
            ),
            planes: (signature.dtype.accumulator_size() / signature.dtype.size()) as u64,
            unheard: neighbours,
            phase: 0,
            unsignalled: None,
        }))
    }

    /// Compares the greetings that have come, and says whether there were any.
    fn hear(&mut self, index: usize, round: &mut Round) -> Result<bool> {
        let (channel, before) = (&mut self.channels[index], round.unheard);
        for peer in members(before) {
            // Only ranks that disagree greet in other rounds, and the pair that is next to each other reports that.
            let greetings = &mut channel.greetings[peer];
            let Some(at) = greetings.iter().position(|greeting| greeting.round == channel.number) else {
                continue;
            };
            let Greeting { signature, scalar, .. } = greetings[at];
            greetings.drain(..=at);
            if signature != round.signature {
                return Err(calls_differ(&self.session, round.signature, peer, signature));
            }
            self.border.gate(index, offset_of!(Gate, scalars) + 8 * peer).store(scalar, Relaxed);
            round.unheard &= !(1 << peer);
        }
        Ok(round.unheard != before)
    }
}

impl Channel {
    /// The peers whose signal the phase still lacks.
    fn silent(&self, phase: &Crossings) -> u64 {
        rank_set::of(members(phase.waits).filter(|&peer| self.signals[peer] == 0))
    }

    /// Lets the kernel into the phase, or sends what it has left there. Says whether either could be done.
    fn step(&mut self, index: usize, round: &mut Round, border: &Border, wire: &mut Wire) -> Result<bool> {
        let (phase, _) = &round.phases[round.phase];
        let counter = self.number << PHASE_BITS | (round.phase as u64 + 1);
        let unsignalled = match round.unsignalled {
            None => {
                // A round leaves nothing to be done, so that a rank whose kernels have ended may go.
                let is_last = round.phase + 1 == round.phases.len();
                let unheard = round.unheard & if is_last { u64::MAX } else { phase.waits };
                let is_busy = self.unsent > 0 && (is_last || phase.signals != 0);
                if is_busy || unheard | self.silent(phase) != 0 {
                    return Ok(false);
                }
                members(phase.waits).for_each(|peer| self.signals[peer] -= 1);
                border.gate(index, offset_of!(Gate, ready)).store(counter, Release);
                phase.signals
            }
            Some(unsignalled) => {
                let heard = unsignalled & !round.unheard;
                if heard == 0 || border.gate(index, offset_of!(Gate, done)).load(Acquire) < counter {
                    return Ok(false);
                }
                members(heard).try_for_each(|peer| self.send(index, peer, round, border, wire))?;
                unsignalled & !heard
            }
        };
        round.unsignalled = Some(unsignalled).filter(|&peers| peers != 0);
        round.phase += usize::from(unsignalled == 0);
        Ok(true)
    }

    fn send(
        &mut self,
        index: usize,
        peer: usize,
        round: &Round,
        border: &Border,
        wire: &mut Wire,
    ) -> Result<()> {
        let (geometry, (offset, most)) = (&round.geometry, round.chunk);
        let load = |&Parcel { to, part, outbox }: &Parcel| Load {
            from: border.outbox(index) + outbox as u64 * geometry.slot,
            to: border.inbox(index) + to.index as u64 * geometry.slot,
            bytes: match geometry.length(part, offset, most) {
                // A partial result fills the last vector of each plane.
                bytes @ 1.. if to.partial => (round.planes - 1) * geometry.plane + bytes.next_multiple_of(16),
                bytes => bytes,
            },
        };
        let parcels = round.phases[round.phase].1.iter().filter(|parcel| parcel.to.rank == peer);
        let mut loads = parcels.map(load).filter(|load| load.bytes > 0);
        // A signal goes even with no data.
        let mut next = loads.next().or(Some(Load { from: 0, to: 0, bytes: 0 }));
        while let Some(load) = next {
            next = loads.next();
            wire.deliver(peer, index, load, next.is_none())?;
            self.unsent += 1;
        }
        Ok(())
    }
}
