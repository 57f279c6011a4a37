//! Where each sender's data lands, if some ranks have two arenas.
//!
//! The headers and counters of collectives go to the one in host memory from all peers, since a call waits for the slowest anyway.

use crate::layout::SET_WORDS;
use crate::topology::Detours;

/// The arenas of a machine, as one rank's GPU finds them.
pub struct Ways {
    /// For each near place, the one that takes its headers and counters.
    pub arenas: Vec<u64>,
    /// And the one that takes this rank's data.
    pub outlets: Vec<u64>,
    /// The places whose data comes to this rank's outlet to itself, where that is not its other arena.
    pub direct_senders: [u32; SET_WORDS as usize],
    place: usize,
}

impl Ways {
    /// `on_gpus` and `on_host` are by place, and count only where the rank may use them.
    pub fn new(detours: &Detours, rank: usize, on_gpus: &[u64], on_host: &[u64]) -> Self {
        let near = detours.near(rank);
        let choose = |is_on_gpu: &dyn Fn(usize) -> bool| {
            Vec::from_iter(
                (0..near.len()).map(|at| if is_on_gpu(near[at]) { on_gpus[at] } else { on_host[at] }),
            )
        };
        let mut direct_senders = [0; _];
        for (place, &sender) in near.iter().enumerate().filter(|_| detours.has_host_arena(rank)) {
            direct_senders[place / 32] |= u32::from(detours.is_direct(sender, rank)) << (place % 32);
        }
        Self {
            arenas: choose(&|peer| !detours.has_host_arena(peer)),
            outlets: choose(&|peer| detours.is_direct(rank, peer)),
            direct_senders,
            place: near.partition_point(|&peer| peer < rank),
        }
    }

    /// Where the data of the sender at a place comes to.
    pub fn inlet(&self, sender: usize) -> u64 {
        let is_direct = self.direct_senders[sender / 32] >> (sender % 32) & 1 == 1;
        (if is_direct { &self.outlets } else { &self.arenas })[self.place]
    }

    /// What a launch of collectives begins with: the arenas, and then the outlets if those differ.
    pub fn table(&self) -> impl Iterator<Item = u64> {
        self.arenas.iter().chain(self.outlets.iter().filter(|_| self.arenas != self.outlets)).copied()
    }

    /// The entry of the table for a slot that `sender` fills at `owner`.
    pub fn entry(&self, sender: usize, owner: usize) -> usize {
        let arena = if owner == self.place { self.inlet(sender) } else { self.outlets[owner] };
        if arena == self.arenas[owner] { owner } else { self.arenas.len() + owner }
    }
}

#[cfg(test)]
mod tests {
    use unisono_plan::Topology;

    use super::*;
    use crate::topology::Detour;

    #[test]
    fn both_ends_of_a_pair_meet_in_host_memory_only_if_that_pair_is_bad() {
        let (on_gpus, on_host) = ([10, 11, 12, 13], [20, 21, 22, 23]);
        let across_sockets = [(0, 2), (0, 3), (1, 2), (1, 3)];
        for bad in [&[][..], &[(1, 3)], &across_sockets, &[(0, 1), (0, 2), (0, 3)]] {
            let mut detours = Detours::none(&Topology::one_machine(4));
            for (sender, receiver) in bad.iter().flat_map(|&(a, b)| [(a, b), (b, a)]) {
                detours.add(sender, receiver, &Detour::asked("a test"));
            }
            assert_eq!(detours.count(), (bad.len(), 6));
            let ways = [0, 1, 2, 3].map(|rank| Ways::new(&detours, rank, &on_gpus, &on_host));
            for (sender, owner) in (0..16).map(|pair| (pair / 4, pair % 4)).filter(|(a, b)| a != b) {
                let is_bad = bad.contains(&(sender.min(owner), sender.max(owner)));
                let found =
                    [sender, owner].map(|rank| ways[rank].table().nth(ways[rank].entry(sender, owner)));
                assert_eq!(found, [Some(if is_bad { on_host[owner] } else { on_gpus[owner] }); 2], "{bad:?}");
                assert_eq!(ways[sender].arenas, ways[owner].arenas);
            }
        }
    }
}
