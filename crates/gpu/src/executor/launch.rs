//! Turns groups of calls into launches.

use std::time::Instant;

use bytemuck::Zeroable;
use unisono_plan::{Call, Transfer};
use unisono_transport::{Error, ErrorKind, Result};

use super::Executor;
use crate::{
    direct,
    driver::{Capture, Launch, Stream},
    layout::{BY_ADDRESS, BY_VIEWS, INLINE_WORDS, UNREACHABLE, Work},
    packets,
    slicing::{BURST_GAP, Flags},
};

impl Executor {
    /// Queues the collectives in order and then the transfers, on the first stream, which waits for the
    /// others and holds them. It does not depend on any peer to return.
    ///
    /// # Safety
    /// The buffers must be within this GPU's reach, and stay valid until the work has run.
    pub unsafe fn enqueue(
        &mut self,
        streams: &[Stream],
        calls: &[Call],
        transfers: &[Transfer],
    ) -> Result<()> {
        let is_burst = self.returned.is_some_and(|returned| returned.elapsed() < BURST_GAP);
        self.monitor.check()?;
        if calls.is_empty() && transfers.is_empty() {
            return Ok(());
        }
        self.proxy.iter().for_each(|(proxy, _)| proxy.wake());
        let default = [Stream::default()];
        let streams = if streams.is_empty() { &default } else { streams };
        let _entered = self.gpu.enter()?;
        let capture = self.ordering.capture(streams)?;
        let mut launch = || {
            self.ordering.before(streams, capture.as_ref())?;
            self.launch(streams[0], capture.as_ref(), calls, transfers)?;
            self.ordering.after(streams, capture.as_ref())?;
            // A transfer's peer is often late on purpose, and one thread may drive several ranks of a process.
            let may_linger = capture.is_none() && transfers.is_empty() && !self.placement.shares_context;
            let flags = self.memory.signals.flags.as_ref().filter(|_| may_linger && !is_burst);
            flags.map_or(Ok(()), |flags| flags.linger(&self.gpu, streams[0]))
        };
        let outcome = launch().inspect_err(|cause| self.session.alarm().raise(cause.clone()));
        self.returned = self.placement.sliced.then(Instant::now);
        outcome
    }

    fn launch(
        &mut self,
        stream: Stream,
        capture: Option<&Capture>,
        calls: &[Call],
        transfers: &[Transfer],
    ) -> Result<()> {
        // The short cuts serve a single call.
        let is_alone = calls.len() == 1 && transfers.is_empty() && self.all_spin_together();
        let threads = self.placement.block_threads;
        if is_alone && self.launch_packets(stream, &calls[0])? {
            return Ok(());
        }
        self.begin_work();
        for call in calls {
            if !self.encoder.has_room() {
                self.launch_work(stream, capture, &[])?;
            }
            let choice = self.selector.choose(&call.signature).ok_or_else(|| unserved(call))?;
            let direct = choice.direct_for(call.in_place);
            let reach = match direct {
                None => UNREACHABLE,
                Some(_) if self.context.ranks == 1 => BY_ADDRESS,
                Some(_) => self.windows.reach(call, self.session.ranks()),
            };
            self.encoder.add_call(call, choice, reach, &self.windows.views);
            if let Some(chosen) = direct.filter(|_| is_alone && reach != UNREACHABLE) {
                let views = (reach == BY_VIEWS).then_some(&self.windows.views[..]);
                let block = direct::Block { threads, wave: self.gpu.info().wave };
                self.encoder.direct =
                    direct::lower(call, chosen, self.session.rank(), &self.memory.links.arenas, views, block);
            }
            if self.placement.sliced {
                self.launch_work(stream, capture, &[])?;
            }
        }
        self.launch_work(stream, capture, transfers)
    }

    /// Whether kernels hear from every peer's kernel directly.
    fn all_spin_together(&self) -> bool {
        !self.placement.sliced && self.placement.far == 0
    }

    /// Gives false if the call needs the interpreter.
    fn launch_packets(&mut self, stream: Stream, call: &Call) -> Result<bool> {
        let choice = self.selector.choose(&call.signature).ok_or_else(|| unserved(call))?;
        let (geometry, wave) = (choice.staged.geometry, self.gpu.info().wave);
        let lowered = packets::lower(call, choice, &self.context, &self.memory.links.arenas);
        let Some(lowered) = lowered.filter(|_| geometry.channels <= self.residency.blocks()) else {
            return Ok(false);
        };
        let lanes = (geometry.span.min(geometry.stride).div_ceil(8) as u32).next_multiple_of(wave);
        let threads = (lanes + wave).min(self.placement.block_threads);
        let kernel = self.kernels.packets(self.session.ranks(), lowered.sums, lowered.whole);
        let launch = Launch { blocks: geometry.channels, threads, overlap: true };
        // SAFETY: these are the kernel's arguments. The caller vouches for the buffers, and `drop` waits.
        unsafe { self.gpu.launch(kernel, stream, launch, &lowered.args) }.map(|()| true)
    }

