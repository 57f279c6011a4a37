//! The 128-byte id by which the ranks of a communicator find and recognise each other.
//!
//! | bytes | content |
//! | --- | --- |
//! | 0..7 | magic |
//! | 7 | layout version |
//! | 8..24 | secret |
//! | 24..32 | family: a public name for the secret |
//! | 32..44 | branch: what tells derived ids apart |
//! | 44 | flags |
//! | 45..53 | the root's site and port |
//! | 53..124 | the root's addresses, each its length and then its bytes |
//! | 124..128 | checksum |

pub(crate) mod claim;

use std::fmt;
use std::net::{IpAddr, ToSocketAddrs};
use std::ops::Range;
use std::str::FromStr;

use crate::os::process;
use crate::tcp::{Address, Credentials, Secret, Site};
use crate::{Error, ErrorKind, Key, Result, first_bytes};

const MAGIC: &[u8; 7] = b"unisono";
const LAYOUT: u8 = 2;
const LAYOUT_AT: usize = 7;
const SECRET: Range<usize> = 8..24;
const FAMILY: Range<usize> = 24..32;
const BRANCH: Range<usize> = 32..44;
const FLAGS_AT: usize = 44;
const SITE: Range<usize> = 45..51;
const PORT: Range<usize> = 51..53;
const ADDRESSES: Range<usize> = 53..124;
const CHECKSUM: Range<usize> = 124..128;

/// The secret comes from a name.
const NAMED: u8 = 1;
/// The root is rank 0, at an address that the user has stated.
const STATED: u8 = 2;
/// The ranks are known to be on one machine.
const ENCLOSED: u8 = 4;
/// It comes from a launcher, so the first join under it, or under an id derived from it, has all the job's ranks.
const WHOLE_JOB: u8 = 8;
/// Nothing has said where the ranks are, and they are taken to be on one machine.
const ASSUMED_LOCAL: u8 = 16;
/// It was derived from another, and its root is still that one's maker.
const DERIVED: u8 = 32;
/// Another process has claimed the rank that this copy's holder is to be.
const CONTESTED: u8 = 64;

/// Names one communicator. One rank makes it and hands it to the others; whoever holds it can join.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct UniqueId {
    bytes: [u8; 128],
    /// Added by the rank that joins. It stays in the process.
    key: Option<Key>,
}

impl UniqueId {
    /// Like [`new`](Self::new), but opens no port.
    #[doc(hidden)]
    pub fn for_this_machine() -> Result<Self> {
        Ok(Self::assemble(process::random()?, process::random()?, 0))
    }

    /// The id that every process of this user on this machine gets for `name`.
    ///
    /// Since a name can be guessed, only this user's processes are admitted under it.
    pub fn from_name(name: &str) -> Self {
        let user = rustix::process::geteuid().as_raw().to_le_bytes();
        let secret = blake3::derive_key(
            "unisono named id",
            &[&process::machine()[..], &user, name.as_bytes()].concat(),
        );
        Self::assemble(first_bytes(&secret), [0; 8], NAMED)
    }

    /// The id that processes on all machines get for `name`, under which rank 0 listens at `host` and `port`.
    ///
    /// Since a name can be guessed, ranks on other machines need a key.
    #[doc(hidden)]
    pub fn at(name: &str, host: &str, port: u16) -> Result<Self> {
        let host = host.trim().trim_start_matches('[').trim_end_matches(']');
        let refusal = |problem: &dyn fmt::Display| {
            Error::new(
                ErrorKind::InvalidArgument,
                format!("rank 0 cannot be found at {host:?}, port {port}: {problem}"),
            )
        };
        if port == 0 {
            return Err(refusal(&"the port must be from 1 to 65535"));
        }
        let ips = (host, port)
            .to_socket_addrs()
            .map_err(|cause| refusal(&cause))?
            .map(|found| found.ip())
            .collect();
        let secret = blake3::derive_key("unisono stated id", name.as_bytes());
        let id = Self::assemble(first_bytes(&secret), [0; 8], NAMED | STATED);
        Ok(id.with_root(&Address { site: Site::UNKNOWN, port, ips }))
    }

    /// Another id that all holders of this one can compute without talking, one for each `label`.
    ///
    /// It shares this one's secret, and its ranks meet at the same process.
    #[must_use]
    pub fn derive(&self, label: &[u8]) -> Self {
        self.changed(|bytes| {
            bytes[BRANCH].copy_from_slice(&self.digest("unisono derived id", label)[..BRANCH.len()]);
            bytes[FLAGS_AT] = bytes[FLAGS_AT] & !ENCLOSED | DERIVED;
        })
    }

