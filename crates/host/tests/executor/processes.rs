//! Ranks in several processes: windows, and a rank that is killed.

use std::process::{Command, Stdio};

use unisono_bootstrap::ErrorKind::Remote;
use unisono_bootstrap::UniqueId;
use unisono_host::HostMemory;
use unisono_plan::Collective;

use crate::collectives::every_plan;
use crate::rank::{Case, DEADLINE, Rank, assert_error};
use crate::transfers::exchange;

const ID: &str = "HOST_TEST_ID";

/// Runs ranks 0 and 1 here, and rank 2 in a child that runs the same test. Says whether the child passed.
fn in_two_processes(body: impl Fn(Rank) + Sync) -> bool {
    if let Ok(id) = std::env::var(ID) {
        body(Rank::join(id.parse().unwrap(), 2, 3, DEADLINE));
        std::process::exit(0);
    }
    let (id, test) = (UniqueId::new().unwrap(), std::thread::current());
    let mut command = Command::new(std::env::current_exe().unwrap());
    command
        .args(["--exact", test.name().unwrap(), "--nocapture"])
        .env(ID, id.to_string())
        .stdout(Stdio::null());
    let mut child = command.spawn().unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| body(Rank::join(id, 0, 3, DEADLINE)));
        scope.spawn(|| body(Rank::join(id, 1, 3, DEADLINE)));
        child.wait().unwrap().success()
    })
}

fn bytes_of(memory: &mut HostMemory) -> &mut [u8] {
    // SAFETY: the memory is initialised, and peers use it only during this rank's calls.
    unsafe { std::slice::from_raw_parts_mut(memory.address(), memory.len()) }
}

fn register(rank: &mut Rank, bytes: &mut [u8]) -> Option<u64> {
    rank.executor.register(bytes.as_mut_ptr() as u64, bytes.len() as u64).unwrap()
}

#[test]
fn every_plan_is_right_on_plain_and_registered_memory() {
    assert!(in_two_processes(|mut rank| {
        every_plan(&mut rank, &[5, 70_001], |rank, case| rank.run(case).unwrap());
        exchange(&mut rank, &[3, 500_000]);
        let mut memory = HostMemory::allocate(1 << 20).unwrap();
        let window = &mut bytes_of(&mut memory)[5000..];
        assert!(register(&mut rank, window).is_some());
        every_plan(&mut rank, &[5, 70_001], |rank, case| rank.run_in(case, window).unwrap());
    }));
}

#[test]
fn middle_sized_parts_of_plain_buffers_are_fetched() {
    assert!(in_two_processes(|mut rank| {
        let case = Case::new(Collective::AllToAll, 300_001);
        if !rank.executor.selector().choose(&case.signature).unwrap().fetches {
            return unisono_testkit::skip("processes may not read each other's memory here");
        }
        for collective in [Collective::AllToAll, Collective::Gather, Collective::Scatter] {
            let case = case.with(|signature| signature.collective = collective);
            rank.run(case).unwrap();
            // One rank in place makes an all-to-all fall back on staging.
            rank.run(Case { in_place: rank.rank == 1, ..case }).unwrap();
        }
    }));
}

#[test]
fn ranks_agree_when_only_some_buffers_are_within_reach() {
    assert!(in_two_processes(|mut rank| {
        let case = Case::new(Collective::AllReduce, 50_000).plan("two-shot/simple/write");
        let (mut memory, mut plain) = (HostMemory::allocate(1 << 20).unwrap(), vec![0; 1 << 20]);
        let some_plain = if rank.rank == 1 { &mut plain } else { bytes_of(&mut memory) };
        assert_eq!(register(&mut rank, some_plain), None);

        // Later allocations are likely to get the addresses of earlier ones.
        for outsider in 0..3 {
            let mut memory = HostMemory::allocate(1 << 20).unwrap();
            let window = register(&mut rank, bytes_of(&mut memory)).unwrap();
            rank.run_in(Case { offset: outsider, ..case }, bytes_of(&mut memory)).unwrap();
            let is_outsider = rank.rank == outsider;
            rank.run_in(case, if is_outsider { &mut plain } else { bytes_of(&mut memory) }).unwrap();
            if is_outsider {
                rank.executor.deregister(window);
            }
            rank.run_in(case, bytes_of(&mut memory)).unwrap();
            rank.executor.deregister(window);
        }
    }));
}

#[test]
fn a_rank_that_is_killed_in_a_direct_plan_is_named() {
    assert!(!in_two_processes(|mut rank| {
        let case = Case::new(Collective::AllReduce, 100_000).plan("two-shot/simple/write");
        let mut memory = HostMemory::allocate(1 << 20).unwrap();
        register(&mut rank, bytes_of(&mut memory)).unwrap();
        rank.meet();
        if rank.rank == 2 {
            std::thread::spawn(|| {
                std::thread::sleep(std::time::Duration::from_millis(50));
                rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL)
            });
        }
        let mut calls = std::iter::repeat_with(|| rank.run_in(case, bytes_of(&mut memory)));
        assert_error(&calls.find_map(Result::err).unwrap(), Remote, &["rank 2 (", "killed"]);
    }));
}
