//! The requests that a PE has made of other machines: those that wait for room on the link, and each context's last.

use std::collections::{BTreeMap, VecDeque};

use unisono_bootstrap::Result;
use unisono_net::remote::{PIECE_BYTES, Remote, Request, Target};

/// A PE's backlog holds so many transfers, of any length.
const MOST_WAITING: usize = 4096;

/// Every request enters here, so those for one PE keep their order, and each piece's ticket is known beforehand.
pub struct Requests {
    pub remote: Remote,
    /// By PE: what is left of each transfer, and its local address.
    backlogs: Vec<VecDeque<(Request, usize)>>,
    /// The PEs whose backlog is not empty.
    behind: Vec<usize>,
    /// By PE: the ticket of the backlog's last piece.
    promised: Vec<u64>,
    /// By context and PE: the last ticket, until it is seen to be done.
    open: BTreeMap<(usize, usize), u64>,
}

impl Requests {
    pub fn new(remote: Remote, pes: usize) -> Self {
        let (backlogs, promised) = (vec![VecDeque::new(); pes], vec![0; pes]);
        Self { remote, backlogs, behind: Vec::new(), promised, open: BTreeMap::new() }
    }

    /// Gives the ticket of the last piece, or `None` if the backlog is full.
    ///
    /// # Safety
    /// As for [`Remote::request`].
    pub unsafe fn add(
        &mut self,
        context: usize,
        pe: usize,
        request: Request,
        local: usize,
    ) -> Result<Option<u64>> {
        let waiting = self.backlogs[pe].len();
        if waiting >= MOST_WAITING {
            return Ok(None);
        }
        self.backlogs[pe].push_back((request, local));
        self.promised[pe] += request.bytes.div_ceil(PIECE_BYTES).max(1) as u64;
        self.open.insert((context, pe), self.promised[pe]);
        if waiting == 0 {
            self.issue(pe)?;
            self.behind.extend((!self.backlogs[pe].is_empty()).then_some(pe));
        }
        Ok(Some(self.promised[pe]))
    }

    /// As [`Remote::turn`], and then fills the room that has come free.
    pub fn turn(&mut self, target: &mut dyn Target) -> Result<bool> {
        let (has_moved, mut has_issued) = (self.remote.turn(target)?, false);
        for index in 0..self.behind.len() {
            has_issued |= self.issue(self.behind[index])?;
        }
        if has_issued {
            self.behind.retain(|&pe| !self.backlogs[pe].is_empty());
            self.remote.flush()?;
        }
        Ok(has_moved || has_issued)
    }

    /// Whether the sources of the puts to `pe` are free, up to this ticket.
    pub fn has_copied(&self, pe: usize, ticket: u64) -> bool {
        self.remote.issued(pe) >= ticket && self.remote.has_copied(pe, ticket)
    }

    /// The PEs and the tickets that complete the requests of one context, or of all.
    pub fn incomplete(&mut self, context: Option<usize>) -> Vec<(usize, u64)> {
        self.open.retain(|&(_, pe), ticket| self.remote.done(pe) < *ticket);
        let chosen = self.open.iter().filter(|((its, _), _)| context.is_none_or(|context| context == *its));
        chosen.map(|(&(_, pe), &ticket)| (pe, ticket)).collect()
    }

    /// Hands over the pieces for which there is room, and says whether there were any.
    fn issue(&mut self, pe: usize) -> Result<bool> {
        let before = self.remote.issued(pe);
        while let Some((rest, local)) = self.backlogs[pe].front_mut() {
            let piece = Request { bytes: rest.bytes.min(PIECE_BYTES), ..*rest };
            // SAFETY: the promise that came with the transfer.
            if unsafe { self.remote.request(pe, &piece, *local as *mut u8) }?.is_none() {
                break;
            }
            rest.place += piece.bytes as u64;
            rest.bytes -= piece.bytes;
            *local += piece.bytes;
            if rest.bytes == 0 {
                self.backlogs[pe].pop_front();
            }
        }
        Ok(self.remote.issued(pe) > before)
    }
}
