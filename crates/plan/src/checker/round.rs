//! Runs one round of all ranks' plans, in lockstep.

use std::collections::BTreeMap;

use super::{
    Finding, FlawKind,
    memory::{Memory, check_past},
    precedence::{Moment, Precedence},
    script::{Act, Script, Spot},
    value::{Sums, Value},
};
use crate::{Collective, Place};

/// By rank: the accesses of earlier calls to its area. Plans cut an area differently, so any slot of one call may
/// overlap any slot of another.
pub(super) type Area = Vec<Vec<Moment>>;

pub(super) struct Round<'a, 'b> {
    script: &'a Script,
    order: &'b mut Precedence<'a>,
    area: &'b mut Area,
    memory: Memory,
    sums: Sums,
    values: Vec<Value>,
}

fn own(place: Place, rank: usize, index: usize) -> Spot {
    Spot { place, rank: rank as u16, index: index as u32, sender: rank as u16, partial: false }
}

impl<'a, 'b> Round<'a, 'b> {
    pub fn new(
        script: &'a Script,
        in_place: &[bool],
        order: &'b mut Precedence<'a>,
        area: &'b mut Area,
    ) -> Self {
        order.begin_call(script);
        Self {
            script,
            order,
            area,
            memory: Memory::new(script, in_place),
            sums: Sums::default(),
            values: Vec::new(),
        }
    }

    /// A finding is about the rank that the order is at.
    pub fn run(&mut self) -> Result<(), Finding> {
        let phases = self.script.phases();
        self.on_each_rank(self.order.start(), Self::fill_input)?;
        for phase in 0..phases {
            self.on_each_rank(self.order.time_of(phase), |round, rank| round.run_phase(rank, phase))?;
            self.reduce_in_network(phase)?;
        }
        self.on_each_rank(self.order.time_of(phases), Self::use_buffers)
    }

    /// Adds this round's accesses to the area's.
    pub fn leave_area(&mut self) {
        for (rank, uses) in self.area.iter_mut().enumerate() {
            uses.extend(self.memory.last_uses_of_slots(rank, self.script.outline.slots));
            uses.sort_unstable_by_key(|moment| (moment.rank, u32::MAX - moment.time));
            uses.dedup_by_key(|moment| moment.rank);
        }
    }

    fn on_each_rank(
        &mut self,
        time: u32,
        mut action: impl FnMut(&mut Self, usize) -> Result<(), Finding>,
    ) -> Result<(), Finding> {
        (0..self.script.shape.ranks).try_for_each(|rank| {
            self.order.go_to(rank, time);
            action(self, rank)
        })
    }

    fn fill_input(&mut self, rank: usize) -> Result<(), Finding> {
        (0..self.script.length(Place::Input, rank)).try_for_each(|part| {
            let value = Value::Input { rank: rank as u16, part: part as u32 };
            self.memory.write(own(Place::Input, rank, part), Some(value), self.order)
        })
    }

    fn run_phase(&mut self, rank: usize, phase: usize) -> Result<(), Finding> {
        let (script, turn) = (self.script, self.script.turn(rank, phase));
        let has_rank = |peers: &[u16]| peers.binary_search(&(rank as u16)).is_ok();
        for &peer in turn.waits {
            if phase == 0 || !has_rank(script.turn(peer.into(), phase - 1).signals) {
                return Err((FlawKind::Deadlock, format!("phase {phase} waits for rank {peer} in vain")));
            }
        }
        // A message that nobody takes would be taken for the next one.
        for &peer in turn.signals.iter().filter(|_| script.crosses_network()) {
            if phase + 1 == script.phases() || !has_rank(script.turn(peer.into(), phase + 1).waits) {
                return Err((FlawKind::Unheard, format!("rank {peer} does not wait for phase {phase}")));
            }
        }
        let mut spots = turn.spots;
        for act in turn.acts {
            let (sources, destinations);
            (sources, spots) = spots.split_at(act.sources as usize);
            (destinations, spots) = spots.split_at(act.destinations as usize);
            self.run_step(act, sources, destinations, turn.waits)?;
        }
        Ok(())
    }

