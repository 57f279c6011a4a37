//! One rank's conversation with one other: the requests that it has made, and the records that it has yet to send.

use std::collections::VecDeque;

use super::record::{RECORD_BYTES, Record, Verb};
use super::{Action, Change, PIECE_BYTES, Ranges, Request, Target};
use crate::link::{Link, MESSAGE_BYTES, Memory, Region, Write};
use unisono_bootstrap::{Error, ErrorKind, Result, SharedMemory};

const MOST_REQUESTS: u64 = 4096;
/// Longer payloads go through an inbox.
const SHORT_BYTES: usize = MESSAGE_BYTES - RECORD_BYTES;
/// An inbox has this many slots for its peer's puts, and then as many for the answers to its owner's gets.
const SLOTS: usize = 16;
const SLOT_BYTES: usize = 2 * RECORD_BYTES + PIECE_BYTES;

/// A long payload.
enum Payload {
    /// The user's, in the put that has this ticket.
    Lent {
        ticket: u64,
        address: usize,
    },
    Owned(Vec<u8>),
}

enum Outgoing {
    Records(Vec<u8>),
    Long(Record, usize, Payload),
}

#[derive(Default)]
pub struct Peer {
    /// How many requests this rank has made, which is the last one's ticket, and how many are complete.
    pub issued: u64,
    pub done: u64,
    /// Each unanswered request's ticket, and the address and the length of its answer.
    unanswered: VecDeque<(u64, usize, usize)>,
    /// The tickets of the requests that hold a slot.
    long_requests: VecDeque<u64>,
    long_puts: usize,
    /// How many of the peer's requests have been served, and how many it has been told of.
    served: u64,
    reported: u64,
    long_answers: usize,
    outgoing: VecDeque<Outgoing>,
    /// The payloads that the link still uses.
    in_flight: VecDeque<Payload>,
    wants_inbox: bool,
    inbox: Option<SharedMemory>,
    outbox: Option<Region>,
}

impl Peer {
    /// Gives the ticket, or `None` if the request must wait for room.
    ///
    /// # Safety
    /// As for [`Remote::request`](super::Remote::request).
    pub unsafe fn request(&mut self, request: &Request, local: *mut u8) -> Option<u64> {
        let Request { action, place, bytes } = *request;
        let (is_long, ticket) = (bytes > SHORT_BYTES, self.issued + 1);
        self.wants_inbox |= is_long;
        let has_slot = self.outbox.is_some() && self.long_requests.len() < SLOTS;
        if self.issued - self.done >= MOST_REQUESTS || (is_long && !has_slot) {
            return None;
        }
        let record = |verb| Record::new(verb, bytes, [place, 0, 0]);
        match action {
            Action::Put if is_long => {
                let payload = Payload::Lent { ticket, address: local as usize };
                self.outgoing.push_back(Outgoing::Long(record(Verb::Put), self.long_puts % SLOTS, payload));
                self.long_puts += 1;
            }
            // SAFETY: the caller's promise.
            Action::Put => self.say(record(Verb::Put), unsafe { std::slice::from_raw_parts(local, bytes) }),
            Action::Get => self.say(record(Verb::Get), &[]),
            Action::Change(Change { op, value, expected, fetches }) => {
                let verb = if fetches { Verb::Fetch } else { Verb::Update };
                self.say(Record { op, words: [place, value, expected], ..record(verb) }, &[]);
            }
        }
        self.unanswered.extend(request.answer_bytes().map(|bytes| (ticket, local as usize, bytes)));
        self.long_requests.extend(is_long.then_some(ticket));
        self.issued = ticket;
        Some(ticket)
    }

    /// Whether a put's source is free again.
    pub fn has_copied(&self, ticket: u64) -> bool {
        let queued = self.outgoing.iter().filter_map(|outgoing| match outgoing {
            Outgoing::Long(.., payload) => Some(payload),
            Outgoing::Records(_) => None,
        });
        let holds =
            |payload: &Payload| matches!(*payload, Payload::Lent { ticket: held, .. } if held <= ticket);
        !self.in_flight.iter().chain(queued).any(holds)
    }

    /// Whether more is queued than one message that still has room.
    pub fn has_backlog(&self) -> bool {
        self.outgoing.len() > 1 || matches!(self.outgoing.front(), Some(Outgoing::Long(..)))
    }

