//! One rank of a GPU communicator: what it holds, and its windows.

mod connect;
mod launch;

use std::{path::PathBuf, sync::Arc, time::Instant};

use unisono_plan::Selector;
use unisono_transport::{Result, Session};

use crate::{
    arena::Arena,
    driver::Gpu,
    encode::Encoder,
    kernels::Kernels,
    layout::Context,
    links::Links,
    monitor::{Monitor, Signals, Watch},
    ordering::Ordering,
    placement::Placement,
    proxy::{Border, Proxy},
    queue::Queue,
    residency::Residency,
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

    /// Waits for the work that has been queued, replays included unless they are unordered, and takes any failure.
    pub fn drain(&mut self) -> Result<()> {
        let _waiter = self.monitor.hold().waiter();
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

impl Drop for Executor {
    fn drop(&mut self) {
        // A failure has already been reported to whoever asked, and has ended the kernels' waits.
        let _ = self.drain();
        // Nobody is left to take the failure of a graph that is replayed from now on.
        self.monitor.hold().take();
    }
}
