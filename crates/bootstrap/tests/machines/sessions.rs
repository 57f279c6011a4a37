//! Joining, control calls and failures across machines.

use std::net::TcpListener;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Barrier};
use std::time::{Duration, Instant};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use unisono_bootstrap::{Error, ErrorKind, Interface, Join, MAX_RANKS, Network, Session, UniqueId};

use crate::common::{self, assert_error, await_abort_flag, eventually, exercise};
use crate::{on_ranks, on_threads, request};

const SHORT: Option<Duration> = Some(Duration::from_secs(3));

#[test]
fn any_layout_makes_every_control_call() {
    for (layout, machines) in [("ab", "01"), ("aaa", "000"), ("babcb", "01020"), ("abcdefgb", "01234561")] {
        let tags = on_ranks(layout, |session| {
            let found: String = session.members().iter().map(|member| member.machine.to_string()).collect();
            assert_eq!(found, machines);
            exercise(&session);
            let text = |rank: usize| "é\n".repeat(30_000 * rank);
            let texts = session.all_gather("long", &text(session.rank())).unwrap();
            assert!(texts.into_iter().eq((0..session.ranks()).map(text)));
            session.tag()
        });
        assert!(tags.iter().all(|tag| *tag == tags[0]));
    }
}

#[test]
fn hundreds_of_ranks_learn_of_each_other_through_the_tree_and_name_those_who_are_missing() {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
    let join = |id, rank: usize, ranks| {
        let network = Network { host: Some((rank % 75).to_string()), ..Network::default() };
        Join { network, ..common::request(id, rank, ranks) }
    };
    on_threads(256, |id, rank| {
        let session = Session::join(join(id, rank, 256)).unwrap();
        assert!(session.members().iter().enumerate().all(|(rank, member)| member.machine == rank % 75));
        exercise(&session);
    });
    for error in on_threads(3, |id, rank| {
        Session::join(Join { timeout: SHORT, ..join(id, rank, MAX_RANKS) }).unwrap_err()
    }) {
        assert_error(
            &error,
            ErrorKind::Timeout,
            Some(3),
            &["for rank 3, rank 4,", &format!("rank 18 and {} more to join", MAX_RANKS - 19)],
        );
    }
}

#[test]
fn one_id_serves_join_after_join() {
    on_threads(3, |id, rank| {
        for round in 0..10 {
            let session = Session::join(request(id, rank, "aba")).unwrap();
            assert_eq!(session.all_gather("round", &round).unwrap(), [round; 3]);
        }
    });
}

#[test]
fn rank_0_of_a_stated_id_may_come_last() {
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    on_threads(2, |_, rank| {
        std::thread::sleep(Duration::from_millis(if rank == 0 { 1500 } else { 0 }));
        exercise(
            &Session::join(request(
                UniqueId::at("a job", " 127.0.0.1", port).unwrap().with_key("key".parse().unwrap()),
                rank,
                "ab",
            ))
            .unwrap(),
        );
    });
}

#[test]
fn children_meet_at_their_first_member() {
    on_ranks("abcb", |session| {
        for (members, layout) in [([3, 2], "bc"), ([1, 3], "bb")] {
            if let Some(rank) = members.iter().position(|&member| member == session.rank()) {
                exercise(
                    &Session::join(request(session.child_id(layout.as_bytes(), &members), rank, layout))
                        .unwrap(),
                );
            }
        }
    });
}

#[test]
fn a_failed_join_is_the_same_error_on_all_machines() {
    let fail = |count, change: fn(Join) -> Join| {
        on_threads(count, |id, rank| Session::join(change(request(id, rank, "abc"))).unwrap_err())
    };
    for error in fail(3, |join| Join { settings: vec![("colour", (join.rank == 2).to_string())], ..join }) {
        assert_eq!(error.kind(), ErrorKind::InvalidUsage);
        assert!(["colour", "rank 2 ("].iter().all(|word| error.to_string().contains(word)), "{error}");
    }
    for error in fail(3, |join| Join { rank: join.rank.min(1), ..join }) {
        assert_error(&error, ErrorKind::InvalidUsage, Some(1), &["given twice"]);
    }
    for error in fail(2, |join| Join { timeout: SHORT, ..join }) {
        assert_error(&error, ErrorKind::Timeout, Some(2), &["rank 2 to join"]);
    }
}

