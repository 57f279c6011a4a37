//! Gives every rank a way to write to the arena of every other on its machine, and proves it.

use std::{
    collections::HashMap,
    os::fd::AsFd,
    sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError, Weak},
};

use unisono_bootstrap::{Error, ErrorKind, Result, Session, SharedMemory, warn};

use super::Arena;
use crate::{
    compiler::kernels::Kernels,
    driver::{DeviceMemory, Export, Gpu, Launch, OwnedStream, PinnedMemory, Pinning},
    layout::Probe,
    topology::Placement,
};

/// Shared host memory that this process's GPUs can reach.
pub struct PinnedShared {
    pub pinning: Pinning,
    pub memory: SharedMemory,
}

impl PinnedShared {
    pub fn new(session: &Session, gpu: &Gpu, label: &str, bytes: usize) -> Result<Self> {
        let memory = session.common_memory(label, bytes.next_multiple_of(1 << 16))?;
        // SAFETY: the pinning is dropped before the memory, being the earlier field.
        Ok(Self { pinning: unsafe { Pinning::new(gpu, memory.address(), memory.len()) }?, memory })
    }
}

/// This rank's ways to its peers.
pub struct Links {
    /// Each near place's arena, as this GPU finds it.
    pub arenas: Vec<u64>,
    /// The rank's [`State`](crate::layout::State).
    pub state: u64,
    /// Whether the arenas are in device memory, so that all GPUs can reach each other's.
    pub direct: bool,
    /// The name of the link between GPUs, if all are joined by the fast kind.
    pub fast: Option<&'static str>,
    /// Whether a 128-byte line arrives whole on every link.
    pub whole_lines: bool,
    /// Why the arenas are not in device memory.
    pub detour: Option<String>,
    pub device_bytes: u64,
    /// Mappings keep a peer's memory alive, so writing to a rank that has gone is harmless.
    _held: Vec<Box<dyn Send + Sync>>,
}

impl Links {
    /// The links and the way of waiting, each with the reason for it.
    pub fn describe(&self, placement: &Placement) -> String {
        let links = match &self.detour {
            Some(cause) => format!("staging through host memory, since {cause}"),
            None if placement.ranks_per_gpu as usize == placement.ranks.len() => {
                "all ranks on one GPU".to_owned()
            }
            None => {
                let over = self.fast.map_or(String::new(), |link| format!(" over {link}"));
                format!("peer access{over}, which passed the probe")
            }
        };
        let waiting = match placement.sliced {
            true => "time-sliced, waiting in streams, since processes share a GPU without MPS",
            false => "waiting in kernels",
        };
        format!("{links}; {waiting}")
    }
}

/// Ranks of one process find each other's arenas and whole heaps here, by address.
pub fn local_arenas() -> MutexGuard<'static, HashMap<u64, Weak<DeviceMemory>>> {
    static ARENAS: LazyLock<Mutex<HashMap<u64, Weak<DeviceMemory>>>> = LazyLock::new(Mutex::default);
    ARENAS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// What connecting needs.
pub struct Connector<'a> {
    pub session: &'a Session,
    pub gpu: &'a Gpu,
    pub kernels: &'a Kernels,
    pub placement: &'a Placement,
    pub arena: &'a Arena,
}

