//! What is particular to the link over TCP.

use std::sync::{Arc, Barrier};
use std::time::Duration;

use unisono_bootstrap::{Error, ErrorKind, Session, UniqueId};
use unisono_net::link::{Event, LinkKind, Memory, Write};
use unisono_net::open_link;
use unisono_testkit::rerun;

use crate::common::eventually;
use crate::storm::{abort_in_a_storm, storm};
use crate::{conform, descriptors, on_sessions, on_threads, request};

#[test]
fn it_does_all_that_a_link_must_under_encryption() {
    conform(|command| _ = command.env("UNISONO_SECRET", "sesame"));
}

#[test]
fn communicators_that_share_connections_keep_their_data_apart_while_others_abort() {
    for secret in ["", "sesame"] {
        if rerun(|command| _ = command.env("UNISONO_SECRET", secret)) {
            return std::thread::scope(|scope| {
                (0..2).for_each(|_| {
                    _ = scope.spawn(|| on_sessions("aba", LinkKind::Tcp, |session| storm(session, false)))
                });
                (0..3).for_each(|_| abort_in_a_storm(LinkKind::Tcp));
            });
        }
    }
}

#[test]
fn further_links_cost_no_descriptors_and_an_abort_leaves_none() {
    if !rerun(|_| {}) {
        return;
    }
    on_sessions("ab", LinkKind::Tcp, |session| {
        let open = || {
            let (mut link, mut received) = (open_link(&session, "one of many").unwrap(), false);
            link.send(1 - session.rank(), b"hello").unwrap();
            eventually(|| link.poll(None, &mut |_| received = true).is_ok() && received && link.is_flushed());
            link
        };
        let settled = || {
            session.all_gather("before counting", &()).unwrap();
            session.all_gather("descriptors", &descriptors()).unwrap()[0]
        };
        let _first = open();
        let before = settled();
        let _others: Vec<_> = (0..50).map(|_| open()).collect();
        // The other rank's count, and a call that was declined, each hold one for a moment.
        assert!(settled() <= before + 3);
    });
    abort_in_a_storm(LinkKind::Tcp);
    let before = descriptors();
    (0..3).for_each(|_| abort_in_a_storm(LinkKind::Tcp));
    eventually(|| descriptors() <= before);
}

#[test]
fn a_write_that_an_abort_breaks_off_holds_up_no_other_communicator_and_never_arrives() {
    const BYTES: usize = 32 << 20;
    if !rerun(|_| {}) {
        return;
    }
    let (second, turn) = (UniqueId::new().unwrap(), Barrier::new(2));
    on_threads(2, |first, rank| {
        let sessions = [first, second].map(|id| Arc::new(Session::join(request(id, rank, "ab")).unwrap()));
        let mut memory = vec![1; BYTES];
        let [mut doomed, mut healthy] =
            sessions.each_ref().map(|session| open_link(session, "a test").unwrap());
        let mut exchange = || {
            let mut received = false;
            healthy.send(1 - rank, b"hello").unwrap();
            while !(received && healthy.is_flushed()) {
                if !healthy.poll(None, &mut |_| received = true).unwrap() {
                    healthy.sleep(None, Duration::from_millis(10)).unwrap();
                }
            }
        };
        exchange();
        // SAFETY: only rank 1 is written to, and its memory outlives the link.
        let region = unsafe { doomed.register(memory.as_mut_ptr(), BYTES, Memory::Host) }.unwrap();
        let target = sessions[0].all_gather("regions", &region).unwrap()[1];
        if rank == 0 {
            let write = Write {
                head: &[],
                source: memory.as_ptr(),
                bytes: BYTES,
                registered: None,
                target,
                offset: 0,
                word: 0,
            };
            // SAFETY: the source stays until the link's last use.
            unsafe { doomed.write(1, &write) }.unwrap();
            assert!(!doomed.is_flushed());
            sessions[0].abort_flag().raise(Error::new(ErrorKind::Aborted, "a test"));
            drop(std::mem::take(&mut memory));
        }
        turn.wait();
        exchange();
        if rank == 1 {
            let _ = doomed.poll(None, &mut |event| assert!(!matches!(event, Event::Written { .. })));
        }
        turn.wait();
    });
}

#[test]
fn clocks_are_compared_to_within_a_round_trip() {
    const ORIGINS: [i64; 4] = [1 << 50, 0, 1 << 50, 1 << 51];
    on_sessions("abac", LinkKind::Tcp, |session| {
        let (began, origin) = (unisono_bootstrap::now(), ORIGINS[session.rank()]);
        let offset =
            unisono_net::clock_offset(&session, || unisono_bootstrap::now() + origin as u64).unwrap();
        // The quickest of the round trips took no more than their mean.
        let round_trip = (unisono_bootstrap::now() - began) / 16;
        assert!(offset.abs_diff(ORIGINS[0] - origin) <= round_trip, "{offset} at rank {}", session.rank());
    });
}
