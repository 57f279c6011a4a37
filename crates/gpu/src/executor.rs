//! One rank of a GPU communicator: turns groups of calls into launches.

use std::{path::PathBuf, sync::Arc, time::Instant};

use bytemuck::Zeroable;
use unisono_plan::{Call, Policy, Selector, Topology, Transfer};
use unisono_transport::{Error, ErrorKind, Result, Session};

use crate::{
    arena::Arena,
    costs, direct,
    driver::{Capture, Gpu, Launch, Stream},
    encode::Encoder,
    kernels::Kernels,
    layout::{BY_ADDRESS, BY_VIEWS, Context, INLINE_WORDS, UNREACHABLE, Work},
    links::{Connector, Links},
    monitor::{Monitor, Signals, Watch},
    ordering::Ordering,
    packets,
    placement::Placement,
    proxy::{Border, Proxy},
    queue::Queue,
    residency::Residency,
    slicing::{BURST_GAP, Flags},
    switch::Switch,
    trace::KernelTrace,
    windows::Windows,
};

/// What a rank may ask of its executor. Where ranks differ, the stricter wish wins.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Where compiled kernels are kept.
    pub cache: Option<PathBuf>,
    /// The fewest blocks that a large enough call takes.
    pub least_blocks: Option<u32>,
    /// The most blocks that a call takes.
    pub most_blocks: Option<u32>,
    /// Whether to stage through host memory even where GPUs can reach each other.
    pub host_staging: bool,
    /// Whether to leave it to the program to order graphs' replays against other launches.
    pub unordered_graphs: bool,
    /// Whether to use kernels that record what they do.
    pub traces: bool,
}

/// All the memory that kernels use, which a graph keeps alive after its communicator has gone.
#[derive(Clone)]
struct Memory {
    links: Arc<Links>,
    signals: Arc<Signals>,
    trace: Option<Arc<KernelTrace>>,
    switch: Option<Arc<Switch>>,
    /// Present across machines.
    border: Option<Arc<Border>>,
}

/// Queues one rank's collectives and transfers on a GPU.
pub struct Executor {
    session: Arc<Session>,
    /// Present across machines, with the name of its link.
    proxy: Option<(Proxy, String)>,
    gpu: Gpu,
    kernels: Arc<Kernels>,
    placement: Placement,
    arena: Arena,
    memory: Memory,
    context: Context,
    monitor: Monitor,
    _watch: Watch,
    residency: Residency,
    selector: Selector,
    windows: Windows,
    ordering: Ordering,
    encoder: Encoder,
    queue: Queue,
    /// When the last call returned, if ranks are time-sliced.
    returned: Option<Instant>,
}

impl Executor {
    /// Collective. Loads the kernels and connects to every peer.
    pub fn new(session: Arc<Session>, gpu: Gpu, policy: Policy, options: Options) -> Result<Self> {
        let alarm = session.alarm().clone();
        Self::connect(session, gpu, policy, &options).inspect_err(|cause| alarm.raise(cause.clone()))
    }

    fn connect(session: Arc<Session>, gpu: Gpu, policy: Policy, options: &Options) -> Result<Self> {
        let (rank, ranks) = (session.rank(), session.ranks());
        let placement = Placement::agree(&session, &gpu, options)?;
        let (loader, traces, cache) = (gpu.clone(), options.traces, options.cache.clone());
        let kernels = session.alarm().interrupt(move || Kernels::of(&loader, traces, cache.as_deref()))?;
        let arena = Arena::new(ranks, &placement);
        let signals = Arc::new(Signals::new(&session, &gpu, placement.sliced)?);
        let residency = Residency::claim(&gpu, if ranks == 1 { 0 } else { placement.processes_here });
        let connector = Connector {
            session: &session,
            gpu: &gpu,
            kernels: &kernels,
            placement: &placement,
            arena: &arena,
        };
        let links = Arc::new(connector.connect()?);
        let connect_switch = || Switch::connect(&connector, &links, options).map(Arc::new);
        let switch = (policy.wants_multicast() && ranks > 1).then(connect_switch).transpose()?;
        let start_trace = |kernel| KernelTrace::start(&gpu, kernel, links.state).map(Arc::new);
        let trace = kernels.start_trace.map(start_trace).transpose()?;

        let all_threads = placement.far == 0
            && session.members().iter().all(|member| member.process == session.members()[rank].process);
        let threads_on =
            (all_threads && links.direct).then(|| Self::open_peers(&gpu, &placement)).transpose()?;
        let windows = Windows::new(&gpu, threads_on);
        let link = (placement.far != 0).then(|| session.open_link("GPU proxy")).transpose()?;
        let link_name = link.as_ref().map(|link| link.name());
        let topology = Topology::new(session.members().iter().map(|member| member.machine));
        let mut machine = costs::machine(topology, link_name.as_deref(), &placement, &arena, &links);
        machine.switches.multicast = switch.is_some();
        let new_selector = || Selector::new(machine.clone(), policy.clone(), rank);
        let proxy = link.map(|mut link| -> Result<_> {
            let border = Arc::new(Border::new(&gpu, &mut *link, &placement, &arena)?);
            Ok((Proxy::start(&session, link, &border, &signals, new_selector())?, border))
        });
        let (proxy, border) = proxy.transpose()?.unzip();
        let mut selector = new_selector();
        selector.set_peers_reachable(windows.any_in_reach());
        let context = Context {
            state: links.state,
            status: signals.status_address(),
            arena: links.arenas[rank],
            rank: rank as u32,
            ranks: ranks as u32,
            control_bytes: arena.control_bytes,
            area_bytes: arena.area_bytes,
            area_start: arena.area_start,
            padding: 0,
        };
        let advice = match placement.shares_context {
            true => {
                " (ranks in one process can also block each other, by sharing a stream or a hardware queue: \
                     see CUDA_DEVICE_MAX_CONNECTIONS, or GPU_MAX_HW_QUEUES on AMD)"
            }
            false => "",
        };
        let (monitor, _watch) = Monitor::start(&session, &signals, advice);
        let (memory, encoder, queue) =
            (Memory { links, signals, trace, switch, border }, Encoder::new(placement.far), Queue::default());
        let ordering = Ordering::new(&gpu, memory.clone(), !options.unordered_graphs)?;
        Ok(Self {
            session,
            proxy: proxy.zip(link_name),
            gpu,
            kernels,
            placement,
            arena,
            memory,
            context,
            monitor,
            _watch,
            residency,
            selector,
            windows,
            ordering,
            encoder,
            queue,
            returned: None,
        })
    }

