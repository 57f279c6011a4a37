//! Where the ranks are, and what follows from that for all of them alike.

use serde::{Deserialize, Serialize};
use unisono_transport::{Error, ErrorKind, Result, Session, warn};

use crate::{
    Options,
    driver::Gpu,
    kernels,
    layout::{MOST_CHANNELS, MOST_RANKS},
};

const MOST_RANKS_ON_A_GPU: usize = 8;
/// A rank with a GPU of its own leaves the other multiprocessors to the work that it overlaps.
const BLOCKS_ON_OWN_GPU: u32 = 32;
/// These outrun any network, and each sends messages of its own.
const CHANNELS_ACROSS_MACHINES: u32 = 8;

/// What a rank tells the others of itself.
#[derive(Serialize, Deserialize)]
struct Card {
    uuid: [u8; 16],
    multiprocessors: u32,
    block_threads: u32,
    under_mps: bool,
    queues: usize,
    least_blocks: Option<u32>,
    most_blocks: Option<u32>,
    host_staging: bool,
}

pub struct Placement {
    /// Each rank's GPU.
    pub uuids: Vec<[u8; 16]>,
    /// A bit for each rank on another machine.
    pub far: u64,
    /// Whether some processes take turns on a GPU, so that a kernel which spins would hold up its peer.
    pub sliced: bool,
    /// The ranks on the fullest GPU.
    pub crowd: u32,
    /// The processes whose kernels run at once on this rank's GPU.
    pub processes_here: u32,
    /// Whether other ranks use this rank's context.
    pub shares_context: bool,
    pub least_channels: u32,
    pub channels: u32,
    pub block_threads: u32,
    pub host_staging: bool,
}

impl Placement {
    pub fn agree(session: &Session, gpu: &Gpu, options: &Options) -> Result<Self> {
        let (info, ranks, members) = (gpu.info(), session.ranks(), session.members());
        let refuse = |message: String| Err(Error::new(ErrorKind::InvalidUsage, message));
        if ranks > MOST_RANKS as usize {
            return refuse(format!(
                "{ranks} ranks are too many: a GPU communicator takes up to {MOST_RANKS}"
            ));
        }
        let (queues_variable, default_queues) = gpu.vendor().hardware_queues();
        let queues = std::env::var(queues_variable).ok().and_then(|text| text.trim().parse().ok());
        let cards = session.all_gather(
            "GPUs",
            &Card {
                uuid: info.uuid,
                multiprocessors: info.multiprocessors,
                block_threads: kernels::block_threads(gpu),
                under_mps: info.under_mps,
                queues: queues.filter(|&queues| queues > 0).unwrap_or(default_queues),
                least_blocks: options.least_blocks,
                most_blocks: options.most_blocks,
                host_staging: options.host_staging,
            },
        )?;

        let beside = |rank: usize| {
            let cards = &cards;
            (0..ranks).filter(move |&peer| cards[peer].uuid == cards[rank].uuid)
        };
        let in_context =
            |rank: usize| beside(rank).filter(|&peer| members[peer].process == members[rank].process).count();
        for (rank, card) in cards.iter().enumerate() {
            let (on_gpu, threads) = (beside(rank).count(), in_context(rank));
            if on_gpu > MOST_RANKS_ON_A_GPU {
                return refuse(format!(
                    "{on_gpu} ranks are on the GPU of rank {rank}, and one GPU takes up to {MOST_RANKS_ON_A_GPU}"
                ));
            }
            if threads > card.queues {
                return refuse(format!(
                    "{threads} ranks share the process and GPU of rank {rank}, which has {} hardware queues, so \
                     one would wait behind another for ever; set {queues_variable}=32 before any GPU is used",
                    card.queues
                ));
            }
        }
        let far = crate::rank_set::of((0..ranks).filter(|&rank| !session.is_near(rank)));
        let take_turns = (0..ranks).any(|rank| {
            in_context(rank) < beside(rank).count() && beside(rank).any(|peer| !cards[peer].under_mps)
        });
        // Streams wait on memory that all ranks share, so across machines kernels wait even then.
        let sliced = take_turns && far == 0;
        if take_turns && !sliced && session.rank() == 0 {
            warn!(
                "processes take turns on a GPU in a job of several machines, so each wait costs milliseconds; start CUDA MPS"
            );
        }
        let most_channels = if far == 0 { MOST_CHANNELS } else { CHANNELS_ACROSS_MACHINES };

        let channels = (0..ranks).map(|rank| {
            let (card, sharers) =
                (&cards[rank], if take_turns { in_context(rank) } else { beside(rank).count() });
            let usual = if beside(rank).count() == 1 { BLOCKS_ON_OWN_GPU } else { MOST_CHANNELS };
            let wanted = card.most_blocks.unwrap_or(usual.max(card.least_blocks.unwrap_or(0)));
            wanted.min(card.multiprocessors / sharers as u32).clamp(1, most_channels)
        });
        let (channels, rank) = (channels.min().unwrap_or(1), session.rank());
        Ok(Self {
            uuids: cards.iter().map(|card| card.uuid).collect(),
            far,
            sliced,
            crowd: (0..ranks).map(|rank| beside(rank).count() as u32).max().unwrap_or(1),
            processes_here: if take_turns {
                1
            } else {
                beside(rank).count().div_ceil(in_context(rank)) as u32
            },
            shares_context: in_context(rank) > 1,
            least_channels: cards
                .iter()
                .filter_map(|card| card.least_blocks)
                .max()
                .unwrap_or(1)
                .clamp(1, channels),
            channels,
            block_threads: cards.iter().map(|card| card.block_threads).min().unwrap_or(0),
            host_staging: cards.iter().any(|card| card.host_staging),
        })
    }
}