    /// The form in which the id travels to other ranks.
    pub fn to_bytes(&self) -> [u8; 128] {
        self.bytes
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
            return Ok(Self { bytes: *bytes, key: None });
        };
        Err(Error::new(ErrorKind::InvalidArgument, format!("the unique id {problem}")))
    }

    /// The same id with `key` mixed into its secret. A join does that with `UNISONO_SECRET`.
    #[doc(hidden)]
    #[must_use]
    pub fn with_key(self, key: Key) -> Self {
        Self { key: Some(key), ..self }
    }

    /// The same id, as a launcher's.
    #[doc(hidden)]
    #[must_use]
    pub fn for_whole_job(self) -> Self {
        self.changed(|bytes| bytes[FLAGS_AT] |= WHOLE_JOB)
    }

    /// The same id, for ranks that may wrongly be taken to be on one machine. A slow join then says so.
    #[doc(hidden)]
    #[must_use]
    pub fn assumed_local(self) -> Self {
        self.changed(|bytes| bytes[FLAGS_AT] |= ASSUMED_LOCAL)
    }

    /// Whether it comes from [`at`](Self::at), and may span machines.
    #[doc(hidden)]
    pub fn is_stated(&self) -> bool {
        self.bytes[FLAGS_AT] & (STATED | ENCLOSED) == STATED
    }

    /// A child keeps its parent's key, since its root knows no other.
    pub(crate) fn with_current_key(self) -> Self {
        Self { key: self.key.or_else(Key::current), ..self }
    }

    /// Whether anyone who can reach the root could work out the secret.
    pub(crate) fn lacks_key(&self) -> bool {
        self.is_stated() && self.key.is_none()
    }

    pub(crate) fn contested(self) -> Self {
        self.changed(|bytes| bytes[FLAGS_AT] |= CONTESTED)
    }

    pub(crate) fn is_contested(&self) -> bool {
        self.bytes[FLAGS_AT] & CONTESTED != 0
    }

    pub(crate) fn is_assumed_local(&self) -> bool {
        self.bytes[FLAGS_AT] & (ASSUMED_LOCAL | ENCLOSED) == ASSUMED_LOCAL
    }

    /// Whether the maker may have closed its port after an earlier join, until a rank of its machine comes to this one.
    pub(crate) fn may_find_port_closed(&self) -> bool {
        self.bytes[FLAGS_AT] & (DERIVED | WHOLE_JOB) == DERIVED
    }

    pub(crate) fn key(&self) -> Option<Key> {
        self.key
    }

    /// The secret without the key, the family, and the branch for whose join the maker keeps its port open.
    pub(crate) fn as_its_maker_knows_it(&self) -> (Secret, [u8; 8], [u8; 12]) {
        let is_whole_job = self.bytes[FLAGS_AT] & WHOLE_JOB != 0;
        let branch = if is_whole_job { [0; 12] } else { first_bytes(&self.bytes[BRANCH]) };
        (first_bytes(&self.bytes[SECRET]), first_bytes(&self.bytes[FAMILY]), branch)
    }

    pub(crate) fn is_named(&self) -> bool {
        self.bytes[FLAGS_AT] & NAMED != 0
    }

    /// Whether a leader should look for other machines.
    pub(crate) fn may_span(&self) -> bool {
        self.bytes[FLAGS_AT] & ENCLOSED == 0 && self.bytes[PORT] != [0; 2]
    }

    /// The same id, for ranks that are known to be on one machine.
    pub(crate) fn enclosed(self) -> Self {
        self.changed(|bytes| bytes[FLAGS_AT] |= ENCLOSED)
    }

    /// Where the machines meet.
    pub(crate) fn root(&self) -> Address {
        let mut rest = &self.bytes[ADDRESSES];
        let next = || {
            let (octets, after) = rest.get(1..)?.split_at_checked(rest[0].into())?;
            rest = after;
            <[u8; 4]>::try_from(octets)
                .map(IpAddr::from)
                .or(<[u8; 16]>::try_from(octets).map(IpAddr::from))
                .ok()
        };
        let (site, port) =
            (Site(first_bytes(&self.bytes[SITE])), u16::from_le_bytes(first_bytes(&self.bytes[PORT])));
        Address { site, port, ips: std::iter::from_fn(next).collect() }
    }

    /// The same id with another root, of whose addresses it keeps those that fit.
    pub(crate) fn with_root(self, root: &Address) -> Self {
        let mut listed = Vec::new();
        for ip in &root.ips {
            let octets = match ip {
                IpAddr::V4(ip) => ip.octets().to_vec(),
                IpAddr::V6(ip) => ip.octets().to_vec(),
            };
            if listed.len() + octets.len() < ADDRESSES.len() {
                listed.push(octets.len() as u8);
                listed.extend(octets);
            }
        }
        listed.resize(ADDRESSES.len(), 0);
        self.changed(|bytes| {
            bytes[SITE].copy_from_slice(&root.site.0);
            bytes[PORT].copy_from_slice(&root.port.to_le_bytes());
            bytes[ADDRESSES].copy_from_slice(&listed);
            if root.site != Site::UNKNOWN {
                bytes[FLAGS_AT] &= !(STATED | DERIVED);
            }
        })
    }

    /// What opens the root, to this id and all of its family.
    pub(crate) fn root_credentials(&self) -> Credentials {
        root_credentials(first_bytes(&self.bytes[SECRET]), first_bytes(&self.bytes[FAMILY]), self.key)
    }

    /// What opens the service that `rank` of a communicator offers under `name`.
    pub(crate) fn credentials(&self, name: &str, communicator: u64, rank: usize) -> Credentials {
        let service = self.digest("unisono service", format!("{communicator} {rank} {name}").as_bytes());
        Credentials { service: first_bytes(&service), ..self.root_credentials() }
    }

    /// A value that only holders of the secret can compute, and that does not reveal it.
    pub(crate) fn digest(&self, purpose: &str, input: &[u8]) -> [u8; 32] {
        blake3::Hasher::new_derive_key(purpose)
            .update(&Key::mix(self.key, first_bytes(&self.bytes[SECRET])))
            .update(&self.bytes[FAMILY.start..BRANCH.end])
            .update(input)
            .finalize()
            .into()
    }

    pub(crate) fn assemble(secret: Secret, family: [u8; 8], flags: u8) -> Self {
        Self { bytes: [0; 128], key: None }.changed(|bytes| {
            bytes[..MAGIC.len()].copy_from_slice(MAGIC);
            bytes[LAYOUT_AT] = LAYOUT;
            bytes[SECRET].copy_from_slice(&secret);
            bytes[FAMILY].copy_from_slice(&family);
            bytes[FLAGS_AT] = flags;
            bytes[SITE].copy_from_slice(&Site::here().0);
        })
    }

    fn changed(mut self, change: impl FnOnce(&mut [u8; 128])) -> Self {
        change(&mut self.bytes);
        let checksum = checksum(&self.bytes);
        self.bytes[CHECKSUM].copy_from_slice(&checksum);
        self
    }
}