    /// The other GPUs that threads of this process use, each with access to this one's plain allocations.
    fn open_peers(gpu: &Gpu, placement: &Placement) -> Result<Vec<Gpu>> {
        let mut peers = Vec::<Gpu>::new();
        for &uuid in placement.uuids.iter().filter(|&&uuid| uuid != gpu.info().uuid) {
            if let Some(ordinal) =
                Gpu::find(uuid)?.filter(|&found| peers.iter().all(|peer| peer.ordinal() != found))
            {
                let peer = Gpu::open(ordinal)?;
                peer.enable_access(gpu)?;
                peers.push(peer);
            }
        }
        Ok(peers)
    }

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

    /// This rank's selection.
    pub fn selector(&mut self) -> &mut Selector {
        &mut self.selector
    }

    /// Collective. Lets peers use a buffer in place, and gives its window's id, or `None` on every rank if
    /// some rank's memory cannot be shared.
    pub fn register(&mut self, address: u64, bytes: u64) -> Result<Option<u64>> {
        if self.placement.far != 0 {
            return Ok(None);
        }
        if self.placement.sliced || !self.memory.links.direct {
            // No plan here touches a peer's buffers, so any will do as they are.
            return self.session.all_gather("window", &()).map(|_| Some(0));
        }
        if self.windows.has_withdrawn() {
            self.drain()?;
        }
        let window = self.windows.register(&self.session, address, bytes)?;
        self.selector.set_peers_reachable(self.windows.any_in_reach());
        Ok(window)
    }

    /// Stops offering a window. Its mappings go at the next `register` that no rank offers it at, or at drop.
    pub fn deregister(&mut self, window: u64) {
        self.windows.withdraw(window);
    }

    /// Where this rank's kernels find the buffer that `rank` gave to a window.
    pub fn locate(&self, window: u64, rank: usize) -> u64 {
        self.windows.locate(window, rank)
    }

    /// Waits for the work that has been queued, replays included unless they are unordered.
    pub fn drain(&mut self) -> Result<()> {
        self.ordering.drain()?;
        self.monitor.check()
    }

    /// A way to ask for failures from any thread.
    pub fn monitor(&self) -> Monitor {
        self.monitor.clone()
    }

    /// The kernels' marks, if the options asked for them.
    pub fn trace(&self) -> Option<Arc<KernelTrace>> {
        self.memory.trace.clone()
    }

    /// The GPU, the links and the way of waiting.
    pub fn description(&self) -> String {
        let links = self.memory.links.describe(&self.placement);
        let machines = self.session.machines();
        let between = (self.proxy.as_ref()).map_or_else(String::new, |(_, link)| {
            format!("{link} between its {machines} machines, and within each ")
        });
        format!("{}, {between}{links}; up to {} blocks", self.gpu.info().name, self.placement.channels)
    }

    /// The device memory that this rank has allocated.
    pub fn device_bytes(&self) -> u64 {
        self.memory.links.device_bytes + self.memory.border.as_ref().map_or(0, |border| border.device_bytes())
    }
}

fn unserved(call: &Call) -> Error {
    Error::new(ErrorKind::InvalidArgument, format!("no such plan can run {} here", call.signature))
}

impl Drop for Executor {
    fn drop(&mut self) {
        // A failure has already been reported to whoever asked, and has ended the kernels' waits.
        let _ = self.drain();
    }
}
