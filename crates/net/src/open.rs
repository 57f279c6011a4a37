//! Opens the link that the settings ask for, or else the best that all ranks have.

use std::sync::{Arc, Once};

use unisono_bootstrap::{Error, ErrorKind, Result, Session, warn};

use crate::cards::Locality;
use crate::link::{Link, LinkKind};
use crate::probe::Attempt;
use crate::tcp::Tcp;
use crate::{fabric, plugin};

/// A link of the caller's own to all other ranks, those on this machine included.
///
/// This is a control call, like [`Session::all_gather`].
pub fn open_link(session: &Arc<Session>, label: &str) -> Result<Box<dyn Link>> {
    open(session, label, &Locality::new(session, None, &[])).map_err(|error| session.fail(error))
}

/// Like [`open_link`], for the GPU at this PCI address, such as `0000:3b:00.0`: a link on each of the nearest network cards
/// that fall to its share. All ranks get as many.
pub fn open_gpu_links(session: &Arc<Session>, label: &str, gpu: &str) -> Result<Vec<Box<dyn Link>>> {
    let gpus = session.all_gather(label, &gpu.to_owned())?;
    let near = Vec::from_iter(session.near_ranks().iter().map(|&rank| &*gpus[rank]));
    let mut locality = Locality::new(session, Some(gpu), &near);
    let mut links = vec![open(session, label, &locality).map_err(|error| session.fail(error))?];
    for rail in 1..session.all_gather(label, &locality.rails())?.into_iter().min().unwrap_or(1) {
        locality.rail = rail;
        let link =
            open(session, &format!("{label} {rail}"), &locality).map_err(|error| session.fail(error))?;
        // Where a card has not worked, the link is another that did.
        let is_new = link.card().is_some()
            && links.iter().all(|known| known.card().is_some() && known.card() != link.card());
        if session.all_gather(label, &is_new)?.contains(&false) {
            break;
        }
        links.push(link);
    }
    Ok(links)
}

fn open(session: &Arc<Session>, label: &str, locality: &Locality) -> Result<Box<dyn Link>> {
    let demand = |what: &str, attempt: Attempt<Box<dyn Link>>| {
        attempt?.map_err(|problem| {
            Error::new(ErrorKind::System, format!("UNISONO_LINK asks for {what}, but {problem}"))
        })
    };
    let link = match session.link_kind() {
        LinkKind::Plugin => {
            let found = session.all_gather(label, &plugin::find())?;
            Some(demand("a network plugin", plugin::open(session, label, &found, locality))?)
        }
        LinkKind::Fabric => Some(demand("a fabric", fabric::open(session, label, true, locality))?),
        LinkKind::Auto if session.machines() > 1 => better_than_tcp(session, label, locality)?,
        LinkKind::Auto | LinkKind::Tcp => None,
    };
    link.map_or_else(|| Tcp::open(session, label).map(|tcp| Box::new(tcp) as _), Ok)
}

fn better_than_tcp(
    session: &Arc<Session>,
    label: &str,
    locality: &Locality,
) -> Result<Option<Box<dyn Link>>> {
    static WARNED: [Once; 2] = [const { Once::new() }; 2];
    let give_up = |warned: &Once, words: &str, problem: String| {
        if session.rank() == 0 {
            warned.call_once(|| warn!("{words}, since {problem}"));
        }
    };
    let has_card = !plugin::is_network("Socket") && fabric::has_card();
    let (found, have_cards): (Vec<_>, Vec<_>) =
        session.all_gather(label, &(plugin::find(), has_card))?.into_iter().unzip();
    if found.iter().any(|found| *found != Ok(None)) {
        match plugin::open(session, label, &found, locality)? {
            Ok(link) => return Ok(Some(link)),
            Err(problem) => give_up(&WARNED[0], "the job uses no network plugin", problem),
        }
    }
    if !have_cards.contains(&false) {
        match fabric::open(session, label, false, locality)? {
            Ok(link) => return Ok(Some(link)),
            Err(problem) => give_up(&WARNED[1], "the machines have RDMA cards, but use TCP", problem),
        }
    }
    Ok(None)
}