    fn begin_work(&mut self) {
        self.encoder.begin(&self.memory.links.arenas, self.placement.block_threads / self.gpu.info().wave);
    }

    /// Launches what the encoder holds, with the transfers, and leaves it ready for more.
    fn launch_work(
        &mut self,
        stream: Stream,
        capture: Option<&Capture>,
        transfers: &[Transfer],
    ) -> Result<()> {
        if self.encoder.items.is_empty() && transfers.is_empty() {
            return Ok(());
        }
        let (encoder, arena) = (&mut self.encoder, &self.arena);
        let items = encoder.close_items();
        let (links, slots) = encoder.add_transfers(transfers, arena);
        let mut work = Work {
            context: self.context,
            word_count: encoder.words.len() as u32,
            items,
            item_count: encoder.items.len() as u32,
            links,
            pipes_in_use: encoder.links.iter().map(|link| u32::from(link.pipes)).sum(),
            pipes: arena.pipes,
            pipe_controls: arena.pipe_controls,
            pipe_slots: arena.pipe_slots,
            pipe_slot_bytes: arena.pipe_slot_bytes,
            border: self.memory.border.as_ref().map_or(Zeroable::zeroed(), |border| border.addresses()),
            ..Work::zeroed()
        };
        let wanted = encoder.items.iter().map(|item| item.channels.into()).fold(work.pipes_in_use, u32::max);
        let blocks = wanted.min(self.placement.channels).min(self.residency.blocks());

        if let Some(direct) = encoder.direct.filter(|_| blocks == wanted && work.word_count <= INLINE_WORDS) {
            work.direct = direct;
        }

        let mut acknowledgements = 0;
        if work.word_count <= INLINE_WORDS {
            work.words[..encoder.words.len()].copy_from_slice(&encoder.words);
        } else {
            let slot = self.queue.fill(&self.gpu, &encoder.words, blocks)?;
            work.queue = slot.words();
            match capture {
                Some(capture) => self.gpu.keep_alive(capture, Box::new(slot))?,
                None => {
                    acknowledgements = slot.acknowledgements();
                    self.queue.await_acknowledgement(slot);
                }
            }
        }
        let shape =
            Launch { blocks, threads: self.placement.block_threads, overlap: self.all_spin_together() };
        let kernel = self.memory.switch.as_ref().map_or(self.kernels.work, |switch| switch.work);
        let launch = |work: &mut Work, is_last: bool| {
            work.acknowledgements = if is_last { acknowledgements } else { 0 };
            // SAFETY: these are the kernel's arguments. The caller vouches for the buffers, and `drop` waits.
            unsafe { self.gpu.launch(kernel, stream, shape, work) }
        };
        match &self.memory.signals.flags {
            None => launch(&mut work, true)?,
            Some(flags) => self.launch_in_slices(stream, flags, &mut work, slots, launch)?,
        }
        self.begin_work();
        Ok(())
    }

    /// Cuts one collective, or a group's transfers, into launches that need not wait, with the waits between.
    fn launch_in_slices(
        &self,
        stream: Stream,
        flags: &Flags,
        work: &mut Work,
        slots: u64,
        launch: impl Fn(&mut Work, bool) -> Result<()>,
    ) -> Result<()> {
        (work.sliced, work.bells) = (1, flags.bells());
        if let [item] = &self.encoder.items[..] {
            let (rounds, phases) = (item.staged.rounds, u32::from(item.staged.phase_count));
            for (round, phase) in (0..rounds).flat_map(|round| (0..phases).map(move |phase| (round, phase))) {
                if phase > 0 {
                    self.gpu.memory_operations(stream, &flags.meeting)?;
                }
                (work.only_round, work.only_phase) = (round, phase);
                launch(work, (round + 1, phase + 1) == (rounds, phases))?;
            }
            return Ok(());
        }
        // Each launch moves whatever is ready, and a peer rings when more is. That is nearly always a slot
        // on every pipe of a link; should the launches run out anyway, the last one waits for the rest.
        for number in 0..=slots {
            self.gpu.memory_operations(stream, &flags.await_bell[usize::from(number == 0)..])?;
            (work.resumes, work.may_leave) = ((number > 0).into(), (number < slots).into());
            launch(work, number == slots)?;
        }
        Ok(())
    }
}

fn unserved(call: &Call) -> Error {
    Error::new(ErrorKind::InvalidArgument, format!("no such plan can run {} here", call.signature))
}