pub(crate) fn root_credentials(secret: Secret, family: [u8; 8], key: Option<Key>) -> Credentials {
    // The service's name is without the key, so that the root can tell a wrong key from another job.
    let service = first_bytes(&blake3::derive_key("unisono root service", &secret));
    Credentials { secret: Key::mix(key, secret), family, service, key }
}

fn checksum(bytes: &[u8; 128]) -> [u8; 4] {
    first_bytes(blake3::hash(&bytes[..CHECKSUM.start]).as_bytes())
}

/// Shows only the checksum, which tells ids apart and keeps the secret out of logs.
impl fmt::Debug for UniqueId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "UniqueId({:08x})", u32::from_be_bytes(checksum(&self.bytes)))
    }
}

/// 256 hexadecimal digits, the secret included.
impl fmt::Display for UniqueId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.bytes.iter().try_for_each(|byte| write!(formatter, "{byte:02x}"))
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
    fn a_key_changes_every_proof_but_does_not_travel() {
        let id = UniqueId::from_name("a");
        let keyed = id.with_key("key".parse().unwrap());
        assert_eq!(keyed.derive(b"x").derive(b"y").key, keyed.key);
        assert_eq!(keyed.to_bytes(), id.to_bytes());
        assert_ne!(keyed.digest("test", &[]), id.digest("test", &[]));
        assert_ne!(keyed.root_credentials().secret, id.root_credentials().secret);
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
    fn an_id_keeps_as_many_addresses_as_fit() {
        let ips = ["10.0.0.1", "fd00::1", "fd00::2", "fd00::3", "fd00::4", "10.0.0.2"];
        let mut root =
            Address { site: Site([7; 6]), port: 65_000, ips: ips.map(|ip| ip.parse().unwrap()).into() };
        let id = UniqueId::from_name("a").with_root(&root).derive(b"x");
        root.ips.remove(4);
        assert_eq!(UniqueId::from_bytes(&id.to_bytes()).unwrap().root(), root);
    }
}
