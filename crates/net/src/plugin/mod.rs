//! The link over one of NCCL's network plugins: the ranks agree on the plugin, pick a device each, and prove that data gets through.

mod abi;
mod connection;
mod header;
mod library;
mod link;
mod receiver;
mod sender;

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;

use unisono_bootstrap::Session;

use crate::cards::Locality;
use crate::link::Link;
use crate::probe::{Attempt, gather, prove};
use crate::tcp::Tcp;
use connection::Context;
pub use library::is_network;
use link::PluginLink;

/// The name of a process's plugin, `None` if it has none and wants none, or what is wrong with it.
pub type Found = Result<Option<String>, String>;

pub fn find() -> Found {
    library::plugin()
        .as_ref()
        .map(|found| found.as_ref().map(|plugin| plugin.api.name()))
        .map_err(String::clone)
}

/// A control call, given what each rank has `found`.
pub fn open(
    session: &Arc<Session>,
    label: &str,
    found: &[Found],
    locality: &Locality,
) -> Attempt<Box<dyn Link>> {
    let fault = |rank: usize| match &found[rank] {
        Err(problem) => Some(problem.clone()),
        Ok(None) => Some(format!(
            "no plugin was found; install {}, or see NCCL_NET_PLUGIN and NCCL_NET",
            library::DEFAULT_FILE
        )),
        Ok(Some(name)) => {
            (found[rank] != found[0]).then(|| format!("the network plugin is {name}, unlike on rank 0"))
        }
    };
    if let Some((rank, fault)) = (0..found.len()).find_map(|rank| Some((rank, fault(rank)?))) {
        return Ok(Err(format!("on {}, {fault}", session.describe(rank))));
    }
    let plugin = library::plugin().as_ref().ok().and_then(Option::as_ref).expect("this rank has found it");
    let cards: Vec<_> = plugin.devices.iter().map(|device| device.card.clone()).collect();
    let device = &plugin.devices[locality.choose(&cards)];
    let communicator = BuildHasherDefault::<DefaultHasher>::new().hash_one((session.tag(), label));
    let context = Context::new(plugin.api, device, communicator);
    let serves_gpus = match gather(session, label, context.clone().map(|_| device.serves_gpus))? {
        Ok(answers) => !answers.contains(&false),
        Err(problem) => return Ok(Err(problem)),
    };
    prove(session, label, PluginLink::new(session, context?, Tcp::open(session, label)?, serves_gpus))
}
