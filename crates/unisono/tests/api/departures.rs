//! Through NCCL's interface, a rank that leaves fails only the calls that need it.

use std::sync::Barrier;
use std::time::Duration;

use unisono::internal::{Interface, session};
use unisono::{Collectives, Communicator, Device, ErrorKind, InPlace, Op, Result, UniqueId};

use crate::processes::{assert_succeeded, launch};
use crate::{assert_fails, config};

/// Runs `work` on a thread for each letter of `layout`, which names its machine.
fn through_nccl(layout: &str, work: impl Fn(Communicator) -> Result<()> + Sync) {
    let (id, work) = (UniqueId::new().unwrap(), &work);
    std::thread::scope(|scope| {
        for (rank, machine) in layout.chars().enumerate() {
            let config = config().interface(Interface::Nccl).host(machine);
            let join = move || Communicator::join_with(&id, rank, layout.len(), Device::Host, &config);
            scope.spawn(move || join().and_then(work).unwrap());
        }
    });
}

/// Waits until the news has come, and the watcher has had ticks in which to act on it.
fn outlast(communicator: &Communicator, rank: usize) {
    while !session(communicator).has_left(rank) {
        std::thread::sleep(Duration::from_millis(5));
    }
    std::thread::sleep(Duration::from_millis(250));
}

/// Rank 0 is gone. Ranks 1 to 3 each wait for the one before, and ranks 4 and 5 need only each other.
fn go_on_without_rank_0(communicator: &Communicator, deed: &str) -> Result<()> {
    let rank = communicator.rank();
    outlast(communicator, 0);
    communicator.status()?;
    if rank <= 3 {
        let error = assert_fails(communicator.receive(&mut [0u8], rank - 1), ErrorKind::Remote, deed);
        assert!(error.rank() == Some(0) && error.to_string().starts_with("rank 0 ("), "{error:?}");
        return Ok(());
    }
    let mut token = [rank as u8];
    if rank == 4 {
        outlast(communicator, 3);
        // Rank 5 waits for longer than a link bears a broken connection.
        std::thread::sleep(Duration::from_millis(1500));
        communicator.send(&token, 5)?;
    } else {
        communicator.receive(&mut token, 4)?;
    }
    assert_eq!(token, [4]);
    communicator.status()
}

#[test]
fn an_abort_fails_the_chain_of_waits_and_no_other_rank() {
    for layout in ["aaaaaa", "abcabc"] {
        let is_over = Barrier::new(6);
        through_nccl(layout, |communicator| {
            match communicator.rank() {
                0 => communicator.abort_handle().abort(),
                _ => go_on_without_rank_0(&communicator, "aborted its communicator")?,
            }
            is_over.wait();
            Ok(())
        });
    }
}

fn exit_of_rank_0(layout: &str) -> Result<()> {
    if let Some(ends) = launch(6, |rank, command| _ = command.env("UNISONO_HOST_ID", &layout[rank..=rank])) {
        assert_succeeded(&ends);
        return Ok(());
    }
    let communicator = Communicator::from_env_with(Device::Host, &config().interface(Interface::Nccl))?;
    let mut ones = [1u32; 1000];
    communicator.all_reduce(InPlace, &mut ones, Op::Sum)?;
    assert_eq!(ones, [6; 1000]);
    if communicator.rank() == 0 {
        std::process::exit(0);
    }
    go_on_without_rank_0(&communicator, "exited without destroying")
}

#[test]
fn an_exit_fails_the_chain_of_waits_and_no_other_rank() -> Result<()> {
    exit_of_rank_0("aaaaaa")
}

#[test]
fn an_exit_on_another_machine_fails_no_other_rank() -> Result<()> {
    exit_of_rank_0("abcdef")
}

#[test]
fn a_collective_fails_for_a_rank_that_has_left_though_another_is_late() {
    for layout in ["aaa", "abc"] {
        let has_failed = Barrier::new(2);
        through_nccl(layout, |communicator| {
            match communicator.rank() {
                0 => assert_eq!(
                    assert_fails(communicator.barrier(), ErrorKind::Remote, "rank 2 (").lost(),
                    [2]
                ),
                1 => {}
                _ => return Ok(()),
            }
            has_failed.wait();
            Ok(())
        });
    }
}

#[test]
fn an_abort_in_the_middle_of_long_calls_is_named_by_all() {
    through_nccl("aaaa", |communicator| {
        let (mut values, handle) = (vec![0u32; 1 << 20], communicator.abort_handle());
        if communicator.rank() == 2 {
            std::thread::spawn(move || (std::thread::sleep(Duration::from_millis(30)), handle.abort()));
        }
        let error = std::iter::repeat_with(|| communicator.all_reduce(InPlace, &mut values, Op::Sum))
            .find_map(Result::err)
            .unwrap();
        assert!(communicator.rank() == 2 || error.rank() == Some(2), "{error:?}");
        Ok(())
    });
}
