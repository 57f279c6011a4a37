//! One rank's ends of all its pipes: reserving room, sending, taking and releasing parcels.
//!
//! Over the link, a receiver makes a ring when it is first asked for one. It says what it has released in the
//! heads of its own parcels, and by a note only when half a lap has gone untold or the sender has asked.

use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;

use bytemuck::{Pod, Zeroable, bytes_of};
use unisono_bootstrap::{Error, ErrorKind, Result, Session};
use unisono_net::link::{Event, Link, Memory, Region, Write};

use super::nearby::Nearby;
use super::pages::Pages;
use super::ring::{HEAD, Head, Label, Placement, Ring};
use crate::machine;

/// The lanes, which keep a transfer that nobody has received yet out of the collectives' way.
pub(super) const COLLECTIVES: usize = 0;
pub(super) const TRANSFERS: usize = 1;

/// The word of a write that is not its parcel's last. That of the last is the lane.
const PARTIAL: u16 = 2;

/// The two pipes between this rank and a peer in one lane.
#[derive(Clone, Copy)]
pub(super) struct Pipe {
    pub peer: usize,
    pub lane: usize,
}

/// A parcel's place in the receiver's ring.
#[derive(Clone, Copy)]
pub(super) struct Reservation {
    pub pipe: Pipe,
    head: Head,
    offset: usize,
    /// How many parcels the receiver must first have released.
    awaited: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Note {
    kind: u32,
    lane: u32,
    values: [u64; 3],
}

// A note's kinds.
const ASKS_FOR_RING: u32 = 1;
const OFFERS_RING: u32 = 2;
const ASKS_FOR_RELEASE: u32 = 3;
const HAS_RELEASED: u32 = 4;

#[derive(Default)]
struct Ends {
    placement: Placement,
    written: u64,
    /// Where the next parcel from the peer lies, and how many have been released.
    offset: usize,
    released: u64,
    // The rest is for pipes over the link.
    peers_ring: Option<Region>,
    peers_releases: u64,
    ring: Option<Pages>,
    arrived: u64,
    untold_bytes: u64,
    /// The release that the peer waits to be told of.
    owed: Option<u64>,
}

pub(super) struct Pipes {
    /// Declared first, since it writes to the rings.
    pub link: Box<dyn Link>,
    pub nearby: Nearby,
    pub rings: [Ring; 2],
    /// By peer and lane.
    ends: Box<[[Ends; 2]]>,
    /// The receiver of each write whose source is still in use, oldest first.
    pub unsent: Vec<usize>,
    /// The peer that the link was last given something for.
    pub last_told: usize,
    /// Notes that a poll has found. It is empty in between.
    notes: Vec<(usize, Note)>,
    pub is_crowded: bool,
    rank: usize,
    pub session: Arc<Session>,
}

impl Pipes {
    /// A control call. A collective's parcel holds at most `area` bytes.
    pub fn new(session: Arc<Session>, area: usize) -> Result<Self> {
        let rings = [Ring::new(area, 2), Ring::new(area / 4, 4)];
        Ok(Self {
            is_crowded: machine::is_crowded(&session)?,
            nearby: Nearby::new(&session, rings)?,
            link: unisono_net::open_link(&session, "the host executor")?,
            rings,
            ends: (0..session.ranks()).map(|_| Default::default()).collect(),
            unsent: Vec::new(),
            last_told: session.rank(),
            notes: Vec::new(),
            rank: session.rank(),
            session,
        })
    }

    /// Finds the place for the pipe's next parcel, which is to be sent before another is reserved.
    #[inline]
    pub fn reserve(
        &mut self,
        pipe: Pipe,
        label: Label,
        bytes: usize,
        in_flight: usize,
    ) -> Result<Reservation> {
        let head =
            Head { label, released: 0, bytes: bytes as u64, lap: self.rings[pipe.lane].lap(in_flight) };
        assert!(self.rings[pipe.lane].admits(&head), "a parcel is no larger than the area");
        let ends = &mut self.ends[pipe.peer][pipe.lane];
        let (offset, awaited) = ends.placement.place(&head);
        let reservation = Reservation { pipe, head, offset, awaited };
        let question = if ends.peers_ring.is_some() { ASKS_FOR_RELEASE } else { ASKS_FOR_RING };
        if !self.nearby.holds(pipe.peer) && !self.has_room(&reservation) {
            self.tell(pipe, question, [awaited, 0, 0])?;
        }
        Ok(reservation)
    }

