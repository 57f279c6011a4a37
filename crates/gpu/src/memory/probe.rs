//! Proves that each rank's kernels can write to every peer's arena, and read it.

use bytemuck::Zeroable;
use unisono_bootstrap::Result;

use super::{Connector, links::Trouble};
use crate::{
    driver::{Launch, OwnedStream, PinnedMemory},
    layout::{MOST_NEAR, Probe},
    topology::Path,
};

/// What a rank writes to each peer: 16 bytes for each thread.
pub const BYTES: usize = 512;

fn pattern(sender: usize, receiver: usize) -> impl Iterator<Item = u64> {
    (0..BYTES / 8).map(move |word| 0x5a5a << 48 | (sender << 32 | receiver << 16 | word) as u64)
}

impl Connector<'_> {
    /// Collective. This rank writes to the `outlets` of the near places, and they to its inlets. Gives every link that failed, on all ranks alike.
    pub(super) fn probe(
        &self,
        outlets: &[u64],
        inlet: impl Fn(usize) -> u64,
        stream: &OwnedStream,
    ) -> Result<Vec<Trouble>> {
        let (session, gpu, rank) = (self.session, self.gpu, self.session.rank());
        let (own, near) = (self.placement.place, &self.placement.ranks[..self.placement.near]);
        let of_sender =
            |arena: u64, sender: usize| arena + (self.arena.probes as usize + BYTES * sender) as u64;
        // For each place: what this rank writes there, what that one has written here, and what is read back.
        let scratch = PinnedMemory::allocate(gpu, 3 * BYTES * near.len())?;
        let offset = |place: usize, column: usize| (3 * place + column) * BYTES;
        let cell = |place, column| scratch.address() + offset(place, column) as u64;
        // SAFETY: the cell is inside the memory, and is used only while no kernel runs on the stream.
        let words = |place, column| unsafe {
            std::slice::from_raw_parts_mut(scratch.host().add(offset(place, column)).cast::<u64>(), BYTES / 8)
        };
        let copy = |pairs: Vec<(u64, u64)>| {
            let mut copies = [Probe::zeroed(); 2 * MOST_NEAR as usize];
            copies
                .iter_mut()
                .zip(&pairs)
                .for_each(|(copy, &(address, value))| *copy = Probe { address, value });
            let launch = Launch { blocks: pairs.len() as u32, threads: BYTES as u32 / 16, overlap: false };
            // SAFETY: these are the kernel's arguments, and the stream is waited for while the memory lives.
            unsafe { gpu.launch(self.kernels.probe_links, stream.handle(), launch, &copies) }?;
            gpu.synchronize(stream.handle())
        };

        for (place, &peer) in near.iter().enumerate() {
            words(place, 0).iter_mut().zip(pattern(rank, peer)).for_each(|(word, value)| *word = value);
        }
        copy((0..near.len()).map(|place| (of_sender(outlets[place], own), cell(place, 0))).collect())?;
        session.all_gather("probes written", &())?;
        let reads = |place| {
            [
                (cell(place, 1), of_sender(inlet(place), place)),
                (cell(place, 2), of_sender(outlets[place], own)),
            ]
        };
        copy((0..near.len()).flat_map(reads).collect())?;

        let mut troubles = Vec::new();
        for (place, &peer) in near.iter().enumerate() {
            if !pattern(peer, rank).eq(words(place, 1).iter().copied()) {
                let cause = format!("what {} writes does not reach rank {rank}", session.describe(peer));
                troubles.push(Trouble { user: peer, owner: rank, cause });
            }
            if words(place, 2) != words(place, 0) {
                let cause =
                    format!("rank {rank} cannot read back what it wrote to {}", session.describe(peer));
                troubles.push(Trouble { user: rank, owner: peer, cause });
            }
        }
        let troubles: Vec<_> = session.all_gather("probes read", &troubles)?.into_iter().flatten().collect();
        let uuids = &self.placement.uuids;
        troubles.iter().for_each(|trouble| Path::condemn(uuids[trouble.user], uuids[trouble.owner]));
        Ok(troubles)
    }
}
