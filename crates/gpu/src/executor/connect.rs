//! Makes an executor: loads its kernels, and connects it to its peers.

use std::sync::Arc;

use unisono_bootstrap::{Result, Session};
use unisono_plan::{Policy, Route, Selector, Switches};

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
        let (loader, traces, cache) = (gpu.clone(), options.traces, options.cache.clone());
        let kernels =
            session.abort_flag().interrupt(move || Kernels::of(&loader, traces, cache.as_deref()))?;
        let (placement, arena, links, switch) = loop {
            let (is_fabric, topology) =
                (cliques.is_some(), cliques.take().unwrap_or_else(|| survey.machines()));
            let placement = Placement::agree(&session, &gpu, options, &survey, topology)?;
            let arena = Arena::new(&placement);
            let connector = Connector {
                session: &session,
                gpu: &gpu,
                kernels: &kernels,
                survey: &survey,
                placement: &placement,
                arena: &arena,
            };
            let links = if is_fabric { connector.connect_fabric()? } else { Some(connector.connect()?) };
            let Some(links) = links.map(Arc::new) else { continue };
            let connect_switch = || Switch::connect(&connector, &links, options).map(Arc::new);
            let switch = (policy.wants_multicast() && ranks > 1).then(connect_switch).transpose()?;
            break (placement, arena, links, switch);
        };
        if placement.ranks_in_context > 1 {
            gpu.share_queues();
        }
        let signals = Arc::new(Signals::new(&session, &gpu, &placement)?);
        let residency = Residency::new(&gpu, &placement)?;
        let start_trace =
            |kernel| KernelTrace::start(&gpu, kernel, links.state, &placement.ranks).map(Arc::new);
        let trace = kernels.start_trace.map(start_trace).transpose()?;

        let process = |rank: usize| session.members()[rank].process;
        let first_beside = |rank| placement.topology.members(placement.topology.machine_of(rank))[0];
        let all_threads = (0..ranks).all(|rank| process(rank) == process(first_beside(rank)));
        let threads_on = (ranks == 1 || all_threads && links.reach.direct)
            .then(|| Self::open_peers(&gpu, &placement))
            .transpose()?;
        // All ranks decide alike. Threads that share one GPU reach all of each other's memory as it is.
        let shares_all = all_threads && placement.is_on_one_gpu();
        let registers_alone = gpu.vendor() == Vendor::Cuda
            && links.reach.direct
            && !placement.sliced
            && placement.topology.machines() < ranks
            && !shares_all;
        let rails = (placement.far != 0)
            .then(|| {
                survey.run_beside_gpu(|| unisono_net::open_gpu_links(&session, "GPU proxy", &gpu.info().bus))
            })
            .transpose()?;
        let link_name =
            rails.as_ref().map(|rails| Vec::from_iter(rails.iter().map(|link| link.name())).join(" and "));
        let mut machine = costs::machine(link_name.as_deref(), &placement, &arena, links.reach);
        machine.registers_alone = registers_alone;
        machine.routes.retain(|&route| route != Route::Pull || !links.is_mixed);
        // A rank stands in for a switch that reduces, with a step that has a source from each machine.
        let reducer = (machine.topology.machines() <= machine.most_operands).then_some(machine.costs.network);
        machine.switches = Switches { reducer, multicast: switch.is_some() };
        let proxy = rails.map(|mut rails| {
            survey.run_beside_gpu(|| -> Result<_> {
                let mut reaches_gpu = !placement.host_staging;
                for link in rails.iter_mut().filter(|_| !placement.host_staging) {
                    reaches_gpu &= network::reaches_gpu(&session, &gpu, &mut **link)?;
                }
                let buffers = Arc::new(ProxyBuffers::new(&gpu, &mut rails, &placement, &arena, reaches_gpu)?);
                Ok((Proxy::start(&session, rails, &buffers, &signals)?, buffers))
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

    /// The other GPUs that the machine's ranks use, each with access to this one's plain allocations.
    fn open_peers(gpu: &Gpu, placement: &Placement) -> Result<Vec<Gpu>> {
        let mut peers = Vec::<Gpu>::new();
        let uuids = placement.ranks[..placement.near].iter().map(|&rank| placement.uuids[rank]);
        for uuid in uuids.filter(|&uuid| uuid != gpu.info().uuid) {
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
