//! The link over libfabric: the ranks agree on a provider, open a card each, and prove that data gets through.

mod abi;
mod endpoint;
mod link;
mod order;
mod provider;
mod slots;
mod traffic;

use std::sync::Arc;

use unisono_bootstrap::{Error, ErrorKind, Result, Session};

use crate::cards::Locality;
use crate::link::Link;
use crate::probe::{Attempt, gather, prove};
use endpoint::Endpoint;
use link::FabricLink;
use provider::Offer;
pub use provider::has_card;
use traffic::Traffic;

const MOST_ATTEMPTS: usize = 3;

/// A control call. Unless it is `forced`, it takes only RDMA cards.
pub fn open(
    session: &Arc<Session>,
    label: &str,
    forced: bool,
    locality: &Locality,
) -> Attempt<Box<dyn Link>> {
    let offers = || Ok(provider::offers()?.into_iter().filter(|offer| forced || offer.is_hardware()));
    let protocols = offers().map(|offers| offers.map(|offer| offer.protocol()).collect::<Vec<_>>());
    let lists = match gather(session, label, protocols)? {
        Ok(lists) => lists,
        Err(problem) => return Ok(Err(problem)),
    };
    let Some(protocol) = lists[0].iter().find(|protocol| lists.iter().all(|list| list.contains(protocol)))
    else {
        return Ok(Err(
            "libfabric has no suitable provider that all ranks share (see `fi_info`, FI_PROVIDER and \
                       NCCL_IB_HCA; an InfiniBand card needs an IP address)"
                .into(),
        ));
    };
    let most_cards = lists.iter().map(|list| list.iter().filter(|name| *name == protocol).count()).max();
    let mut problems = Vec::new();
    for attempt in 0..if most_cards > Some(1) { MOST_ATTEMPTS } else { 1 } {
        let offer = offers().and_then(|offers| {
            choose(locality, offers.filter(|offer| offer.protocol() == *protocol), attempt)
        });
        match connect(session, label, offer)? {
            Ok(link) => return Ok(Ok(link)),
            Err(problem) => problems.push(problem),
        }
    }
    Ok(Err(problems.join("; and ")))
}

/// Each rank first takes its best RDMA card. If those do not all reach each other, a machine's ranks share one.
fn choose(locality: &Locality, offers: impl Iterator<Item = Offer>, attempt: usize) -> Result<Offer> {
    let mut offers: Vec<_> = offers.collect();
    let Some(first) = offers.first() else { return Err(Error::new(ErrorKind::System, "its card has gone")) };
    let index = match attempt {
        0 if first.is_hardware() => locality.choose(&Vec::from_iter(offers.iter().map(Offer::card))),
        _ => attempt - usize::from(first.is_hardware()),
    };
    Ok(offers.swap_remove(index % offers.len()))
}

fn connect(session: &Arc<Session>, label: &str, offer: Result<Offer>) -> Attempt<Box<dyn Link>> {
    let traffic =
        offer.and_then(|offer| Traffic::new(Endpoint::open(offer, session.ranks())?, session.rank()));
    let records =
        match gather(session, label, traffic.as_ref().map_err(Error::clone).and_then(Traffic::record))? {
            Ok(records) => records,
            Err(problem) => return Ok(Err(problem)),
        };
    let (mut traffic, serves_gpus) = (traffic?, records.iter().all(|record| record.serves_gpus));
    traffic.introduce(records);
    prove(session, label, FabricLink { traffic, serves_gpus, session: session.clone() })
}
