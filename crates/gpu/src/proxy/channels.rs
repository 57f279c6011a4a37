//! Takes each channel's rounds across the network, phase by phase, in turns with its kernel.
//!
//! A rank sends headers only to its *neighbours*: those that its plan names, and the ranks before and after it. If any two ranks
//! disagree on a call then two that follow each other do, whatever plans they have picked. Nothing is written to a
//! peer before its header has shown that it is in the same round of the same call.

use std::collections::{HashMap, VecDeque};
use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use unisono_bootstrap::{Result, Session};
use unisono_plan::program::{Message, Program, messages};
use unisono_plan::{Geometry, Selector, Signature};

use super::buffers::ProxyBuffers;
use super::wire::{Header, Load, Wire};
use crate::failure::calls_differ;
use crate::layout::{Doorbell, PHASE_BITS};
use crate::topology::rank_set::{self, members};

/// What crosses in each phase of a plan.
type Schedule = Arc<[(Crossings, Vec<Message>)]>;

/// The far peers that a phase waits for, and those that it signals.
struct Crossings {
    waits: u64,
    signals: u64,
}

pub struct Channels {
    session: Arc<Session>,
    buffers: Arc<ProxyBuffers>,
    selector: Selector,
    /// By the address of the plan, which the selector keeps.
    schedules: HashMap<usize, Schedule>,
    channels: Vec<Channel>,
}

struct Channel {
    /// That of the round in progress, or else of the next.
    number: u64,
    round: Option<Round>,
    /// By peer: its headers that have not been checked, and its signals that no phase has used.
    headers: Vec<VecDeque<Header>>,
    signals: Vec<u32>,
    /// The writes that still read the outbox.
    unsent: usize,
}

/// Sets of ranks are bits.
struct Round {
    signature: [u64; 2],
    phases: Schedule,
    program: Arc<Program>,
    geometry: Geometry,
    /// Where the round's chunk begins in each part, and its greatest length.
    chunk: (u64, u64),
    /// How many times larger than its elements a partial result is.
    widening: u64,
    unchecked: u64,
    phase: usize,
    /// Once the kernel has been let into the phase: the peers that it has yet to signal.
    unsignalled: Option<u64>,
}

impl Channels {
    pub fn new(session: &Arc<Session>, buffers: &Arc<ProxyBuffers>, selector: Selector) -> Self {
        let channel = |_| Channel {
            number: 0,
            round: None,
            headers: vec![VecDeque::new(); session.ranks()],
            signals: vec![0; session.ranks()],
            unsent: 0,
        };
        let channels = (0..buffers.channels).map(channel).collect();
        Self {
            session: session.clone(),
            buffers: buffers.clone(),
            selector,
            schedules: HashMap::new(),
            channels,
        }
    }

    pub fn note_header(&mut self, channel: usize, peer: usize, header: Header) {
        self.channels[channel].headers[peer].push_back(header);
    }

    pub fn note_signal(&mut self, channel: usize, peer: usize) {
        self.channels[channel].signals[peer] += 1;
    }

    pub fn note_sent(&mut self, channel: usize) {
        self.channels[channel].unsent -= 1;
    }