    fn say(&mut self, record: Record, payload: &[u8]) {
        match self.outgoing.back_mut() {
            Some(Outgoing::Records(records)) if records.len() + payload.len() <= SHORT_BYTES => {
                records.extend(record.encode());
                records.extend(payload);
            }
            _ => self.outgoing.push_back(Outgoing::Records([&record.encode(), payload].concat())),
        }
    }

    /// Whether requests have been served since the last report.
    pub fn is_owed_report(&self) -> bool {
        self.served > self.reported
    }

    /// Says that they are complete.
    pub fn report(&mut self) {
        if self.is_owed_report() {
            self.reported = self.served;
            self.say(Record::new(Verb::Done, 0, [self.served, 0, 0]), &[]);
        }
    }

    /// Hands the link all that is queued for `rank`.
    pub fn flush(&mut self, link: &mut dyn Link, rank: usize) -> Result<()> {
        if self.wants_inbox && self.inbox.is_none() {
            let inbox = self.inbox.insert(SharedMemory::create(2 * SLOTS * SLOT_BYTES)?);
            inbox.close_fd();
            // SAFETY: the link is dropped before its peers.
            let Region { key, base, bytes } =
                unsafe { link.register(inbox.address(), inbox.len(), Memory::Host) }?;
            self.say(Record::new(Verb::Inbox, 0, [key, base, bytes]), &[]);
        }
        while let Some(outgoing) = self.outgoing.pop_front() {
            let (record, slot, payload) = match outgoing {
                Outgoing::Records(records) => {
                    link.send(rank, &records)?;
                    continue;
                }
                Outgoing::Long(record, slot, payload) => (record, slot, payload),
            };
            let write = Write {
                head: &record.encode(),
                source: match &payload {
                    Payload::Lent { address, .. } => *address as *const u8,
                    Payload::Owned(bytes) => bytes.as_ptr(),
                },
                bytes: record.bytes as usize,
                registered: None,
                target: self.outbox.unwrap_or_default(),
                offset: (slot * SLOT_BYTES) as u64,
                word: slot as u16,
            };
            self.in_flight.push_back(payload);
            // SAFETY: the payload is kept, by this or by its user, until the link has sent it.
            unsafe { link.write(rank, &write) }?;
        }
        Ok(())
    }

    pub fn note_sent(&mut self) {
        self.in_flight.pop_front();
    }

    /// Acts on the record that the peer `rank` has written in a slot.
    pub fn read_slot(&mut self, rank: usize, slot: usize, memory: (&Ranges, &mut dyn Target)) -> Result<()> {
        let inbox = self.inbox.as_ref().filter(|_| slot < 2 * SLOTS).ok_or_else(|| malformed(rank))?;
        // SAFETY: the slot lies in the inbox, which outlives this call, and the peer leaves it alone until it is done.
        let bytes = unsafe { std::slice::from_raw_parts(inbox.address().add(slot * SLOT_BYTES), SLOT_BYTES) };
        let (record, payload, _) = Record::decode(bytes).ok_or_else(|| malformed(rank))?;
        self.act(rank, record, payload, memory)
    }

    /// Acts on the records in a message of the peer `rank`.
    pub fn read(
        &mut self,
        rank: usize,
        mut message: &[u8],
        memory: (&Ranges, &mut dyn Target),
    ) -> Result<()> {
        while !message.is_empty() {
            let (record, payload, rest) = Record::decode(message).ok_or_else(|| malformed(rank))?;
            self.act(rank, record, payload, (memory.0, memory.1))?;
            message = rest;
        }
        Ok(())
    }

