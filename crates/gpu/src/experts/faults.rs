//! The words for what a kernel or the host has found wrong.

use std::fmt;

use unisono_bootstrap::{Error, ErrorKind, Session};

use super::layout::{Fault, Finding, Kind, Signature};

impl fmt::Display for Kind {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::Layout => "a layout",
            Self::Quantize => "a quantisation",
            Self::Count => "the count before a dispatch",
            Self::Route | Self::Dispatch => "a dispatch",
            Self::Repeat => "a repeated dispatch",
            Self::Combine => "a combine",
        })
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Self { by_expert, experts, top_k, hidden, side_words, most_tokens, blocks, .. } = *self;
        let grouping = if by_expert != 0 { "expert" } else { "rank" };
        write!(
            formatter,
            "{} by {grouping} (hidden size {hidden}, {}, {experts} experts, top {top_k}",
            self.kind(),
            self.dtype()
        )?;
        if side_words != 0 {
            write!(
                formatter,
                ", {side_words} {}",
                if self.kind() == Kind::Combine { "weights" } else { "words of scales" }
            )?;
        }
        if by_expert != 0 {
            write!(formatter, ", up to {most_tokens} tokens")?;
        }
        if blocks > 1 {
            write!(formatter, ", {blocks} blocks")?;
        }
        formatter.write_str(")")
    }
}

impl Finding {
    /// One that needs no signatures.
    pub fn new(fault: Fault, subject: u64, seen: u64, limit: u64) -> Self {
        Self { fault: fault as u64, subject, seen, limit, ..bytemuck::Zeroable::zeroed() }
    }

    /// The error, for the rank of `session` that found it.
    #[cold]
    pub fn explain(&self, session: &Session) -> Error {
        let (Self { subject, seen, limit, ours, theirs, .. }, own) = (*self, session.rank());
        let (us, peer) = (session.describe(own), subject as u32 as usize);
        let (culprit, message) = match Fault::numbered(self.fault as u32) {
            Some(Fault::NoSuchExpert) => (
                own,
                format!(
                    "token {subject} of {us} chose expert {}, which is out of range; choose from 0 to {}, or -1 for none",
                    seen as i64,
                    limit - 1
                ),
            ),
            Some(Fault::TooManyRows) => (
                own,
                format!(
                    "a dispatch brings {seen} tokens to {us}, which has made room for {limit}; make room for more"
                ),
            ),
            Some(Fault::TooManyTokens) => (
                peer,
                format!(
                    "{} dispatched {seen} tokens, but {us} has made room for {limit} from each rank; make room for more",
                    session.describe(peer)
                ),
            ),
            _ => {
                let (is_outvoted, them) =
                    (2 * (subject >> 32) as usize > session.ranks(), session.describe(peer));
                let difference = match bytemuck::bytes_of(&ours) == bytemuck::bytes_of(&theirs) {
                    true => format!("{them} and {us} called {ours} with the handles of different dispatches"),
                    false => format!("{them} called {theirs} but {us} called {ours}"),
                };
                (
                    if is_outvoted { own } else { peer },
                    format!(
                        "ranks disagree on a call: {difference}; make the same calls in the same order on all"
                    ),
                )
            }
        };
        Error::new(ErrorKind::InvalidUsage, message).blaming(culprit)
    }
}
