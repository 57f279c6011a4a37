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
    open(session, label, None).map_err(|error| session.fail(error))
}

/// Like [`open_link`], on a network card that is nearest to the GPU at this PCI address, such as `0000:3b:00.0`.
pub fn open_gpu_link(session: &Arc<Session>, label: &str, gpu: &str) -> Result<Box<dyn Link>> {
    open(session, label, Some(gpu)).map_err(|error| session.fail(error))
}

fn open(session: &Arc<Session>, label: &str, gpu: Option<&str>) -> Result<Box<dyn Link>> {
    let demand = |what: &str, attempt: Attempt<Box<dyn Link>>| {
        attempt?.map_err(|problem| {
            Error::new(ErrorKind::System, format!("UNISONO_LINK asks for {what}, but {problem}"))
        })
    };
    let link = match session.link_kind() {
        LinkKind::Plugin => {
            let found = session.all_gather(label, &plugin::find())?;
            Some(demand(
                "a network plugin",
                plugin::open(session, label, &found, &Locality::new(session, gpu)),
            )?)
        }
        LinkKind::Fabric => {
            Some(demand("a fabric", fabric::open(session, label, true, &Locality::new(session, gpu)))?)
        }
        LinkKind::Auto if session.machines() > 1 => {
            better_than_tcp(session, label, &Locality::new(session, gpu))?
        }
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
