//! Ranks that are processes, started as launchers start them.

use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Output};

use unisono::raw::{self, Call};
use unisono::{
    Buffer, Collective, Collectives, Communicator, DType, Device, ErrorKind, InPlace, Op, Result, UniqueId,
};

use crate::collectives::{check_every_collective, check_groups};
use crate::{assert_fails, config};

/// Runs the current test again in a process for each rank, and gives how they ended. It is `None` in those.
pub fn launch(ranks: usize, prepare: impl Fn(usize, &mut Command) + Sync) -> Option<Vec<Output>> {
    let (id, test) = (UniqueId::new().unwrap(), std::thread::current());
    let run = |rank: usize| {
        unisono_testkit::rerun_output(|command| {
            command.env("UNISONO_ID", id.to_string());
            command.env("UNISONO_RANK", rank.to_string()).env("UNISONO_RANKS", ranks.to_string());
            prepare(rank, command);
        })
    };
    std::thread::scope(|scope| {
        let named = || std::thread::Builder::new().name(test.name().unwrap().to_owned());
        let threads: Vec<_> =
            (0..ranks).map(|rank| named().spawn_scoped(scope, move || run(rank)).unwrap()).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

#[track_caller]
pub fn assert_succeeded(ends: &[Output]) {
    for end in ends {
        assert!(end.status.success(), "{}: {}", end.status, String::from_utf8_lossy(&end.stderr));
    }
}

pub fn join() -> Result<Communicator> {
    Communicator::from_env_with(Device::Host, &config())
}

#[test]
fn every_collective_under_torchrun() -> Result<()> {
    let job = format!("{:?}", UniqueId::new()?);
    let torchrun = |rank: usize, command: &mut Command| {
        command.env_remove("UNISONO_ID").env_remove("UNISONO_RANK").env_remove("UNISONO_RANKS");
        command.env("RANK", rank.to_string()).env("WORLD_SIZE", "3").env("TORCHELASTIC_RUN_ID", &job);
    };
    if let Some(ends) = launch(3, torchrun) {
        assert_succeeded(&ends);
        return Ok(());
    }
    let communicator = join()?;
    assert_eq!((communicator.rank(), communicator.ranks()), (unisono::local_rank()?, 3));
    check_every_collective(&communicator, 70_001)?;
    check_groups(&communicator)
}

#[test]
fn a_window_lets_peers_use_a_buffer_in_place() -> Result<()> {
    if let Some(ends) = launch(2, |_, _| {}) {
        assert_succeeded(&ends);
        return Ok(());
    }
    let communicator = join()?;
    let mut buffer = Buffer::from_slice(Device::Host, &vec![1u32; 1 << 21])?;
    let at = buffer.address() as *mut u8;
    let call = Call::collective(Collective::AllReduce, at, at, buffer.len(), DType::U32);
    let window = communicator.register(&buffer)?;
    assert!(raw::plan_of(&communicator, &call)?.is_direct());
    communicator.all_reduce(InPlace, &mut buffer, Op::Sum)?;
    drop(window);
    assert!(!raw::plan_of(&communicator, &call)?.is_direct());
    communicator.all_reduce(InPlace, &mut buffer, Op::Sum)?;
    assert!(buffer.to_vec()?.iter().all(|&sum| sum == 4));

    let mut private = [0u8; 64];
    // SAFETY: the array outlives the result.
    assert!(unsafe { raw::register(&communicator, private.as_mut_ptr(), 64) }?.is_none());
    Ok(())
}

#[test]
fn survivors_of_a_killed_rank_go_on() -> Result<()> {
    if let Some(ends) = launch(3, |_, _| {}) {
        assert_eq!(ends[0].status.signal(), Some(libc::SIGKILL));
        assert_succeeded(&ends[1..]);
        return Ok(());
    }
    let communicator = join()?;
    if communicator.rank() == 0 {
        communicator.receive::<u8>(&mut [], 1)?;
        communicator.receive::<u8>(&mut [], 2)?;
        // SAFETY: the call takes no pointer.
        unsafe { libc::raise(libc::SIGKILL) };
    }
    let outcome = communicator.send::<u8>(&[], 0).and_then(|()| communicator.barrier());
    let error = assert_fails(outcome, ErrorKind::Remote, "rank 0");
    check_every_collective(&communicator.shrink(&[error.rank().unwrap()])?, 100)
}

#[test]
fn ranks_must_agree_on_the_settings_that_select_plans() {
    let settings = [("UNISONO_ALGO", "ring"), ("UNISONO_PROTO", "simple"), ("UNISONO_REPRODUCIBLE", "0")];
    for (name, value) in settings {
        let Some(ends) = launch(2, |rank, command| _ = command.envs((rank == 1).then_some((name, value))))
        else {
            eprintln!("{}", assert_fails(join(), ErrorKind::InvalidUsage, "disagree"));
            return;
        };
        assert_succeeded(&ends);
        assert!(ends.iter().all(|end| String::from_utf8_lossy(&end.stderr).contains(name)));
    }
}

#[test]
fn a_bad_setting_is_named() {
    if unisono_testkit::rerun(|command| _ = command.env("UNISONO_TIMEOUT", "soon")) {
        assert_fails(join(), ErrorKind::InvalidArgument, "UNISONO_TIMEOUT");
    }
}

#[test]
fn an_unknown_setting_draws_one_warning() {
    let Some(ends) = launch(1, |_, command| _ = command.env("UNISONO_TIMEOUTS", "5")) else {
        return (0..2).for_each(|_| drop(join().unwrap()));
    };
    assert_succeeded(&ends);
    assert_eq!(
        String::from_utf8_lossy(&ends[0].stderr).matches("UNISONO_TIMEOUTS is not a setting").count(),
        1
    );
}

#[test]
fn a_limit_on_file_sizes_is_an_error_and_not_a_signal() {
    if unisono_testkit::rerun(|_| {}) {
        let limit = libc::rlimit { rlim_cur: 1 << 20, rlim_max: 1 << 20 };
        // SAFETY: the limit is a live value.
        assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_FSIZE, &limit) }, 0);
        assert_fails(join(), ErrorKind::System, "ulimit -f");
    }
}