    fn run_step(
        &mut self,
        act: &Act,
        sources: &[Spot],
        destinations: &[Spot],
        waits: &[u16],
    ) -> Result<(), Finding> {
        let now = self.order.now;
        self.values.clear();
        for &source in sources {
            let value = self.memory.read(source, self.order)?;
            // Executors compare signatures with the ranks that a phase waits for.
            let is_heard =
                u32::from(source.sender) == now.rank || waits.binary_search(&source.sender).is_ok();
            if source.place == Place::Slot && !is_heard {
                return Err((FlawKind::EarlyRead, format!("{source:?} is read with no wait for its sender")));
            }
            self.sums.check_use(
                value,
                source,
                act.reduces,
                self.script.outline.splits().then_some(act.part),
            )?;
            self.values.push(value);
        }
        let sum = act.reduces.then(|| self.sums.reduce(&self.values));
        for &destination in destinations {
            let value = match sum {
                Some(sum) if destination.partial => Value::Partial(sum),
                Some(sum) => Value::Finished(sum),
                // Executors skip a copy onto itself.
                None if self.memory.cell(destination) == self.memory.cell(sources[0]) => continue,
                None => self.values[0],
            };
            if destination.place == Place::Slot {
                check_past(
                    destination,
                    self.area[usize::from(destination.rank)].iter().copied(),
                    self.order,
                )?;
            }
            self.memory.write(destination, Some(value), self.order)?;
        }
        sources.iter().for_each(|&source| self.memory.note_read(source, now));
        Ok(())
    }

    fn reduce_in_network(&mut self, phase: usize) -> Result<(), Finding> {
        let (topology, time) = (&self.script.topology, self.order.time_of(phase) + 1);
        let mut by_part = BTreeMap::<_, Vec<_>>::new();
        for &(_, rank, reduction) in self.script.network_reductions.iter().filter(|(at, ..)| *at == phase) {
            by_part
                .entry(reduction.part)
                .or_default()
                .push(Spot { partial: true, ..own(Place::Slot, rank, reduction.slot) });
        }
        for (part, slots) in by_part {
            let mut is_in = vec![false; topology.machines()];
            self.values.clear();
            for &slot in &slots {
                self.order.go_to(slot.rank.into(), time);
                if std::mem::replace(&mut is_in[topology.machine_of(slot.rank.into())], true) {
                    return Err((
                        FlawKind::DoubleContribution,
                        format!("its machine gives the network part {part} twice"),
                    ));
                }
                let value = self.memory.read(slot, self.order)?;
                self.sums.check_use(value, slot, true, Some(part as u32))?;
                self.values.push(value);
            }
            if let Some(machine) = is_in.iter().position(|&is_in| !is_in) {
                return Err((
                    FlawKind::Deadlock,
                    format!("the network waits for part {part} of machine {machine} in vain"),
                ));
            }
            let sum = Value::Partial(self.sums.reduce(&self.values));
            for slot in slots {
                self.order.go_to(slot.rank.into(), time);
                self.memory.write(slot, Some(sum), self.order)?;
            }
        }
        Ok(())
    }

    /// The caller looks at its output, and then overwrites both buffers.
    fn use_buffers(&mut self, rank: usize) -> Result<(), Finding> {
        let script = self.script;
        if script.shape.collective == Collective::Barrier {
            let time = self.order.start();
            let is_late = |&peer: &usize| !self.order.is_past(Moment { rank: peer as u32, time });
            if let Some(peer) = (0..script.shape.ranks).find(is_late) {
                return Err((
                    FlawKind::LostContribution,
                    format!("it may leave before rank {peer} has come"),
                ));
            }
        }
        let all = |place| (0..script.length(place, rank)).map(move |part| own(place, rank, part));
        let is_canonical = script.is_canonical();
        all(Place::Output).try_for_each(|output| self.check_output(output, is_canonical))?;
        all(Place::Input)
            .chain(all(Place::Output))
            .try_for_each(|spot| self.memory.write(spot, None, self.order))
    }

    fn check_output(&mut self, output: Spot, is_canonical: bool) -> Result<(), Finding> {
        let shape = self.script.shape;
        if !self.memory.is_written(output) {
            return Err((FlawKind::LostContribution, format!("nothing writes {output:?}")));
        }
        let found = self.memory.read(output, self.order)?;
        let part = if self.script.outline.splits() {
            output.index
        } else {
            shape.part_for(output.rank.into()) as u32
        };
        if shape.collective.reduces() {
            return self.sums.check_reduction(found, shape.ranks, part, is_canonical);
        }
        let sender = if shape.collective.only_root_sends() { shape.root as u16 } else { output.index as u16 };
        let expected = Value::Input { rank: sender, part };
        if found == expected {
            return Ok(());
        }
        let [found, expected] = [found, expected].map(|value| self.sums.show(value));
        Err((FlawKind::LostContribution, format!("an output holds {found} in place of {expected}")))
    }
}