    #[inline]
    pub fn has_room(&self, &Reservation { pipe, awaited, .. }: &Reservation) -> bool {
        let ends = &self.ends[pipe.peer][pipe.lane];
        match self.nearby.pipe(self.rank, pipe.peer, pipe.lane) {
            Some((counters, _)) => counters.released.0.load(Acquire) >= awaited,
            None => ends.peers_ring.is_some() && ends.peers_releases >= awaited,
        }
    }

    /// Where the parcel's data goes, if the peer is on this machine.
    #[inline]
    pub fn mapped(&self, &Reservation { pipe, offset, .. }: &Reservation) -> Option<*mut u8> {
        self.nearby.pipe(self.rank, pipe.peer, pipe.lane).map(|(_, ring)| ring.wrapping_add(offset + HEAD))
    }

    /// Sends a parcel, which is [in place](Self::mapped) already or else is made of `pieces`: each an offset in its
    /// data, an address and a length. The first has the offset 0.
    ///
    /// # Safety
    /// There must be room, and the pieces must stay unchanged until `unsent` is empty or the session has failed.
    #[inline]
    pub unsafe fn send(
        &mut self,
        &Reservation { pipe, mut head, offset, .. }: &Reservation,
        pieces: impl Iterator<Item = (usize, *const u8, usize)>,
    ) -> Result<()> {
        let ends = &mut self.ends[pipe.peer][pipe.lane];
        ends.written += 1;
        if let Some((counters, ring)) = self.nearby.pipe(self.rank, pipe.peer, pipe.lane) {
            // SAFETY: the receiver has released this part of the ring, where heads are aligned.
            unsafe { ring.add(offset).cast::<Head>().write(head) };
            self.nearby.publish(&counters.written, ends.written, pipe.peer);
            return Ok(());
        }
        (head.released, ends.untold_bytes) = (ends.released, 0);
        self.last_told = pipe.peer;
        let target = ends.peers_ring.expect("there is room");
        let mut pieces = pieces.filter(|&(.., bytes)| bytes > 0).peekable();
        let mut piece = pieces.next_if(|&(start, ..)| start == 0).unwrap_or((0, std::ptr::null(), 0));
        let mut head = bytes_of(&head);
        loop {
            let ((start, source, bytes), next) = (piece, pieces.next());
            let offset = (offset + HEAD + start - head.len()) as u64;
            let word = if next.is_some() { PARTIAL } else { pipe.lane as u16 };
            // SAFETY: the caller vouches for the piece.
            unsafe {
                self.link
                    .write(pipe.peer, &Write { head, source, bytes, registered: None, target, offset, word })
            }?;
            self.unsent.push(pipe.peer);
            let Some(next) = next else { return Ok(()) };
            (piece, head) = (next, &[]);
        }
    }

    #[inline]
    pub fn has_parcel(&self, pipe: Pipe) -> bool {
        let ends = &self.ends[pipe.peer][pipe.lane];
        match self.nearby.pipe(pipe.peer, self.rank, pipe.lane) {
            Some((counters, _)) => counters.written.0.load(Acquire) > ends.released,
            None => ends.arrived > ends.released && ends.ring.is_some(),
        }
    }

    /// The head and the data of the parcel that [has come](Self::has_parcel). They stay until it is released.
    #[inline]
    pub fn take(&mut self, pipe: Pipe) -> Result<(Head, *const u8)> {
        let ends = &mut self.ends[pipe.peer][pipe.lane];
        let near = self.nearby.pipe(pipe.peer, self.rank, pipe.lane).map(|(_, ring)| ring);
        let ring = near.or(ends.ring.as_ref().map(|ring| ring.address)).expect("a parcel has come");
        // SAFETY: the head before was admitted, so this one lies inside the ring, and is aligned.
        let (head, data) =
            unsafe { (ring.add(ends.offset).cast::<Head>().read(), ring.add(ends.offset + HEAD)) };
        ends.peers_releases = ends.peers_releases.max(head.released);
        if self.rings[pipe.lane].admits(&head) { Ok((head, data)) } else { Err(self.garbled(pipe.peer)) }
    }

