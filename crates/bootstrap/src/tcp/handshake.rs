//! The three messages by which both ends of a connection prove that they know the secret, without sending it.
//!
//! The listener sends a challenge. The caller sends a *hello*: whom it wants, who it is, a challenge of its own,
//! and a keyed hash of all that. The listener answers with a verdict and its own keyed hash. The messages have
//! fixed lengths, and no version may change them.
//!
//! Under a key, a Noise message follows the hello and an accepting answer, and all after that is encrypted.

use rustix::io::Result;

use super::Site;
use super::encryption::{Cipher, OPENING_BYTES, Opening};
use super::key::{Key, Secret};

pub(crate) type Challenge = [u8; 16];

const MAGIC: &[u8; 8] = b"unisono\0";
const BODY_BYTES: usize = 58;
const PLAIN_HELLO_BYTES: usize = BODY_BYTES + 32;
pub(crate) const HELLO_BYTES: usize = PLAIN_HELLO_BYTES + OPENING_BYTES;
/// The bit in the number of a caller's stream that announces a Noise message.
const ENCRYPTS: u16 = 1 << 15;
pub(crate) const ANSWER_BYTES: usize = 33;

/// What opens one service.
#[derive(Clone, Copy)]
pub struct Credentials {
    pub secret: Secret,
    /// No secret. From it the maker of an id works out the id's secret again.
    pub family: [u8; 8],
    pub service: [u8; 16],
    /// What the connection is encrypted under.
    pub key: Option<Key>,
}

/// Who calls.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Caller {
    pub rank: u16,
    /// Tells one rank's connections to a service apart.
    pub stream: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    /// There is no such service. This answer carries no proof.
    Unknown,
    Accepted,
    /// The service has another connection for the purpose.
    Declined,
    /// The caller knows the id, but its proof is wrong. This answer carries no proof either.
    WrongKey,
}

/// A hello, of which nothing is to be believed until it [is proven](Self::is_proven).
pub(crate) struct Hello {
    pub bytes: [u8; HELLO_BYTES],
    pub challenge: Challenge,
}

impl Hello {
    pub fn new(
        credentials: &Credentials,
        site: Site,
        caller: Caller,
        challenge: Challenge,
        own_challenge: Challenge,
    ) -> Self {
        let stream = caller.stream | if credentials.key.is_some() { ENCRYPTS } else { 0 };
        let (rank, stream) = (caller.rank.to_le_bytes(), stream.to_le_bytes());
        let body =
            [&MAGIC[..], &credentials.family, &credentials.service, &site.0, &rank, &stream, &own_challenge]
                .concat();
        let mut hello = Self { bytes: [0; HELLO_BYTES], challenge };
        hello.bytes[..BODY_BYTES].copy_from_slice(&body);
        let proof = hello.proof(&credentials.secret, None);
        hello.bytes[BODY_BYTES..PLAIN_HELLO_BYTES].copy_from_slice(proof.as_bytes());
        hello
    }

    /// Adds the caller's Noise message, if there is a key.
    pub fn open_encryption(&mut self, credentials: &Credentials) -> Result<Option<Opening>> {
        let Some(key) = credentials.key else { return Ok(None) };
        let (opening, message) = Opening::new(&key.for_noise(&credentials.secret), &self.context())?;
        self.bytes[PLAIN_HELLO_BYTES..].copy_from_slice(&message);
        Ok(Some(opening))
    }

    /// The listener's end of the encryption, and the Noise message that follows its answer.
    pub fn accept_encryption(&self, key: Key, secret: &Secret) -> Result<(Cipher, [u8; OPENING_BYTES])> {
        Cipher::accept(&key.for_noise(secret), &self.context(), &self.bytes[PLAIN_HELLO_BYTES..])
    }

    fn context(&self) -> Vec<u8> {
        [&self.challenge, &self.bytes[..BODY_BYTES]].concat()
    }

