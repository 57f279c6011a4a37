//! Makes an executor: loads its kernels, and connects it to its peers.

use std::sync::Arc;

use unisono_plan::{Policy, Selector, Topology};
use unisono_transport::{Result, Session};

use super::{Executor, Memory, Options};
use crate::{
    arena::Arena,
    costs,
    driver::Gpu,
    encode::Encoder,
    kernels::Kernels,
    layout::Context,
    links::Connector,
    monitor::{Monitor, Signals},
    ordering::Ordering,
    placement::Placement,
    proxy::{Border, Proxy},
    queue::Queue,
    residency::Residency,
    switch::Switch,
    trace::KernelTrace,
    windows::Windows,
};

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
            hold: signals.hold.address(),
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
}