    fn act(
        &mut self,
        rank: usize,
        record: Record,
        payload: &[u8],
        memory: (&Ranges, &mut dyn Target),
    ) -> Result<()> {
        let (Record { verb, op, words: [first, value, expected], .. }, bytes) =
            (record, record.bytes as usize);
        let action = match verb {
            Verb::Put if bytes <= PIECE_BYTES => Action::Put,
            Verb::Get if bytes <= PIECE_BYTES => Action::Get,
            Verb::Update | Verb::Fetch => {
                Action::Change(Change { op, value, expected, fetches: verb == Verb::Fetch })
            }
            Verb::Answer => {
                let awaited = self.unanswered.pop_front().filter(|&(.., awaited)| awaited == bytes);
                let (_, address, _) = awaited.ok_or_else(|| malformed(rank))?;
                // SAFETY: the request's maker keeps these bytes until it is complete, which it is not before this.
                unsafe { (address as *mut u8).copy_from_nonoverlapping(payload.as_ptr(), bytes) };
                return Ok(());
            }
            Verb::Done if (self.done..=self.issued).contains(&first) && self.is_answered(first) => {
                self.done = first;
                self.long_requests.retain(|&ticket| ticket > first);
                return Ok(());
            }
            Verb::Inbox => {
                (self.outbox, self.wants_inbox) =
                    (Some(Region { key: first, base: value, bytes: expected }), true);
                return Ok(());
            }
            _ => return Err(malformed(rank)),
        };
        let request = Request { action, place: first, bytes };
        let mut answer = vec![0; request.answer_bytes().unwrap_or(0)];
        request.serve(rank, memory, payload, &mut answer)?;
        self.served += 1;
        let record = Record::new(Verb::Answer, answer.len(), [0; 3]);
        if answer.len() > SHORT_BYTES {
            self.outgoing.push_back(Outgoing::Long(
                record,
                SLOTS + self.long_answers % SLOTS,
                Payload::Owned(answer),
            ));
            self.long_answers += 1;
        } else if request.answer_bytes().is_some() {
            self.say(record, &answer);
        }
        Ok(())
    }

    fn is_answered(&self, ticket: u64) -> bool {
        self.unanswered.front().is_none_or(|&(oldest, ..)| oldest > ticket)
    }
}

#[cold]
fn malformed(rank: usize) -> Error {
    let message =
        format!("PE {rank} sent a one-sided request or answer that makes no sense; use one build on all");
    Error::new(ErrorKind::Remote, message).blaming(rank)
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: usize = 0x1000;
    const BYTES: usize = 100;

    /// Touches no memory, and counts the accesses.
    struct Guard(usize);

    impl Guard {
        fn admit(&mut self, address: usize, bytes: usize) -> Result<()> {
            assert!(START <= address && address + bytes <= START + BYTES, "{bytes} bytes at {address:#x}");
            self.0 += 1;
            Ok(())
        }
    }

    impl Target for Guard {
        unsafe fn put(&mut self, address: usize, from: &[u8]) -> Result<()> {
            self.admit(address, from.len())
        }

        unsafe fn get(&mut self, into: &mut [u8], address: usize) -> Result<()> {
            self.admit(address, into.len())
        }

        unsafe fn change(&mut self, address: usize, bytes: usize, _: Change) -> Result<Option<u64>> {
            assert!(bytes.is_power_of_two() && bytes <= 8 && address.is_multiple_of(bytes));
            self.admit(address, bytes).map(|()| Some(0))
        }

        fn complete(&mut self) -> Result<()> {
            Ok(())
        }
    }

    #[test]
    fn no_record_reaches_beyond_the_open_ranges_or_an_answers_buffer() {
        let (ranges, mut guard, mut refusals) = (Ranges::default(), Guard(0), 0);
        // SAFETY: the guard touches no memory.
        unsafe { (0..2).for_each(|number| ranges.open(number, START + number as usize * BYTES, BYTES)) };
        ranges.close(1);
        let places =
            [0, 1, 2, 92, 96, 99, 100, 101, (1 << 44) - 1, Ranges::place(1, 0), u64::MAX - 7, u64::MAX];
        let lengths = [0, 1, 3, 4, 8, 9, 16, 100, 101, PIECE_BYTES as u32 + 1, u32::MAX];
        for (place, bytes) in places.into_iter().flat_map(|place| lengths.map(|bytes| (place, bytes))) {
            for (verb, sent) in
                (0..9).flat_map(|verb| [31, 32, 32 + bytes.min(200) as usize].map(|sent| (verb, sent)))
            {
                let (mut peer, mut buffer) = (Peer::default(), [0u8; 256]);
                // SAFETY: the buffer outlives the peer's use.
                unsafe {
                    peer.request(&Request { action: Action::Get, place: 0, bytes: 8 }, buffer.as_mut_ptr())
                };
                let mut message = Record::new(Verb::Put, bytes as usize, [place; 3]).encode().to_vec();
                message[0] = verb;
                message.resize(sent, 0xff);
                if let Err(error) = peer.read(5, &message, (&ranges, &mut guard)) {
                    assert_eq!(error.rank(), Some(5));
                    refusals += 1;
                }
                assert!(buffer[8..] == [0; 248] && peer.done == 0);
                assert!(peer.read_slot(5, 0, (&ranges, &mut guard)).is_err());
            }
        }
        assert!(guard.0 > 100 && refusals > 1000, "{} were served and {refusals} refused", guard.0);
    }
}
