//! A job of many ranks, with a process for each pretended machine. `TESTED_MACHINES` makes it larger.

use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use rustix::process::{Signal, getpid, kill_process};
use unisono::{Collectives, Communicator, Config, Device, ErrorKind, InPlace, Op, Result, UniqueId};

const RANKS_PER_MACHINE: usize = 8;

/// `members` are the ranks' numbers in the whole job.
fn check_collectives(communicator: &Communicator, members: &[u32]) -> Result<()> {
    let (own, total) = (members[communicator.rank()], members.iter().sum::<u32>());
    let mut sums = Vec::from_iter((0..100).map(|index| own * index));
    communicator.all_reduce(InPlace, &mut sums, Op::Sum)?;
    assert!(sums.into_iter().eq((0..100).map(|index| total * index)));
    let mut received = vec![0; members.len()];
    communicator.all_gather(&[own], &mut received)?;
    assert_eq!(received, members);
    communicator.all_to_all(&Vec::from_iter(members.iter().map(|to| own << 16 | to)), &mut received)?;
    assert!(received.into_iter().eq(members.iter().map(|from| from << 16 | own)));
    Ok(())
}

/// The last rank is the victim.
fn run_rank(id: &UniqueId, rank: usize, ranks: usize) -> Result<()> {
    let (victim, config) = (ranks - 1, Config::new().timeout(Duration::from_secs(600)));
    let world = Communicator::join_with(id, rank, ranks, Device::Host, &config)?;
    let (rank, everyone) = (world.rank() as u32, Vec::from_iter(0..world.ranks() as u32));
    check_collectives(&world, &everyone)?;
    let third = world.split(Some(rank % 3), -i64::from(rank))?.unwrap();
    check_collectives(
        &third,
        &Vec::from_iter(everyone.into_iter().rev().filter(|other| other % 3 == rank % 3)),
    )?;
    drop(third);
    // Every rank has finished its checks before the victim leaves this call.
    let arrived = world.barrier();
    if world.rank() == victim {
        kill_process(getpid(), Signal::KILL).unwrap();
    }
    let error = arrived.and_then(|()| world.barrier()).unwrap_err();
    assert_eq!((error.kind(), error.rank()), (ErrorKind::Remote, Some(victim)), "{error}");
    Ok(())
}

#[test]
fn many_ranks_compute_split_and_all_name_a_killed_one() {
    let machines = std::env::var("TESTED_MACHINES").map_or(32, |text| text.parse().unwrap());
    // The victim has one more machine to itself.
    let ranks = machines * RANKS_PER_MACHINE + 1;
    if let Ok(id) = std::env::var("TESTED_ID") {
        let first = std::env::var("UNISONO_HOST_ID").unwrap().parse::<usize>().unwrap() * RANKS_PER_MACHINE;
        let id = &id.parse().unwrap();
        return std::thread::scope(|scope| {
            for rank in (first..ranks).take(RANKS_PER_MACHINE) {
                scope.spawn(move || run_rank(id, rank, ranks).unwrap());
            }
        });
    }
    let (id, test) = (UniqueId::new().unwrap().to_string(), std::thread::current());
    let start = |machine: usize| {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args([test.name().unwrap(), "--exact", "--nocapture"]).stdout(Stdio::null());
        command.env("TESTED_ID", &id).env("UNISONO_HOST_ID", machine.to_string()).spawn().unwrap()
    };
    let mut ends: Vec<_> =
        Vec::from_iter((0..=machines).map(start)).iter_mut().map(|child| child.wait().unwrap()).collect();
    assert_eq!(ends.pop().unwrap().signal(), Some(libc::SIGKILL));
    assert!(ends.iter().all(|end| end.success()), "{ends:?}");
}
