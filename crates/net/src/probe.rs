//! Lets all ranks agree on whether a link works, and proves it with a write before a job relies on it.

use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use unisono_bootstrap::{Error, ErrorKind, Result, Session, SharedMemory, Stopwatch, info};

use crate::link::{Event, Link, MESSAGE_BYTES, Memory, Region, Write};
use crate::tended::{Tend, Tended};

/// The ranks compare notes after each round, so that one's error spares the others a long wait.
const ROUND: Duration = Duration::from_secs(1);
const ROUNDS: usize = 15;
/// Too long to travel as a message.
const BYTES: usize = 2 * MESSAGE_BYTES;

/// What was wrong with a link, on all ranks alike. The outer error is the session's.
pub type Attempt<T> = Result<Result<T, String>>;

/// Every rank's value, or the first rank's problem. A control call.
pub fn gather<T: Serialize + DeserializeOwned>(
    session: &Session,
    label: &str,
    own: Result<T>,
) -> Attempt<Vec<T>> {
    let own = own.map_err(|error| format!("on {}, {error}", session.describe(session.rank())));
    Ok(session.all_gather(label, &own)?.into_iter().collect())
}

/// Each rank writes to the next, and checks what the one before has written. A control call.
pub fn prove<T: Tend>(session: &Arc<Session>, label: &str, link: T) -> Attempt<Box<dyn Link>> {
    // They are declared first, and so outlive the link.
    let (target, source) = (SharedMemory::create(BYTES)?, pattern(session.rank()));
    let mut link = Tended::new(session, link);
    // SAFETY: the memory stays until it is deregistered below, or the link is dropped.
    let regions =
        match gather(session, label, unsafe { link.register(target.address(), BYTES, Memory::Host) })? {
            Ok(regions) => regions,
            Err(problem) => return Ok(Err(problem)),
        };
    Ok(exchange(session, label, &mut link, &regions, (&source, &target))?.map(|()| {
        link.deregister(regions[session.rank()]);
        link.trust();
        info!("rank {} uses {}", session.rank(), link.name());
        Box::new(link) as _
    }))
}

fn pattern(rank: usize) -> Vec<u8> {
    (0..BYTES).map(|index| (1 + (rank + index) % 251) as u8).collect()
}

fn exchange<T: Tend>(
    session: &Session,
    label: &str,
    link: &mut Tended<T>,
    regions: &[Region],
    (source, target): (&[u8], &SharedMemory),
) -> Attempt<()> {
    if session.ranks() == 1 {
        return Ok(Ok(()));
    }
    let [before, next] = [session.ranks() - 1, 1].map(|step| (session.rank() + step) % session.ranks());
    let (source, name, mut has_arrived) = (source.as_ptr(), link.name(), false);
    let write = Write {
        head: &[],
        source,
        bytes: BYTES,
        registered: None,
        target: regions[next],
        offset: 0,
        word: 0,
    };
    // SAFETY: the source outlives the link, or has been delivered.
    let begun = unsafe { link.write(next, &write) };
    let mut wait = |is_last: bool| {
        let began = Stopwatch::start();
        while !(has_arrived && link.is_delivered()) && began.elapsed() < ROUND {
            session.abort_flag().check()?;
            if !link.poll(None, &mut |event| has_arrived |= matches!(event, Event::Written { .. }))? {
                link.sleep(None, Duration::from_millis(1))?;
            }
        }
        // SAFETY: the memory has that length, and its only write has arrived.
        let is_right =
            has_arrived && *unsafe { std::slice::from_raw_parts(target.address(), BYTES) } == pattern(before);
        let is_done = is_right && link.is_delivered();
        if is_done || !is_last && is_right == has_arrived {
            return Ok(is_done);
        }
        let (way, peer) = if is_right { ("to", next) } else { ("from", before) };
        Err(Error::new(
            ErrorKind::System,
            format!("a trial write {way} {} did not come through {name}", session.describe(peer)),
        ))
    };
    for round in 1..=ROUNDS {
        match gather(session, label, begun.clone().and_then(|()| wait(round == ROUNDS)))? {
            Ok(are_done) if are_done.contains(&false) => {}
            outcome => return Ok(outcome.map(drop)),
        }
    }
    unreachable!("in the last round a rank is done or fails")
}
