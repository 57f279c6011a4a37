//! Sessions whose ranks are threads: control calls, and every fault that needs no process of its own.

mod common;

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Barrier, Mutex};
use std::thread::{self, sleep};
use std::time::Duration;

use common::{assert_error, await_abort_flag, eventually, exercise, request};
use unisono_bootstrap::ErrorKind::*;
use unisono_bootstrap::{Error, Join, Session, UniqueId};

const SHORT: Option<Duration> = Some(Duration::from_millis(300));

fn on_threads<T: Send>(count: usize, body: impl Fn(UniqueId, usize) -> T + Sync) -> Vec<T> {
    let (id, body) = (UniqueId::new().unwrap(), &body);
    thread::scope(|scope| {
        let threads: Vec<_> = (0..count).map(|index| scope.spawn(move || body(id, index))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn in_sessions(ranks: usize, body: impl Fn(Session) + Sync) {
    on_threads(ranks, |id, rank| body(Session::join(request(id, rank, ranks)).unwrap()));
}

fn sessions(ranks: usize) -> Vec<Session> {
    on_threads(ranks, |id, rank| Session::join(request(id, rank, ranks)).unwrap())
}

fn failed_joins(count: usize, join: impl Fn(UniqueId, usize) -> Join + Sync) -> Vec<Error> {
    on_threads(count, |id, index| Session::join(join(id, index)).unwrap_err())
}

#[test]
fn control_calls_give_every_rank_everything() {
    for ranks in [1, 2, 5, 8, 40] {
        in_sessions(ranks, |session| {
            assert!(session.members().iter().all(|member| *member == session.members()[0]));
            (0..3).for_each(|_| exercise(&session));
        });
    }
}

#[test]
fn values_of_any_length_arrive_whole() {
    in_sessions(3, |session| {
        for length in (4060..4100).chain([100_000]) {
            let text = |rank: usize| "x".repeat(length * rank);
            assert_eq!(session.all_gather("text", &text(session.rank())).unwrap(), [0, 1, 2].map(text));
        }
    });
}

#[test]
fn a_name_serves_again_straight_away() {
    on_threads(4, |id, rank| {
        let id = UniqueId::from_name(&id.to_string());
        let mut kept = Vec::new();
        for round in 0..50 {
            let session = Session::join(request(id, rank, 4)).unwrap();
            assert_eq!(session.all_gather("round", &round).unwrap(), [round; 4]);
            kept.extend((round % 10 == 0).then_some(session));
        }
    });
}

#[test]
fn an_id_serves_again_after_a_failed_join() {
    on_threads(3, |id, rank| {
        let join = |value: usize| {
            Session::join(Join { settings: vec![("x", value.to_string())], ..request(id, rank, 3) })
        };
        assert_eq!(join(rank).unwrap_err().kind(), InvalidUsage);
        exercise(&join(0).unwrap());
    });
}

#[test]
fn a_rank_given_twice_is_named() {
    for error in failed_joins(4, |id, index| request(id, [0, 1, 1, 1][index], 4)) {
        assert_error(&error, InvalidUsage, Some(1), &["rank 1 was given twice"]);
    }
}

#[test]
fn different_counts_and_settings_show_both_values() {
    for error in failed_joins(2, |id, rank| request(id, rank, 2 + rank)) {
        assert_error(&error, InvalidUsage, Some(1), &["rank count", "\"2\"", "\"3\""]);
    }
    let settings = |rank: usize| vec![("UNISONO_ALGO", ["ring", "tree"][rank].to_owned())];
    for error in failed_joins(2, |id, rank| Join { settings: settings(rank), ..request(id, rank, 2) }) {
        assert_error(&error, InvalidUsage, Some(1), &["UNISONO_ALGO", "ring", "tree"]);
    }
}

#[test]
fn bad_numbers_reach_the_other_ranks() {
    on_threads(3, |_, case| {
        let (rank, ranks, words) =
            [(700, 2, "out of range"), (1, 0, "count of 0"), (1, 16_385, "count of 16385")][case];
        let errors =
            failed_joins(2, |id, index| [request(id, 0, 2), request(id, rank, ranks)][index].clone());
        assert_error(&errors[0], Remote, Some(rank), &[words]);
        assert_error(&errors[1], InvalidArgument, Some(rank), &[words]);
    });
}

#[test]
fn ranks_that_never_join_are_listed() {
    for error in failed_joins(2, |id, index| Join { timeout: SHORT, ..request(id, 1 + index, 4) }) {
        assert_error(&error, Timeout, Some(0), &["rank 0", "rank 3 to join"]);
    }
}

#[test]
fn a_latecomer_hears_of_the_failure() {
    let errors = failed_joins(3, |id, rank| {
        sleep(Duration::from_millis(if rank == 2 { 200 } else { 0 }));
        Join { settings: vec![("colour", (rank == 1).to_string())], ..request(id, rank, 3) }
    });
    assert_error(&errors[2], InvalidUsage, Some(1), &["colour"]);
}

#[test]
fn an_abort_ends_a_join_and_reaches_a_latecomer() {
    let id = UniqueId::new().unwrap();
    let join = request(id, 0, 3);
    let abort_flag = join.abort_flag.clone();
    let leader = thread::spawn(|| Session::join(join));
    sleep(Duration::from_millis(50));
    abort_flag.raise(Error::new(Aborted, "stop now"));
    assert_error(&leader.join().unwrap().unwrap_err(), Aborted, None, &[]);
    assert_error(&Session::join(request(id, 1, 3)).unwrap_err(), Remote, Some(0), &["rank 0", "stop now"]);
}

#[test]
fn an_id_from_another_machine_without_an_address_is_refused() {
    let mut bytes = UniqueId::for_this_machine().unwrap().to_bytes();
    bytes[45] ^= 1;
    let checksum = blake3::hash(&bytes[..124]);
    bytes[124..].copy_from_slice(&checksum.as_bytes()[..4]);
    let error = Session::join(request(UniqueId::from_bytes(&bytes).unwrap(), 1, 2)).unwrap_err();
    assert_error(&error, InvalidUsage, Some(1), &["another machine"]);
}

#[test]
fn disagreeing_control_calls_are_both_shown() {
    in_sessions(3, |session| {
        let error = session.all_gather(["odd", "even", "even"][session.rank()], &0).unwrap_err();
        assert_error(&error, InvalidUsage, Some(0), &["odd", "even"]);
    });
    in_sessions(2, |session| {
        let error = session.common_memory("flags", 100 + session.rank()).unwrap_err();
        assert_error(&error, InvalidUsage, Some(1), &["100 bytes", "101 bytes"]);
    });
}

#[test]
fn exhausted_memory_leaves_nobody_waiting() {
    in_sessions(3, |session| {
        let error = session.common_memory("huge", 1 << 60).unwrap_err();
        let (kind, rank) = if session.rank() == 0 { (System, None) } else { (Remote, Some(0)) };
        assert_error(&error, kind, rank, &["memory ran out"]);
    });
}

#[test]
fn failures_spread_to_idle_ranks() {
    for (kind, spread_kind, blamed) in
        [(Aborted, Remote, 1), (Device, Remote, 1), (InvalidUsage, InvalidUsage, 2), (Timeout, Timeout, 2)]
    {
        let sessions = sessions(3);
        sessions[1].abort_flag().raise(Error::new(kind, "the cause").blaming(2));
        let message = match spread_kind {
            Remote => format!("{} failed: the cause", sessions[0].describe(1)),
            _ => "the cause".to_owned(),
        };
        for rank in [0, 2] {
            let error = await_abort_flag(&sessions[rank]);
            assert_eq!(
                (error.kind(), error.rank(), error.to_string()),
                (spread_kind, Some(blamed), message.clone())
            );
        }
    }
}

#[test]
fn an_abort_ends_a_control_call() {
    let sessions = sessions(2);
    thread::scope(|scope| {
        let blocked = scope.spawn(|| sessions[0].all_gather("alone", &0));
        sleep(Duration::from_millis(30));
        sessions[0].abort_flag().raise(Error::new(Aborted, "stop"));
        assert_error(&blocked.join().unwrap().unwrap_err(), Aborted, None, &["stop"]);
    });
}

#[test]
fn a_skipped_control_call_times_out() {
    let joined = Barrier::new(2);
    on_threads(2, |id, rank| {
        let timeout = Some(Duration::from_secs(1));
        joined.wait();
        let session = Session::join(Join { timeout, ..request(id, rank, 2) }).unwrap();
        let error = if rank == 0 {
            session.all_gather("skipped", &0).unwrap_err()
        } else {
            await_abort_flag(&session)
        };
        assert_error(&error, Timeout, Some(1), &[&session.describe(1), "skipped"]);
    });
}

#[test]
fn leaving_raises_nothing_until_the_rank_is_needed() {
    let mut sessions = sessions(3);
    let abort_flag = sessions.remove(0).abort_flag().clone();
    abort_flag.raise(Error::new(Aborted, "too late to matter"));
    sleep(Duration::from_millis(250));
    assert!(sessions[0].has_left(0) && !sessions[0].has_left(2) && !sessions[0].abort_flag().is_raised());
    assert_error(&sessions[0].all_gather("late", &0).unwrap_err(), Remote, Some(0), &["rank 0", "destroyed"]);
}

#[test]
fn a_panic_is_a_failure() {
    let mut sessions = sessions(2);
    let doomed = sessions.pop();
    let outcome = thread::spawn(move || {
        let _held = doomed;
        panic!("planted");
    });
    assert!(outcome.join().is_err());
    assert_error(&await_abort_flag(&sessions[0]), Remote, Some(1), &["panicked"]);
}

#[test]
fn a_late_peer_draws_a_warning_and_then_an_error() {
    let sessions = sessions(2);
    let mut warned = false;
    for (seconds, expected) in [(29, false), (30, true), (59, true)] {
        sessions[0].late(1, &"call 7", Duration::from_secs(seconds), &mut warned).unwrap();
        assert_eq!(warned, expected);
    }
    let error = sessions[0].late(1, &"call 7", common::DEADLINE, &mut warned).unwrap_err();
    for error in [error, await_abort_flag(&sessions[1])] {
        assert_error(&error, Timeout, Some(1), &["call 7", &sessions[0].describe(1)]);
    }
}

#[test]
fn checks_run_until_the_drop_even_one_that_drops_the_session() {
    let mut sessions = sessions(2);
    let held = Arc::new(Mutex::new(sessions.pop()));
    let ticks = Arc::new(AtomicUsize::new(0));
    let (counted, holder) = (ticks.clone(), held.clone());
    held.lock().unwrap().as_ref().unwrap().on_tick(Box::new(move || {
        if counted.fetch_add(1, SeqCst) == 1 {
            holder.lock().unwrap().take();
        }
    }));
    eventually(|| sessions[0].has_left(1));
    sleep(Duration::from_millis(250));
    assert_eq!(ticks.load(SeqCst), 2);
}
