//! Splitting and shrinking.

use std::sync::Barrier;
use std::time::Duration;

use unisono::internal::session;
use unisono::{Collectives, Communicator, ErrorKind, Result};

use crate::processes::{assert_succeeded, join, launch};
use crate::{assert_fails, on_host};

/// The parent's numbers of the child's ranks.
fn members(parent: &Communicator, child: &Communicator) -> Result<Vec<u32>> {
    let mut members = vec![0; child.ranks()];
    child.all_gather(&[parent.rank() as u32], &mut members)?;
    Ok(members)
}

#[test]
fn a_split_orders_by_key_and_then_by_rank() {
    let choices = [(Some(7), 1), (Some(0), 0), (None, 0), (Some(7), -1), (Some(7), 1)];
    let found = on_host(5, |parent| {
        let (color, key) = choices[parent.rank()];
        let children = [parent.split(color, key)?, parent.split(color, key)?];
        parent.abort_handle().abort();
        children.iter().flatten().map(|child| members(&parent, child)).collect::<Result<Vec<_>>>()
    });
    let twice = |members: &[u32]| vec![members.to_vec(); 2];
    assert_eq!(found, [twice(&[3, 0, 4]), twice(&[1]), vec![], twice(&[3, 0, 4]), twice(&[3, 0, 4])]);
}

#[test]
fn a_child_fails_alone() {
    on_host(2, |parent| {
        let child = parent.split(Some(0), 0)?.unwrap();
        child.abort_handle().abort();
        assert!(child.barrier().is_err());
        parent.barrier()
    });
}

#[test]
fn survivors_shrink_a_failed_communicator_twice() {
    let started = Barrier::new(4);
    on_host(4, |parent| {
        started.wait();
        if parent.rank() == 1 {
            parent.abort_handle().abort();
            return Ok(());
        }
        let lost = assert_fails(parent.barrier(), ErrorKind::Remote, "rank 1").rank().unwrap();
        let child = parent.shrink(&[lost])?;
        assert_eq!(members(&parent, &child)?, [0, 2, 3]);
        if child.rank() > 0 {
            assert_eq!(members(&parent, &child.shrink(&[0, 0])?)?, [2, 3]);
        }
        Ok(())
    });
}

#[test]
fn a_shrink_that_keeps_a_lost_rank_names_all_by_their_old_numbers() {
    let has_failed = Barrier::new(3);
    on_host(5, |parent| {
        if parent.rank() % 2 == 1 {
            return Ok(());
        }
        while session(&parent).lost().len() < 2 {
            std::thread::yield_now();
        }
        let error = assert_fails(parent.shrink(&[1]), ErrorKind::Remote, "lost ranks: 1, 3");
        assert_eq!((error.rank(), error.lost()), (Some(3), &[1, 3][..]));
        has_failed.wait();
        assert_eq!(members(&parent, &parent.shrink(error.lost())?)?, [0, 2, 4]);
        Ok(())
    });
}

/// A letter of `layout` names a rank's machine. The ranks in `before` die at once, and `during` in its shrink.
fn survive(layout: &str, before: &[usize], during: usize) -> Result<()> {
    let is_doomed = |rank: &usize| before.contains(rank) || *rank == during;
    if let Some(ends) =
        launch(layout.len(), |rank, command| _ = command.env("UNISONO_HOST_ID", &layout[rank..=rank]))
    {
        let survivors = ends.into_iter().enumerate().filter(|(rank, _)| !is_doomed(rank));
        assert_succeeded(&survivors.map(|(_, end)| end).collect::<Vec<_>>());
        return Ok(());
    }
    // SAFETY: the call takes no pointer.
    let die = || _ = unsafe { libc::raise(libc::SIGKILL) };
    let mut communicator = join()?;
    let rank = communicator.rank();
    let outcome = communicator.barrier();
    if before.contains(&rank) {
        die();
    }
    let mut outcome = outcome.and_then(|()| communicator.barrier());
    let mut found = Vec::new();
    while let Err(error) = outcome {
        if rank == during {
            std::thread::spawn(move || (std::thread::sleep(Duration::from_millis(5)), die()));
            let _child = communicator.shrink(error.lost());
            std::thread::sleep(Duration::MAX);
        }
        let mut lost = error.lost().to_vec();
        communicator = loop {
            match communicator.shrink(&lost) {
                Err(error) if error.lost().len() > lost.len() => lost = error.lost().to_vec(),
                outcome => break outcome?,
            }
        };
        found.resize(communicator.ranks(), 0);
        outcome = communicator.all_gather(&[rank as u32], &mut found);
    }
    assert!(
        found.into_iter().map(|rank| rank as usize).eq((0..layout.len()).filter(|rank| !is_doomed(rank)))
    );
    Ok(())
}

#[test]
fn survivors_of_deaths_before_and_during_a_shrink_meet() -> Result<()> {
    survive("aaaaaa", &[1, 3], 0)
}

#[test]
fn survivors_meet_though_all_their_neighbours_have_died() -> Result<()> {
    // Lines reach 1, 2, 4 and 8 machines on, so none joins ranks 0, 3, 6 and 9 to each other.
    survive("abcdefghijkl", &[1, 2, 4, 5, 7, 8, 9, 10, 11], 6)
}

#[test]
fn bad_exclusions_are_refused() {
    on_host(2, |communicator| {
        assert_fails(communicator.shrink(&[2]), ErrorKind::InvalidArgument, "out of range");
        assert_fails(communicator.shrink(&[0, 1]), ErrorKind::InvalidArgument, "excludes itself");
        communicator.barrier()
    });
}
