//! Heaps that are allocated whole at the start, for HIP, which cannot grow uncached memory in place.
//!
//! Peers' heaps then lie wherever the runtime maps them. So before each heap stands a table of the distance to
//! each PE's, which `on_peer` in `shmem/links.h` reads.

use std::sync::{Arc, Weak};

use unisono_bootstrap::{Error, ErrorKind, Result, Session};

use crate::driver::{DeviceMemory, Export, Gpu, OwnedStream};
use crate::memory::local_arenas;
use crate::one_sided::layout::MOST_NEAR_PES;

pub struct WholeHeaps {
    /// Each PE's, if it is mapped here.
    pub addresses: Vec<Option<u64>>,
    _held: Vec<Box<dyn Send + Sync>>,
}

impl WholeHeaps {
    /// The size where the program names none, as in rocSHMEM.
    pub const USUAL_BYTES: usize = 1 << 30;

    /// A control call.
    pub fn new(session: &Session, gpu: &Gpu, bytes: usize, maps_peers: bool) -> Result<Self> {
        let refusal = |message: String| Error::new(ErrorKind::Device, message);
        if !gpu.info().has_coherent_memory {
            return Err(refusal(format!(
                "{gpu:?} has no fine-grained memory, which a symmetric heap needs; try HSA_FORCE_FINE_GRAIN_PCIE=1"
            )));
        }
        // The table ends a page of its own, so that the heap starts on one.
        let (own, lead) = (session.rank(), gpu.page_bytes()?);
        let memory = DeviceMemory::allocate_polled(gpu, lead + bytes).map(Arc::new).map_err(|cause| {
            refusal(format!(
                "{cause} for the symmetric heap; ask for a smaller one (ROCSHMEM_HEAP_SIZE in C++)"
            ))
        })?;
        let (start, heap) = (memory.address(), memory.address() + lead as u64);
        local_arenas().insert(start, Arc::downgrade(&memory));

        let is_local = |pe: usize| session.members()[pe].process == session.members()[own].process;
        let exports = maps_peers && !(0..session.ranks()).all(is_local);
        let export = if exports { gpu.export(start, bytes)?.map(|(export, _)| export) } else { None };
        let offers: Vec<(u64, Option<Export>)> = session.all_gather("whole heaps", &(start, export))?;
        let (mut addresses, mut held) = (vec![None; offers.len()], Vec::<Box<dyn Send + Sync>>::new());
        for (pe, (start, export)) in offers.into_iter().enumerate().filter(|(pe, _)| maps_peers || *pe == own)
        {
            let missing = || refusal(format!("the heap of PE {pe} cannot be shared"));
            let start = if is_local(pe) {
                let theirs = local_arenas().get(&start).and_then(Weak::upgrade).ok_or_else(missing)?;
                theirs.grant(gpu)?;
                held.push(Box::new(theirs));
                start
            } else {
                let imported = gpu.import(&export.ok_or_else(missing)?, None)?;
                let start = imported.address();
                held.push(Box::new(imported));
                start
            };
            addresses[pe] = Some(start + lead as u64);
        }

        // Under RO a PE finds only its own, and `on_peer` needs no table.
        let distances: Vec<u64> =
            addresses.iter().take(MOST_NEAR_PES).map(|at| at.unwrap_or(heap).wrapping_sub(heap)).collect();
        let stream = OwnedStream::new(gpu)?;
        gpu.copy(
            stream.handle(),
            heap - 8 * MOST_NEAR_PES as u64,
            distances.as_ptr() as u64,
            8 * distances.len(),
        )?;
        gpu.synchronize(stream.handle())?;
        Ok(Self { addresses, _held: held })
    }
}