impl Connector<'_> {
    /// Takes the best kind of link that works between all ranks.
    pub fn connect(&self) -> Result<Links> {
        let stream = OwnedStream::new(self.gpu)?;
        let mut obstacle = self.placement.host_staging.then(|| "UNISONO_HOST_STAGING is on".to_owned());
        let (rank, mut fast) = (self.session.rank(), true);
        if !self.gpu.info().has_coherent_memory {
            obstacle.get_or_insert(format!("the GPU of rank {rank} has no fine-grained memory"));
        }
        let near = self.session.near_ranks().into_iter().map(|peer| (peer, self.placement.uuids[peer]));
        for (peer, uuid) in near.filter(|&(_, uuid)| uuid != self.gpu.info().uuid) {
            let found = Gpu::find(uuid)?;
            if !found.map_or(Ok(false), |found| self.gpu.can_access(found))? {
                let lack = if found.is_some() { "has no peer access to" } else { "cannot see" };
                obstacle.get_or_insert(format!("rank {rank} {lack} the GPU of rank {peer}"));
            }
            fast &= found.is_some_and(|found| self.gpu.has_fast_link_to(found));
        }
        let all = self.session.all_gather("peer access", &(obstacle, fast))?;
        let detour = match all.iter().find_map(|(obstacle, _)| obstacle.clone()) {
            Some(obstacle) => obstacle,
            None => match self.in_device_memory(&stream, all.iter().all(|&(_, fast)| fast))? {
                Ok(links) => return Ok(links),
                Err(cause) => {
                    if rank == 0 {
                        warn!("{cause}; staging through host memory instead");
                    }
                    cause
                }
            },
        };
        let links = Links { detour: Some(detour), ..self.in_host_memory(&stream)? };
        self.probe(&links, &stream)?.map_or(Ok(links), |cause| Err(Error::new(ErrorKind::Device, cause)))
    }

    /// The inner error, which all ranks get alike, says which link does not work.
    fn in_device_memory(&self, stream: &OwnedStream, fast: bool) -> Result<Result<Links, String>> {
        let (session, gpu, arena_bytes) = (self.session, self.gpu, self.arena.bytes as usize);
        let own = Arc::new(DeviceMemory::allocate_polled(gpu, arena_bytes + self.arena.state_bytes)?);
        gpu.fill(stream.handle(), own.address(), 0, self.arena.flagged_bytes as usize)?;
        let state = own.address() + arena_bytes as u64;
        self.start_state(state, stream)?;
        {
            let mut arenas = local_arenas();
            arenas.retain(|_, arena| arena.strong_count() > 0);
            arenas.insert(own.address(), Arc::downgrade(&own));
        }

        let is_local =
            |rank: usize| session.members()[rank].process == session.members()[session.rank()].process;
        let exported = if session.near_ranks().into_iter().all(is_local) {
            None
        } else {
            gpu.export(own.address(), arena_bytes)?
        };
        let (export, descriptor) = exported.map_or((None, None), |(export, fd)| (Some(export), fd));
        let (mut arenas, mut held, mut trouble) = (Vec::new(), Vec::<Box<dyn Send + Sync>>::new(), None);
        let offer: (u64, Option<Export>) = (own.address(), export);
        session.share(
            "arenas",
            &offer,
            descriptor.as_ref().map(AsFd::as_fd),
            |rank, (address, export), fd| {
                let missing = || Error::new(ErrorKind::Device, "it cannot be shared");
                let mapped = if !session.is_near(rank) {
                    return Ok(());
                } else if is_local(rank) {
                    let memory = local_arenas().get(&address).and_then(Weak::upgrade).ok_or_else(missing);
                    let needs_grant = self.placement.uuids[rank] != gpu.info().uuid;
                    memory.and_then(|memory| {
                        needs_grant.then(|| memory.grant(gpu)).transpose()?;
                        held.push(Box::new(memory));
                        Ok(address)
                    })
                } else {
                    export.ok_or_else(missing).and_then(|export| gpu.import(&export, fd)).map(|imported| {
                        let address = imported.address();
                        held.push(Box::new(imported));
                        address
                    })
                };
                match mapped {
                    Ok(address) => arenas.push(address),
                    Err(cause) => {
                        trouble =
                            Some(format!("rank {} cannot map rank {rank}'s memory: {cause}", session.rank()))
                    }
                }
                Ok(())
            },
        )?;
        if let Some(cause) = session.all_gather("mappings", &trouble)?.into_iter().flatten().next() {
            return Ok(Err(cause));
        }
        let links = Links {
            arenas,
            state,
            direct: true,
            fast: fast.then(|| gpu.vendor().fast_link()),
            whole_lines: fast && gpu.vendor().moves_whole_lines(),
            detour: None,
            device_bytes: own.len() as u64,
            _held: held,
        };
        Ok(self.probe(&links, stream)?.map_or(Ok(links), Err))
    }

    fn in_host_memory(&self, stream: &OwnedStream) -> Result<Links> {
        let (near, bytes) = (self.session.near_ranks(), self.arena.bytes as usize);
        let shared = PinnedShared::new(self.session, self.gpu, "arenas", near.len() * bytes)?;
        let state = DeviceMemory::allocate(self.gpu, self.arena.state_bytes)?;
        self.start_state(state.address(), stream)?;
        Ok(Links {
            arenas: (0..near.len()).map(|place| shared.pinning.address() + (place * bytes) as u64).collect(),
            state: state.address(),
            direct: false,
            fast: None,
            whole_lines: false,
            detour: None,
            device_bytes: state.len() as u64,
            _held: vec![Box::new(shared), Box::new(state)],
        })
    }

    fn start_state(&self, state: u64, stream: &OwnedStream) -> Result<()> {
        self.gpu.fill(stream.handle(), state, 0, self.arena.state_bytes)?;
        self.gpu.synchronize(stream.handle())
    }

    /// Each rank's kernel writes a word to every peer, which reads it back. Gives the first link that failed.
    fn probe(&self, links: &Links, stream: &OwnedStream) -> Result<Option<String>> {
        let (session, gpu, rank) = (self.session, self.gpu, self.session.rank());
        let word = |sender: usize, receiver: usize| 0x5a5a_0000_0000 | (sender << 16 | receiver) as u64;
        let probes = u64::from(self.arena.probes);
        let (place, near) = (self.placement.place, &self.placement.ranks[..self.placement.near]);
        for (&peer, arena) in near.iter().zip(&links.arenas) {
            let args = Probe { address: arena + probes + 8 * place as u64, value: word(rank, peer) };
            let launch = Launch { blocks: 1, threads: 1, overlap: false };
            // SAFETY: these are the kernel's arguments, and the stream is waited for while `links` lives.
            unsafe { gpu.launch(self.kernels.probe, stream.handle(), launch, &args) }?;
        }
        gpu.synchronize(stream.handle())?;
        session.all_gather("probes written", &())?;

        let seen = PinnedMemory::allocate(gpu, 8 * near.len())?;
        gpu.copy(stream.handle(), seen.address(), links.arenas[place] + probes, seen.len())?;
        gpu.synchronize(stream.handle())?;
        // SAFETY: the copy has ended, and the memory is page-aligned and that long.
        let seen = unsafe { std::slice::from_raw_parts(seen.host().cast::<u64>(), near.len()) };
        let silent = near.iter().zip(seen).find(|&(&sender, &seen)| seen != word(sender, rank));
        let trouble = silent.map(|(&sender, _)| {
            format!("what {} writes does not reach rank {rank}", session.describe(sender))
        });
        Ok(session.all_gather("probes read", &trouble)?.into_iter().flatten().next())
    }
}
