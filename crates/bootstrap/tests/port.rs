//! When the port of an id's maker is open. It is the process's, so this is the only test in its executable.

#[expect(dead_code, reason = "the other executables use the rest")]
mod common;

use std::net::TcpStream;

use common::{eventually, exercise, request};
use unisono_bootstrap::{Join, Network, Session, UniqueId};

/// Joins ranks on the machines that `layout` gives them, one letter for each, and runs `body` on rank 0.
fn join(id: UniqueId, layout: &str, body: impl Fn() + Sync) {
    std::thread::scope(|scope| {
        for (rank, host) in layout.chars().enumerate() {
            let (network, body) = (Network { host: Some(host.into()), ..Network::default() }, &body);
            scope.spawn(move || {
                let session = Session::join(Join { network, ..request(id, rank, layout.len()) }).unwrap();
                (rank == 0).then(body);
                exercise(&session);
            });
        }
    });
}

#[test]
fn the_port_is_open_only_while_ranks_may_come() {
    let [first, second] = [(); 2].map(|()| UniqueId::new().unwrap());
    let port = u16::from_le_bytes([first.to_bytes()[51], first.to_bytes()[52]]);
    let is_open = || TcpStream::connect(("127.0.0.1", port)).is_ok();
    assert!(is_open() && TcpStream::connect(("127.0.0.2", port)).is_err(), "it binds no wildcard");
    join(first, "aa", || assert!(is_open(), "the second id is unused"));
    join(second, "aa", || eventually(|| !is_open()));
    // A job that has grown finds the maker again.
    join(first.derive(b"grown"), "ab", || assert!(is_open()));
}
