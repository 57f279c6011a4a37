//! What two ranks tell each other about one-sided access: 32 bytes, and for some verbs a payload.

pub const RECORD_BYTES: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    /// Stores its payload at a place.
    Put,
    /// Asks for an answer with the bytes at a place.
    Get,
    /// Changes a word.
    Update,
    /// Changes a word, and asks for an answer with its old value.
    Fetch,
    /// Its payload is what the oldest unanswered request asked for.
    Answer,
    /// The first word counts the requests that are complete.
    Done,
    /// The words are the region of the sender's inbox for the receiver.
    Inbox,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record {
    pub verb: Verb,
    pub op: u8,
    pub bytes: u32,
    /// For a request: its place, its operand and the value that it expects.
    pub words: [u64; 3],
}

impl Record {
    pub fn new(verb: Verb, bytes: usize, words: [u64; 3]) -> Self {
        Self { verb, op: 0, bytes: bytes as u32, words }
    }

    pub fn encode(&self) -> [u8; RECORD_BYTES] {
        let first = self.verb as u64 | u64::from(self.op) << 8 | u64::from(self.bytes) << 32;
        let words = [first, self.words[0], self.words[1], self.words[2]].map(u64::to_le_bytes);
        words.as_flattened().try_into().expect("they are four words")
    }

    /// The first record, its payload, and what follows.
    pub fn decode(bytes: &[u8]) -> Option<(Self, &[u8], &[u8])> {
        use Verb::*;
        let (record, rest) = bytes.split_first_chunk::<RECORD_BYTES>()?;
        let [first, words @ ..]: [u64; 4] =
            std::array::from_fn(|index| u64::from_le_bytes(record.as_chunks().0[index]));
        let verb = *[Put, Get, Update, Fetch, Answer, Done, Inbox].get(first as u8 as usize)?;
        let record = Self { verb, op: (first >> 8) as u8, bytes: (first >> 32) as u32, words };
        let (payload, rest) =
            rest.split_at_checked(if matches!(verb, Put | Answer) { record.bytes as usize } else { 0 })?;
        Some((record, payload, rest))
    }
}
