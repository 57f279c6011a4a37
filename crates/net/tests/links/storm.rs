//! Random traffic between all ranks at once.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use unisono_bootstrap::{Error, ErrorKind, Session};
use unisono_net::link::{Event, LinkKind, MESSAGE_BYTES, Memory, Write};

use crate::common::DEADLINE;
use crate::link::pattern;
use crate::on_sessions;

/// Several times the window in which a fabric's operations are put back in order.
const CALLS: usize = 700;
const SHARE_BYTES: usize = 8 << 20;

/// One of the calls that a rank makes to each other: a message, or a write of these bytes of its share.
struct Call {
    start: usize,
    head: usize,
    end: usize,
    is_message: bool,
    is_registered: bool,
}

fn word_of(index: usize) -> u16 {
    (index as u16).wrapping_sub(100)
}

fn calls(sender: usize) -> Vec<Call> {
    let (mut dice, mut end) = (fastrand::Rng::with_seed(sender as u64), 0);
    let mut draw = || {
        let (start, is_message, head) = (end, dice.u8(..4) == 0, [0, 0, 5, 64][dice.usize(..4)]);
        let longest = if dice.u8(..20) == 0 { 200_000 } else { [0, 9, 5000][dice.usize(..3)] };
        end += (head + dice.usize(..=longest)).min(if is_message { MESSAGE_BYTES } else { usize::MAX });
        Call { start, head, end, is_message, is_registered: dice.bool() }
    };
    (0..CALLS).map(|_| draw()).collect()
}

/// Every rank makes all its calls at once. Data is checked at its event, and a source is spoilt as soon as it is free.
///
/// A double takes the host's memory for a GPU's, and makes a GPU's demands of it.
pub fn storm(session: Arc<Session>, is_on_gpu: bool) {
    blow(session, if is_on_gpu { Memory::Cuda(0) } else { Memory::Host }, None);
}

/// Each rank aborts when it has received a part of the calls, or of another's abort.
pub fn abort_in_a_storm(kind: LinkKind) {
    on_sessions("aba", kind, |session| blow(session, Memory::Host, Some(CALLS / 3)));
}

fn blow(session: Arc<Session>, memory: Memory, aborts_after: Option<usize>) {
    let (rank, ranks) = (session.rank(), session.ranks());
    let (truths, calls): (Vec<_>, Vec<_>) =
        (0..ranks).map(|rank| (pattern(rank, SHARE_BYTES), calls(rank))).unzip();
    let (mut inbox, mut sources) = (vec![0u8; ranks * SHARE_BYTES], truths[rank].repeat(ranks));
    let mut link = unisono_net::open_link(&session, "a storm").unwrap();
    assert!(link.serves(memory));
    // SAFETY: both outlive the link.
    let [target, source] = [&mut inbox, &mut sources]
        .map(|bytes| unsafe { link.register(bytes.as_mut_ptr(), bytes.len(), memory) }.unwrap());
    let Ok(targets) = session.all_gather("regions", &target) else { return assert!(aborts_after.is_some()) };
    let mut unsent = vec![VecDeque::new(); ranks];
    let mut loose = sources.clone();
    for (index, call) in calls[rank].iter().enumerate() {
        for peer in (0..ranks).filter(|&peer| peer != rank) {
            if call.is_message {
                link.send(peer, &truths[rank][call.start..call.end]).unwrap();
                continue;
            }
            let whole = if call.is_registered { &mut sources } else { &mut loose };
            let from = whole.as_mut_ptr().wrapping_add(peer * SHARE_BYTES + call.start + call.head);
            let write = Write {
                head: &truths[rank][call.start..][..call.head],
                source: from,
                bytes: call.end - call.start - call.head,
                registered: call.is_registered.then_some(source),
                target: targets[peer],
                offset: (rank * SHARE_BYTES + call.start) as u64,
                word: word_of(index),
            };
            unsent[peer].push_back((write.word, from, write.bytes));
            // SAFETY: the source is left alone until it has been sent.
            unsafe { link.write(peer, &write) }.unwrap();
        }
    }
    let (mut received, began) = (vec![0; ranks], Instant::now());
    while received.iter().sum::<usize>() < (ranks - 1) * CALLS
        || unsent.iter().any(|writes| !writes.is_empty())
    {
        assert!(began.elapsed() < DEADLINE, "rank {rank} has received {received:?}");
        if aborts_after
            .is_some_and(|calls| received.iter().sum::<usize>() > calls || session.abort_flag().is_raised())
        {
            return session.abort_flag().raise(Error::new(ErrorKind::Aborted, "a test"));
        }
        session.abort_flag().check().unwrap();
        let mut check = |event: Event<'_>| {
            let (peer, found) = match event {
                Event::Sent { peer, word } => {
                    let (oldest, from, bytes) = unsent[peer].pop_front().unwrap();
                    assert_eq!(word, oldest);
                    // SAFETY: the source is ours again.
                    return unsafe { from.write_bytes(0xee, bytes) };
                }
                Event::Message { peer, bytes } => (peer, bytes),
                Event::Written { peer, word } => {
                    let call = &calls[peer][received[peer]];
                    assert_eq!((word, call.is_message), (word_of(received[peer]), false));
                    (peer, &inbox[peer * SHARE_BYTES..][call.start..call.end])
                }
            };
            let Call { start, end, .. } = calls[peer][received[peer]];
            assert!(
                *found == truths[peer][start..end],
                "wrong data in call {} of rank {peer}",
                received[peer]
            );
            received[peer] += 1;
        };
        if !link.poll(None, &mut check).unwrap() {
            link.sleep(None, Duration::from_millis(1)).unwrap();
        }
    }
}
