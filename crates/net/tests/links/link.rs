//! What every link must do.

use std::sync::Arc;
use std::time::{Duration, Instant};

use unisono_bootstrap::{ErrorKind, Result, Session};
use unisono_net::link::{Event, Link, LinkKind, MESSAGE_BYTES, Memory, Region, Write};

use crate::common::{DEADLINE, assert_error, eventually};
use crate::on_sessions;

/// Names the link under test, if that is not TCP.
pub const KIND_VARIABLE: &str = "TESTED_LINK";
const ROOM: usize = 12 << 20;

/// A link with a region at each rank, and the events that it has given.
struct End {
    link: Box<dyn Link>,
    memory: Vec<u8>,
    regions: Vec<Region>,
    /// By peer: a write's word, or a message.
    received: Vec<Vec<Result<u16, Vec<u8>>>>,
    sent: Vec<Vec<u16>>,
    session: Arc<Session>,
}

impl End {
    fn open(session: &Arc<Session>) -> Self {
        let (mut link, mut memory) = (unisono_net::open_link(session, "a test").unwrap(), vec![0; ROOM]);
        // SAFETY: the memory is dropped after the link.
        let region = unsafe { link.register(memory.as_mut_ptr(), ROOM, Memory::Host) }.unwrap();
        let (regions, ranks) = (session.all_gather("regions", &region).unwrap(), session.ranks());
        Self {
            link,
            memory,
            regions,
            received: vec![vec![]; ranks],
            sent: vec![vec![]; ranks],
            session: session.clone(),
        }
    }

    fn write(&mut self, peer: usize, offset: usize, head: &[u8], source: &[u8], word: u16) -> Result<()> {
        let (target, offset) = (self.regions[peer], offset as u64);
        let write = Write {
            head,
            source: source.as_ptr(),
            bytes: source.len(),
            registered: None,
            target,
            offset,
            word,
        };
        // SAFETY: the tests keep their sources until they are sent, or the session has failed.
        unsafe { self.link.write(peer, &write) }
    }

    fn until(&mut self, is_done: impl Fn(&Self) -> bool) -> Result<()> {
        let began = Instant::now();
        while !is_done(self) {
            assert!(began.elapsed() < DEADLINE);
            self.session.abort_flag().check()?;
            let mut note = |event: Event<'_>| match event {
                Event::Written { peer, word } => self.received[peer].push(Ok(word)),
                Event::Message { peer, bytes } => self.received[peer].push(Err(bytes.to_vec())),
                Event::Sent { peer, word } => self.sent[peer].push(word),
            };
            if !self.link.poll(None, &mut note)? {
                self.link.sleep(None, Duration::from_millis(100))?;
            }
        }
        Ok(())
    }
}

fn on_ends(layout: &str, body: impl Fn(usize, End) + Sync) {
    let kind = std::env::var(KIND_VARIABLE).map_or(LinkKind::Tcp, |name| name.parse().unwrap());
    on_sessions(layout, kind, |session| body(session.rank(), End::open(&session)));
}

pub fn pattern(seed: usize, bytes: usize) -> Vec<u8> {
    let mut data = vec![0; bytes];
    fastrand::Rng::with_seed(seed as u64).fill(&mut data);
    data
}

#[test]
fn writes_and_messages_arrive_in_order_from_all_at_once() {
    const LENGTHS: [usize; 6] = [3 << 20, 0, 1, 2049, 200_001, 16 << 10];
    let offset =
        |sender: usize, index: usize| sender * ROOM / 3 + LENGTHS[..index].iter().sum::<usize>() + 5 * index;
    let message = |index: usize| pattern(index, [MESSAGE_BYTES, 0, 7][index % 3]);
    for layout in ["aba", "aaa"] {
        on_ends(layout, |rank, mut end| {
            let (peers, sources) =
                ([(rank + 1) % 3, (rank + 2) % 3], LENGTHS.map(|bytes| pattern(rank + bytes, bytes)));
            for (index, source) in sources.iter().enumerate() {
                for peer in peers {
                    end.write(peer, offset(rank, index), b"head:", source, u16::MAX - index as u16).unwrap();
                    end.link.send(peer, &message(index)).unwrap();
                }
            }
            let is_done =
                |end: &End, peer: usize| end.received[peer].len() == 12 && end.sent[peer].len() == 6;
            end.until(|end| peers.iter().all(|&peer| is_done(end, peer)) && end.link.is_flushed()).unwrap();
            for peer in peers {
                for (index, bytes) in LENGTHS.into_iter().enumerate() {
                    let word = u16::MAX - index as u16;
                    assert_eq!(end.sent[peer][index], word);
                    assert_eq!(end.received[peer][2 * index..][..2], [Ok(word), Err(message(index))]);
                    let expected = [&b"head:"[..], &pattern(peer + bytes, bytes)].concat();
                    assert!(
                        end.memory[offset(peer, index)..].starts_with(&expected),
                        "{peer}'s write {index}"
                    );
                }
            }
        });
    }
}

#[test]
fn two_links_of_one_session_keep_apart_and_one_outlives_the_other() {
    on_ends("ab", |rank, first| {
        let mut ends = [End::open(&first.session), first];
        for (index, end) in ends.iter_mut().enumerate() {
            end.link.send(1 - rank, &[index as u8]).unwrap();
            end.until(|end| !end.received[1 - rank].is_empty() && end.link.is_flushed()).unwrap();
            assert_eq!(end.received[1 - rank], [Err(vec![index as u8])]);
        }
        let [mut kept, dropped] = ends;
        kept.session.all_gather("both have received", &()).unwrap();
        drop(dropped);
        kept.link.send(1 - rank, b"still there").unwrap();
        kept.until(|end| end.received[1 - rank].len() == 2 && end.link.is_flushed()).unwrap();
    });
}

#[test]
fn a_rank_that_leaves_at_once_has_still_delivered() {
    on_ends("ab", |rank, mut end| {
        let source = pattern(0, 2 << 20);
        if rank == 0 {
            end.write(1, 0, &[], &source, 9).unwrap();
            return end.until(|end| !end.sent[1].is_empty()).unwrap();
        }
        std::thread::sleep(Duration::from_millis(300));
        end.link.send(0, b"never read").unwrap();
        end.until(|end| !end.received[0].is_empty()).unwrap();
        assert!(end.memory.starts_with(&source));
        eventually(|| end.session.has_left(0));
        assert!(end.session.abort_flag().check().is_ok());
    });
}

#[test]
fn a_write_outside_the_region_is_refused_at_either_end() {
    on_ends("ab", |rank, mut end| {
        if rank == 0 {
            assert_eq!(end.write(1, ROOM - 1, &[1], &[1], 0).unwrap_err().kind(), ErrorKind::InvalidArgument);
            assert_eq!(
                end.link.send(1, &vec![0; end.link.longest_message() + 1]).unwrap_err().kind(),
                ErrorKind::InvalidArgument
            );
            end.regions[1].bytes += 8;
            end.write(1, ROOM - 1, &[1], &[1], 0).unwrap();
        }
        let error = end.until(|_| false).unwrap_err();
        assert_error(&error, ErrorKind::Remote, Some(0), &["outside"]);
        assert_eq!(end.memory[ROOM - 1], 0);
    });
}