    /// How many of its bytes travel, as far as those that have come can tell.
    pub fn length(&self) -> usize {
        if u16::from_le_bytes(self.field(40)) & ENCRYPTS == 0 { PLAIN_HELLO_BYTES } else { HELLO_BYTES }
    }

    /// Whether a hello can begin like this.
    pub fn may_start_with(bytes: &[u8]) -> bool {
        bytes.iter().zip(MAGIC).all(|(found, expected)| found == expected)
    }

    pub fn family(&self) -> [u8; 8] {
        self.field(8)
    }

    pub fn service(&self) -> [u8; 16] {
        self.field(16)
    }

    /// Where the caller believes that it has arrived.
    pub fn site(&self) -> Site {
        Site(self.field(32))
    }

    pub fn caller(&self) -> Caller {
        Caller {
            rank: u16::from_le_bytes(self.field(38)),
            stream: u16::from_le_bytes(self.field(40)) & !ENCRYPTS,
        }
    }

    pub fn is_proven(&self, secret: &Secret) -> bool {
        // Hashes compare in constant time.
        self.proof(secret, None) == self.bytes[BODY_BYTES..PLAIN_HELLO_BYTES]
    }

    pub fn answer(&self, secret: &Secret, verdict: Verdict) -> [u8; ANSWER_BYTES] {
        let mut answer = [verdict as u8; ANSWER_BYTES];
        answer[1..].copy_from_slice(self.proof(secret, Some(verdict)).as_bytes());
        answer
    }

    /// An answer that proves nothing counts as unknown.
    pub fn verdict(&self, secret: &Secret, answer: &[u8; ANSWER_BYTES]) -> Verdict {
        if *answer == [Verdict::WrongKey as u8; ANSWER_BYTES] {
            return Verdict::WrongKey;
        }
        let is_given = |verdict: &Verdict| self.proof(secret, Some(*verdict)) == answer[1..];
        [Verdict::Accepted, Verdict::Declined].into_iter().find(is_given).unwrap_or(Verdict::Unknown)
    }

    /// The caller's proof, or with a verdict the listener's.
    fn proof(&self, secret: &Secret, verdict: Option<Verdict>) -> blake3::Hash {
        let mut hasher = blake3::Hasher::new_keyed(&blake3::derive_key("unisono handshake", secret));
        hasher.update(&self.challenge).update(&self.bytes[..BODY_BYTES]);
        hasher.update(verdict.map(|verdict| verdict as u8).as_slice()).finalize()
    }

    fn field<const BYTES: usize>(&self, start: usize) -> [u8; BYTES] {
        crate::first_bytes(&self.bytes[start..])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_secret_proves_a_hello_and_only_for_its_challenge() {
        let (secret, caller) = (*b"a job's secret..", Caller { rank: 300, stream: 2 });
        let credentials = Credentials { secret, family: [1; 8], service: [2; 16], key: None };
        let hello = Hello::new(&credentials, Site([3; 6]), caller, [4; 16], [5; 16]);
        assert_eq!(
            (hello.family(), hello.service(), hello.site(), hello.caller()),
            ([1; 8], [2; 16], Site([3; 6]), caller)
        );
        assert!(hello.is_proven(&secret) && !hello.is_proven(&[0; 16]));
        assert!(!Hello { challenge: [6; 16], ..hello }.is_proven(&secret));
        for index in 0..hello.length() {
            let mut bytes = hello.bytes;
            bytes[index] ^= 1;
            assert!(!Hello { bytes, ..hello }.is_proven(&secret), "byte {index}");
        }
        let answer = hello.answer(&secret, Verdict::Accepted);
        assert_eq!(hello.verdict(&secret, &answer), Verdict::Accepted);
        assert_eq!(hello.verdict(&secret, &hello.answer(&[0; 16], Verdict::Accepted)), Verdict::Unknown);
        assert!(
            [&hello.bytes[..], &answer]
                .concat()
                .windows(4)
                .all(|seen| secret.windows(4).all(|part| part != seen))
        );
    }
}
