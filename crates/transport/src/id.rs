//! The 128-byte id by which the ranks of a communicator find and recognise each other.
//!
//! | bytes | content |
//! | --- | --- |
//! | 0..7 | magic |
//! | 7 | layout version |
//! | 8..40 | secret |
//! | 40..56 | the machine that made it |
//! | 56 | 1 if the secret comes from a name, else 0 |
//! | 57..120 | zero; room for network addresses |
//! | 120..128 | checksum |

use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use crate::{Error, ErrorKind, Result, process};

const MAGIC: &[u8; 7] = b"unisono";
const LAYOUT: u8 = 1;
const LAYOUT_AT: usize = 7;
const SECRET: Range<usize> = 8..40;
const MACHINE: Range<usize> = 40..56;
const NAMED_AT: usize = 56;
const CHECKSUM: Range<usize> = 120..128;

/// Names one communicator. One rank makes it and hands it to the others; whoever holds it can join.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct UniqueId([u8; 128]);

impl UniqueId {
    /// A fresh id with a random secret. It holds no resource, so an unused one costs nothing.
    pub fn new() -> Result<Self> {
        Ok(Self::assemble(&process::random()?, &process::machine(), false))
    }

    /// The id that every process of this user on this machine gets for `name`.
    ///
    /// Since a name can be guessed, only this user's processes are admitted under it.
    pub fn from_name(name: &str) -> Self {
        let user = rustix::process::geteuid().as_raw().to_le_bytes();
        let machine = process::machine();
        let secret = blake3::derive_key("unisono named id", &[&machine[..], &user, name.as_bytes()].concat());
        Self::assemble(&secret, &machine, true)
    }

    /// Another id that all holders of this one can compute without talking, one for each `label`.
    #[must_use]
    pub fn derive(&self, label: &[u8]) -> Self {
        Self::assemble(&self.digest("unisono derived id", label), &self.0[MACHINE], self.is_named())
    }

    /// The form in which the id travels to other ranks.
    pub fn to_bytes(&self) -> [u8; 128] {
        self.0
    }

    /// Checks and reads what [`to_bytes`](Self::to_bytes) gave.
    pub fn from_bytes(bytes: &[u8; 128]) -> Result<Self> {
        let problem = if bytes == &[0; 128] {
            "is all zeros: make it on one rank and send it to the others before they use it".to_owned()
        } else if !bytes.starts_with(MAGIC) {
            "was made by another library: make sure that every rank loads unisono".to_owned()
        } else if bytes[LAYOUT_AT] != LAYOUT {
            let layout = bytes[LAYOUT_AT];
            format!("has layout version {layout}, not {LAYOUT}: use one version of unisono on every rank")
        } else if bytes[CHECKSUM] != checksum(bytes) {
            "is damaged: send all 128 bytes unchanged, as binary data".to_owned()
        } else {
            return Ok(Self(*bytes));
        };
        Err(Error::new(ErrorKind::InvalidArgument, format!("the unique id {problem}")))
    }

    pub(crate) fn is_from_this_machine(&self) -> bool {
        self.0[MACHINE] == process::machine()
    }

    pub(crate) fn is_named(&self) -> bool {
        self.0[NAMED_AT] != 0
    }

    /// A value that only holders of the secret can compute, and that does not reveal it.
    pub(crate) fn digest(&self, purpose: &str, input: &[u8]) -> [u8; 32] {
        blake3::Hasher::new_derive_key(purpose).update(&self.0[SECRET]).update(input).finalize().into()
    }

    fn assemble(secret: &[u8; 32], machine: &[u8], named: bool) -> Self {
        let mut bytes = [0; 128];
        bytes[..MAGIC.len()].copy_from_slice(MAGIC);
        bytes[LAYOUT_AT] = LAYOUT;
        bytes[SECRET].copy_from_slice(secret);
        bytes[MACHINE].copy_from_slice(machine);
        bytes[NAMED_AT] = named.into();
        let checksum = checksum(&bytes);
        bytes[CHECKSUM].copy_from_slice(&checksum);
        Self(bytes)
    }
}

fn checksum(bytes: &[u8; 128]) -> [u8; 8] {
    let hash = blake3::hash(&bytes[..CHECKSUM.start]);
    std::array::from_fn(|index| hash.as_bytes()[index])
}

/// Shows only the checksum, which tells ids apart and keeps the secret out of logs.
impl fmt::Debug for UniqueId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "UniqueId({:016x})", u64::from_be_bytes(checksum(&self.0)))
    }
}

/// 256 hexadecimal digits, the secret included.
impl fmt::Display for UniqueId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|byte| write!(formatter, "{byte:02x}"))
    }
}

impl FromStr for UniqueId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let digits: Option<Vec<u32>> = text.trim().chars().map(|digit| digit.to_digit(16)).collect();
        let digits = digits.filter(|digits| digits.len() == 256).ok_or_else(|| {
            Error::new(
                ErrorKind::InvalidArgument,
                "the unique id is not 256 hexadecimal digits: pass it whole",
            )
        })?;
        Self::from_bytes(&std::array::from_fn(|index| (digits[2 * index] << 4 | digits[2 * index + 1]) as u8))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_survive_bytes_and_text() {
        let id = UniqueId::new().unwrap();
        assert_eq!(UniqueId::from_bytes(&id.to_bytes()).unwrap(), id);
        assert_eq!(id.to_string().parse::<UniqueId>().unwrap(), id);
        assert!(id.to_string()[1..].parse::<UniqueId>().is_err());
        assert!(!format!("{id:?}").contains(&id.to_string()[16..24]));
    }

    #[test]
    fn names_and_labels_decide_the_id() {
        let id = UniqueId::from_name("a");
        assert_eq!(id.derive(b"x"), UniqueId::from_name("a").derive(b"x"));
        assert_ne!(id, UniqueId::from_name("b"));
        assert_ne!(id.derive(b"x"), id.derive(b"y"));
        assert_ne!(UniqueId::new().unwrap(), UniqueId::new().unwrap());
    }

    #[test]
    fn bad_ids_say_what_is_wrong() {
        let changed = |index: usize| {
            let mut bytes = UniqueId::from_name("a").to_bytes();
            bytes[index] ^= 2;
            bytes
        };
        for (bytes, problem) in [
            ([0; 128], "zeros"),
            (changed(0), "another library"),
            (changed(7), "version"),
            (changed(9), "damaged"),
        ] {
            let error = UniqueId::from_bytes(&bytes).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidArgument);
            assert!(error.to_string().contains(problem), "{error}");
        }
    }

    #[test]
    fn an_id_knows_its_machine() {
        assert!(UniqueId::new().unwrap().derive(b"x").is_from_this_machine());
        assert!(!UniqueId::assemble(&[1; 32], &[2; 16], false).is_from_this_machine());
    }
}
