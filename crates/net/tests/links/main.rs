//! Links between ranks that are threads and pretend to be on several machines.

mod common;
mod fabric;
mod link;
mod plugin;
mod storm;
mod tcp;

use std::process::Command;
use std::sync::Arc;

use unisono_bootstrap::{Join, LinkKind, Network, Session, UniqueId};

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

fn on_sessions<T: Send>(layout: &str, link: LinkKind, body: impl Fn(Arc<Session>) -> T + Sync) -> Vec<T> {
    on_threads(layout.len(), |id, rank| {
        let mut join = request(id, rank, layout);
        join.network.link = link;
        body(Arc::new(Session::join(join).unwrap()))
    })
}

/// Runs the tests of every link in a child.
fn conform(prepare: impl FnOnce(&mut Command)) {
    let mut tests = Command::new(std::env::current_exe().unwrap());
    prepare(tests.arg("link::"));
    assert!(!unisono_testkit::run(&mut tests).contains(" 0 passed"));
}

fn descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}
