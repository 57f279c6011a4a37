//! Sends and receives arrive whole and in order, and a difference in size is an error.

use std::time::Duration;

use unisono_bootstrap::ErrorKind::{InvalidUsage, Remote};
use unisono_numeric::DType;
use unisono_numeric::exact::{Pattern, Values};
use unisono_plan::Direction::{self, Receive, Send};
use unisono_plan::Transfer;

use crate::rank::{Rank, assert_error, on_machines, on_ranks};

pub fn transfer(direction: Direction, peer: usize, buffer: &mut [u8]) -> Transfer {
    Transfer {
        direction,
        peer,
        address: buffer.as_mut_ptr() as u64,
        bytes: buffer.len() as u64,
        dtype: unisono_numeric::DType::U8,
    }
}

fn contents(sender: usize, receiver: usize, number: usize) -> Values {
    Pattern::bits(DType::U8, (number * 1000 + receiver) as u64).input(sender)
}

/// Every rank sends every rank a message of each size, in one group that lists the receives first.
pub fn exchange(rank: &mut Rank, sizes: &[usize]) {
    let mut messages = Vec::new();
    for direction in [Receive, Send] {
        for (number, &bytes) in sizes.iter().enumerate() {
            messages.extend((0..rank.ranks).map(|peer| (direction, peer, number, vec![0; bytes])));
        }
    }
    let mut group = Vec::new();
    for (direction, peer, number, buffer) in &mut messages {
        if *direction == Send {
            contents(rank.rank, *peer, *number).fill(buffer);
        }
        group.push(transfer(*direction, *peer, buffer));
    }
    rank.transfer(&group).unwrap();
    for (_, peer, number, buffer) in messages.iter().filter(|message| message.0 == Receive) {
        assert_eq!(
            contents(*peer, rank.rank, *number).check(buffer).wrong,
            0,
            "message {number} from {peer}"
        );
    }
}

#[test]
fn groups_of_any_sizes_arrive_in_order() {
    const SIZES: [usize; 10] = [0, 1, 56, 57, 64, 0, 700_001, 3, 32 << 10, 4095];
    for ranks in [1, 2, 5] {
        on_ranks(ranks, |mut rank| (0..3).for_each(|_| exchange(&mut rank, &SIZES)));
    }
    on_machines("abac", |mut rank| (0..3).for_each(|_| exchange(&mut rank, &SIZES)));
    on_machines("aab", |mut rank| exchange(&mut rank, &[9_000_001, 5]));
}

#[test]
fn small_sends_need_no_receiver_yet() {
    fn send_first(mut rank: Rank) {
        let peer = 1 - rank.rank;
        (0..20).for_each(|number| rank.transfer(&[transfer(Send, peer, &mut [number; 100])]).unwrap());
        for number in 0..20 {
            let mut buffer = [0xff; 100];
            rank.transfer(&[transfer(Receive, peer, &mut buffer)]).unwrap();
            assert_eq!(buffer, [number; 100]);
        }
    }
    on_ranks(2, send_first);
    on_machines("ab", send_first);
}

#[test]
fn a_slow_peer_holds_up_no_other() {
    on_ranks(3, |mut rank| {
        let (mut large, mut other) = (vec![rank.rank as u8; 1 << 20], vec![0; 1 << 20]);
        // Rank 1 turns to rank 0 only after rank 2 has had all of its message.
        match rank.rank {
            0 => rank.transfer(&[transfer(Receive, 1, &mut large), transfer(Send, 2, &mut other)]),
            1 => (rank.transfer(&[transfer(Receive, 2, &mut [])]))
                .and_then(|()| rank.transfer(&[transfer(Send, 0, &mut large)])),
            _ => {
                std::thread::sleep(Duration::from_millis(20));
                (rank.transfer(&[transfer(Receive, 0, &mut large)]))
                    .and_then(|()| rank.transfer(&[transfer(Send, 1, &mut [])]))
            }
        }
        .unwrap();
        assert!(large.iter().all(|&byte| byte == [1, 1, 0][rank.rank]));
    });
}

#[test]
fn a_difference_in_size_names_both_and_writes_nothing() {
    fn differ(mut rank: Rank, sent: usize, expected: usize) {
        let error = if rank.rank == 0 {
            let outcome = rank.transfer(&[transfer(Send, 1, &mut vec![1; sent])]);
            outcome.err().unwrap_or_else(|| rank.await_abort_flag())
        } else {
            let mut buffer = vec![0; expected + 64];
            let error = rank.transfer(&[transfer(Receive, 0, &mut buffer[..expected])]).unwrap_err();
            assert!(buffer.iter().all(|&byte| byte == 0));
            error
        };
        let sizes = [format!("sent {sent} bytes"), format!("for {expected} bytes")];
        assert_error(&error, InvalidUsage, &["rank 0 (", "rank 1 (", &sizes[0], &sizes[1]]);
    }
    for (sent, expected) in [(8, 4), (4, 8), (0, 1), (1, 0), (1 << 20, 100), (100, 1 << 20)] {
        on_ranks(2, |rank| differ(rank, sent, expected));
        on_machines("ab", |rank| differ(rank, sent, expected));
    }
}

#[test]
fn a_peer_that_leaves_is_named() {
    fn be_left(mut rank: Rank, direction: Direction) {
        if rank.rank == 0 {
            let error = rank.transfer(&[transfer(direction, 1, &mut vec![0; 1 << 20])]).unwrap_err();
            assert_error(&error, Remote, &["rank 1 (", "1048576 bytes"]);
        }
    }
    for direction in [Send, Receive] {
        on_ranks(2, |rank| be_left(rank, direction));
        on_machines("ab", |rank| be_left(rank, direction));
    }
}