    /// Gives the room of the parcel that was taken back to its sender.
    #[inline]
    pub fn release(&mut self, pipe: Pipe, head: &Head) -> Result<()> {
        let ends = &mut self.ends[pipe.peer][pipe.lane];
        (ends.offset, ends.released) = (head.next(ends.offset), ends.released + 1);
        if let Some((counters, _)) = self.nearby.pipe(pipe.peer, self.rank, pipe.lane) {
            self.nearby.publish(&counters.released, ends.released, pipe.peer);
            return Ok(());
        }
        ends.untold_bytes += head.extent() as u64;
        let is_overdue = ends.untold_bytes > head.lap / 2;
        self.tell_releases(pipe, is_overdue)
    }

    /// Serves the link, and says whether anything happened.
    #[inline]
    pub fn poll(&mut self, awaited: Option<usize>) -> Result<bool> {
        let Self { link, ends, unsent, notes, .. } = self;
        let has_moved = link.poll(awaited, &mut |event| match event {
            Event::Written { peer, word } => {
                ends[peer].get_mut(usize::from(word)).into_iter().for_each(|ends| ends.arrived += 1)
            }
            Event::Message { peer, bytes } => {
                notes.push((peer, bytemuck::try_pod_read_unaligned(bytes).unwrap_or(Note::zeroed())))
            }
            Event::Sent { peer, .. } => {
                _ = unsent.iter().position(|&other| other == peer).map(|index| unsent.remove(index))
            }
        })?;
        while let Some((peer, note)) = self.notes.pop() {
            self.heed(Pipe { peer, lane: note.lane as usize }, note)?;
        }
        Ok(has_moved)
    }

    #[cold]
    pub fn garbled(&self, peer: usize) -> Error {
        let message =
            format!("{} sent damaged data; use one build of unisono on all", self.session.describe(peer));
        Error::new(ErrorKind::Remote, message).blaming(peer)
    }

    /// Notes may be heeded in any order.
    fn heed(&mut self, pipe: Pipe, Note { kind, values, .. }: Note) -> Result<()> {
        let Some(ends) = self.ends[pipe.peer].get_mut(pipe.lane) else { return Err(self.garbled(pipe.peer)) };
        match kind {
            ASKS_FOR_RING if ends.ring.is_none() => {
                let ring = ends.ring.insert(Pages::new(self.rings[pipe.lane].bytes())?);
                // SAFETY: the ring is dropped after the link.
                let Region { key, base, bytes } =
                    unsafe { self.link.register(ring.address, ring.bytes, Memory::Host) }?;
                return self.tell(pipe, OFFERS_RING, [key, base, bytes]);
            }
            OFFERS_RING => {
                ends.peers_ring = Some(Region { key: values[0], base: values[1], bytes: values[2] })
            }
            ASKS_FOR_RELEASE => {
                ends.owed = ends.owed.max(Some(values[0]));
                return self.tell_releases(pipe, false);
            }
            HAS_RELEASED => ends.peers_releases = ends.peers_releases.max(values[0]),
            _ => return Err(self.garbled(pipe.peer)),
        }
        Ok(())
    }

    /// Tells the sender what has been released, if it waits for that or if it is time `anyway`.
    #[inline]
    fn tell_releases(&mut self, pipe: Pipe, anyway: bool) -> Result<()> {
        let ends = &mut self.ends[pipe.peer][pipe.lane];
        let released = ends.released;
        if ends.owed.take_if(|owed| *owed <= released).is_none() && !anyway {
            return Ok(());
        }
        ends.untold_bytes = 0;
        self.tell(pipe, HAS_RELEASED, [released, 0, 0])
    }

    fn tell(&mut self, pipe: Pipe, kind: u32, values: [u64; 3]) -> Result<()> {
        self.last_told = pipe.peer;
        self.link.send(pipe.peer, bytes_of(&Note { kind, lane: pipe.lane as u32, values }))
    }
}
