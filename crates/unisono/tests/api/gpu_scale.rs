//! A job of many simulated GPU ranks, eight to a machine. `TESTED_GPU_RANKS` makes it larger.

use std::os::unix::process::ExitStatusExt;
use std::time::Duration;

use rustix::process::{Signal, getpid, kill_process};
use unisono::{
    Buffer, Collectives, Communicator, Config, Device, ErrorKind, InPlace, Op, Result, Stream, UniqueId,
};
use unisono_testkit::Double;

use crate::processes::{assert_succeeded, launch};

/// `members` are the ranks' numbers in the whole job.
fn check_calls(communicator: &Communicator, stream: &Stream, members: &[u32]) -> Result<()> {
    let (own, total, device) =
        (members[communicator.rank()], members.iter().sum::<u32>(), communicator.device());
    let filled = |values: Vec<u32>| Buffer::from_slice(device, &values);
    let (mut sums, name) = (filled((0..100).map(|index| own * index).collect())?, filled(vec![own])?);
    let parts = filled(members.iter().map(|to| own << 16 | to).collect())?;
    let zeroed = || Buffer::<u32>::zeroed(device, members.len());
    let (mut names, mut traded, on) = (zeroed()?, zeroed()?, communicator.on(stream));
    on.all_reduce(InPlace, &mut sums, Op::Sum)?;
    on.all_gather(&name, &mut names)?;
    on.all_to_all(&parts, &mut traded)?;
    // In the whole job, rank 0 has more sends and receives than a launch has ports for.
    let peers = if communicator.rank() == 0 { 1..members.len() } else { 0..1 };
    let mut answers = peers.clone().map(|_| filled(vec![u32::MAX])).collect::<Result<Vec<_>>>()?;
    on.group(|group| {
        peers.clone().zip(&mut answers).try_for_each(|(peer, answer)| {
            group.send(parts.slice(peer..=peer)?, peer)?;
            group.receive(answer, peer)
        })
    })?;
    stream.synchronize()?;
    assert!(sums.to_vec()?.into_iter().eq((0..100).map(|index| total * index)));
    assert_eq!(names.to_vec()?, members);
    let expected = Vec::from_iter(members.iter().map(|from| from << 16 | own));
    assert_eq!(traded.to_vec()?, expected);
    for (peer, answer) in peers.zip(answers) {
        assert_eq!(answer.to_vec()?, [expected[peer]]);
    }
    Ok(())
}

/// The last rank is the victim, with a machine to itself.
fn run_rank(id: &UniqueId, rank: usize, ranks: usize) -> Result<()> {
    let machine = rank / 8 + usize::from(rank + 1 == ranks);
    let config = Config::new().timeout(Duration::from_secs(900)).max_blocks(1).host(machine.to_string());
    let world = Communicator::join_with(id, rank, ranks, Device::Cuda(machine), &config)?;
    let (stream, everyone) = (Stream::new(world.device())?, Vec::from_iter(0..ranks as u32));
    check_calls(&world, &stream, &everyone)?;
    let third = world.split(Some(rank as u32 % 3), -(rank as i64))?.unwrap();
    let members = Vec::from_iter(everyone.into_iter().rev().filter(|&other| other as usize % 3 == rank % 3));
    check_calls(&third, &stream, &members)?;
    drop(third);
    let barrier = || world.on(&stream).barrier().and_then(|()| stream.synchronize());
    // Every rank has finished its checks before the victim leaves this call.
    let arrived = barrier();
    if rank + 1 == ranks {
        kill_process(getpid(), Signal::KILL).unwrap();
    }
    let error = arrived.and_then(|()| barrier()).unwrap_err();
    assert_eq!((error.kind(), error.rank()), (ErrorKind::Remote, Some(ranks - 1)), "{error}");
    Ok(())
}

#[test]
fn many_ranks_compute_split_and_all_name_a_killed_one() {
    let ranks: usize = std::env::var("TESTED_GPU_RANKS").map_or(73, |text| text.parse().unwrap());
    if let Some(ends) =
        launch(2, |_, command| Double::new().devices(ranks / 8 + 2).apply(command.env("SIMULATED_JUNK", "0")))
    {
        assert_succeeded(&ends[..1]);
        return assert_eq!(ends[1].status.signal(), Some(libc::SIGKILL), "{:?}", ends[1]);
    }
    let id = &std::env::var("UNISONO_ID").unwrap().parse().unwrap();
    let own = if std::env::var("UNISONO_RANK").unwrap() == "0" { 0..ranks - 1 } else { ranks - 1..ranks };
    std::thread::scope(|scope| {
        own.for_each(|rank| _ = scope.spawn(move || run_rank(id, rank, ranks).unwrap()))
    });
}
