//! Puts collectives that run on channels together into a launch.

use std::sync::Arc;

use bytemuck::Zeroable;
use unisono_bootstrap::Result;
use unisono_numeric::{DType, Op};
use unisono_plan::{Call, Choice, Chosen, Protocol, program};

use super::{Target, arithmetic, words::append};
use crate::{
    layout::{
        COLLECTIVE_WORDS, Collectives, Item, MOST_CALLS, MOST_TEAMS, Operand, Phase, Program, Space, Step,
    },
    memory::View,
    topology::rank_set,
};

#[derive(Default)]
pub struct CollectiveLaunch {
    words: Vec<u64>,
    items: Vec<Item>,
    /// What `words` holds for its items to share, and where.
    programs: Vec<(Arc<program::Program>, u16)>,
    views: Vec<(View, u16)>,
    arithmetics: Vec<((DType, Op), u16)>,
    /// How many phases a round of the last item's staged program runs.
    phases: usize,
}

/// Where a thing is in the words, to which `write` adds it if it is new.
fn share<K: Clone>(
    known: &mut Vec<(K, u16)>,
    key: &K,
    is_same: impl Fn(&K, &K) -> bool,
    write: impl FnOnce() -> usize,
) -> u16 {
    known.iter().find(|(other, _)| is_same(other, key)).map(|&(_, at)| at).unwrap_or_else(|| {
        known.push((key.clone(), write() as u16));
        known[known.len() - 1].1
    })
}

impl CollectiveLaunch {
    pub fn len(&self) -> usize {
        self.items.len()
    }

    /// `views` says how peers reach the input and the output, if they can.
    pub fn add(
        &mut self,
        target: &mut Target,
        call: &Call,
        choice: &Choice,
        views: Option<[View; 2]>,
    ) -> Result<()> {
        let before = self.words.len();
        let item = self.item(target, call, choice, views.as_ref());
        let words = self.words.len() + (self.len() + 1) * size_of::<Item>() / 8;
        // Another launch is quicker than reading the work from host memory.
        if self.len() > 0 && (words > COLLECTIVE_WORDS as usize || self.len() == MOST_CALLS as usize) {
            self.words.truncate(before);
            self.launch(target)?;
            return self.add(target, call, choice, views);
        }
        self.items.push(item);
        self.phases = choice.staged.program.length();
        if target.launcher.placement.sliced { self.launch(target) } else { Ok(()) }
    }

    fn item(&mut self, target: &Target, call: &Call, choice: &Choice, views: Option<&[View; 2]>) -> Item {
        let (signature, launcher) = (&call.signature, &*target.launcher);
        let (dtype, op, ranks) = (signature.dtype, signature.op, launcher.placement.ranks.len());
        if self.words.is_empty() {
            self.words.extend(&launcher.links.arenas);
        }
        let staged = self.program(&choice.staged);
        let mut direct = choice
            .direct
            .as_ref()
            .filter(|_| views.is_some())
            .map_or(Program::zeroed(), |direct| self.program(direct));
        direct.channels = choice.direct.as_ref().map_or(0, |direct| direct.geometry.channels as u16);
        let words = &mut self.words;
        let arithmetic = share(&mut self.arithmetics, &(dtype, op), PartialEq::eq, || {
            append(
                words,
                [dtype, arithmetic::accumulator(dtype)].map(|dtype| arithmetic::of(dtype, op, ranks)),
            )
        });
        let mut view =
            |view: &View| share(&mut self.views, view, Arc::ptr_eq, || append(words, view.iter().copied()));
        Item {
            signature: signature.to_words(),
            input: call.input,
            output: call.output,
            output_bytes: call.output_bytes,
            scalar: call.scalar,
            staged,
            direct,
            views: views.map_or([0; 2], |[input, output]| [view(input), view(output)]),
            arithmetic,
            channels: staged.channels.max(direct.channels),
            reduces: (ranks > 1 || op == Op::PreMulSum).into(),
            scalar_is_address: call.scalar_is_address.into(),
            streams: target.streams(call.input_bytes.max(call.output_bytes)).into(),
            variant: choice.staged.program.variant.code(),
            widens: (arithmetic::accumulator(dtype) != dtype).into(),
            padding: [0; 3],
        }
    }