#[test]
fn a_failure_reaches_all_after_the_first_machine_has_left() {
    on_ranks("abcdeb", |session| {
        session.all_gather("start", &()).unwrap();
        if session.rank() == 0 {
            return;
        }
        eventually(|| session.has_left(0));
        if session.rank() == 3 {
            session.abort_flag().raise(Error::new(ErrorKind::Aborted, "it was told to"));
        } else {
            assert_error(&await_abort_flag(&session), ErrorKind::Remote, Some(3), &["rank 3 (", "told to"]);
        }
    });
}

#[test]
fn a_control_call_names_who_differs_has_left_or_is_late() {
    on_ranks("abb", |session| {
        let error = session.all_gather(["even", "even", "odd"][session.rank()], &0).unwrap_err();
        assert_error(&error, ErrorKind::InvalidUsage, Some(2), &["odd", "even"]);
    });
    on_ranks("ab", |session| {
        if session.rank() == 0 {
            assert_error(
                &session.all_gather("alone", &0).unwrap_err(),
                ErrorKind::Remote,
                Some(1),
                &["destroyed"],
            );
        }
    });
    on_threads(3, |id, rank| {
        let session = Session::join(Join { timeout: SHORT, ..request(id, rank, "abb") }).unwrap();
        let error = if rank == 2 {
            await_abort_flag(&session)
        } else {
            session.all_gather("skipped", &0).unwrap_err()
        };
        assert_error(&error, ErrorKind::Timeout, Some(2), &["rank 2 (", "skipped"]);
    });
}

#[test]
fn a_failure_that_passes_from_wait_to_wait_does_not_quicken_the_ticks() {
    let has_counted = Barrier::new(2);
    on_threads(2, |id, rank| {
        let session = Session::join(Join { interface: Interface::Nccl, ..request(id, rank, "ab") }).unwrap();
        if rank == 0 {
            session.abort_flag().raise(Error::new(ErrorKind::Aborted, "it was told to"));
            has_counted.wait();
            return;
        }
        eventually(|| session.has_left(0));
        session.abort_flag().check().unwrap();
        let (counts, began) = (Arc::new([0, 0].map(AtomicU32::new)), Instant::now());
        let count = |index: usize| {
            let counts = counts.clone();
            Box::new(move || _ = counts[index].fetch_add(1, SeqCst))
        };
        session.on_tick(count(0));
        session.on_poll(count(1));
        assert_error(
            &session.fail(session.departure(0, &"a call")),
            ErrorKind::Remote,
            Some(0),
            &["aborted"],
        );
        eventually(|| counts[1].load(SeqCst) > counts[0].load(SeqCst) + 20);
        assert!(Duration::from_millis(50) * counts[0].load(SeqCst).saturating_sub(1) <= began.elapsed());
        has_counted.wait();
    });
}

#[test]
fn the_watcher_finds_different_calls_of_ranks_that_never_wait() {
    let all_know = Barrier::new(4);
    on_ranks("abca", |session| {
        session.compare_calls(|[count, _]| format!("call({count})"));
        session.record(1, [5, 0]);
        session.all_gather("start", &()).unwrap();
        session.record(2, [if session.rank() == 1 { 7 } else { 6 }, 0]);
        let error = await_abort_flag(&session);
        all_know.wait();
        assert_eq!(error.kind(), ErrorKind::InvalidUsage);
        let words = ["call 2:", "rank 1 (", "called call(7)", "called call(6)"];
        assert!(words.iter().all(|word| error.to_string().contains(word)), "{error}");
    });
}
