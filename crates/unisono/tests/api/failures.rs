//! Aborts, panics and disagreements reach every rank.

use std::process::Command;
use std::sync::Barrier;
use std::time::Duration;

use unisono::{Collectives, Communicator, Config, Device, ErrorKind, InPlace, Op, UniqueId};

use crate::{assert_fails, config, on_host};

#[test]
fn another_thread_aborts_a_blocked_call() {
    for call in [|on: &Communicator| on.barrier(), |on: &Communicator| on.split(Some(0), 0).map(drop)] {
        let ranks = Communicator::all_with(&[Device::Host; 2], &config()).unwrap();
        std::thread::scope(|scope| {
            let blocked = scope.spawn(|| call(&ranks[0]));
            // The abort must work at any moment; the pause only makes the blocked call the likely one.
            std::thread::sleep(Duration::from_millis(50));
            ranks[0].status().unwrap();
            ranks[0].abort_handle().abort();
            assert_fails(blocked.join().unwrap(), ErrorKind::Aborted, "aborted");
        });
        assert_fails(ranks[0].barrier(), ErrorKind::Aborted, "aborted");
        // Rank 0 may have reached the first barrier before the abort.
        let outcome = ranks[1].barrier().and_then(|()| ranks[1].barrier());
        assert_eq!(assert_fails(outcome, ErrorKind::Remote, "rank 0").rank(), Some(0));
    }
}

#[test]
fn a_panic_fails_the_peers() {
    let mut ranks = Communicator::all_with(&[Device::Host; 2], &config()).unwrap();
    let doomed = ranks.pop();
    let thread = std::thread::spawn(move || {
        let _doomed = doomed;
        std::panic::resume_unwind(Box::new(()));
    });
    assert_fails(ranks[0].barrier(), ErrorKind::Remote, "panicked");
    assert!(thread.join().is_err());
}

#[test]
fn ranks_that_disagree_stay_failed() {
    let failed = Barrier::new(2);
    on_host(2, |communicator| {
        let mut values = vec![0u8; 4 + communicator.rank()];
        let outcome = communicator.all_reduce(InPlace, &mut values, Op::Sum);
        failed.wait();
        assert_fails(outcome, ErrorKind::InvalidUsage, "count 5");
        assert_fails(communicator.finish(), ErrorKind::InvalidUsage, "count 4");
        Ok(())
    });
}

#[test]
fn a_missing_rank_is_named_at_the_timeout() {
    let impatient = Config::new().timeout(Duration::from_millis(50));
    let outcome = Communicator::join_with(&UniqueId::new().unwrap(), 0, 2, Device::Host, &impatient);
    assert_eq!(assert_fails(outcome, ErrorKind::Timeout, "rank 1").rank(), Some(1));
}

#[test]
fn a_job_that_is_stopped_for_longer_than_its_timeout_goes_on() {
    if !unisono_testkit::rerun(|_| {}) {
        return;
    }
    let (id, is_waiting, is_resumed) = (UniqueId::new().unwrap(), Barrier::new(5), Barrier::new(3));
    // One job on one machine and one on two, in each of which rank 1 waits for rank 0.
    let ranks = [(b"1", 0, "a"), (b"1", 1, "a"), (b"2", 0, "a"), (b"2", 1, "b")];
    let run = |(job, rank, host): (&[u8; 1], usize, &str)| {
        let config = Config::new().timeout(Duration::from_secs(3)).host(host);
        let communicator = Communicator::join_with(&id.derive(job), rank, 2, Device::Host, &config);
        is_waiting.wait();
        if rank == 0 {
            is_resumed.wait();
        }
        communicator?.barrier()
    };
    std::thread::scope(|scope| {
        let threads = ranks.map(|rank| scope.spawn(move || run(rank)));
        is_waiting.wait();
        let script = "sleep 0.1; kill -STOP $PPID; sleep 3.2; kill -CONT $PPID; sleep 0.3";
        assert!(Command::new("sh").args(["-c", script]).status().unwrap().success());
        is_resumed.wait();
        threads.into_iter().for_each(|thread| thread.join().unwrap().unwrap());
    });
}

#[test]
fn a_rank_that_cannot_start_tells_those_that_wait() {
    let id = UniqueId::new().unwrap();
    let waiting = std::thread::spawn(move || Communicator::join_with(&id, 0, 2, Device::Host, &config()));
    // The pause makes rank 0 the likely first to arrive. If it is not, the news lasts only a second, hence the loop.
    std::thread::sleep(Duration::from_millis(50));
    while !waiting.is_finished() {
        let outcome = Communicator::join_with(&id, 1, 2, Device::Host, &config().max_blocks(0));
        assert_fails(outcome, ErrorKind::InvalidArgument, "max_blocks");
        std::thread::sleep(Duration::from_millis(20));
    }
    let error = waiting.join().unwrap().unwrap_err();
    assert!(error.rank() == Some(1) && error.to_string().contains("max_blocks"), "{error:?}");
}

#[test]
fn a_forked_child_is_refused_and_does_no_harm() {
    if !unisono_testkit::rerun(|_| {}) {
        return;
    }
    let ranks = Communicator::all_with(&[Device::Host; 2], &config()).unwrap();
    // SAFETY: the child takes no lock but the allocator's, which `fork` looks after, and ends with `_exit`.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let outcomes = [ranks[0].barrier(), ranks[0].status(), ranks[0].shrink(&[1]).map(drop)];
        let refused = outcomes
            .into_iter()
            .all(|outcome| outcome.is_err_and(|error| error.to_string().contains("fork")));
        ranks[0].abort_handle().abort();
        drop(ranks);
        // SAFETY: the call takes no pointer.
        unsafe { libc::_exit(i32::from(!refused)) };
    }
    let mut status = -1;
    // SAFETY: the output is a live integer.
    assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
    std::thread::scope(|scope| ranks.iter().for_each(|rank| _ = scope.spawn(|| rank.barrier().unwrap())));
}