    fn program(&mut self, Chosen { program, geometry, .. }: &Chosen) -> Program {
        Program {
            total: geometry.total,
            stride: geometry.stride,
            span: geometry.span,
            chunk: geometry.chunk as u32,
            rounds: geometry.rounds() as u32,
            slot_bytes: geometry.slot as u32,
            phases: share(&mut self.programs, program, Arc::ptr_eq, || {
                append_phases(&mut self.words, program)
            }),
            channels: geometry.channels as u16,
            parts: program.parts as u16,
            places: program.ranks.len() as u16,
            has_lines: (program.variant.protocol == Protocol::LL128).into(),
            hears_all: program.phases.iter().any(|phase| phase.waits.len() + 1 == program.near).into(),
        }
    }

    /// Launches what has been added, if anything.
    pub fn launch(&mut self, target: &mut Target) -> Result<()> {
        if self.items.is_empty() {
            return Ok(());
        }
        let outcome = self.launch_items(target);
        self.words.clear();
        self.items.clear();
        self.programs.clear();
        self.views.clear();
        self.arithmetics.clear();
        outcome
    }

    fn launch_items(&mut self, target: &mut Target) -> Result<()> {
        let items = append(&mut self.words, self.items.iter().copied());
        let slices: u32 = self.items.iter().map(|item| u32::from(item.channels)).sum();
        let (launcher, arena) = (&*target.launcher, &target.launcher.arena);
        let (channels, kernel) = (launcher.placement.channels, launcher.collective_kernel);
        // Where a rank knows that its staged program will run, the other one's slices need no team.
        let busy = match self.items[..] {
            [Item { views: [0, _], staged, .. }] => staged.channels.into(),
            _ => slices,
        };
        let [doorbells, inbox, outbox] =
            launcher.proxy.as_ref().map_or([0; 3], |proxy| proxy.for_collectives());
        let mut work = Collectives {
            context: target.context(self.len(), slices % channels),
            doorbells,
            inbox,
            outbox,
            channels,
            counters: arena.counters,
            failures: arena.failures,
            areas: arena.areas,
            area_bytes: arena.area_bytes,
            word_count: self.words.len() as u32,
            items: items as u16,
            item_count: self.len() as u16,
            slices: busy as u16,
            ..Collectives::zeroed()
        };
        let (wave, threads) = (launcher.gpu.info().wave, launcher.placement.team_threads);
        // Any two half blocks must fit on a multiprocessor, whose quarters each have their own registers. So a half block
        // cannot add control waves. It is one team, with one in the place of a mover.
        let (blocks, teams, team_threads) =
            match (target.room.teams, target.grid(busy.min(channels), u64::MAX)) {
                (MOST_TEAMS, (blocks, teams)) => (blocks, teams, threads + wave),
                (half, (blocks, _)) => (blocks, 1, half * threads),
            };
        (work.teams, work.team_waves) = ((blocks * teams) as u16, (team_threads / wave) as u8);
        let grid = (blocks, teams * team_threads);
        let queued = target.pass(&self.words, &mut work.words, grid.0)?;
        (work.queue, work.acknowledgements) = (queued.words, queued.acknowledgements);
        let Some(flags) = &target.launcher.signals.flags else { return target.launch(kernel, grid, &work) };

        // Each phase is a launch that need not wait, with the stream's waits between. Only the last moves the counters.
        let (rounds, phases) = (self.items[0].staged.rounds, self.phases as u32);
        let (last, mut early) = (work, Collectives { acknowledgements: 0, ..work });
        (early.context.calls, early.context.advance) = (0, 0);
        for (round, phase) in (0..rounds).flat_map(|round| (0..phases).map(move |phase| (round, phase))) {
            let is_last = (round + 1, phase + 1) == (rounds, phases);
            if phase > 0 {
                flags.meet(&target.launcher.gpu, target.stream, is_last && !target.is_captured())?;
            }
            let work = if is_last { last } else { early };
            target.launch(
                kernel,
                grid,
                &Collectives { only_round: round, only_phase: phase as u16, is_sliced: 1, ..work },
            )?;
        }
        Ok(())
    }
}

