//! Makes an executor: loads its kernels, and connects it to its peers.

use std::sync::Arc;

use unisono_bootstrap::{Result, Session};
use unisono_plan::{Policy, Selector, Switches};

use super::Executor;
use crate::{
    compiler::kernels::Kernels,
    driver::{Event, Gpu, Vendor},
    failure::{Monitor, Signals},
    launch::{Encoder, Launcher, Ordering, Residency},
    memory::{Arena, Connector, Registry, Switch, Windows},
    proxy::{Proxy, ProxyBuffers},
    topology::{Options, Placement, Survey, costs, network},
    trace::KernelTrace,
};

impl Executor {
    /// Collective. Loads the kernels and connects to every peer.
    pub fn new(session: Arc<Session>, gpu: Gpu, policy: Policy, options: Options) -> Result<Self> {
        let abort_flag = session.abort_flag().clone();
        Self::connect(session, gpu, policy, &options).inspect_err(|cause| abort_flag.raise(cause.clone()))
    }

    fn connect(session: Arc<Session>, gpu: Gpu, policy: Policy, options: &Options) -> Result<Self> {
        let (rank, ranks) = (session.rank(), session.ranks());
        let survey = Survey::take(&session, &gpu, options)?;
        let mut cliques = survey.cliques();
        let (placement, kernels, arena, links) = loop {
            let (is_fabric, topology) =
                (cliques.is_some(), cliques.take().unwrap_or_else(|| survey.machines()));
            let placement = Placement::agree(&session, &gpu, options, &survey, topology)?;
            let (loader, traces, cache) = (gpu.clone(), options.traces, options.cache.clone());
            let kernels =
                session.abort_flag().interrupt(move || Kernels::of(&loader, traces, cache.as_deref()))?;
            let arena = Arena::new(&placement);
            let connector = Connector {
                session: &session,
                gpu: &gpu,
                kernels: &kernels,
                survey: &survey,
                placement: &placement,
                arena: &arena,
            };
            if let Some(links) =
                if is_fabric { connector.connect_fabric()? } else { Some(connector.connect()?) }
            {
                break (placement, kernels, arena, Arc::new(links));
            }
        };
        let signals = Arc::new(Signals::new(&session, &gpu, &placement)?);
        let residency = Residency::new(&gpu, &placement)?;
        let connector = Connector {
            session: &session,
            gpu: &gpu,
            kernels: &kernels,
            survey: &survey,
            placement: &placement,
            arena: &arena,
        };
        let connect_switch = || Switch::connect(&connector, &links, options).map(Arc::new);
        let switch = (policy.wants_multicast() && ranks > 1).then(connect_switch).transpose()?;
        let start_trace =
            |kernel| KernelTrace::start(&gpu, kernel, links.state, &placement.ranks).map(Arc::new);
        let trace = kernels.start_trace.map(start_trace).transpose()?;

        let all_threads = session.machines() == 1
            && session.members().iter().all(|member| member.process == session.members()[rank].process);
        let threads_on = (ranks == 1 || all_threads && links.reach.direct)
            .then(|| Self::open_peers(&gpu, &placement))
            .transpose()?;
        // Threads that share one GPU reach all of each other's memory as it is.
        let registers_alone = gpu.vendor() == Vendor::Cuda
            && links.reach.direct
            && !placement.sliced
            && placement.far == 0
            && threads_on.as_ref().is_none_or(|others| !others.is_empty());
        let link = (placement.far != 0)
            .then(|| {
                survey.run_beside_gpu(|| unisono_net::open_gpu_link(&session, "GPU proxy", &gpu.info().bus))
            })
            .transpose()?;
        let link_name = link.as_ref().map(|link| link.name());
        let mut machine = costs::machine(link_name.as_deref(), &placement, &arena, links.reach);
        machine.registers_alone = registers_alone;
        // A rank stands in for a switch that reduces, with a step that has a source from each machine.
        let reducer = (machine.topology.machines() <= machine.most_operands).then_some(machine.costs.network);
        machine.switches = Switches { reducer, multicast: switch.is_some() };
        let proxy = link.map(|mut link| {
            survey.run_beside_gpu(|| -> Result<_> {
                let reaches_gpu =
                    !placement.host_staging && network::reaches_gpu(&session, &gpu, &mut *link)?;
                let buffers = Arc::new(ProxyBuffers::new(&gpu, &mut *link, &placement, &arena, reaches_gpu)?);
                Ok((Proxy::start(&session, link, &buffers, &signals)?, buffers))
            })
        });
        let (proxy, buffers) = proxy.transpose()?.unzip();
        let advice = match placement.ranks_in_context > 1 {
            true => {
                " (ranks in one process can also block each other, by sharing a stream or a hardware queue: \
                     see CUDA_DEVICE_MAX_CONNECTIONS, or GPU_MAX_HW_QUEUES on AMD)"
            }
            false => "",
        };
        let (monitor, _watch) = Monitor::start(&session, &signals, advice);
        let last_launch = Arc::new(Event::new(&gpu)?);
        let connect_registry = || Registry::connect(&session, &gpu, monitor.clone(), last_launch.clone());
        let (registry, imports) = registers_alone.then(connect_registry).transpose()?.unzip();
        let (windows, mut selector) =
            (Windows::new(&gpu, &placement, threads_on, registry), Selector::new(machine, policy, rank));
        selector.set_peers_reachable(windows.any_in_reach());
        // All the memory that kernels use, which a graph keeps alive after its communicator has gone.
        let memory = (
            links.clone(),
            signals.clone(),
            trace.clone(),
            switch.clone(),
            buffers.clone(),
            imports,
            residency.memory(),
        );
        let ordering = Ordering::new(&gpu, last_launch, memory, !options.unordered_graphs)?;
        let launcher = Launcher {
            collective_kernel: switch.map_or(kernels.collectives, |switch| switch.kernel),
            gpu,
            kernels,
            placement,
            arena,
            links,
            signals,
            proxy: buffers,
            residency,
            queue: Default::default(),
        };
        let (proxy, encoder) = (proxy.zip(link_name), Encoder::default());
        Ok(Self { session, proxy, launcher, trace, monitor, _watch, selector, windows, ordering, encoder })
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
