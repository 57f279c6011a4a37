//! The link over libfabric: the ranks agree on a provider, open a card each, and prove that data gets through.

mod abi;
mod endpoint;
mod link;
mod order;
mod provider;
mod slots;
mod traffic;

use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Event, Link, Memory, Region, Write};
use endpoint::Endpoint;
use link::FabricLink;
use provider::Offer;
use traffic::Traffic;
use unisono_bootstrap::{Error, ErrorKind, Result, Session, SharedMemory, Stopwatch, info, random, warn};

const MOST_ATTEMPTS: usize = 3;
const PROBE_PATIENCE: Duration = Duration::from_secs(15);

/// What was wrong with a fabric, on all ranks alike. The outer error is the session's.
type Attempt<T> = Result<Result<T, String>>;

/// What a rank's peers need in order to reach it.
#[derive(Serialize, Deserialize)]
struct Card {
    address: Vec<u8>,
    token: u64,
    writes_carry_data: bool,
    serves_gpus: bool,
    probed: Region,
}

/// A control call. Unless it is `forced`, it takes only RDMA cards, and gives `None` on all ranks if it finds none.
pub(crate) fn open(session: &Arc<Session>, label: &str, forced: bool) -> Result<Option<Box<dyn Link>>> {
    if !forced
        && (session.machines() == 1 || session.all_gather(label, &provider::has_card())?.contains(&false))
    {
        return Ok(None);
    }
    match search(session, label, forced)? {
        Ok(link) => Ok(Some(Box::new(link))),
        Err(problem) if forced => Err(session
            .fail(Error::new(ErrorKind::System, format!("UNISONO_LINK asks for a fabric, but {problem}")))),
        Err(problem) => {
            if session.rank() == 0 {
                warn!("the machines have RDMA cards, but use TCP, since {problem}");
            }
            Ok(None)
        }
    }
}

fn search(session: &Arc<Session>, label: &str, forced: bool) -> Attempt<FabricLink> {
    let offers = || Ok(provider::offers()?.into_iter().filter(|offer| forced || offer.is_hardware()));
    let providers = offers().map(|offers| offers.map(|offer| offer.provider()).collect::<Vec<_>>());
    let lists = match gather(session, label, providers)? {
        Ok(lists) => lists,
        Err(problem) => return Ok(Err(problem)),
    };
    let Some(provider) = lists[0].iter().find(|provider| lists.iter().all(|list| list.contains(provider)))
    else {
        return Ok(Err(
            "libfabric has no suitable provider that all ranks share (see `fi_info`, and FI_PROVIDER)".into(),
        ));
    };
    let most_cards = lists.iter().map(|list| list.iter().filter(|name| *name == provider).count()).max();
    let mut problems = Vec::new();
    for attempt in 0..if most_cards > Some(1) { MOST_ATTEMPTS } else { 1 } {
        let offer = offers().and_then(|offers| {
            choose(session, offers.filter(|offer| offer.provider() == *provider), attempt)
        });
        match connect(session, label, offer)? {
            Ok(link) => return Ok(Ok(link)),
            Err(problem) => problems.push(problem),
        }
    }
    Ok(Err(problems.join("; and ")))
}

/// A machine's ranks first spread over its RDMA cards. If those do not all reach each other, they share one.
fn choose(session: &Session, offers: impl Iterator<Item = Offer>, attempt: usize) -> Result<Offer> {
    let mut offers: Vec<_> = offers.collect();
    let Some(first) = offers.first() else { return Err(Error::new(ErrorKind::System, "its card has gone")) };
    let index = match attempt {
        0 if first.is_hardware() => (0..session.rank()).filter(|&rank| session.is_near(rank)).count(),
        _ => attempt - usize::from(first.is_hardware()),
    };
    Ok(offers.swap_remove(index % offers.len()))
}

/// Every rank's value, or the first rank's problem.
fn gather<T: Serialize + DeserializeOwned>(
    session: &Session,
    label: &str,
    own: Result<T>,
) -> Attempt<Vec<T>> {
    let own = own.map_err(|error| format!("on {}, {error}", session.describe(session.rank())));
    Ok(session.all_gather(label, &own)?.into_iter().collect())
}

fn connect(session: &Arc<Session>, label: &str, offer: Result<Offer>) -> Attempt<FabricLink> {
    // It is declared first, and so outlives the endpoint.
    let probed = SharedMemory::create(size_of::<u64>()).map_err(|error| session.fail(error))?;
    let mut traffic = None;
    let card = offer.and_then(|offer| {
        let (token, writes_carry_data) = (u64::from_le_bytes(random()?), offer.writes_carry_data());
        let serves_gpus = offer.info().caps & abi::FI_HMEM != 0;
        let endpoint = Endpoint::open(offer, session.ranks())?;
        let endpoint = &mut traffic.insert(Traffic::new(endpoint, session.rank(), token)?).endpoint;
        // SAFETY: the memory stays until it is deregistered below, or the endpoint is dropped.
        let probed = unsafe { endpoint.register(probed.address(), size_of::<u64>(), Memory::Host, true) }?;
        Ok(Card { address: endpoint.address()?, token, writes_carry_data, serves_gpus, probed })
    });
    let cards = match gather(session, label, card)? {
        Ok(cards) => cards,
        Err(problem) => return Ok(Err(problem)),
    };
    let mut traffic = traffic.expect("this rank has a card");
    let added =
        cards.iter().try_for_each(|card| traffic.add_peer(&card.address, card.token, card.writes_carry_data));
    let mut link = FabricLink::new(session, traffic, cards.iter().all(|card| card.serves_gpus));
    let outcome = added.and_then(|()| probe(session, &mut link, &cards, &probed));
    Ok(gather(session, label, outcome)?.map(|_| {
        link.deregister(cards[session.rank()].probed);
        link.trust();
        info!("rank {} uses {}", session.rank(), link.name());
        link
    }))
}

/// Each rank writes to the next, and checks what the one before has written.
fn probe(session: &Session, link: &mut FabricLink, cards: &[Card], probed: &SharedMemory) -> Result<()> {
    let (own, next, began) = (session.rank(), (session.rank() + 1) % session.ranks(), Stopwatch::start());
    if next == own {
        return Ok(());
    }
    let (head, target) = (&cards[next].token.to_ne_bytes(), cards[next].probed);
    let write =
        Write { head, source: std::ptr::null(), bytes: 0, registered: None, target, offset: 0, word: 0 };
    // SAFETY: the write has no source.
    unsafe { link.write(next, &write) }?;
    let mut has_arrived = false;
    while !(has_arrived && link.is_delivered()) && began.elapsed() < PROBE_PATIENCE {
        session.abort_flag().check()?;
        if !link.poll(None, &mut |event| has_arrived |= matches!(event, Event::Written { .. }))? {
            link.sleep(None, Duration::from_millis(1))?;
        }
    }
    // SAFETY: the memory holds an aligned word.
    let is_right =
        has_arrived && unsafe { probed.address().cast::<u64>().read_volatile() } == cards[own].token;
    if is_right && link.is_delivered() {
        return Ok(());
    }
    let (link, next) = (link.name(), session.describe(next));
    let fault = if is_right { format!("to {next}") } else { "from the rank before".to_owned() };
    Err(Error::new(ErrorKind::System, format!("a trial write {fault} did not come through {link}")))
}
