//! Splitting and shrinking.

use std::sync::Barrier;

use unisono::{Collectives, Communicator, ErrorKind, Result};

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
fn bad_exclusions_are_refused() {
    on_host(2, |communicator| {
        assert_fails(communicator.shrink(&[2]), ErrorKind::InvalidArgument, "out of range");
        assert_fails(communicator.shrink(&[0, 1]), ErrorKind::InvalidArgument, "excludes itself");
        communicator.barrier()
    });
}
