//! CollNet chain: the message goes along a chain to each machine's first rank, through the network, and back.
//!
//! It costs a hop for each rank of the fullest machine each way, and one turn of the network. A rank has at most
//! two peers, so it suits machines whose ranks are not all linked alike.

use super::{Algorithm, Order, Scope};
use crate::{
    Collective, Plan,
    builder::Builder,
    pattern::{Flow, Leg},
};

pub const ALGORITHM: Algorithm = Algorithm {
    name: "collnet-chain",
    idea: "Each machine reduces along a chain of its ranks, and the network reduces between the machines.",
    order: Order::Other,
    scope: Scope::Network,
    plan,
};

fn plan(b: Builder) -> Option<Plan> {
    let (rank, topology) = (b.rank, b.topology.clone());
    if b.shape.collective != Collective::AllReduce || topology.machines() == 1 {
        return None;
    }
    let (chain, hops) = (topology.members(topology.machine_of(rank)), topology.sizes().max()? - 1);
    let link = chain.binary_search(&rank).ok()?;
    let (above, below) = (link.checked_sub(1).map(|link| chain[link]), chain.get(link + 1).copied());
    let mut flow = Flow::new(b, 1);
    let (mut held, up, down) = (flow.own(0), flow.reserve(1), flow.reserve(1));
    let network = flow.reserve_for_network();

    if let Some(peer) = below {
        let hop = hops - 1 - link;
        let arrived = flow.partial(Leg { hop, peer, slot: up });
        flow.merge(&mut held, hop, vec![arrived], 0, up);
    }
    if let Some(peer) = above {
        flow.send(&mut held, Leg { hop: hops - link, peer, slot: up });
    }
    flow.advance(hops);

    if above.is_none() {
        flow.reduce_in_network(&mut held, network);
    }
    flow.advance(2);

    match above {
        Some(peer) => flow.receive(&mut held, Leg { hop: link - 1, peer, slot: down }),
        None => flow.finish(&mut held),
    }
    if let Some(peer) = below {
        flow.send(&mut held, Leg { hop: link, peer, slot: down });
    }
    flow.advance(hops);
    Some(flow.into_plan())
}
