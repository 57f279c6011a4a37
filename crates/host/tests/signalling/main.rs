//! Runs the executor's own headers, frames and queues under loom, which tries the orders that memory may show.

#[allow(dead_code)]
#[path = "../../src/segment/frames.rs"]
mod frames;
#[allow(dead_code)]
#[path = "../../src/segment/header.rs"]
mod header;
#[allow(dead_code)]
#[path = "../../src/segment/queue.rs"]
mod queue;
mod shared;

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use loom::thread;

use frames::{Frames, Lines, Words};
use header::{Header, Notice};
use queue::{Counters, Message, Queue};

fn explore(model: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(2);
    builder.check(model);
}

/// Runs `rank` as ranks 0 and 1.
fn on_two_ranks(rank: impl Fn(usize) + Clone + 'static) {
    let other = rank.clone();
    let other = thread::spawn(move || other(1));
    rank(0);
    other.join().unwrap();
}

fn until(mut is_ready: impl FnMut() -> bool) {
    while !is_ready() {
        thread::yield_now();
    }
}

/// Rank 0 fills one area in each of two rounds. Rank 1's next header is what says that the area is free again.
fn rounds() {
    let (area, headers) = (shared::fresh(), Arc::<[[Header; 2]; 2]>::default());
    on_two_ranks(move |rank| {
        for (index, round) in [1, 2].into_iter().enumerate() {
            let (own, theirs, mut data) = (&headers[rank][index], &headers[1 - rank][index], round as u8);
            own.post(round, &Notice { digest: 10 * round, ..Notice::default() });
            until(|| theirs.has_reached(round, rank));
            assert_eq!(theirs.digest(), 10 * round);
            let [from, to] = if rank == 0 { [&raw mut data, area as _] } else { [area as _, &raw mut data] };
            // SAFETY: both are valid for a byte.
            unsafe { shared::copy_nonoverlapping(from, to, 1) };
            assert_eq!(data, round as u8);
            own.signal(round, 1);
        }
    });
}

/// Two frames and a byte pass from rank 0 to rank 1.
fn framed<F: Frames>() {
    let (area, flag) = (shared::fresh(), F::flag(u64::from(u32::MAX), 77));
    on_two_ranks(move |rank| {
        let sent: Vec<u8> = (1..).take(2 * F::PAYLOAD + 1).collect();
        let mut received = vec![0; sent.len()];
        // SAFETY: the area holds the frames, the vectors are as long as the data, and the wait is for the frame.
        unsafe {
            if rank == 0 {
                return frames::pack::<F>(area as _, sent.as_ptr(), sent.len(), flag);
            }
            let await_frame = |frame| {
                until(|| F::has_arrived(frame, flag));
                Ok::<_, Infallible>(())
            };
            let Ok(()) =
                frames::unpack::<F, _>(area as _, received.as_mut_ptr(), sent.len(), flag, await_frame);
        }
        assert_eq!(received, sent);
    });
}

/// The ring is full at first, so a second message must wait for the receiver, and then take the first one's place.
fn queued() {
    let (ring, counters) = (shared::fresh(), Arc::<Counters>::default());
    let pass = move |sends: bool, bytes: usize| {
        let sent: Vec<u8> = (bytes..2 * bytes).map(|index| index as u8).collect();
        let mut buffer = if sends { sent.clone() } else { vec![0; bytes] };
        let mut message = Message::new(buffer.as_mut_ptr() as u64, bytes as u64);
        // SAFETY: the ring is that long, each rank is at its own end, and the message is its buffer.
        unsafe {
            let queue = Queue::new(&counters, ring as _, shared::BYTES);
            while !message.is_done() {
                until(|| {
                    if sends { queue.send(&mut message) } else { queue.receive(&mut message, false).unwrap() }
                });
            }
        }
        assert_eq!(buffer, sent);
    };
    let [first, second] = [shared::BYTES - 64, 50];
    pass(true, first);
    on_two_ranks(move |rank| {
        if rank == 1 {
            pass(false, first);
        }
        pass(rank == 0, second);
    });
}

#[test]
fn headers_publish_an_area_and_free_it() {
    explore(rounds);
}

#[test]
fn frames_arrive_whole() {
    explore(framed::<Words>);
    explore(framed::<Lines>);
}

#[test]
fn a_queue_reuses_its_ring() {
    explore(queued);
}

#[test]
fn each_model_fails_without_its_releases_or_its_acquires() {
    for (name, model) in [("rounds", rounds as fn()), ("lines", framed::<Lines>), ("queue", queued)] {
        for ordering in [Release, Acquire] {
            let run = std::thread::spawn(move || {
                shared::WEAKENED.set(Some(ordering));
                explore(model);
            });
            assert!(run.join().is_err(), "{name} passes without {ordering:?}");
        }
    }
}
