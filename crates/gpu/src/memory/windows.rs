//! Which of a rank's buffers its peers can use in place, and at which addresses.

use std::{ops::Range, os::fd::AsFd, sync::Arc};

use unisono_bootstrap::{Result, Session};
use unisono_plan::Call;

use super::Registry;
use crate::{
    driver::{Export, Gpu, Imported},
    topology::Placement,
};

/// For each near place, what it must add to an address of this rank to find the same memory.
pub type View = Arc<[u64]>;

/// One buffer from each rank of a machine, mapped on all of them.
struct Window {
    id: u64,
    address: u64,
    bytes: u64,
    view: View,
    /// Where this rank finds each near place's.
    buffers: Vec<u64>,
    /// Whether this rank still offers it. Peers may go on offering theirs.
    offered: bool,
    _imports: Vec<Imported>,
}

pub struct Windows {
    gpu: Gpu,
    /// If the machine's ranks are threads of this process, the other GPUs that they use.
    threads_on: Option<Vec<Gpu>>,
    windows: Vec<Window>,
    /// Present where a rank can register buffers alone.
    pub registry: Option<Registry>,
    next_id: u64,
    place: usize,
    /// That of memory which has one address for all.
    same: View,
}

impl Windows {
    pub fn new(
        gpu: &Gpu,
        placement: &Placement,
        threads_on: Option<Vec<Gpu>>,
        registry: Option<Registry>,
    ) -> Self {
        let (place, same) = (placement.place, vec![0; placement.near].into());
        Self { gpu: gpu.clone(), threads_on, windows: Vec::new(), registry, next_id: 0, place, same }
    }

    /// Whether buffers are likely to be in reach. All ranks give the same answer.
    pub fn any_in_reach(&self) -> bool {
        self.threads_on.is_some() || !self.windows.is_empty()
    }

    /// Collective. `None` if some rank's buffer cannot be shared.
    pub fn register(&mut self, session: &Session, address: u64, bytes: u64) -> Result<Option<u64>> {
        let gpu = &self.gpu;
        let is_local =
            |rank: usize| session.members()[rank].process == session.members()[session.rank()].process;
        // What is wrong with one rank's memory only means that nobody gets a window.
        let exported = gpu.export(address, bytes as usize).ok().flatten();
        let (export, descriptor) = exported.map_or((None, None), |(export, fd)| (Some(export), fd));
        let (mut found, mut imports) = (Vec::new(), Vec::new());
        let offer: (u64, Option<Export>) = (address, export);
        session.share(
            "window",
            &offer,
            descriptor.as_ref().map(AsFd::as_fd),
            |rank, (address, export), fd| {
                if !session.is_near(rank) {
                    return Ok(());
                }
                found.push(if is_local(rank) && gpu.can_reach(address) {
                    Some(address)
                } else {
                    imports.extend(
                        export.and_then(|export| gpu.import(&export, fd).ok()).map(|import| (rank, import)),
                    );
                    imports.last().filter(|(from, _)| *from == rank).map(|(_, import)| import.address())
                });
                Ok(())
            },
        )?;
        self.open(
            session,
            address..address + bytes,
            found,
            imports.into_iter().map(|(_, import)| import).collect(),
        )
    }

    /// Collective. `found` says where this rank has mapped each near place's buffer, and `imports` keeps those mappings.
    pub fn open(
        &mut self,
        session: &Session,
        own: Range<u64>,
        found: Vec<Option<u64>>,
        imports: Vec<Imported>,
    ) -> Result<Option<u64>> {
        let (address, bytes) = (own.start, own.end - own.start);
        let offered: Vec<_> =
            self.windows.iter().filter(|window| window.offered).map(|window| window.id).collect();
        let all = session.all_gather("window views", &(found, offered))?;
        self.windows.retain(|window| all.iter().any(|(_, offered)| offered.contains(&window.id)));
        if all.iter().any(|(found, _)| found.contains(&None)) {
            return Ok(None);
        }
        let view = session
            .near_ranks()
            .iter()
            .filter_map(|&rank| Some(all[rank].0[self.place]?.wrapping_sub(address)))
            .collect();
        let buffers = all[session.rank()].0.iter().flatten().copied().collect();
        self.next_id += 1;
        self.windows.push(Window {
            id: self.next_id,
            address,
            bytes,
            view,
            buffers,
            offered: true,
            _imports: imports,
        });
        Ok(Some(self.next_id))
    }

    /// Whether the next `register` might unmap something.
    pub fn has_withdrawn(&self) -> bool {
        self.windows.iter().any(|window| !window.offered)
    }

    pub fn locate(&self, id: u64, rank: usize) -> u64 {
        self.windows.iter().find(|window| window.id == id).map_or(0, |window| window.buffers[rank])
    }

    pub fn withdraw(&mut self, id: u64) {
        self.windows.iter_mut().filter(|window| window.id == id).for_each(|window| window.offered = false);
    }

    /// How peers reach the call's input and its output, if they can.
    pub fn views(&mut self, call: &Call) -> Option<[View; 2]> {
        let input = self.view(call.input, call.input_bytes)?;
        if (call.input, call.input_bytes) == (call.output, call.output_bytes) {
            return Some([input.clone(), input]);
        }
        Some([input, self.view(call.output, call.output_bytes)?])
    }

    /// Whether an eager call would find the range in reach.
    pub fn covers(&self, address: u64, bytes: u64) -> bool {
        self.lasting_view(address, bytes).is_some()
            || self.registry.as_ref().is_some_and(|registry| registry.covers(&(address..address + bytes)))
    }

    /// Where the rank at `place` finds a buffer of this one, if it can.
    pub fn locate_at(&mut self, place: usize, address: u64, bytes: u64) -> Option<u64> {
        if place == self.place {
            Some(address)
        } else {
            Some(address.wrapping_add(self.view(address, bytes)?[place]))
        }
    }

    fn view(&mut self, address: u64, bytes: u64) -> Option<View> {
        let lasting = self.lasting_view(address, bytes).cloned();
        lasting.or_else(|| self.registry.as_mut()?.view(address..address + bytes))
    }

    fn lasting_view(&self, address: u64, bytes: u64) -> Option<&View> {
        let is_open = |peers: &Vec<Gpu>| peers.iter().all(|peer| peer.can_reach(address));
        if bytes == 0 || self.threads_on.as_ref().is_some_and(is_open) {
            return Some(&self.same);
        }
        let holds = |w: &&Window| w.offered && w.address <= address && address + bytes <= w.address + w.bytes;
        self.windows.iter().find(holds).map(|window| &window.view)
    }
}
