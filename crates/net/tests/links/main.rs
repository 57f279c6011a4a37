//! Links between ranks that are threads and pretend to be on several machines.

mod common;
mod fabric;
mod link;
mod tcp;

use unisono_bootstrap::{Join, Network, UniqueId};

/// A request from the machine that `layout` gives the rank: one letter for each.
fn request(id: UniqueId, rank: usize, layout: &str) -> Join {
    let network = Network { host: Some(layout[rank..=rank].to_owned()), ..Network::default() };
    Join { network, timeout: Some(common::DEADLINE), ..Join::new(id, rank, layout.len()) }
}

/// Runs `body` on `count` threads under a new id.
fn on_threads<T: Send>(count: usize, body: impl Fn(UniqueId, usize) -> T + Sync) -> Vec<T> {
    let (id, body) = (UniqueId::new().unwrap(), &body);
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..count).map(|index| scope.spawn(move || body(id, index))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}