fn append_phases(words: &mut Vec<u64>, program: &program::Program) -> usize {
    let start = words.len();
    for (number, phase) in program.phases.iter().enumerate() {
        let operands = || phase.steps.iter().flat_map(program::Step::operands);
        let head = Phase {
            waits: rank_set::of(phase.waits.iter().copied()),
            signals: rank_set::of(phase.signals.iter().copied()),
            repeats: phase.repeats as u16,
            steps: phase.steps.len() as u8,
            operands: operands().count() as u8,
            publishes: phase.publishes.into(),
            awaits_proxy: phase.awaits_network.into(),
            rings_proxy: phase.feeds_network.into(),
            is_last: (number + 1 == program.phases.len()).into(),
        };
        append(words, [head]);
        let steps = phase.steps.iter().scan(0, |next, step| {
            Some(Step {
                first_operand: std::mem::replace(next, *next + step.operands().count() as u8),
                sources: step.sources.len() as u8,
                destinations: step.destinations.len() as u8,
                part: step.part.first as u8,
                advance: step.part.advance as u8,
                reduces: step.reduces.into(),
                has_partials: step.operands().any(|operand| operand.is_partial).into(),
                multicasts: step.multicasts.into(),
            })
        });
        append(words, steps);
        append(words, operands().map(operand));
    }
    start
}

fn operand(operand: &program::Operand) -> Operand {
    let space = match operand.space {
        program::Space::Input => Space::Input,
        program::Space::Output => Space::Output,
        program::Space::Slot => Space::Slot,
        program::Space::Inbox => Space::Inbox,
        program::Space::Outbox => Space::Outbox,
    };
    Operand {
        space: space as u8,
        place: operand.place as u8,
        index: operand.index.first as u8,
        advance: operand.index.advance as u8,
        is_partial: operand.is_partial.into(),
        sender: operand.sender as u8,
        padding: [0; 2],
    }
}

#[cfg(test)]
mod tests {
    use unisono_plan::{Collective, Route, Shape, Topology, Variant};

    use super::*;
    use crate::layout::{MOST_OPERANDS, MOST_PLACES, OUTBOX_AREAS, WORK_WORDS};

    #[test]
    fn every_program_fits_the_kernels_fields_its_shared_memory_and_the_outbox() {
        let variants = Variant::all()
            .filter(|variant| (variant.protocol, variant.route) == (Protocol::Simple, Route::Push));
        let on_one = [2, 3, 5, 9, 17, 33, 63, MOST_PLACES as usize].map(Topology::one_machine);
        let on_several = [&[1, 1][..], &[1; 7], &[3, 1, 5], &[8; 8], &[2; 31]]
            .map(|sizes| Topology::of_sizes(sizes.iter().copied()));
        for topology in on_one.into_iter().chain(on_several) {
            let ranks = topology.ranks();
            for (variant, &collective) in
                variants.clone().flat_map(|v| Collective::ALL.iter().map(move |c| (v, c)))
            {
                let shape = Shape { collective, ranks, root: 0 };
                for (rank, plan) in
                    (0..ranks).map_while(|rank| variant.plan(shape, &topology, rank)).enumerate()
                {
                    let program = program::Program::lower(&plan, shape, &topology, rank);
                    let case = format!("{variant}, {shape:?}, {topology:?}");
                    assert!(plan.slots.max(program.parts) <= 1 << u8::BITS, "{case}");
                    for phase in &program.phases {
                        let operands = || phase.steps.iter().flat_map(program::Step::operands);
                        let mut outbox = operands().filter(|operand| operand.space == program::Space::Outbox);
                        assert!(operands().count() <= MOST_OPERANDS as usize, "{case}");
                        assert!(
                            outbox.all(|slot| slot.index.first < OUTBOX_AREAS as usize * plan.slots),
                            "{case}"
                        );
                    }
                    let mut words = Vec::new();
                    append_phases(&mut words, &program);
                    // The rest is for the arenas, the views, the item and a direct program.
                    assert!(words.len() + 8 * ranks + 64 <= WORK_WORDS as usize, "{case}");
                }
            }
        }
    }
}