    /// Gives each peer that holds up a round, with the round's signature.
    pub fn each_wait(&self, mut each: impl FnMut(usize, [u64; 2])) {
        for channel in &self.channels {
            let Some(round) = &channel.round else { continue };
            let silent =
                round.unsignalled.map_or_else(|| channel.silent(&round.phases[round.phase].0), |_| 0);
            members(round.unchecked | silent).for_each(|peer| each(peer, round.signature));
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
            any |= self.check_headers(index, &mut round)?;
            let channel = &mut self.channels[index];
            while round.phase < round.phases.len() && channel.step(index, &mut round, &self.buffers, wire)? {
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

    /// Sends the neighbours a header, if the kernel has begun the next round.
    fn begin(&mut self, index: usize, wire: &mut Wire) -> Result<Option<Round>> {
        let (number, far) = (self.channels[index].number, self.buffers.far);
        let doorbell = |field| self.buffers.doorbell(index, field);
        if doorbell(offset_of!(Doorbell, begun)).load(Acquire) != number + 1 {
            return Ok(None);
        }
        let words = [0, 8].map(|word| doorbell(offset_of!(Doorbell, signature) + word).load(Relaxed));
        let signature = Signature::from_words(words).expect("the kernel was given a signature");
        let chosen = &self.selector.choose(&signature).expect("the rank's own selector chose a plan").staged;
        let phases = self.schedules.entry(Arc::as_ptr(&chosen.plan).addr()).or_insert_with(|| {
            let among = |ranks: &[usize]| far & rank_set::of(ranks.iter().copied());
            let schedule = chosen.plan.phases.iter().map(|phase| {
                let crossings = Crossings { waits: among(&phase.waits), signals: among(&phase.signals) };
                (crossings, messages(phase, |rank| far >> rank & 1 == 1).collect())
            });
            schedule.collect()
        });

        let own = 1u64 << self.session.rank();
        let neighbours = phases
            .iter()
            .fold(far & (own << 1 | own >> 1), |set, (phase, _)| set | phase.waits | phase.signals);
        let header = Header {
            round: number,
            signature: words,
            scalar: doorbell(offset_of!(Doorbell, scalar)).load(Relaxed),
        };
        members(neighbours).try_for_each(|peer| wire.send_header(peer, index, header))?;

        let [offset, length] = [offset_of!(Doorbell, offset), offset_of!(Doorbell, length)]
            .map(|field| doorbell(field).load(Relaxed));
        Ok(Some(Round {
            signature: words,
            phases: phases.clone(),
            program: chosen.program.clone(),
            geometry: chosen.geometry,
            chunk: (offset, length),
            widening: (signature.dtype.accumulator_size() / signature.dtype.size()) as u64,
            unchecked: neighbours,
            phase: 0,
            unsignalled: None,
        }))
    }

    /// Compares the headers that have come, and says whether there were any.
    fn check_headers(&mut self, index: usize, round: &mut Round) -> Result<bool> {
        let (channel, before) = (&mut self.channels[index], round.unchecked);
        for peer in members(before) {
            // Only ranks that disagree send headers in other rounds, and the pair that is next to each other reports that.
            let headers = &mut channel.headers[peer];
            let Some(at) = headers.iter().position(|header| header.round == channel.number) else {
                continue;
            };
            let Header { signature, scalar, .. } = headers[at];
            headers.drain(..=at);
            if signature != round.signature {
                return Err(calls_differ(&self.session, round.signature, peer, signature));
            }
            if let Some(place) = round.program.ranks.iter().position(|&rank| rank == peer) {
                self.buffers
                    .doorbell(index, offset_of!(Doorbell, scalars) + 8 * place)
                    .store(scalar, Relaxed);
            }
            round.unchecked &= !(1 << peer);
        }
        Ok(round.unchecked != before)
    }
}

impl Channel {
    /// The peers whose signal the phase still lacks.
    fn silent(&self, phase: &Crossings) -> u64 {
        rank_set::of(members(phase.waits).filter(|&peer| self.signals[peer] == 0))
    }

    /// Lets the kernel into the phase, or sends what it has left there. Says whether either could be done.
    fn step(
        &mut self,
        index: usize,
        round: &mut Round,
        buffers: &ProxyBuffers,
        wire: &mut Wire,
    ) -> Result<bool> {
        let (phase, _) = &round.phases[round.phase];
        let counter = self.number << PHASE_BITS | (round.phase as u64 + 1);
        let unsignalled = match round.unsignalled {
            None => {
                // A round leaves nothing to be done, so that a rank whose kernels have ended may go.
                let is_last = round.phase + 1 == round.phases.len();
                let unchecked = round.unchecked & if is_last { u64::MAX } else { phase.waits };
                let is_busy = self.unsent > 0 && (is_last || phase.signals != 0);
                if is_busy || unchecked | self.silent(phase) != 0 {
                    return Ok(false);
                }
                members(phase.waits).for_each(|peer| self.signals[peer] -= 1);
                buffers.doorbell(index, offset_of!(Doorbell, ready)).store(counter, Release);
                phase.signals
            }
            Some(unsignalled) => {
                let checked = unsignalled & !round.unchecked;
                if checked == 0 || buffers.doorbell(index, offset_of!(Doorbell, done)).load(Acquire) < counter
                {
                    return Ok(false);
                }
                members(checked).try_for_each(|peer| self.send(index, peer, round, buffers, wire))?;
                unsignalled & !checked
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
        buffers: &ProxyBuffers,
        wire: &mut Wire,
    ) -> Result<()> {
        let (geometry, (offset, most)) = (&round.geometry, round.chunk);
        let load = |&Message { to, part, outbox }: &Message| Load {
            from: buffers.outbox(index) + outbox as u64 * geometry.slot,
            to: buffers.inbox(index) + to.index as u64 * geometry.slot,
            bytes: geometry.length(part, offset, most) * if to.partial { round.widening } else { 1 },
        };
        let messages = round.phases[round.phase].1.iter().filter(|message| message.to.rank == peer);
        let mut loads = messages.map(load).filter(|load| load.bytes > 0);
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
