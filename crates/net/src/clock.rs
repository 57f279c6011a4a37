//! Compares the clocks of a communicator's machines, by timing round trips.
//!
//! Each machine's first rank asks one of another machine, in a tree that is so wide that errors hardly add up.

use std::sync::Arc;
use std::time::Duration;

use unisono_bootstrap::{Result, Session, Stopwatch};

use crate::link::{Event, Link};
use crate::tcp::Tcp;

const FAN_OUT: usize = 128;
const ROUND_TRIPS: usize = 16;

/// What this rank must add to the nanoseconds of its clock, `now`, to get those of rank 0's. A control call.
pub fn clock_offset(session: &Arc<Session>, now: impl Fn() -> u64) -> Result<i64> {
    let mut leaders = Vec::new();
    for (rank, member) in session.members().iter().enumerate() {
        leaders.extend((member.machine == leaders.len()).then_some(rank));
    }
    let (own, parent) = (session.members()[session.rank()].machine, |machine: usize| (machine - 1) / FAN_OUT);
    let (mut link, mut offset) = (Tcp::open(session, "clocks")?, 0);
    if leaders[own] == session.rank() {
        if own > 0 {
            offset = compare(session, &mut link, leaders[parent(own)], &now)?;
        }
        let children =
            (1..leaders.len()).filter(|&machine| parent(machine) == own).map(|machine| leaders[machine]);
        // A child speaks only when it is spoken to, so one peer at a time has anything to say.
        for child in children {
            for _ in 0..=ROUND_TRIPS {
                link.send(child, &now().to_le_bytes())?;
                receive(session, &mut link, child)?;
            }
        }
    }
    drop(link);
    let offsets = session.all_gather("clock offsets", &offset)?;
    let path = std::iter::successors(Some(own), |&machine| (machine > 0).then(|| parent(machine)));
    Ok(path.map(|machine| offsets[leaders[machine]]).sum())
}

/// Each of the parent's times lies between the question's and its arrival.
fn compare(session: &Session, link: &mut Tcp, parent: usize, now: impl Fn() -> u64) -> Result<i64> {
    let (mut least, mut most) = (i64::MIN, i64::MAX);
    receive(session, link, parent)?;
    for _ in 0..ROUND_TRIPS {
        let asked = now();
        link.send(parent, &[])?;
        let theirs = receive(session, link, parent)?;
        (least, most) =
            (least.max(theirs.wrapping_sub(now()) as i64), most.min(theirs.wrapping_sub(asked) as i64));
    }
    link.send(parent, &[])?;
    // Containers of one computer share its clock.
    Ok(if (least..=most).contains(&0) { 0 } else { least.midpoint(most) })
}

fn receive(session: &Session, link: &mut Tcp, peer: usize) -> Result<u64> {
    let (began, mut warned, mut time) = (Stopwatch::start(), false, None);
    loop {
        link.poll(None, &mut |event| {
            if let Event::Message { bytes, .. } = event {
                time = Some(bytes.try_into().map_or(0, u64::from_le_bytes));
            }
        })?;
        if let Some(time) = time {
            return Ok(time);
        }
        if session.has_left(peer) {
            return Err(session.fail(session.departure(peer, &"the comparison of clocks")));
        }
        session.late(peer, &"the comparison of clocks", began.elapsed(), &mut warned)?;
        link.sleep(None, Duration::from_millis(50))?;
    }
}
