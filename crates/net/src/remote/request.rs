//! A request, and how its target checks it and carries it out.

use super::Ranges;
use unisono_bootstrap::{Error, ErrorKind, Result};

/// The most bytes that one request moves.
pub const PIECE_BYTES: usize = 64 << 10;

/// An atomic operation.
#[derive(Clone, Copy, Debug)]
pub struct Change {
    /// Its number, which the [`Target`] interprets.
    pub op: u8,
    /// Its operand.
    pub value: u64,
    /// What a comparison expects.
    pub expected: u64,
    /// Whether the old value is wanted, as 8 bytes.
    pub fetches: bool,
}

/// What a request does.
#[derive(Clone, Copy, Debug)]
pub enum Action {
    /// Copies from the local side.
    Put,
    /// Copies to the local side.
    Get,
    /// Changes an aligned word of 1, 2, 4 or 8 bytes, and may give its old value to the local side.
    Change(Change),
}

/// One access to a rank's [`Ranges`].
#[derive(Clone, Copy, Debug)]
pub struct Request {
    /// What it does.
    pub action: Action,
    /// See [`Ranges::place`].
    pub place: u64,
    /// Up to [`PIECE_BYTES`].
    pub bytes: usize,
}

/// The memory behind a rank's ranges.
///
/// # Safety
/// Each method's address lies in an open range with all its bytes, and a word is aligned.
#[allow(clippy::missing_safety_doc, reason = "the trait says it for all")]
pub trait Target {
    /// Starts a copy to `address`, after all earlier accesses.
    unsafe fn put(&mut self, address: usize, from: &[u8]) -> Result<()>;

    /// Reads, after all earlier accesses.
    unsafe fn get(&mut self, into: &mut [u8], address: usize) -> Result<()>;

    /// Gives the old value if it is wanted, or `None` if there is no such operation.
    unsafe fn change(&mut self, address: usize, bytes: usize, change: Change) -> Result<Option<u64>>;

    /// Waits until what was started is in place.
    fn complete(&mut self) -> Result<()>;
}

impl Request {
    /// How many bytes come back to the local side, if any do.
    pub fn answer_bytes(&self) -> Option<usize> {
        match self.action {
            Action::Get => Some(self.bytes),
            Action::Change(Change { fetches: true, .. }) => Some(size_of::<u64>()),
            _ => None,
        }
    }

    /// Carries out a request of the rank `origin`, of which nothing is trusted.
    ///
    /// `payload` is what a put brings, and `answer` has the length of the [answer](Self::answer_bytes).
    pub fn serve(
        &self,
        origin: usize,
        (ranges, target): (&Ranges, &mut dyn Target),
        payload: &[u8],
        answer: &mut [u8],
    ) -> Result<()> {
        let Self { action, place, bytes } = *self;
        // SAFETY: the range holds the bytes, and the lengths and the alignment are checked.
        let served = ranges.with(place, bytes, |address| unsafe {
            match action {
                Action::Put if payload.len() == bytes => target.put(address, payload).map(Some),
                Action::Get if answer.len() == bytes => target.get(answer, address).map(Some),
                Action::Change(change) if matches!(bytes, 1 | 2 | 4 | 8) && address.is_multiple_of(bytes) => {
                    let old = target.change(address, bytes, change)?;
                    Ok(old.map(|old| answer.copy_from_slice(&old.to_le_bytes()[..answer.len()])))
                }
                _ => Ok(None),
            }
        });
        served.unwrap_or(Ok(None))?.ok_or_else(|| self.refusal(origin))
    }

    /// The error for a request that cannot be served.
    #[cold]
    pub fn refusal(&self, origin: usize) -> Error {
        let Self { place, bytes, .. } = self;
        let message = format!(
            "PE {origin} asked for {bytes} bytes at offset {place:#x} of another PE's memory, which is not a symmetric \
             address or an open window there, or does not suit the operation"
        );
        Error::new(ErrorKind::InvalidUsage, message).blaming(origin)
    }
}
